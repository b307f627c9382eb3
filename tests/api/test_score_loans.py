"""Borrowed prompt scores, on the real scheduler with a model whose scores depend on the prefix."""

import itertools
import random
from collections import defaultdict

import numpy as np
import pytest
from msgspec import structs

from headrace.cache import PrefixCache
from headrace.core.capacity import Capacity, KVGroup
from headrace.core.messages import Submit
from headrace.core.options import ServerArgs
from headrace.core.plan import Result, Scores
from headrace.core.request import Request, Sampling, Scoring
from headrace.engine.api.score_loans import ScoreLoans
from headrace.engine.api.score_store import ScoreStore
from headrace.scheduler import Scheduler

QUESTION = list(range(100, 200))


def truth(request, weights):
    """At each position, a number that depends on the weights, the salt and the tokens so far."""
    weighted = request.tokens * np.arange(1, len(request.tokens) + 1)
    return (weighted.cumsum() + len(request.salt) + weights).astype(np.float32)


class World:
    """An API side and an engine, between which messages wait for the next `step`."""

    def __init__(self, order="fcfs", max_queued=None, **options):
        sizes = {"rows": 4, "context_tokens": 256, "step_tokens": 40, "mixed_step_tokens": 40}
        capacity = Capacity((KVGroup(1, 1, 1, 8),), (256,), 16, vocab_size=384, **sizes)
        self.scheduler = Scheduler(capacity, PrefixCache(capacity), order, max_queued)
        self.keys, self.commands, self.rows = itertools.count(), [], {}
        self.loans = ScoreLoans(
            ServerArgs("m", **options), self.commands.append, self.keys.__next__
        )
        self.requests, self.cached, self.finishes = {}, {}, {}
        self.scores, self.generated = defaultdict(list), defaultdict(int)
        self.computed = self.weights = 0

    def submit(self, tokens, start=1, new_tokens=1, top=0, **fields):
        request = Request(
            key=next(self.keys),
            tokens=np.array(tokens, np.int32),
            sampling=Sampling(max_new_tokens=new_tokens),
            scoring=Scoring(prompt_from=start, top=top),
            **fields,
        )
        self.requests[request.key] = request
        self.commands.append(Submit([self.loans.reduce(request)]))
        return request.key

    def step(self, aborting=()):
        while self.commands:
            command = self.commands.pop(0)
            for request in getattr(command, "requests", ()):
                self.scheduler.add(request)
            aborting = [*aborting, *getattr(command, "keys", ())]
        for key in aborting:
            self.scheduler.abort(key)
        if plan := self.scheduler.plan():
            self.scheduler.commit(plan, self.compute(plan))
        outputs = self.scheduler.take_outputs()
        for each in self.loans.splice(outputs) if outputs else ():
            self.receive(each)

    def compute(self, plan):
        self.rows |= {arrival.row: arrival for arrival in plan.arrivals}
        scored = {}
        for n in range(plan.decoding, len(plan.rows)):
            arrival, start = self.rows[plan.rows[n]], plan.starts[n]
            self.computed += plan.counts[n]
            low = max(arrival.score_from or 2**30, start + 1)
            if len(own := truth(arrival.request, self.weights)[low : start + plan.counts[n] + 1]):
                scored[n] = Scores(own, *[np.empty((len(own), 0), np.float32)] * 3)
        tokens = np.ones((len(plan.rows), 1), np.int32)
        return Result(counts=plan.samples.astype(np.int32), tokens=tokens, prompt_scores=scored)

    def receive(self, outputs):
        ending = [finish.key for finish in outputs.finishes]
        for key in (*outputs.prompt_scores, *outputs.keys.tolist(), *ending):
            assert key in self.requests and key not in self.finishes
        self.cached |= {start.key: start.cached_tokens for start in outputs.starts}
        for key, scores in outputs.prompt_scores.items():
            self.scores[key] += scores.logprobs.tolist()
        for key, count in zip(outputs.keys.tolist(), outputs.counts.tolist(), strict=True):
            self.generated[key] += count
            assert self.scores[key] in (self.wanted(key), []), "a token came amid the scores"
        self.finishes |= {finish.key: finish for finish in outputs.finishes}

    def wanted(self, key):
        request = self.requests[key]
        return truth(request, self.weights)[request.scoring.prompt_from :].tolist()

    def finish(self):
        """Every request ends once, with all of its scores or, if it was cut, their beginning."""
        while self.commands or not self.scheduler.idle:
            self.step()
        assert self.finishes.keys() == self.requests.keys()
        for key, finish in self.finishes.items():
            whole = finish.reason == "length"
            assert self.scores[key] == self.wanted(key)[: None if whole else len(self.scores[key])]
            assert not whole or self.generated[key] == self.requests[key].sampling.max_new_tokens
        assert not (self.loans._loans or self.loans._writers or self.loans._ahead)


