"""A store outlasts a server and is shared. Whatever is wrong with it costs only a recompute."""

import errno
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import torch
import valkey
from msgspec.structs import replace

from headrace.core.errors import LaunchError
from headrace.kernels.reference import Ops
from headrace.stores.folder import Folder
from headrace.tiers import fetching, storage
from tests.drafting.drafts import blurred_copy
from tests.harness import Answer, Harness, random_prompts
from tests.media.inline import Inline
from tests.media.tiny_media import part, picture, saved, tiny_seer
from tests.server.running import eventually
from tests.tiers.engines import (
    PROMPTS,
    WHOLE_PAGES,
    assert_plain,
    cached,
    evict,
    free_port,
    jobs,
    tiered,
)
from tests.tiny import reference_logprobs, tiny_checkpoint

PATIENT = {"hicache_storage_prefetch_policy": "wait_complete"}


def on_folder(model, folder, **options):
    store = {"hicache_storage_backend": "file", "hicache_storage_dir": folder}
    return tiered(model, **store | PATIENT | options)


def afresh(engine, prompts=PROMPTS):
    """Answers for which only the store can have had anything, once they are stored too."""
    assert engine.scheduler.flush_cache()
    answers = engine.run(jobs(prompts))
    engine.assembly.tiers.writer.drain()
    return answers


def entries(folder):
    return sorted(folder.glob("v1/*/*.kv"))


@pytest.fixture
def no_rest(monkeypatch):
    monkeypatch.setattr(storage, "_REST_S", 0)


@pytest.mark.parametrize("family", ["gemma3", "deepseek_v3", "qwen3_5"])
def test_a_restarted_server_has_its_first_request_cached(tmp_path, family):
    model = tiny_checkpoint(tmp_path / "model", family)
    with on_folder(model, tmp_path) as engine:
        afresh(engine)
    moved = shutil.copytree(model, tmp_path / "elsewhere")
    with on_folder(moved, tmp_path, hicache_write_policy="write_back") as engine:
        answers = engine.run(jobs())
    assert cached(answers) == WHOLE_PAGES
    assert_plain(model, answers)


@pytest.mark.slow
@pytest.mark.parametrize(("writer", "reader"), [({"tp_size": 2}, {}), ({}, {"tp_size": 2})])
def test_servers_of_other_sizes_share_a_folder(tiny_model, tmp_path, writer, reader):
    with on_folder(tiny_model, tmp_path, **writer) as engine:
        afresh(engine)
    with on_folder(tiny_model, tmp_path, **reader) as engine:
        answers = engine.run(jobs())
    assert cached(answers) == WHOLE_PAGES
    assert_plain(tiny_model, answers)


