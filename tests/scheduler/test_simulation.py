"""Seeded random traffic on tiny pools: no mix of features may change what a request generates."""

import random

import pytest

from headrace.cache import EVICTIONS, prefix_cache, sharing
from headrace.core.errors import RequestError
from headrace.core.request import Scoring
from headrace.scheduler import ORDERS
from tests.pairs import all_pairs
from tests.scheduler.harness import Harness, Turnstile
from tests.stub_runner import STATE, make_capacity, make_request

WINDOWS = {
    "full": (None,),
    "hybrid": (None, 20),
    "windows": (9, 40),
    "mixed": (33, None, None),
    "recurrent": (None, STATE),
    "no full group": (STATE, 20),
}
PAGE_SIZES, DEPTHS = [1, 16, 64], [1, 2, 3]
REQUESTS = 30


@pytest.fixture(autouse=True)
def share_short_prefixes(monkeypatch):
    monkeypatch.setattr(sharing, "MIN_SAVED_KEYS", 16)
    monkeypatch.setattr(sharing, "MIN_PREFIX_TOKENS", 8)
    monkeypatch.setattr(prefix_cache, "MIN_PREFIX_TOKENS", 8)


def random_pages(rng, window, page_size):
    if window == STATE:
        return rng.choice([2, 5, 12, 60])
    tokens = rng.choice([200, 400] if window is None else [window + 8, 120, 400])
    return -(-tokens // page_size) + 2


def random_engine(rng, page_size, depth, windows, gates):
    width, margin = rng.choice([(1, 0), (1, 0), (4, 0), (5, 3)])
    capacity = make_capacity(
        windows,
        pages=[random_pages(rng, window, page_size) for window in windows],
        page_size=page_size,
        rows=rng.choice([3, 8]),
        context_tokens=256,
        step_tokens=rng.choice([7, 48, 256, 256]),
        mixed_step_tokens=rng.choice([16, 64]),
        light_step_tokens=rng.choice([0, 8]),
        max_width=width,
        max_nodes=rng.choice([0, 20]),
        max_drafts=rng.choice([None, 5]) if STATE in windows else None,
        margin_tokens=margin,
        steps_ahead=rng.randint(1, depth),
    )
    return Harness(
        capacity,
        depth,
        seed=rng.random(),
        reuse=rng.random() < 0.9,
        eviction=rng.choice(list(EVICTIONS)),
        order=rng.choice(list(ORDERS)),
        conservativeness=rng.choice([0.0, 0.0, 1.0]),
        max_queued=rng.choice([None, 12]),
        gates=gates,
    )


def random_request(rng, key, engine):
    """A fresh prompt, or part or all of an earlier conversation and perhaps something more."""
    tokens = []
    if engine.requests and rng.random() < 0.8:
        earlier = rng.choice(list(engine.requests)[-6:])
        tokens = engine.requests[earlier].tokens.tolist() + engine.tokens[earlier]
        tokens = tokens[: rng.choice([rng.randint(1, 150), 64, 128, 150])]
    if not tokens or rng.random() < 0.7:
        tokens += rng.choices(range(3), k=rng.choice([1, 15, 16, 17, 70]))
    scorings = [None, None, Scoring(), Scoring(prompt_from=rng.randint(1, len(tokens)))]
    return make_request(
        key,
        tokens,
        new=rng.choice([0, 1, 2, 10, 30, 45]),
        stops=rng.sample(range(50), rng.choice([0, 1, 4])),
        seed=rng.randrange(2),
        scoring=rng.choice(scorings),
        priority=rng.choice([0, 0, 0, 1, -1]),
        salt=rng.choice([b"", b"", b"", b"other"]),
    )


def simulate(seed, page_size, depth, windows):
    rng = random.Random(f"{seed} {page_size} {depth} {windows}")
    gates = [Turnstile(), Turnstile()]
    engine = random_engine(rng, page_size, depth, windows, gates)
    aborted, refused, updates = set(), set(), random.Random(f"{seed} {page_size} {depth}")
    while len(engine.requests) < REQUESTS:
        for _ in range(rng.choice([0, 1, 1, 4])):
            key, fate = len(engine.requests), rng.random()
            request = random_request(rng, key, engine)
            if fate < 0.15:
                rng.choice(gates).closed.add(key)
            elif fate < 0.18:
                rng.choice(gates).refusals[key] = RequestError("no", status=422)
                refused.add(key)
            elif fate < 0.3 and request.sampling.max_new_tokens:
                engine.runner.poisoned[key] = rng.randrange(len(request.tokens) + 5)
            engine.add(request)
        if engine.requests and rng.random() < 0.15:
            aborted.add(key := rng.choice(list(engine.requests)[-8:]))
            engine.scheduler.abort(key)
        if rng.random() < 0.2:
            rng.choice(gates).closed.clear()
        if updates.random() < 0.06:
            engine.update(retract=updates.random() < 0.3)
        engine.step(rng.choice([1, 1, 3, 10]), collect=rng.random() < 0.8)
    for gate in gates:
        gate.closed.clear()
    engine.run()

    engine.assert_as_if_alone()
    for key, finish in engine.finishes.items():
        request = engine.requests[key]
        length = len(request.tokens) + request.sampling.max_new_tokens
        assert (finish.status == 400) == (length > engine.cache.pool_tokens)
        assert finish.status != 500 or key in engine.runner.poisoned
        assert finish.status != 422 or key in refused
        assert finish.reason != "abort" or key in aborted
    for gate in gates:
        assert sorted(gate.released) == sorted(gate.asked)
    assert engine.scheduler.flush_cache()
    engine.scheduler.audit()
    assert all(pool.free == pool.size for pool in engine.cache.pools)
    return engine


@pytest.mark.parametrize("case", all_pairs([PAGE_SIZES, DEPTHS, list(WINDOWS)]), ids=str)
def test_every_output_equals_a_solo_run(case):
    page_size, depth, windows = case
    for seed in range(2):
        simulate(seed, page_size, depth, WINDOWS[windows])


@pytest.mark.slow
@pytest.mark.parametrize("windows", WINDOWS)
@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("page_size", PAGE_SIZES)
def test_in_every_combination_and_with_more_seeds(page_size, depth, windows):
    for seed in range(4):
        simulate(seed, page_size, depth, WINDOWS[windows])


@pytest.mark.parametrize("windows", ["hybrid", "recurrent"])
def test_the_simulation_reaches_every_feature(windows):
    engines = [simulate(seed, 4, 2, WINDOWS[windows]) for seed in range(8)]
    finishes = [finish for engine in engines for finish in engine.finishes.values()]
    plans = [plan for engine in engines for plan in engine.runner.plans]
    assert {finish.reason for finish in finishes} == {"stop", "length", "abort", "error"}
    assert {finish.status for finish in finishes} == {200, 400, 422, 500, 503}
    assert any(finish.preemptions for finish in finishes)
    assert any(finish.drafted_tokens for finish in finishes)
    assert any(start.cached_tokens for engine in engines for start in engine.starts.values())
    assert any(engine.before_update for engine in engines)
    assert any(plan.prefixes for plan in plans)
    assert any(0 < plan.decoding < len(plan.rows) for plan in plans)


@pytest.mark.parametrize("page_size", [1, 16])
def test_nested_prefixes_agree_with_the_tables_as_rows_come_and_go(page_size):
    rng = random.Random(page_size)
    sizes = {"page_size": page_size, "rows": 12, "steps_ahead": 2, "mixed_step_tokens": 64}
    engine = Harness(make_capacity((20, None), pages=600 // page_size, **sizes), depth=2)
    for key in range(60):
        tokens = [token for _ in range(3) for token in [rng.randrange(2)] * 32]
        scoring = rng.choice([None, None, None, Scoring(prompt_from=40)])
        engine.add(make_request(key, tokens, new=rng.randint(5, 30), seed=key, scoring=scoring))
    engine.run()
    assert any(prefix.start for plan in engine.runner.plans for prefix in plan.prefixes)
    engine.assert_as_if_alone()