@pytest.mark.parametrize("steps_between", [0, 1, 10])
def test_four_answers_compute_their_question_once(steps_between):
    world = World()
    for answer in range(4):
        world.submit([*QUESTION, answer, answer])
        for _ in range(steps_between):
            world.step()
    world.finish()
    assert [*world.cached.values()] == [0, 96, 96, 96] and world.computed == 102 + 3 * 6


@pytest.mark.parametrize("other", [{"salt": b"x"}, {"top": 2}, {"priority": 1}])
def test_scores_of_another_kind_are_not_lent(other):
    world = World()
    world.submit(QUESTION)
    key = world.submit(QUESTION, **other)
    world.finish()
    assert world.cached[key] == 0


def test_a_cleared_store_lends_nothing():
    world = World()
    world.submit(QUESTION)
    world.finish()
    world.loans.clear()
    key = world.submit(QUESTION)
    world.finish()
    assert world.cached[key] == 0


def test_requests_that_wait_during_an_update_get_no_scores_of_the_old_weights():
    world = World()
    earlier = world.submit(QUESTION)
    world.finish()
    del world.requests[earlier], world.finishes[earlier]
    for length, start in (100, 1), (100, 1), (50, 20), (100, 70):
        world.submit([*QUESTION[:length], 7], start)
    assert len(world.loans._loans) == 4
    world.weights = 1
    assert world.scheduler.flush_cache()
    world.loans.clear()
    world.finish()


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_a_borrower_outlives_its_lender(steps):
    world = World()
    lender, borrower = world.submit([*QUESTION, 1]), world.submit([*QUESTION, 2], new_tokens=3)
    for _ in range(steps):
        world.step()
    world.step(aborting=[lender])
    world.finish()
    assert [world.finishes[key].reason for key in (lender, borrower)] == ["abort", "length"]


def test_a_borrower_fails_if_nobody_can_score_for_it():
    world = World()
    lender, borrower = world.submit([*QUESTION, 1]), world.submit([*QUESTION, 2], new_tokens=50)
    world.step(aborting=[lender])
    stand_in = world.commands[0].requests[0]
    world.commands[0] = Submit([structs.replace(stand_in, sampling=Sampling(max_new_tokens=999))])
    world.finish()
    assert world.finishes[borrower].status == 400 and world.generated[borrower] < 50


@pytest.mark.parametrize("seed", range(40))
def test_any_traffic_gets_the_scores_that_it_would_get_alone(seed):
    chance = random.Random(seed)
    world = World(chance.choice(["fcfs", "lof", "random"]), chance.choice([None, 3]))
    for _ in range(30):
        tokens = QUESTION[: chance.randint(2, 100)] + [chance.randint(1, 2)] * chance.randint(0, 40)
        start = chance.choice([1, 1, 20, chance.randrange(1, len(tokens))])
        world.submit(tokens, min(start, len(tokens) - 1), chance.randint(0, 4))
        if chance.random() < 0.1:
            world.loans.clear()
        while chance.random() < 0.5:
            world.step(aborting=[key for key in range(next(world.keys)) if chance.random() < 0.1])
    world.finish()


def test_the_store_keeps_to_its_budget_and_to_what_is_used():
    store = ScoreStore(16, budget_bytes=10_000)

    def known(first):
        tokens = np.array([first, *QUESTION], np.int32)
        request = Request(key=0, tokens=tokens, sampling=None, scoring=Scoring())
        return bool(store.divide(request, 1)[0])

    assert not known(0)
    assert all(not known(first) and known(0) for first in range(1, 20))
    assert not known(1) and len(store._by_key) <= 3 * 6
