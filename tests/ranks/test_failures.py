"""Ranks start together, end together, and say which of them was at fault."""

import time
from itertools import product

import pytest
import torch

from headrace.core.errors import LaunchError
from headrace.engine import rank
from headrace.engine.ranks.team import RankError, Team
from tests.drafting.drafts import speculating
from tests.harness import request
from tests.ranks.teams import EP, PP, TBO, TP, ranks_of, serving, stream_error, team
from tests.server.resting import assert_rests
from tests.server.running import eventually, gone
from tests.tiny import reference_greedy, tiny_checkpoint


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"tp_size": 5}, "--tp-size can be 1 to 4"),
        ({"pp_size": 3}, "--pp-size can be 1 to 2"),
        (TP | {"ep_size": 4}, "--ep-size must divide"),
        (EP, "has no experts"),
    ],
)
def test_a_bad_layout_fails_before_any_rank_starts(tiny_model, monkeypatch, layout, message):
    monkeypatch.delattr(Team, "starting")
    with pytest.raises(LaunchError, match=message):
        team(tiny_model, layout)


def test_too_few_gpus_are_refused(tiny_model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(LaunchError, match="GPU 2 was asked for, but torch finds 2"):
        team(tiny_model, TP, device="cuda", base_gpu_id=1)


def test_what_one_rank_cannot_load_fails_the_launch(tiny_model):
    with pytest.raises(LaunchError, match="needs --speculative-algorithm STANDALONE"):
        team(tiny_model, PP, **speculating("EAGLE", tiny_model))
    assert not ranks_of()


def test_a_rank_that_dies_before_the_rendezvous_is_named(tiny_model, monkeypatch):
    def kill_and_choose(*arguments):
        eventually(ranks_of)[0].kill()
        return choose_ops(*arguments)

    choose_ops = rank.devices.choose_ops
    monkeypatch.setattr(rank.devices, "choose_ops", kill_and_choose)
    with pytest.raises(RankError, match="rank 1 was killed by signal 9"):
        team(tiny_model, TP)


class Silence:
    def receive(self, timeout_s):
        time.sleep(timeout_s)
        return []


def test_pools_are_the_least_and_a_dead_stage_is_noticed(tiny_model, monkeypatch):
    # Only rank 0 is patched: the other could afford far more.
    monkeypatch.setattr(rank.sizing, "pool_budget_bytes", lambda *_: 2 * 20 * 2 * 2 * 32 * 16 * 4)
    with team(tiny_model, PP) as engine:
        [pages] = engine.assembly.capacity.pages
        assert pages in (20, 40), "half the budget, where the ranks share a device"
        [answer] = engine.generate([[5, 6]], 4)
        assert answer.tokens == reference_greedy(tiny_model, [5, 6], 4)
        ranks_of()[0].kill()
        with pytest.raises(RankError, match="rank 1 was killed"):
            engine.assembly.serve(Silence())
        with pytest.raises(RankError, match="rank 1 was killed"):
            engine.run([request([5])])


def test_a_server_answers_and_rests_until_a_rank_is_killed(tmp_path, tiny_model):
    with serving(tmp_path, tiny_model, TP) as server:
        greedy = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        reply = server.until_ready().generate(params=greedy, input_ids=[5, 6, 7])
        assert reply["output_ids"] == reference_greedy(tiny_model, [5, 6, 7], 8)
        assert_rests(server)
        assert "rank 1 was killed by signal 9" in stream_error(
            server, ranks_of(server.engine)[0].kill
        )
        assert server.process.wait(30) != 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "rank", "harm"),
    [
        *((layout, rank, "suspend") for layout in (TP, PP) for rank in (0, 1)),
        (TP, 0, "kill"),
        (PP, 1, "kill"),
        (TP | PP, 1, "kill"),
        (TP | PP, 3, "kill"),
    ],
    ids=str,
)
def test_any_rank_takes_the_server_with_it(tmp_path, tiny_model, layout, rank, harm):
    check_harm(tmp_path, tiny_model, layout, rank, harm)


def check_harm(folder, model, layout, rank, harm):
    with serving(folder, model, layout | {"watchdog_timeout": 10}) as server:
        ranks = [server.until_ready().engine, *ranks_of(server.engine)]
        assert_rests(server)
        message = stream_error(server, getattr(ranks[rank], harm))
        culprit = f"rank {rank}" if rank else "engine process"
        wanted = "--watchdog-timeout" if harm == "suspend" else f"{culprit} was killed by signal 9"
        assert wanted in message
        assert server.process.wait(30) != 0
        eventually(lambda: all(map(gone, ranks)), 30)


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "harm"), list(product((0, 1), ("kill", "suspend"))))
def test_an_attention_group_takes_the_server_with_it(tmp_path, rank, harm):
    """One of the two has the stream, and the other is idle."""
    model = tiny_checkpoint(tmp_path / "model", "deepseek_v3")
    check_harm(tmp_path, model, TBO, rank, harm)


def test_no_rank_outlives_a_killed_server(tmp_path, tiny_model):
    with serving(tmp_path, tiny_model, PP) as server:
        [stage] = eventually(lambda: ranks_of(server.engine))
        # Once it has torch's libraries it has read its brief. Frozen, it cannot end by itself.
        eventually(lambda: any("libtorch" in part.path for part in stage.memory_maps()))
        stage.suspend()
        server.process.kill()
        eventually(lambda: gone(stage))
