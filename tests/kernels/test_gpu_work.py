"""The work list of GPU attention, read as the kernels read it. No kernel runs here."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest

pytest.importorskip("triton")

from headrace.core.plan import SharedPrefix
from headrace.kernels.gpu import work as fields
from headrace.kernels.gpu.work import Divider
from headrace.kernels.operands import Heads, Layout

LONGEST = 131_072
OPEN_END = 2**30


def ints(values):
    return np.array(values, np.int32)


def divider_for(query_heads, kv_heads, window=None, exact=False, multiprocessors=132):
    group = query_heads // kv_heads
    wide, narrow = (64, 64) if exact else (128, max(group, 16))
    heads = Heads(query_heads, kv_heads, 128, window)
    return Divider(heads, multiprocessors, wide // group, narrow // group, 64, exact)


def step(counts, computed, prefixes=(), padding=0):
    counts = ints(counts)
    rows = np.arange(len(counts), dtype=np.int32)[::-1].copy()
    return Layout(rows, counts, counts + ints(computed), int(counts.sum()) + padding, prefixes)


def test_a_step_of_padding_alone_has_no_items():
    assert divider_for(32, 8).divide(step([], [], padding=64))[:2].tolist() == [0, 0]


def random_step(random):
    """Decoding rows under nested prefixes, then prompt chunks."""
    decoding = random.choice([0, 1, 3, 9, 40, 150])
    widths = random.integers(1, random.choice([1, 1, 4, 32]) + 1, decoding)
    chunks = random.integers(1, random.choice([4, 40, 600]), random.integers(not decoding, 4))
    counts = np.concatenate([widths, chunks])
    computed = random.integers(0, random.choice([1, 200, 5000, LONGEST]), len(counts))
    prefixes = []

    def share(members, start):
        for group in np.array_split(random.permutation(members), random.integers(1, 4)):
            if len(group) > 1 and random.random() < 0.5:
                length = random.integers(128, random.choice([200, 9000]))
                prefixes.append(SharedPrefix(start, start + length, ints(sorted(group))))
                computed[group] += length
                share(group, start + length)

    share(np.arange(decoding), 0)
    return step(counts, computed, tuple(prefixes), random.choice([0, 0, 7]))


def check(divider, layout):
    """Assert every promise of the list, and return its wide and its narrow items."""
    work = divider.divide(layout)
    assert work.dtype == np.int32
    assert len(work) <= divider.size_limit(len(layout.rows), layout.padded_tokens)
    members_start = work[fields.MEMBERS_START]
    items = work[fields.HEADER : members_start].reshape(-1, fields.FIELDS).tolist()
    wide, narrow = items[: work[fields.WIDE_COUNT]], items[work[fields.WIDE_COUNT] :]
    assert len(narrow) == work[fields.NARROW_COUNT]
    assert divider.has_wide(layout.padded_tokens) or not wide
    members = work[members_start:].reshape(-1, 2).tolist()
    owners = np.arange(len(layout.rows)).repeat(layout.counts).tolist()
    index_of = {row: index for index, row in enumerate(layout.rows.tolist())}
    shared = [(p.start, p.end, set(p.members.tolist())) for p in layout.prefixes]

    served = defaultdict(list)  # by token: (low, high, the part written or None)
    for first, count, row, low, high, part, *_ in wide:
        assert 1 <= count <= divider.wide_tokens
        if part < 0:
            for token in range(first, first + count):
                assert owners[token] == index_of[row]
                served[token].append((low, OPEN_END, None))
            continue
        readers = {index_of[row]}
        for token, first_part in members[first : first + count]:
            readers.add(owners[token])
            served[token].append((low, high, first_part + part))
        assert len(readers) == 1 or any(
            start <= low and high <= end and readers <= rows for start, end, rows in shared
        ), "a row reads pages that are not its own"

    merged = {}  # by token: the parts that its last narrow item adds up
    arrivals = defaultdict(list)  # by counter
    for first, count, row, low, high, part, first_part, parts, splits in narrow:
        assert 1 <= count <= divider.narrow_tokens
        if parts:
            arrivals[first_part].append(splits)
        for nth, token in enumerate(range(first, first + count)):
            assert owners[token] == index_of[row]
            own = first_part + nth * parts
            served[token].append((low, high, own + part if parts else None))
            if parts:
                merged[token] = list(range(own, own + parts))
    assert all(set(expected) == {len(expected)} for expected in arrivals.values())

    assert sorted(served) == list(range(len(owners)))
    for token, ranges in served.items():
        lows, highs, parts = zip(*sorted(ranges), strict=True)
        edges = [*lows, OPEN_END]
        assert edges == [0, *highs], "keys are skipped or read twice"
        assert all(low < high for low, high in pairwise(edges))
        assert list(parts) == merged.get(token, [None])
    written = [part for parts in merged.values() for part in parts]
    assert len(set(written)) == len(written)
    assert all(0 <= part < divider.part_limit(layout.padded_tokens) for part in written)
    return wide, narrow


@pytest.mark.parametrize("window", [None, 24, 4096])
@pytest.mark.parametrize("heads", [(32, 8), (9, 3), (12, 12), (28, 4), (32, 1)], ids=str)
def test_every_key_of_every_token_is_read_once(heads, window):
    random = np.random.default_rng([*heads, window or 0])
    dividers = [divider_for(*heads, window, multiprocessors=count) for count in (4, 132)]
    for turn in range(30 if window else 80):
        check(dividers[turn % 2], random_step(random))


def test_exact_work_is_never_split():
    random, divider = np.random.default_rng(0), divider_for(32, 8, exact=True)
    for _ in range(30):
        wide, narrow = check(divider, random_step(random))
        assert not wide and not any(item[fields.PARTS] for item in narrow)


def under_one_prefix(rows, width, length):
    prefix = SharedPrefix(0, length, np.arange(rows, dtype=np.int32))
    return step([width] * rows, [length + 5] * rows, (prefix,))


EXTREMES = {
    "one token of a full context": step([1], [LONGEST - 1]),
    "the last chunk of a million tokens": step([16384], [2**20 - 16384]),
    "many full contexts": step([1] * 4096, [LONGEST - 1] * 4096),
    "many tiny prompts": step([1] * 8192, [0] * 8192),
    "many prompts that are barely wide": step([9] * 900, [LONGEST - 9] * 900),
    "one long row among short ones": step([1] * 512, [LONGEST - 1] + [3] * 511),
    "many rows under one prefix": under_one_prefix(4096, 1, 100_000),
    "wide trees under one prefix": under_one_prefix(16, 64, 100_000),
    "many pairs": step(
        [1] * 512,
        [50_000] * 512,
        tuple(SharedPrefix(0, 49_152, ints([row, row + 1])) for row in range(0, 512, 2)),
    ),
}


@pytest.mark.parametrize("heads", [(32, 8), (32, 1)], ids=str)
@pytest.mark.parametrize("name", EXTREMES)
def test_extreme_steps_keep_within_the_limits(name, heads):
    check(divider_for(*heads), EXTREMES[name])


def test_a_lone_long_row_is_spread_over_programs():
    _, narrow = check(divider_for(32, 8), EXTREMES["one token of a full context"])
    assert len(narrow) == Divider.max_splits


def test_a_shared_prefix_is_read_by_wide_items_alone():
    wide, narrow = check(divider_for(32, 8), under_one_prefix(256, 1, 4096))
    assert wide and {item[fields.LOW] for item in narrow} == {4096}


def test_the_same_prefixes_serve_a_step_whose_widths_changed():
    divider, first = divider_for(32, 8), under_one_prefix(16, 1, 4096)
    check(divider, first)
    wide, _ = check(divider, step([3] * 16, [5000] * 16, first.prefixes))
    assert wide
