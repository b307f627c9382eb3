"""What goes into a step: chunks, widths, shared prefixes, and the order of admission."""

from unittest import mock

import numpy as np
import pytest

from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.core.plan import Result
from headrace.core.request import Scoring
from headrace.scheduler import ORDERS
from headrace.scheduler.planner import shrink_evenly
from tests.scheduler.harness import Harness
from tests.stub_runner import make_capacity, make_request


def test_chunks_fill_a_step_and_shrink_beside_decoding_rows():
    engine = Harness(make_capacity(pages=200))
    engine.run(make_request(0, [1] * 100, new=9), make_request(1, [2] * 100, new=1))
    counts = [plan.counts.tolist() for plan in engine.runner.plans]
    assert counts[:5] == [[64], [36, 28], [1, 31], [1, 31], [1, 10]]
    engine.assert_as_if_alone()


def test_decoding_rows_leave_prompts_a_share():
    engine = Harness(make_capacity(pages=200, rows=16, mixed_step_tokens=8))
    engine.add(*[make_request(key, [key], new=20) for key in range(10)])
    engine.step()
    engine.add(make_request(10, [10] * 30))
    engine.step()
    assert engine.runner.plans[-1].counts.tolist() == [1] * 10 + [2]


def test_steps_are_full_while_no_running_request_is_streamed():
    engine = Harness(make_capacity(pages=200, step_tokens=64, mixed_step_tokens=16))
    engine.add(make_request(0, [0], new=40, streamed=False), make_request(1, [1], new=3))
    engine.step()
    engine.run(make_request(2, [2] * 200, new=1, streamed=False))
    sizes = [int(plan.counts.sum()) for plan in engine.runner.plans[1:]]
    assert sizes[:2] == [16, 16] and 64 in sizes
    engine.assert_as_if_alone()


def test_prompts_beside_decoding_rows_are_spread_unless_many_wait():
    def steps(*lengths):
        engine = Harness(make_capacity(pages=400, mixed_step_tokens=48, light_step_tokens=16))
        engine.add(make_request(0, [0], new=60))
        engine.step()
        engine.run(*[make_request(key, [key] * n, new=1) for key, n in enumerate(lengths, 1)])
        engine.assert_as_if_alone()
        return [int(plan.counts.sum()) for plan in engine.runner.plans[1:]]

    assert steps(40)[:4] == [16, 16, 11, 1]
    assert steps(100, 100, 100)[:7] == [48, 48, 48, 40, 32, 24, 24]


def test_a_cold_burst_computes_a_shared_prefix_once():
    engine = Harness(make_capacity())
    engine.run(*[make_request(key, [1] * 40 + [key]) for key in range(4)])
    assert engine.runner.plans[0].counts.tolist() == [41, 1, 1, 1]
    assert [start.cached_tokens for start in engine.starts.values()] == [0, 40, 40, 40]
    engine.assert_as_if_alone()


@pytest.mark.parametrize(("prompt_from", "cached"), [(None, 12), (1, 0), (8, 4), (9, 8), (16, 12)])
def test_a_hit_stops_before_the_first_logits_needed(prompt_from, cached):
    engine = Harness(make_capacity())
    engine.run(make_request(0, range(16)))
    engine.run(make_request(1, range(16), scoring=Scoring(prompt_from=prompt_from)))
    assert engine.starts[1].cached_tokens == cached
    engine.assert_as_if_alone()


@pytest.mark.parametrize("windows", [(None,), (None, 9), (9,)])
def test_the_next_turn_hits_while_the_last_is_still_in_flight(windows):
    engine = Harness(make_capacity(windows, steps_ahead=2), depth=2)
    engine.add(make_request(0, [1] * 10, new=50))
    engine.step(21)
    engine.scheduler.abort(0)
    assert engine.runner.flight and len(engine.tokens[0]) == 20
    engine.run(make_request(1, [1] * 10 + engine.tokens[0] + [2]))
    assert engine.starts[1].cached_tokens == 28
    engine.assert_as_if_alone()


def test_only_sampling_steps_count_as_ahead_and_none_is_wasted():
    scheduler = Harness(make_capacity(pages=200, steps_ahead=2)).scheduler
    scheduler.add(make_request(0, [1] * 200, new=3))
    plans = list(iter(scheduler.plan, None))
    assert [plan.counts.tolist() for plan in plans] == [[64], [64], [64], [8], [1]]
    for plan in plans:
        result = Result(counts=plan.samples.astype(np.int32), tokens=np.ones((1, 1), np.int32))
        scheduler.commit(plan, result)
    assert [plan.starts.tolist() for plan in iter(scheduler.plan, None)] == [[201]]