def test_other_weights_under_the_same_name_and_other_salts_miss(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    with on_folder(model, tmp_path) as engine:
        afresh(engine)
        [salted] = jobs(PROMPTS[:1])
        assert cached(engine.run([replace(salted, salt=b"other")])) == [0]
    blurred_copy(tiny_model, model)
    with on_folder(model, tmp_path) as engine:
        answers = afresh(engine)
    assert cached(answers)[:3] == [0, 0, 0]
    assert_plain(model, answers)


def test_a_deterministic_server_takes_no_pages_of_one_that_is_not(tiny_model, tmp_path):
    with on_folder(tiny_model, tmp_path) as engine:
        afresh(engine, PROMPTS[:1])
    with on_folder(tiny_model, tmp_path, enable_deterministic_inference=True) as engine:
        found = [cached(afresh(engine, PROMPTS[:1])) for _ in range(2)]
    assert found == [[0], WHOLE_PAGES[:1]]


@pytest.mark.parametrize("other", ["kernels", pytest.param("ranks", marks=pytest.mark.slow)])
def test_deterministic_servers_that_round_otherwise_share_no_pages(tiny_model, tmp_path, other):
    exact = {"enable_deterministic_inference": True}
    with on_folder(tiny_model, tmp_path, **exact) as engine:
        afresh(engine, PROMPTS[:1])
    plain = Ops(torch.device("cpu"), torch.float32, deterministic=True)
    changed = {"ops": plain} if other == "kernels" else {"tp_size": 2}
    with on_folder(tiny_model, tmp_path, **exact | changed) as engine:
        found = [cached(afresh(engine, PROMPTS[:1])) for _ in range(2)]
    assert found == [[0], WHOLE_PAGES[:1]]


def test_after_an_update_no_tier_has_the_old_pages_nor_gives_others_the_new(tiny_model, tmp_path):
    updated = blurred_copy(tiny_model, tmp_path / "updated")
    with on_folder(tiny_model, tmp_path) as engine:
        afresh(engine, PROMPTS[:2])
        engine.load(updated)
        answers = engine.run(jobs())
    assert cached(answers)[:3] == [0, 0, 0]
    assert_plain(updated, answers)
    with on_folder(tiny_model, tmp_path) as engine:
        answers = engine.run(jobs())
    assert cached(answers)[:3] == [*WHOLE_PAGES[:2], 0]
    assert_plain(tiny_model, answers)


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_requests_that_wait_for_a_tier_during_an_update_get_no_old_page(tiny_model, tmp_path, mode):
    updated, prompts = blurred_copy(tiny_model, tmp_path / "updated"), random_prompts([100] * 6)
    with on_folder(tiny_model, tmp_path) as engine:
        engine.generate(prompts, 1)
        evict(engine)
        asked = jobs(prompts)
        answers = {job.key: Answer() for job in asked}
        for job in asked:
            engine.scheduler.add(job)
        engine.step(answers)
        engine.control("pause", mode=mode)
        engine.step(answers)
        waiting = [(p, a) for p, a in zip(prompts, answers.values(), strict=True) if not a.tokens]
        engine.load(updated)
        engine.control("continue")
        engine.finish(answers)
    assert waiting
    for prompt, answer in waiting:
        wanted = reference_logprobs(updated, prompt)[-1].max().item()
        assert answer.scores.logprobs[0] == pytest.approx(wanted, abs=2e-4)


@pytest.mark.slow
def test_a_stored_image_is_a_miss_once_the_processor_has_other_settings(tmp_path):
    _, processor = tiny_seer(model := tmp_path / "model", "qwen3_vl")
    options = {"enable_hicache": True, "hicache_storage_backend": "file", "page_size": 4}
    options |= {"hicache_storage_dir": tmp_path} | PATIENT

    def ask():
        with Inline(model, **options) as engine:
            asked = engine.request([part("image", saved(picture(1)))])
            return engine.run([asked])[0].cached_tokens - asked.media[0].places[0]

    assert ask() <= 0 < ask()
    processor.image_processor.image_mean = [0.1] * 3
    processor.save_pretrained(model)
    assert ask() <= 0


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def test_damaged_entries_are_computed_again_and_replaced(tiny_model, tmp_path, caplog):
    with on_folder(tiny_model, tmp_path) as engine:
        afresh(engine)
        whole = {path: path.read_bytes() for path in entries(tmp_path)}
        for damage in (
            lambda data, _: data[:-1],
            lambda data, _: b"",
            lambda data, _: flipped(data, 9),
            lambda data, _: flipped(data, len(data) - 5),
            lambda _, other: other,
        ):
            paths = list(whole)
            for path, other in zip(paths, paths[1:] + paths[:1], strict=True):
                path.write_bytes(damage(whole[path], whole[other]))
            answers = afresh(engine)
            assert cached(answers)[:2] == [0, 0]
            assert_plain(tiny_model, answers)
            afresh(engine)  # nothing was read of a branch whose trunk was lost
            assert cached(afresh(engine)) == WHOLE_PAGES
    assert "Dropping the damaged entry" in caplog.text


def test_a_full_disk_costs_only_the_entries(tiny_model, tmp_path, monkeypatch, caplog, no_rest):
    real_open = Path.open

    def on_full_disk(path, mode="r", *rest, **keywords):
        if path.suffix == ".part" and mode == "r+b":
            return real_open(Path("/dev/full"), "wb")
        return real_open(path, mode, *rest, **keywords)

    with on_folder(tiny_model, tmp_path) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", on_full_disk)
            assert_plain(tiny_model, afresh(engine))
        assert os.strerror(errno.ENOSPC) in caplog.text
        assert not list(tmp_path.glob("v1/*/*"))
        afresh(engine)
        assert cached(afresh(engine)) == WHOLE_PAGES


def test_a_hung_store_is_given_up_and_its_late_pages_harm_nobody(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setitem(fetching._PATIENCE, "timeout", (0.05, 0))
    woken, get = threading.Event(), Folder.get
    monkeypatch.setattr(Folder, "get", lambda *given: woken.wait(60) and get(*given))
    options = {"hicache_storage_prefetch_policy": "timeout", "hicache_ratio": 1}
    with on_folder(tiny_model, tmp_path, **options) as engine:
        afresh(engine)
        answers = afresh(engine)
        assert cached(answers)[0] == 0
        assert_plain(tiny_model, answers)
        woken.set()
        frames = engine.assembly.tiers.host.frames
        eventually(lambda: frames.room() == frames.memory.frames)
        frames.audit()
        assert_plain(tiny_model, afresh(engine))


@pytest.fixture
def valkey_server(tmp_path):
    if not (program := shutil.which("valkey-server") or shutil.which("redis-server")):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("needs valkey-server or redis-server")
    port = free_port()
    line = [program, "--bind", "127.0.0.1", "--port", str(port), "--requirepass", "marker"]
    with subprocess.Popen([*line, "--save", ""], cwd=tmp_path, stdout=subprocess.PIPE) as server:
        try:
            assert any(b"Ready to accept" in said for said in server.stdout)
            yield server, f"valkey://:marker@127.0.0.1:{port}"
        finally:
            server.kill()


def test_servers_share_valkey_and_outlive_it(tiny_model, valkey_server, caplog, no_rest):
    server, url = valkey_server
    options = {"hicache_storage_backend": "valkey", "hicache_storage_url": url} | PATIENT
    with tiered(tiny_model, **options) as first, tiered(tiny_model, **options) as second:
        afresh(first)
        answers = second.run(jobs())
        assert cached(answers) == WHOLE_PAGES
        assert_plain(tiny_model, answers)

        with valkey.from_url(url) as client:
            for key in list(client.scan_iter()):
                client.set(key, flipped(client.get(key), 200))
            assert_plain(tiny_model, afresh(second))
            assert cached(afresh(first))[:3] == WHOLE_PAGES[:3]
            client.flushall()
            client.config_set("maxmemory", 1)
        assert_plain(tiny_model, afresh(first))
        assert "Cannot write to the cache's store" in caplog.text

        server.kill()
        server.wait()
        assert_plain(tiny_model, afresh(second))
    assert "Cannot read from the cache's store" in caplog.text
    assert "marker" not in caplog.text + repr(first.assembly.team.args)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hicache_storage_backend": "valkey"}, "needs --hicache-storage-url"),
        ({"hicache_storage_backend": "valkey", "hicache_storage_url": "marker"}, "must look like"),
        ({"hicache_storage_backend": "hf3fs", "hicache_storage_dir": __file__}, "Cannot use"),
    ],
)
def test_a_store_that_cannot_work_stops_the_launch(tiny_model, options, message):
    with pytest.raises(LaunchError, match=message) as error:
        Harness(tiny_model, enable_hierarchical_cache=True, **options)
    assert "marker" not in str(error.value)
