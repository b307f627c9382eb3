from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from headrace.core.plan import SharedPrefix
from headrace.kernels.operands import (
    Accepted,
    Heads,
    Layout,
    Norm,
    Paging,
    Rope,
    RowState,
    Tokens,
    Trees,
)
from tests.kernels.gpu_cases import (
    DEVICE,
    HALF,
    NATIVE,
    assert_near,
    both_ops,
    each_dtype,
    ints,
    needs_gpu,
    randn,
)

WIDTH = 64


@dataclass
class Row:
    """`count` tokens after `computed`: a chunk, or a binary tree planned from a bound."""

    computed: int
    count: int = 1
    tree: bool = True
    horizon: int = 0


def binary_tree():
    masks = [1]
    for node in range(1, WIDTH):
        masks.append(masks[(node - 1) // 2] | 1 << node)
    return torch.from_numpy(np.array(masks, np.uint64).view(np.int64)).to(DEVICE)


def gather(ops, rows, padding):
    state = RowState(
        ints([row.computed for row in rows]),
        ints(np.arange(len(rows) * WIDTH).reshape(-1, WIDTH) % 3),
        binary_tree().repeat(len(rows), 1),
    )
    entries = [
        (index, -1, nth) if row.tree else (index, 7, row.computed + nth)
        for index, row in enumerate(rows)
        for nth in range(row.count)
    ]
    own_rows, ids, offsets = map(ints, zip(*entries, *[(-1, -1, -1)] * padding, strict=True))
    tokens = replace(Tokens.zeros(len(ids), DEVICE), rows=own_rows)
    horizons = ints([row.horizon for row in rows for _ in range(row.count)] + [9] * padding)
    ops.gather_tokens(state, ids, offsets, tokens, horizons)
    return state, tokens


def prefix(start, end, members):
    return SharedPrefix(start, end, np.array(members, np.int32))


def random_pages(ops, heads, rows, page_size, prefixes):
    """Keys and values for what the rows have, and NaN in every other slot."""
    row_pages = max(row.computed + row.count for row in rows) // page_size + 2
    table = torch.randperm(len(rows) * row_pages, device=DEVICE).int().view(len(rows), -1)
    for shared in prefixes:
        span = slice(shared.start // page_size, shared.end // page_size)
        table[shared.members.tolist(), span] = table[shared.members[0], span].clone()
    pages = ops.pages(heads, table.numel(), page_size).fill_(torch.nan)
    for index, row in enumerate(rows):
        places = torch.arange(row.computed + row.count, device=DEVICE)
        values = randn(len(places), 2, heads.kv_heads, heads.head_dim, dtype=ops.dtype)
        pages[table[index, places // page_size].long(), :, :, places % page_size] = values
    return pages, table


def attend(ops, heads, rows, queries, pages, table, prefixes=(), softcap=None, **more):
    real = sum(row.count for row in rows)
    _, tokens = gather(ops, rows, len(queries) - real)
    columns = [(i, r.count, r.computed + r.count + 5 * r.tree) for i, r in enumerate(rows)]
    layout = Layout(*np.array(columns, np.int32).T.copy(), len(queries), prefixes)
    work = ops.divide_attention(heads, layout)
    assert len(work) <= ops.work_size(heads, len(rows), len(queries))
    solo = real == len(rows) and not prefixes
    paging = Paging(table, pages.shape[3], torch.from_numpy(work).to(DEVICE), solo)
    lse = torch.zeros(len(queries), heads.query_heads, device=DEVICE)
    scale = heads.head_dim**-0.5
    out = ops.attend(queries, heads, pages, paging, tokens, scale, softcap, lse, **more)
    return out[:real], lse[:real]


def check(heads, rows, dtype=HALF, page_size=16, prefixes=(), softcap=None, exact=False, ops=None):
    ours, twin = both_ops(dtype, exact)
    ops = ops or ours
    pages, table = random_pages(ops, heads, rows, page_size, prefixes)
    queries = randn(sum(r.count for r in rows) + 2, heads.query_heads * heads.head_dim, dtype=dtype)
    expected, expected_lse = attend(twin, heads, rows, queries.float(), pages, table, (), softcap)
    for _ in range(1 + NATIVE):  # a second launch finds the counters as the first did
        actual, lse = attend(ops, heads, rows, queries, pages, table, prefixes, softcap)
        assert_near(actual, expected, dtype)
        torch.testing.assert_close(lse, expected_lse, atol=1e-4, rtol=1e-4)


MIXED = [Row(300), Row(1), Row(61, 7), Row(90, 64), Row(70, 75, False), Row(0, 3, False)]
AHEAD = [Row(9, horizon=99), Row(70, 75, False, 140), Row(0, 3, False, 3), Row(0, 70, False, 70)]


@each_dtype
def test_decoding_trees_and_chunks_in_one_step(dtype):
    check(Heads(6, 2, 64), MIXED, dtype)


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        (Heads(2, 1, 128), {"page_size": 64}),
        (Heads(1, 1, 24), {"page_size": 1}),
        (Heads(2, 1, 256), {"softcap": 2.0}),
        (Heads(2, 1, 32, window=20), {}),
        (Heads(2, 1, 32, window=200), {"exact": True}),
    ],
    ids=str,
)
def test_other_shapes(heads, options):
    check(heads, MIXED, **options)


@pytest.mark.parametrize("heads", [Heads(2, 1, 64), Heads(2, 1, 32, window=20)], ids=str)
def test_tokens_that_see_ahead(heads):
    check(heads, AHEAD)


@needs_gpu
@pytest.mark.parametrize(
    ("heads", "dtype", "page_size"),
    [
        (Heads(32, 4, 128), torch.bfloat16, 16),
        (Heads(15, 5, 64), torch.float16, 64),
        (Heads(40, 40, 128), torch.bfloat16, 16),
    ],
    ids=str,
)
def test_a_lone_token_sees_its_own_key_and_its_ancestors(heads, dtype, page_size):
    ops, twin = both_ops(dtype)
    for computed, node in (0, 0), (15, 0), (128, 0), (125, 11), (777, 0), (20_001, 5):
        rows = [Row(computed, node + 1)]
        pages, table = random_pages(ops, heads, rows, page_size, ())
        tokens = Tokens(*(column[node:] for column in vars(gather(ops, rows, 0)[1]).values()))
        layout = Layout(*np.array([[0], [1], [computed + node + 1]], np.int32), 1)
        work = torch.from_numpy(ops.divide_attention(heads, layout)).to(DEVICE)
        place = heads, pages, Paging(table, page_size, work), tokens
        qkv = randn(1, (heads.query_heads + 2 * heads.kv_heads) * heads.head_dim, dtype=dtype)
        queries = ops.store_kv(qkv, *place)
        actual = ops.attend(queries, *place, 0.1)
        assert_near(actual, twin.attend(queries.float(), *place, 0.1), dtype)


@pytest.mark.parametrize("window", [None, 400])
def test_a_long_row_is_split(window):
    check(Heads(4, 1, 64, window), [Row(900, 2)])


def test_chunks_cut_through_prompts_trees_and_splits():
    rows = [Row(430), Row(299, 7), Row(297, 40), Row(280, 45, False)]
    check(Heads(2, 1, 32, window=300, chunked=True), rows)


def test_sinks_and_tempering():
    (ops, twin), heads, rows = both_ops(HALF), Heads(4, 1, 64), [Row(300), Row(3, 12, False)]
    pages, table = random_pages(ops, heads, rows, 16, ())
    queries, sinks = randn(13, 256, dtype=HALF), ints([-200, 2, 6, 200]).to(HALF)
    tempered, positions = queries.float(), gather(twin, rows, 0)[1].positions
    ops.temper(queries, positions, 5, 0.3)
    twin.temper(tempered, positions, 5, 0.3)
    assert_near(queries, tempered, HALF)
    expected, _ = attend(twin, heads, rows, queries.float(), pages, table, sinks=sinks.float())
    assert_near(attend(ops, heads, rows, queries, pages, table, sinks=sinks)[0], expected, HALF)


def test_queries_alone_are_turned_and_attend_with_heads_of_512_channels():
    (ops, twin), rows = both_ops(HALF), [Row(40), Row(3, 12, False)]
    heads, alone = Heads(8, 1, 512), Heads(8, 0, 512)
    pages, table = random_pages(ops, heads, rows, 16, ())
    before, paging, tokens = pages.clone(), Paging(table, 16, ints([0])), gather(twin, rows, 0)[1]
    norm, rope = Norm(randn(512, dtype=HALF), 1e-6), Rope(randn(64, 512, dtype=torch.float32))
    queries, rest = randn(13, 8 * 512, dtype=HALF), (pages, paging, tokens, rope, (norm, norm))
    expected = twin.store_kv(queries.float(), alone, *rest)
    assert_near(ops.store_kv(queries, alone, *rest), expected, HALF)
    torch.testing.assert_close(pages, before, rtol=0, atol=0, equal_nan=True)
    check(heads, rows)


def test_a_short_chunk_splits_its_long_context():
    check(Heads(4, 1, 64), [Row(1100, 20, False), Row(40)])


def test_nested_shared_prefixes():
    rows = [Row(540), Row(30), Row(800, 3), Row(512, 12), Row(770), Row(200), Row(144)]
    prefixes = (prefix(0, 512, [0, 2, 3, 4]), prefix(512, 752, [2, 4]), prefix(0, 144, [5, 6]))
    check(Heads(4, 1, 64), rows, prefixes=prefixes)


@needs_gpu
@pytest.mark.parametrize("heads", [Heads(32, 8, 128), Heads(9, 3, 64), Heads(28, 4, 128)], ids=str)
def test_full_steps(heads):
    decoding = [Row(2048 + 37 * index) for index in range(70)]
    chunks = [Row(1000, 1500, False), Row(0, 777, False), Row(2500, 64, False)]
    check(heads, decoding + chunks, prefixes=(prefix(0, 2048, range(3, 70)),))


@pytest.mark.parametrize("count", [9, *([64, 201] if NATIVE else [])])
def test_plain_decoding(count):
    lengths = np.random.default_rng(count).integers(1, 1500 if NATIVE else 200, count)
    check(Heads(16, 8, 128) if NATIVE else Heads(4, 2, 64), [*map(Row, lengths.tolist())])


@needs_gpu  # the interpreter multiplies with BLAS, whose sums depend on a row's place
def test_deterministic_attention_does_not_depend_on_chunks():
    heads, ops = Heads(4, 2, 64), both_ops(HALF, deterministic=True)[0]
    pages, table = random_pages(ops, heads, [Row(0, 150)], 16, ())
    queries = randn(150, 256, dtype=HALF)
    whole, _ = attend(ops, heads, [Row(0, 150, False)], queries, pages, table)
    for row in (Row(149), Row(64), Row(50, 37, False)):
        own = slice(row.computed, row.computed + row.count)
        assert torch.equal(attend(ops, heads, [row], queries[own], pages, table)[0], whole[own])


@each_dtype
@pytest.mark.parametrize(
    ("dim", "rotated", "normed"), [(128, 128, True), (24, 12, False), (16, 0, True)]
)
def test_store_kv(dtype, dim, rotated, normed):
    ops, twin = both_ops(dtype)
    heads, rows = Heads(15, 3, dim), [Row(17, 5), Row(14, 4, False)]
    _, tokens = gather(twin, rows, padding=2)
    paging = Paging(ints([[3, 1], [0, 2]]), 16, ints([]))
    angles = 7 * torch.rand(30, rotated // 2, device=DEVICE)
    rope = Rope(torch.cat([angles.cos(), angles.sin()], 1)) if rotated else None
    norms = tuple(Norm(randn(dim, dtype=dtype), 1e-6, offset=1.0) for _ in "qk") if normed else None
    qkv = randn(11, 21 * dim, dtype=dtype)
    pages, expected_pages = ops.pages(heads, 4, 16), twin.pages(heads, 4, 16)
    expected = twin.store_kv(qkv.float(), heads, expected_pages, paging, tokens, rope, norms)
    assert_near(ops.store_kv(qkv, heads, pages, paging, tokens, rope, norms), expected, dtype)
    assert_near(pages, expected_pages, dtype)


each_fp8 = pytest.mark.parametrize("kept", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)


@each_fp8
@pytest.mark.parametrize("scaled", [False, True])
def test_eight_bits_are_rounded_to_the_nearest_and_saturate(kept, scaled):
    (ops, twin), heads = both_ops(HALF), Heads(4, 2, 128)
    _, tokens = gather(twin, [Row(17, 5), Row(14, 4, False)], padding=2)
    place = Paging(ints([[3, 1], [0, 2]]), 16, ints([])), tokens
    sizes = torch.exp2(torch.randint(-18, 17, (11, 8 * 128), device=DEVICE))
    qkv = (randn(11, 8 * 128, dtype=torch.float32) * sizes).clamp(-65e3, 65e3).to(HALF)
    units = torch.exp2(ints([[-3, 2], [0, -1]])) if scaled else None
    pages, expected = (each.pages(heads, 4, 16, kept) for each in (ops, twin))
    queries = ops.store_kv(qkv, heads, pages, *place, units=units)
    assert torch.equal(queries, twin.store_kv(qkv, heads, expected, *place, units=units))
    assert torch.equal(pages.float(), expected.float())
    assert pages.float().max() == torch.finfo(kept).max


@pytest.mark.parametrize(
    ("kept", "heads", "softcap", "scaled"),
    [
        (torch.float8_e4m3fn, Heads(4, 2, 64), None, True),
        (torch.float8_e5m2, Heads(2, 2, 24, window=20), 2.0, True),
        pytest.param(torch.float8_e4m3fn, Heads(32, 8, 128), None, False, marks=needs_gpu),
        pytest.param(torch.float8_e5m2, Heads(32, 8, 128), None, False, marks=needs_gpu),
    ],
    ids=str,
)
def test_attention_to_pages_of_eight_bits(kept, heads, softcap, scaled):
    (ops, twin), rows = both_ops(HALF), MIXED if NATIVE else [Row(130), Row(9, 40, False)]
    pages, table = random_pages(ops, heads, rows, 16, ())
    pages = pages.to(kept)
    units = torch.rand(2, heads.kv_heads, device=DEVICE) + 0.3 if scaled else None
    meant = pages.float() * units[..., None, None] if scaled else pages.float()
    queries = randn(sum(r.count for r in rows) + 2, heads.query_heads * heads.head_dim, dtype=HALF)
    expected, expected_lse = attend(twin, heads, rows, queries.float(), meant, table, (), softcap)
    actual, lse = attend(ops, heads, rows, queries, pages, table, (), softcap, units=units)
    assert_near(actual, expected, HALF)
    torch.testing.assert_close(lse, expected_lse, atol=1e-4, rtol=1e-4)


def test_the_ends_of_a_step():
    rows = [Row(9, 1), Row(20, 15), Row(5, 64), Row(3, 6, False)]
    trees = Trees(
        ints([0, 1, 2, 3, -1]),
        ints([0, 1, 16, 80, 0]),
        ints([1, 15, 64, 1, 0]),
        ints([0, 1, 16, 85, 0]),
    )
    # Each node draws the token of one of its children, but for some that draw a stranger.
    draws = [
        (row * WIDTH + 2 * node + 2) % 3 for row in range(4) for node in range(rows[row].count)
    ]
    samples = ints(draws[:81])
    samples[[7, 30]] = 9
    outcomes = []
    for ops in both_ops(HALF):
        state, tokens = gather(ops, rows, padding=2)
        accepted = Accepted(ints([0] * 5), ints([[0] * WIDTH] * 5), ints([[0] * WIDTH] * 5))
        ops.accept(state, tokens, trees, samples, accepted)
        outcomes.append([vars(each) for each in (tokens, state, accepted)])
    torch.testing.assert_close(*outcomes, atol=0, rtol=0)
    assert accepted.counts.max() > 2
