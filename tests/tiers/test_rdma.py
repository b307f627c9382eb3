"""NIXL and Mooncake over their TCP paths. Both are large, so only a fallback is tested without."""

import gc
import sys

import pytest

from headrace.stores.peer import Peer
from headrace.stores.transport import Unsettled
from tests.server.running import eventually
from tests.tiers.engines import PROMPTS, WHOLE_PAGES, assert_plain, cached, engine_of, jobs
from tests.tiers.pair import Pair
from tests.tiny import tiny_checkpoint

NIXL = {"disaggregation_transfer_backend": "nixl"}
MOONCAKE = {"disaggregation_transfer_backend": "mooncake", "cluster_secret": "marker"}
TP, PP = {"tp_size": 2}, {"pp_size": 2}


@pytest.fixture(params=[NIXL, MOONCAKE], ids=["nixl", "mooncake"])
def backend(request):
    module = "nixl" if request.param is NIXL else "mooncake.engine"
    pytest.importorskip(module, exc_type=ImportError)
    yield request.param
    gc.collect()  # which ends NIXL's busy thread


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "prefill", "decode"),
    [("qwen3_5", {}, {}), ("gemma3", {}, TP), ("llama", TP | PP, {}), ("deepseek_v3", TP, {})],
)
def test_the_answers_are_a_plain_engines(tmp_path, monkeypatch, backend, family, prefill, decode):
    model = tiny_checkpoint(tmp_path, family)
    monkeypatch.delattr(Peer, "get")
    with Pair(model, backend | prefill, backend | decode) as pair:
        answers = pair.run(jobs())
        pair.assert_nothing_is_held()
    assert cached(answers) == WHOLE_PAGES
    assert_plain(model, answers)


@pytest.mark.slow
def test_a_prefill_server_that_starts_again_is_linked_again(tiny_model, monkeypatch, backend):
    monkeypatch.delattr(Peer, "get")
    with Pair(tiny_model, backend, backend) as pair:
        pair.run(jobs(PROMPTS[::-1]))
        pair.prefill.assembly.close()
        own = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": pair.port}
        pair.prefill = engine_of(tiny_model, **backend | own)
        pair.flush()
        answers = pair.run(jobs())
    assert cached(answers) == WHOLE_PAGES
    assert_plain(tiny_model, answers)


@pytest.mark.slow
def test_frames_under_a_read_that_was_given_up_are_never_used_again(
    tiny_model, monkeypatch, backend
):
    def give_up(*_):
        raise Unsettled("it is late")

    with Pair(tiny_model, backend, backend) as pair:
        with monkeypatch.context() as patch:
            patch.setattr("headrace.stores.rdma._Link.read", give_up)
            assert cached(pair.run(jobs(PROMPTS[1:2]))) == [0]
        pair.flush()
        answers = pair.run(jobs())
        frames = pair.decode.assembly.tiers.host.frames
        eventually(lambda: frames.room() == frames.usable == [frames.memory.frames[0] - 1], 5)
    assert cached(answers) == WHOLE_PAGES
    assert_plain(tiny_model, answers)


@pytest.mark.parametrize(
    ("options", "notice"),
    [
        (NIXL, "instead of nixl: it needs headrace[nixl]"),
        (MOONCAKE | {"cluster_secret": None}, "instead of mooncake: it listens on every address"),
    ],
)
def test_where_one_cannot_run_it_is_tcp(tiny_model, monkeypatch, caplog, options, notice):
    monkeypatch.setitem(sys.modules, "nixl", None)
    with Pair(tiny_model, options, options) as pair:
        assert cached(pair.run(jobs())) == WHOLE_PAGES
    assert caplog.text.count(notice) == 2
