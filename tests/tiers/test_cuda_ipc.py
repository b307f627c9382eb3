"""Pages go from one GPU process's staging buffer to another's, or else over TCP with a notice."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace

from headrace.core.request import Handoff
from headrace.stores.peer import Peer
from tests.ranks.teams import flags_of, placed
from tests.server.running import Server
from tests.tiers.driver import play_driver
from tests.tiers.engines import (
    PROMPTS,
    SMALL,
    WHOLE_PAGES,
    assert_plain,
    cached,
    engine_of,
    free_port,
    jobs,
)
from tests.tiers.pair import Pair

IPC = {"disaggregation_transfer_backend": "cuda_ipc", "hicache_size": 0.01}
HOST_TIER = {"enable_hierarchical_cache": True}
on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a process cannot open its own")


@on_gpu
@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        ({}, {}),
        pytest.param({"tp_size": 2}, HOST_TIER, marks=pytest.mark.slow),
        pytest.param({}, {"tp_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_between_processes_on_a_gpu(tiny_model, tmp_path, monkeypatch, caplog, prefill, decode):
    port, quick = free_port(), IPC | {"disable_cuda_graph": True}
    own = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": port}
    flags = flags_of(placed(SMALL | IPC | own | prefill | {"dtype": "float32"}))
    flags += ["--disable-cuda-graph", "--skip-server-warmup"]
    with (
        Server(tmp_path, tiny_model, *flags, engine="headrace.engine.process") as server,
        engine_of(tiny_model, disaggregation_mode="decode", **quick | decode) as engine,
        ThreadPoolExecutor() as clients,
    ):
        server.until_ready()

        def ask(room):
            where = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": room}
            params = {"max_new_tokens": 1}
            prefilled = clients.submit(server.generate, params=params, input_ids=PROMPTS, **where)
            handoffs = [Handoff(host="127.0.0.1", port=port, room=room + n) for n in range(4)]
            answers = engine.run(
                [replace(job, handoff=own) for job, own in zip(jobs(), handoffs, strict=True)]
            )
            prefilled.result()
            assert cached(answers) == WHOLE_PAGES, caplog.text + server.log
            assert engine.scheduler.flush_cache()
            return answers

        with monkeypatch.context() as patch:
            patch.delattr(Peer, "get")
            in_place = ask(10)
        assert "TCP" not in caplog.text + server.log and "Staging memory" in server.log
        monkeypatch.setattr("headrace.stores.transport.Links.to", lambda *_: None)
        over_tcp = ask(20)
    assert_plain(tiny_model, in_place)
    assert_plain(tiny_model, over_tcp)


@on_cpu
@pytest.mark.parametrize(
    ("prefill", "decode", "notice"),
    [
        (IPC, IPC, None),
        (IPC, IPC | HOST_TIER, None),
        (IPC | HOST_TIER, IPC, "it does not offer that"),
    ],
)
def test_with_a_played_driver(tiny_model, monkeypatch, caplog, prefill, decode, notice):
    play_driver(monkeypatch)
    monkeypatch.delattr(Peer, "locate" if notice else "get")
    with Pair(tiny_model, prefill, decode) as pair:
        answers = pair.run(jobs())
        pair.assert_nothing_is_held()
    assert cached(answers) == WHOLE_PAGES
    assert_plain(tiny_model, answers)
    assert caplog.text.count(notice) == 1 if notice else "TCP" not in caplog.text


@on_cpu
def test_a_handle_that_opens_other_memory_is_not_read(tiny_model, monkeypatch, caplog):
    play_driver(monkeypatch)
    with Pair(tiny_model, IPC, IPC) as pair:
        cells = pair.prefill.assembly.tiers.host.frames.memory.cells
        cells[-8:0] = cells[0:8]  # the end of its seal
        answers = pair.run(jobs())
    assert cached(answers) == WHOLE_PAGES
    assert_plain(tiny_model, answers)
    assert caplog.text.count("over TCP instead of cuda_ipc: its GPU is on another host") == 1


@on_cpu
def test_without_a_gpu_it_is_tcp(tiny_model, caplog):
    with Pair(tiny_model, IPC, IPC) as pair:
        assert cached(pair.run(jobs())) == WHOLE_PAGES
    assert caplog.text.count("over TCP instead of cuda_ipc: this server is not on an NVIDIA") == 2
