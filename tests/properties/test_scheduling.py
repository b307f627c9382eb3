"""The scheduler and the cache under any order of events, with the pages audited at each step."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.cache import EVICTIONS, PrefixCache
from headrace.scheduler import ORDERS
from tests.cache.test_prefix_cache import PAGE, compute, text
from tests.scheduler.harness import Harness
from tests.stub_runner import STATE, make_capacity, make_request

# Runs of two tokens, so that prompts often share a beginning.
runs = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 3)), min_size=1, max_size=3)
salts = st.sampled_from([b"", b"other"])


@given(st.lists(st.tuples(runs, salts), min_size=1, max_size=8), st.sampled_from([9, 20, 72]))
def test_a_hit_is_the_longest_prefix_that_was_served_unless_pages_ran_out(prompts, pages):
    cache, served = PrefixCache(make_capacity((None,), pages, page_size=PAGE)), set()
    for each, salt in prompts:
        tokens = text(*each)
        prefixes = [(salt, tokens[:end].tobytes()) for end in range(PAGE, len(tokens) + 1, PAGE)]
        known, hit = sum(prefix in served for prefix in prefixes), cache.lookup(tokens, salt).length
        assert hit == known if len(served) <= pages else hit <= known
        compute(cache, 0, tokens, salt)
        cache.release(0)
        cache.audit()
        served.update(prefixes)
        assert cache.lookup(tokens, salt).length == len(prefixes)


@st.composite
def engines(draw, windows):
    page_size, depth = draw(st.sampled_from([1, 4, 16])), draw(st.integers(1, 3))
    pools = [st.integers(2, 8) if w == STATE else st.integers(3, 160 // page_size) for w in windows]
    width, margin = draw(st.sampled_from([(1, 0), (4, 0), (5, 3)]))
    capacity = make_capacity(
        windows,
        pages=[
            draw(pool) + (0 if w == STATE else 16 // page_size)
            for pool, w in zip(pools, windows, strict=True)
        ],
        page_size=page_size,
        rows=draw(st.integers(1, 4)),
        context_tokens=128,
        step_tokens=draw(st.sampled_from([128, 7, 33])),
        mixed_step_tokens=draw(st.sampled_from([16, 64])),
        max_width=width,
        max_nodes=20,
        margin_tokens=margin,
        steps_ahead=depth,
    )
    eviction, order = (draw(st.sampled_from(list(each))) for each in (EVICTIONS, ORDERS))
    conservativeness = draw(st.sampled_from([0.0, 1.0]))
    return Harness(
        capacity, depth, eviction=eviction, order=order, conservativeness=conservativeness
    )


arrivals = st.fixed_dictionaries(
    {
        "tokens": runs.map(lambda each: [token for token, n in each for _ in range(8 * n - 1)]),
        "new": st.integers(0, 30),
        "priority": st.integers(0, 1),
        "salt": salts,
    }
)
events = st.tuples(arrivals, st.integers(0, 6), st.none() | st.integers(0, 7), st.booleans())


@pytest.mark.parametrize("windows", [(None,), (None, 9), (None, STATE)], ids=str)
@given(data=st.data())
def test_every_request_ends_as_if_alone_and_gives_its_pages_back(windows, data):
    engine, aborted = data.draw(engines(windows)), set()
    script = data.draw(st.lists(events, min_size=1, max_size=8))
    for key, (fields, steps, victim, flush) in enumerate(script):
        engine.add(make_request(key, **fields))
        if steps:
            engine.step(steps)
        if victim in engine.requests:
            engine.scheduler.abort(victim)
            aborted.add(victim)
        if flush:
            engine.scheduler.flush_cache()
    engine.run()
    engine.assert_as_if_alone()
    for key, finish in engine.finishes.items():
        request = engine.requests[key]
        fits = len(request.tokens) + request.sampling.max_new_tokens <= engine.cache.pool_tokens
        assert finish.status == (200 if fits else 400)
        assert finish.reason != "abort" or key in aborted
    assert engine.scheduler.flush_cache()
    assert all(pool.free == pool.size for pool in engine.cache.pools)
