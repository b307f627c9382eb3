"""The scheduler's random traffic over a host tier whose copies run as late as a device's might."""

import mmap
import random
from collections import deque
from functools import partial

import numpy as np
import pytest

from headrace.core.copies import Fence, Lane
from headrace.core.request import Scoring
from headrace.engine.loop import Loop
from headrace.scheduler import Scheduler
from headrace.tiers.frames import Frames
from headrace.tiers.host import HostTier
from headrace.tiers.memory import HostMemory, Layout, Piece
from headrace.tiers.traffic import Traffic
from tests.scheduler import test_simulation
from tests.scheduler.harness import Harness
from tests.stub_runner import make_capacity, make_request

POLICIES = ["write_through", "write_through_selective", "write_back"]


class Tiered(Harness):
    """At each step, a lane's next copy runs with the chance `haste`, unless a fence forces it."""

    def __init__(self, capacity, depth=1, *, policy, ratio=4, haste=0.3, **options):
        seed, eviction = options.pop("seed", 0), options.pop("eviction", "lru")
        options.pop("reuse", None)
        super().__init__(capacity, depth, seed, eviction=eviction)
        self.haste, self._random = haste, random.Random(seed)
        widths = [1 if group.state_size else capacity.page_size for group in capacity.groups]
        layout = Layout([[Piece(0, 0, (1, 1, 1, 8 * width)) for width in widths]])
        counts = [max(int(ratio * pages), 1) for pages in capacity.pages]
        self.memory = HostMemory(layout, counts, mmap.mmap(-1, layout.size_bytes(counts)))
        self.frames = Frames(self.memory)
        traffic = Traffic(self.frames, capacity.pages, self._order)
        tier = HostTier(self.cache, self.frames, traffic, b"", policy)
        self.scheduler = Scheduler(capacity, self.cache, tier=tier, **options)
        self.loop = Loop(self.scheduler, self, depth, {})
        self.lanes, self.fences = [deque(), deque()], 0
        self._ordered, self._fenced, self._needs, self._steps_run = [0, 0], [0, 0], deque(), 0

    def launch(self, plan):
        self._needs.append((self.runner.launch(plan), self._fenced.copy()))
        return self

    def wait(self):
        step, fenced = self._needs.popleft()
        for lane in Lane:
            self._run_copies(lane, fenced[lane])
        self._steps_run += 1
        return step.wait()

    def step(self, count=1, collect=True):
        for _ in range(count):
            for lane, copies in enumerate(self.lanes):
                while (
                    copies
                    and copies[0][1] <= self._steps_run
                    and self._random.random() < self.haste
                ):
                    self._run_copies(lane, copies[0][0].serial)
            busy = super().step(1, collect)
        self.frames.audit()
        return busy or not self.scheduler.idle

    def _order(self, order):
        if isinstance(order, Fence):
            self._fenced[order.lane] = self._ordered[order.lane]
            self.fences += 1
        else:
            self._ordered[order.lane] = order.serial
            self.lanes[order.lane].append((order, len(self.runner.plans), self._fenced.copy()))

    def _run_copies(self, lane, serial):
        while self.lanes[lane] and self.lanes[lane][0][0].serial <= serial:
            copy, after_steps, fenced = self.lanes[lane].popleft()
            assert after_steps <= self._steps_run
            self._run_copies(1 - lane, fenced[1 - lane])
            offset, nbytes, _ = self.memory.share_of(0)[copy.group]
            host = self.memory.cells[offset:][:nbytes].view(np.int64)
            host = host.reshape(self.memory.frames[copy.group], -1)
            device = self.runner._kv[copy.group].reshape(-1, host.shape[1])
            if lane == Lane.SAVE:
                host[copy.frames] = device[copy.pages]
            else:
                device[copy.pages] = host[copy.frames]
            self.memory.progress[0, lane] = copy.serial

    def settle(self):
        for lane in Lane:
            self._run_copies(lane, self._ordered[lane])


