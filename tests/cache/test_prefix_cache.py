"""The cache alone, driven as the scheduler drives it."""

import numpy as np
import pytest

from headrace.cache import EVICTIONS, PrefixCache
from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from tests.stub_runner import make_capacity

PAGE = 4


def text(*runs):
    """Each run is (token, pages)."""
    return np.concatenate([np.full(pages * PAGE, token, np.int32) for token, pages in runs])


def make_cache(windows=(None,), pages=16, **options):
    return PrefixCache(make_capacity(windows, pages, page_size=PAGE), **options)


def compute(cache, row, tokens, salt=b"", priority=0, reusable=None, verify=True):
    """Prefill a row, a page at a time."""
    hit = cache.lookup(tokens[:reusable], salt)
    cache.acquire(row, hit, salt, priority)
    for length in range(hit.length + 1, len(tokens) // PAGE + 1):
        cache.extend(np.array([row]), np.array([length], np.int32))
        cache.publish(row, tokens[: length * PAGE])
        cache.slide(np.array([row]), np.array([length * PAGE], np.int32))
        cache.audit()
    if verify:
        cache.verify(row)


def serve(cache, tokens, **options):
    compute(cache, 7, tokens, **options)
    cache.release(7)
    cache.audit()


def cached(cache, tokens, salt=b""):
    return cache.lookup(tokens, salt).length


def test_a_hit_is_whole_pages_under_the_same_salt():
    cache, tokens = make_cache(), text((1, 2), (2, 2))
    serve(cache, tokens, salt=b"a")
    changed = tokens.copy()
    changed[3 * PAGE - 1] = 9
    assert cached(cache, tokens, b"a") == 4
    assert cached(cache, tokens[:-1], b"a") == 3
    assert cached(cache, changed, b"a") == 2
    assert cached(cache, tokens, b"b") == cached(cache, tokens) == 0


def test_without_reuse_pages_are_only_allocated_and_the_same_ones_come_back():
    cache = make_cache(reuse=False)
    serve(cache, text((1, 3)))
    compute(cache, 0, text((1, 3)))
    assert cached(cache, text((1, 3))) == 0
    assert cache.tables.held(0, 0).tolist() == [0, 1, 2]


def test_eviction_takes_only_what_is_needed_from_the_end_of_a_leaf():
    cache = make_cache(pages=8)
    serve(cache, text((1, 6)))
    serve(cache, text((2, 4)))
    assert cached(cache, text((1, 6))) == 4


def test_held_pages_are_never_evicted():
    cache = make_cache(pages=8)
    serve(cache, text((1, 6)))
    compute(cache, 0, text((1, 3)))
    assert cache.available == 5
    serve(cache, text((2, 5)))
    assert cached(cache, text((1, 6))) == 3


@pytest.mark.parametrize(
    ("eviction", "order"),
    [("lru", "abcd"), ("lfu", "cdba"), ("slru", "cdab"), ("priority", "bdac")],
)
def test_each_policy_evicts_in_its_own_order(eviction, order):
    cache = make_cache(pages=4, eviction=eviction)
    prompts = {name: text((ord(name), 1)) for name in "abcd"}
    for name in "aaabbcd":
        serve(cache, prompts[name], priority={"a": 1, "c": 2}.get(name, 0))
    for row, name in enumerate(order):
        assert cached(cache, prompts[name]) == 1
        compute(cache, row, text((row, 1)))
        assert cached(cache, prompts[name]) == 0


def test_an_unknown_policy_is_refused_with_the_choices():
    with pytest.raises(LaunchError, match=f"choose from {', '.join(sorted(EVICTIONS))}$"):
        ServerArgs("model", radix_eviction_policy="fifo")


def test_recomputed_pages_replace_an_idle_copy():
    cache, tokens = make_cache(), text((1, 5))
    serve(cache, tokens)
    compute(cache, 0, tokens, reusable=0)
    assert (cache.pools[0].held, cache.pools[0].cached) == (5, 0)


def test_recomputed_pages_leave_a_copy_in_use_alone():
    cache, tokens = make_cache(), text((1, 5))
    compute(cache, 0, tokens)
    theirs = cache.tables.held(0, 0).tolist()
    serve(cache, tokens, reusable=0)
    assert cache.lookup(tokens, b"").pages[0].tolist() == theirs
    assert (cache.pools[0].held, cache.pools[0].cached) == (5, 0)


def test_pages_behind_a_window_are_cached_and_still_give_hits():
    cache, tokens = make_cache((None, 9)), text((1, 10))
    compute(cache, 0, tokens)
    assert [(pool.held, pool.cached) for pool in cache.pools] == [(10, 0), (2, 8)]
    hit = cache.lookup(tokens[: 5 * PAGE], b"")
    assert [len(pages) for pages in hit.pages] == [5, 2]


def test_a_hit_shortens_to_where_the_window_has_its_pages():
    cache = make_cache((None, 9), pages=(32, 8))
    serve(cache, text((1, 3)))
    serve(cache, text((1, 3), (2, 12)))
    assert cached(cache, text((1, 3), (2, 12))) == 15
    assert cached(cache, text((1, 3), (2, 6))) == 3


def test_a_row_that_missed_refills_the_window_for_the_next():
    cache = make_cache((None, 9), pages=(64, 12))
    compute(cache, 0, text((1, 8), (2, 20)))
    assert cached(cache, text((1, 8))) == 0
    serve(cache, text((1, 8), (3, 1)))
    assert cached(cache, text((1, 8))) == 8


def test_a_tree_of_windows_alone_forgets_nodes_without_pages():
    cache = make_cache((9,), pages=6)
    for token in range(40):
        serve(cache, text((token, 5)))
    assert len(cache.tree.root.subtree()) <= 1 + 6
    assert cached(cache, text((39, 5))) == 5


def test_discarding_removes_unverified_pages_and_names_their_readers():
    cache = make_cache()
    compute(cache, 0, text((1, 2)))
    compute(cache, 1, text((1, 2), (2, 2)), verify=False)
    compute(cache, 2, text((1, 2), (2, 2), (3, 1)), verify=False)
    assert cache.discard(1) is False
    assert cache.orphans() == [1, 2]
    assert cached(cache, text((1, 2), (2, 2), (3, 1))) == 2
    for row in range(3):
        cache.release(row)
        cache.audit()
    assert (cache.pools[0].held, cache.pools[0].cached) == (0, 2)


def test_the_audit_notices_a_lost_page():
    cache = make_cache()
    cache.pools[0].take(1)
    with pytest.raises(AssertionError, match="holders"):
        cache.audit()


def prefixes_of(*prompts, recomputing=()):
    cache = make_cache(pages=2000)
    for row, runs in enumerate(prompts):
        tokens = text(*runs, (100 + row, 1))
        hit = cache.lookup(tokens[: 0 if row in recomputing else None], b"")
        cache.acquire(row, hit, b"")
        cache.extend(np.array([row]), np.array([len(tokens) // PAGE], np.int32))
        cache.publish(row, tokens)
    found = cache.shared_prefixes(np.arange(len(prompts)))
    return [(prefix.start, prefix.end, prefix.members.tolist()) for prefix in found]


def test_shared_prefixes_nest():
    long, short = [(1, 75), (2, 175)], [(1, 75)]
    assert prefixes_of(long, short, long, short, long, short, long, short) == [
        (0, 300, list(range(8))),
        (300, 1000, [0, 2, 4, 6]),
    ]


def test_a_prefix_that_saves_little_is_absorbed_by_its_descendants():
    long, short = [(1, 50), (2, 200)], [(1, 50)]
    assert prefixes_of(long, long, short, long, long) == [(0, 1000, [0, 1, 3, 4])]
    assert prefixes_of(long, long, short) == []


def test_a_row_with_its_own_copy_is_no_member():
    assert prefixes_of(*[[(1, 250)]] * 5, recomputing=[2]) == [(0, 1000, [0, 1, 3, 4])]
