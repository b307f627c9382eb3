"""SGLang's recipe with real processes: a router, a prefill server and a decode server."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.harness import random_prompts
from tests.server.running import Server, eventually
from tests.server.scraping import Scrape
from tests.tiers.engines import free_port
from tests.tiny import is_greedy

GREEDY = {"temperature": 0, "max_new_tokens": 5, "ignore_eos": True}
SMALL = "--dtype", "float32", "--max-total-tokens", "4096", "--chunked-prefill-size", "16"


class Router(Server):
    def __init__(self, folder, *flags):
        self.port, self.key, self.tls, self._log = free_port(), None, None, folder / "router.log"
        line = [sys.executable, "-m", "headrace.launch_router", "--port", str(self.port), *flags]
        with self._log.open("w") as log:
            self.process = psutil.Popen(line, stdout=log, stderr=log)


PACKAGES = {"nixl": "nixl", "mooncake": "mooncake.engine"}


@pytest.fixture(
    scope="module",
    params=["tcp", *(pytest.param(each, marks=pytest.mark.slow) for each in PACKAGES)],
)
def fleet(request, tiny_model, tmp_path_factory):
    if (backend := request.param) in PACKAGES:
        pytest.importorskip(PACKAGES[backend], exc_type=ImportError)
    port, new = str(free_port()), tmp_path_factory.mktemp
    with ExitStack() as stack:
        servers = []
        for mode in ("prefill", "decode"):
            flags = "--disaggregation-mode", mode, "--disaggregation-bootstrap-port", port, *SMALL
            flags += "--disaggregation-transfer-backend", backend
            own = {
                "engine": "headrace.engine.process",
                "env": {"HEADRACE_CLUSTER_SECRET": "marker", "UCX_NET_DEVICES": "lo"},
            }
            servers.append(stack.enter_context(Server(new(mode), tiny_model, *flags, **own)))
        prefill, decode = (f"http://127.0.0.1:{server.port}" for server in servers)
        flags = "--pd-disaggregation", "--prefill", prefill, port, "--decode", decode
        router = stack.enter_context(Router(new("router"), *flags))
        for each in (*servers, router):
            each.until_ready()
        eventually(lambda: all(w["is_healthy"] for w in router.call("/workers").json["workers"]))
        yield router, *servers


def test_metrics_tell_the_two_kinds_of_server_apart(fleet):
    for server, kind in zip(fleet[1:], ("prefill", "decode"), strict=True):
        assert Scrape(server)("max_total_num_tokens", engine_type=kind) > 0


def test_batches_choices_chats_and_streams_come_through_prefill(fleet, tiny_model):
    router, prefill, decode = fleet
    prompts = random_prompts([70, 3, 40])
    replies = router.generate(params=GREEDY | {"n": 2}, input_ids=prompts)
    assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [64, 64, 0, 0, 32, 32]
    assert replies[0]["meta_info"]["cached_tokens_details"] == {"device": 0, "host": 64}
    for n, reply in enumerate(replies):
        assert len(reply["output_ids"]) == 5
        assert is_greedy(tiny_model, prompts[n // 2], reply["output_ids"])

    chat = {"messages": [{"role": "user", "content": "Tell me more. " * 9}], "regex": "[0-9]{4}"}
    reply = router.call("/v1/chat/completions", chat).json
    assert reply["choices"][0]["message"]["content"].isdigit()
    usage = reply["usage"]
    assert (
        usage["prompt_tokens_details"]["cached_tokens"] == (usage["prompt_tokens"] - 1) // 16 * 16
    )

    [prompt] = random_prompts([50], seed=3)
    last = router.generate(params=GREEDY, input_ids=prompt, stream=True)[-1]["meta_info"]
    assert (last["cached_tokens"], last["completion_tokens"]) == (48, 5)
    assert "over TCP instead" not in prefill.log + decode.log
    assert "marker" not in prefill.log + decode.log + decode.call("/server_info").text


@pytest.mark.parametrize(
    "fields",
    [
        {"bootstrap_room": None},
        {"bootstrap_room": -1},
        {"bootstrap_room": [1, 2]},
        {"bootstrap_port": 2**16},
        {"bootstrap_host": "a\nb"},
    ],
)
def test_bad_bootstrap_fields_are_refused_by_name(fleet, fields):
    body = {"text": "Hi", "bootstrap_host": "127.0.0.1", "bootstrap_room": 1} | fields
    reply = fleet[1].call("/generate", body)
    assert reply.status == 400 and next(iter(fields)) in reply.text


@pytest.mark.slow
def test_a_server_killed_while_it_stores_leaves_a_folder_that_the_next_can_use(
    tiny_model, tmp_path
):
    flags = "--enable-hierarchical-cache", "--hicache-storage-backend=file", *SMALL
    flags += f"--hicache-storage-dir={tmp_path}", "--hicache-storage-prefetch-policy=wait_complete"
    [prompt] = random_prompts([900])

    def serving():
        return Server(tmp_path, tiny_model, *flags, engine="headrace.engine.process")

    def stored():
        return len(list(tmp_path.glob("v1/*/*.kv")))

    with serving() as server, ThreadPoolExecutor() as clients:
        engine, before = server.until_ready().engine, stored()
        clients.submit(server.generate, params=GREEDY, input_ids=prompt)
        while stored() < before + 3:
            assert server.process.poll() is None
        engine.kill()
    with serving() as server:
        reply = server.until_ready().generate(params=GREEDY, input_ids=prompt)
    print(reply["meta_info"]["cached_tokens"], "of 896 tokens had been stored")
    assert reply["meta_info"]["cached_tokens_details"]["host"] > 0
    assert is_greedy(tiny_model, prompt, reply["output_ids"])


def test_a_prefill_server_killed_in_mid_transfer_fails_no_request(fleet, tiny_model):
    router, prefill, decode = fleet
    prompts, engine = random_prompts([900] * 3, seed=4), prefill.engine
    port = prefill.call("/server_info").json["disaggregation_bootstrap_port"]

    def is_claimed():
        """It stays frozen once it is, so the prompts cannot end before the kill."""
        engine.send_signal(signal.SIGSTOP)
        lines = [
            each for each in engine.net_connections() if each.raddr and each.laddr.port == port
        ]
        return lines or engine.send_signal(signal.SIGCONT)

    with ThreadPoolExecutor() as clients:
        asking = clients.submit(router.generate, params=GREEDY, input_ids=prompts)
        eventually(is_claimed)
        engine.kill()
        prefill.process.kill()
        replies = asking.result()
    assert replies[-1]["meta_info"]["cached_tokens_details"]["host"] == 0
    replies.append(router.generate(params=GREEDY, input_ids=prompts[0]))
    for prompt, reply in zip([*prompts, prompts[0]], replies, strict=True):
        assert is_greedy(tiny_model, prompt, reply["output_ids"])
    assert decode.health() == 200