@pytest.mark.parametrize("windows", test_simulation.WINDOWS)
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    "sizes", [[(4, 2, 2)], pytest.param([(16, 3, 0.5), (1, 1, 4)] * 2, marks=pytest.mark.slow)]
)
def test_every_output_equals_a_solo_run(monkeypatch, policy, windows, sizes):
    for seed, (page_size, depth, ratio) in enumerate(sizes):
        monkeypatch.setattr(test_simulation, "Harness", partial(Tiered, policy=policy, ratio=ratio))
        engine = test_simulation.simulate(seed, page_size, depth, test_simulation.WINDOWS[windows])
        engine.settle()
        assert engine.frames.room() == engine.memory.frames, "a frame is still pinned"


def evicting(engine, first_key):
    for key in range(first_key, first_key + 3):
        engine.run(make_request(key, [key % 50] * 100))


@pytest.mark.parametrize("windows", test_simulation.WINDOWS)
@pytest.mark.parametrize(("policy", "uses"), [*zip(POLICIES, [1, 2, 1], strict=True)])
def test_an_evicted_prefix_comes_back_once_the_policy_has_saved_it(policy, uses, windows):
    kinds = test_simulation.WINDOWS[windows]
    capacity = make_capacity(kinds, pages=[6 if kind == "state" else 40 for kind in kinds])
    prompt = list(range(45))
    for count in range(uses + 1):
        engine = Tiered(capacity, 2, policy=policy, ratio=8, haste=0.9)
        for key in range(count):
            engine.run(make_request(key, prompt))
        evicting(engine, 10)
        engine.run(make_request(9, prompt))
        start = engine.starts[9]
        assert start.cached_tokens == (44 if count == uses else 0)
        assert bool(start.host_tokens) == (count == uses)
        engine.assert_as_if_alone()


def test_rows_go_on_decoding_while_a_prefix_loads_and_an_abort_spoils_nothing():
    engine = Tiered(make_capacity(pages=40, steps_ahead=2), 2, policy="write_through", haste=1)
    engine.run(make_request(0, list(range(45))))
    evicting(engine, 10)
    engine.add(make_request(1, [7], new=60))
    engine.step(3)
    engine.haste, fences, before = 0, engine.fences, len(engine.tokens[1])
    engine.add(make_request(2, list(range(45))))
    engine.step(10)
    assert engine.lanes[Lane.LOAD] and 2 not in engine.starts
    assert (len(engine.tokens[1]), engine.fences) == (before + 10, fences)

    # The load is still to come when the next request takes its pages.
    engine.scheduler.abort(2)
    engine.haste = 0.01
    engine.run(make_request(3, [9] * 150))
    engine.assert_as_if_alone()


def test_pages_that_no_sample_has_checked_are_not_saved():
    """The second request computes the same tokens beside the first, whose pages the tree keeps."""
    capacity = make_capacity(pages=40, step_tokens=128)
    engine, prompt = Tiered(capacity, policy="write_through", haste=1), list(range(45))
    engine.runner.poisoned[0] = 3
    engine.add(make_request(0, prompt), make_request(1, prompt, scoring=Scoring(prompt_from=1)))
    plan = engine.scheduler.plan()
    result = engine.launch(plan).wait()
    assert list(result.failures) == [0]
    result.failures.clear()
    engine.scheduler.abort(0)  # so that its failure removes nothing
    engine.scheduler.commit(plan, result)
    engine.run()
    evicting(engine, 10)
    engine.run(make_request(2, prompt))
    assert engine.finishes[2].reason == "length"
    engine.assert_as_if_alone(1, 2)


def test_a_flush_empties_host_memory_too():
    engine = Tiered(make_capacity(pages=40), policy="write_back")
    engine.run(make_request(0, list(range(45))), make_request(1, [3] * 45))
    evicting(engine, 10)
    assert engine.scheduler.flush_cache()
    engine.run(make_request(2, list(range(45))), make_request(3, [12] * 100))
    assert engine.starts[2].cached_tokens == engine.starts[3].cached_tokens == 0
