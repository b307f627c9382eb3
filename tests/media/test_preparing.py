"""Requests whose media are still being decoded, when an abort or a shutdown comes."""

import asyncio
import base64
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest

from headrace.core.options import ServerArgs
from headrace.engine.api.attachments import Attachments
from headrace.engine.api.link import ENGINE_MODULE
from headrace.text.marks import Attachment
from tests.media.older import skip_if_older
from tests.media.tiny_media import noise, picture, recording, saved, tiny_seer, tiny_whisper
from tests.server.running import ENDLESS, Server, eventually

FLAGS = "--max-total-tokens", "4096", "--mm-workers", "1"


def spools(server):
    found = 0
    for descriptor in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found += os.readlink(descriptor).endswith("(deleted)")
    return found


@contextmanager
def held_in_decoding(server, send):
    """What `send` returns. The decoder has its medium, and stands still until the block ends."""
    before = spools(server)
    (worker := server.decoder).suspend()
    try:
        sent = send()
        eventually(lambda: spools(server) > before)
        yield sent
    finally:
        worker.resume()


@pytest.mark.slow
def test_an_abort_ends_such_a_request_and_no_other(tmp_path):
    def send(seed, rid):
        image = base64.b64encode(saved(picture(seed))).decode()
        body = {"text": "<|vision_start|><image><|vision_end|>", "image_data": image, "rid": rid}
        params = ENDLESS["sampling_params"] | {"max_new_tokens": None if rid == "it" else 3}
        return server.open("/generate", body | {"sampling_params": params})

    skip_if_older()
    tiny_seer(model := tmp_path / "model", "qwen2_vl")
    with Server(tmp_path, model, *FLAGS, engine=ENGINE_MODULE) as server:
        server.until_ready()
        for seed, rid, order, reason in [
            (1, "it", ("/abort_request", {"rid": "it"}), "abort"),
            (2, "it", ("/abort_request", {"abort_all": True}), "abort"),
            (3, "it", ("/update_weight_version", {"new_version": "2"}), "abort"),
            (4, "it", ("/pause_generation", {}), "abort"),
            (5, "another", ("/abort_request", {"rid": "it"}), "length"),
        ]:
            with held_in_decoding(server, partial(send, seed, rid)) as call:
                assert server.call(*order).status == 200
                server.call("/continue_generation", {})
            with closing(call):
                assert json.load(call.getresponse())["meta_info"]["finish_reason"]["type"] == reason

        # A caller that leaves takes its request along.
        with held_in_decoding(server, partial(send, 6, "it")) as call:
            call.close()
            eventually(lambda: 'status_code="400"' in server.call("/metrics").text)
        with closing(send(6, "another")) as call:  # by now the image is decoded
            assert call.getresponse().status == 200
        assert not server.running()


def test_a_fetch_keeps_its_place_until_it_is_decoded_even_if_its_caller_leaves():
    @asynccontextmanager
    async def read(source):
        async with place:
            yield source

    async def process(*_):
        began.set()
        await allowed.wait()
        return []

    async def leave():
        loading = asyncio.create_task(attachments.load(Attachment("image", b"x", "image_data")))
        await began.wait()
        loading.cancel()
        await asyncio.wait([loading])
        assert place.locked()
        allowed.set()
        await asyncio.wait_for(place.acquire(), 60)

    place, began, allowed = asyncio.Semaphore(), asyncio.Event(), asyncio.Event()
    attachments = Attachments(ServerArgs("model"), {})
    attachments._sources, attachments._process = SimpleNamespace(read=read), process
    asyncio.run(leave())


@pytest.mark.slow
def test_a_shutdown_waits_for_both_passes_of_a_transcription(tmp_path):
    skip_if_older()
    tiny_whisper(model := tmp_path / "model")
    with (
        Server(tmp_path, model, *FLAGS, engine=ENGINE_MODULE) as server,
        openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="-") as client,
        ThreadPoolExecutor() as pool,
    ):
        create = client.with_options(max_retries=0).audio.transcriptions.create
        form = {"model": "-", "file": recording(noise(5, 0.9))}
        with held_in_decoding(server.until_ready(), lambda: pool.submit(create, **form)) as reply:
            server.process.terminate()
            eventually(lambda: "once running requests end" in server.log)
        assert reply.result().text
        assert server.process.wait(30) == 0