def test_a_window_lets_a_sequence_outgrow_its_pool():
    engine = Harness(make_capacity((9,), pages=3, steps_ahead=2), depth=2)
    engine.run(make_request(0, range(40), new=60))
    assert (engine.finishes[0].reason, engine.finishes[0].preemptions) == ("length", 0)
    engine.assert_as_if_alone()


@pytest.mark.parametrize(
    ("budget", "widths"), [(99, [1, 8, 3, 8]), (15, [1, 5, 3, 5]), (7, [1, 2, 2, 2]), (2, [1] * 4)]
)
def test_widths_shrink_evenly(budget, widths):
    assert shrink_evenly(np.array([1, 8, 3, 8], np.int32), budget).tolist() == widths


def test_bounds_tighten_and_a_stop_cuts_the_rest_of_a_step():
    scheduler = Harness(make_capacity(max_width=4, steps_ahead=2, margin_tokens=2)).scheduler

    def accept(plan, *tokens):
        counts, row = np.array([len(tokens)], np.int32), np.array([tokens], np.int32)
        scheduler.commit(plan, Result(counts=counts, tokens=row, widths=np.array([9], np.int32)))

    scheduler.add(make_request(0, [1] * 5, new=8, stops=[7]))
    accept(scheduler.plan(), 2)
    first, second = scheduler.plan(), scheduler.plan()
    assert [(plan.starts[0], plan.counts[0]) for plan in (first, second)] == [(5, 4), (9, 4)]
    assert scheduler.load().used_tokens == 16
    accept(first, 3, 4, 5)
    third = scheduler.plan()
    assert (third.starts[0], third.counts[0]) == (12, 3)
    accept(second, 6, 7, 8, 9)
    accept(third, 10)
    outputs = scheduler.take_outputs()
    assert outputs.tokens.tolist() == [2, 3, 4, 5, 6, 7]
    (finish,) = outputs.finishes
    assert (finish.reason, finish.decode_steps, finish.drafted_tokens) == ("stop", 2, 6)
    assert scheduler.idle


@pytest.mark.parametrize("share", [True, False])
def test_shared_prefixes_are_reused_until_the_rows_change(share):
    capacity = make_capacity(pages=400, step_tokens=1024)
    engine = Harness(capacity, share_prefixes=share)
    engine.run(*[make_request(key, [1] * 600 + [key], new=4 + (key > 0)) for key in range(6)])
    _, first, second, third, last = (plan.prefixes for plan in engine.runner.plans)
    assert first is second is third
    assert [(prefix.end, len(prefix.members)) for prefix in first + last] == (
        [(600, 6), (600, 5)] if share else []
    )


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("fcfs", [5, 1, 2, 3, 4]),
        ("lpm", [5, 2, 3, 4, 1]),
        ("lof", [5, 4, 3, 2, 1]),
        ("dfs-weight", [5, 3, 4, 2, 1]),
    ],
)
def test_order_applies_within_a_priority(order, expected):
    engine = Harness(make_capacity(rows=1), order=order)
    engine.run(make_request(-1, [1] * 20), make_request(0, [2] * 8))
    prompts = {1: [3] * 9, 2: [1] * 21, 3: [2] * 8 + [3], 4: [2] * 8 + [4], 5: [4]}
    requests = [make_request(k, prompts[k], new=k, priority=int(k == 5)) for k in prompts]
    engine.add(*requests)
    if order == "dfs-weight":
        # With three waiting, the branch is still the heavier once one of them has run.
        engine.add(make_request(6, [2] * 8 + [6]), make_request(7, [2] * 8 + [7]))
    engine.run()
    assert [key for key in engine.starts if key in prompts] == expected


def test_random_order_shuffles():
    engine = Harness(make_capacity(rows=1), order="random")
    engine.run(*[make_request(key, [1], new=1) for key in range(20)])
    assert list(engine.starts) != sorted(engine.starts) == list(range(20))


@pytest.mark.parametrize("waiting", [300, 3000])
def test_lookups_for_each_admission_do_not_grow_with_the_queue(waiting):
    engine = Harness(make_capacity(rows=1), order="lpm")
    engine.add(*[make_request(k, [k % 50, k // 50, 0, 0, 0], new=1) for k in range(waiting)])
    with mock.patch.object(engine.cache.tree, "match", wraps=engine.cache.tree.match) as match:
        engine.step(50)
    assert waiting < match.call_count < 150 * len(engine.starts)


def test_the_options_admit_only_what_the_scheduler_can_do():
    with pytest.raises(LaunchError, match=f"choose from {', '.join(sorted(ORDERS))}$"):
        ServerArgs("model", schedule_policy="sjf")
    with pytest.raises(LaunchError, match="--schedule-conservativeness"):
        ServerArgs("model", schedule_conservativeness=float("nan"))
