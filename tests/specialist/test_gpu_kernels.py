"""The kernels of dual chunks and of double sparsity against their twins."""

from dataclasses import replace

import numpy as np
import torch

from headrace.kernels.gpu import sparse
from headrace.kernels.long_context import DualChunks, Sparsity
from headrace.kernels.operands import Heads, Layout, Paging, Rope
from headrace.layers.rope import Rotary, Unscaled
from tests.kernels.gpu_cases import DEVICE, HALF, NATIVE, both_ops, needs_gpu, randn
from tests.kernels.test_gpu_attention import Row, gather, random_pages

# The interpreter is slow, and a GPU has a kernel of its own for these heads.
HEADS = Heads(8, 2, 128) if NATIVE else Heads(2, 1, 24)
DTYPE = HALF if NATIVE else torch.float32


def step(ops, heads, rows, table):
    """Its paging and tokens, two of which are padding."""
    _, tokens = gather(ops, rows, 2)
    columns = [(i, r.count, r.computed + r.count) for i, r in enumerate(rows)]
    layout = Layout(*np.array(columns, np.int32).T.copy(), len(tokens.rows))
    work = ops.divide_attention(heads, layout)
    assert len(work) <= ops.work_size(heads, len(rows), layout.padded_tokens)
    return Paging(table, 16, torch.from_numpy(work).to(DEVICE)), tokens


def assert_alike(actual, expected):
    """Queries, weights and each part are rounded to the type."""
    error = (actual.float() - expected)[:-2].norm(dim=-1) / expected[:-2].norm(dim=-1)
    assert error.max() < max(3 * torch.finfo(DTYPE).eps, 1e-5)


def check_dual_chunks(length, rows):
    ours, twin = both_ops(DTYPE)
    angles = torch.empty(length + 9, HEADS.head_dim * 2 // 3 // 2 * 2, device=DEVICE)
    Rotary(angles.shape[1], 100.0, Unscaled(), 1).fill(angles)
    chunks = DualChunks(length, length + 8, 2 * length, 3, Rope(angles))
    pages, table = random_pages(ours, HEADS, rows, 16, ())
    queries = randn(sum(r.count for r in rows) + 2, HEADS.query_heads * HEADS.head_dim, dtype=DTYPE)

    def run(ops, queries):
        paging, tokens = step(ops, HEADS, rows, table)

        def attend(queries, heads, tokens, lse):
            return ops.attend(queries, heads, pages, paging, tokens, heads.head_dim**-0.5, lse=lse)

        return ops.attend_dual_chunks(queries, HEADS, chunks, tokens, attend)

    assert_alike(run(ours, queries), run(twin, queries.float()))


def test_dual_chunks_of_prompts_and_trees_on_every_border():
    prompts = [Row(50, 40, tree=False), Row(120, 20, tree=False)]
    check_dual_chunks(64, [Row(5), Row(64), Row(62, 7), Row(190, 7), Row(200), *prompts])


@needs_gpu
def test_dual_chunks_that_are_split_among_programs():
    decoding = [Row(700), Row(1500), Row(2500), Row(6000), Row(2998, 40)]
    check_dual_chunks(1000, [*decoding, Row(2900, 200, tree=False), Row(0, 2100, tree=False)])
    check_dual_chunks(1000, [Row(4950, 100, tree=False)])


def check_sparsity(rows, channels, keys):
    """Heavy channels hold small integers: their scores are exact, and often tied."""
    ours, twin = both_ops(DTYPE)
    heads = replace(HEADS, sparse_from=20)
    order = torch.rand(heads.kv_heads, heads.head_dim, device=DEVICE).argsort(1).int()
    sparsity = Sparsity(order, channels, keys, recent=3)
    pages, table = random_pages(ours, heads, rows, 16, ())
    queries = randn(sum(r.count for r in rows) + 2, heads.query_heads * heads.head_dim, dtype=DTYPE)
    pages[:, 0].round_()
    queries.round_()
    results = []
    for ops in ours, twin:
        own, place = pages.clone(), step(ops, heads, rows, table)
        given = queries.to(ops.dtype, copy=True)
        results.append((ops.attend_sparsely(given, heads, sparsity, own, *place, 0.125), own))
    (actual, actual_pages), (expected, expected_pages) = results
    assert_alike(actual, expected)
    torch.testing.assert_close(actual_pages, expected_pages, rtol=0, atol=0, equal_nan=True)
    dense = twin.attend(queries.float(), heads, pages, *step(twin, heads, rows, table), 0.125)
    assert (dense - expected)[0].norm() > 0.05 * dense[0].norm()


def test_sparse_rows_beside_short_ones_trees_and_prompts():
    rows = [Row(530), Row(7), Row(40, 3), Row(21), Row(30, 36, tree=False), Row(255, tree=False)]
    check_sparsity(rows, channels=6, keys=24)


@needs_gpu
def test_sparse_rows_that_take_several_passes():
    check_sparsity([Row(70_000), Row(32_000)], channels=32, keys=300)
    check_sparsity([Row(900)] * 40, channels=32, keys=300)


def test_rows_for_which_there_is_no_room_are_left_to_dense_attention(monkeypatch):
    monkeypatch.setattr(sparse, "_MOST_SCORES", 600 * HEADS.query_heads)
    ops, heads = both_ops(DTYPE)[0], replace(HEADS, sparse_from=20)
    rows = [Row(300), Row(100)]
    pages, table = random_pages(ops, heads, rows, 16, ())
    order = torch.arange(heads.head_dim, device=DEVICE).int().repeat(heads.kv_heads, 1)
    queries = randn(4, heads.query_heads * heads.head_dim, dtype=DTYPE)
    dense = ops.attend(queries, HEADS, pages, *step(ops, HEADS, rows, table), 0.125)
    place = pages, *step(ops, heads, rows, table)
    out = ops.attend_sparsely(queries, heads, Sparsity(order, 4, 8, 1), *place, 0.125)
    assert (out - dense)[0].norm() > 0.05 * dense[0].norm()
    assert_alike(out[1:], dense[1:].float())
