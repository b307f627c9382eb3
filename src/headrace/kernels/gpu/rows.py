"""The two ends of a step: inputs from the rows' exact state, and that state from the samples."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow
from headrace.kernels.operands import Accepted, RowState, Tokens, Trees

_BLOCK = 128


@triton.jit(do_not_specialize=["count"])
def _gather_tokens(
    computed, drafts, trees, given_ids, offsets, rows, ids, positions, places, visible, ancestors,
    horizons, count, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < count
    row = tl.load(rows + token, inside, -1)
    real = row >= 0
    given = tl.load(given_ids + token, real, 0)
    offset = tl.load(offsets + token, real, 0)
    drafted = given < 0
    seen = offset + real
    if horizons is not None:
        seen = tl.maximum(seen, tl.load(horizons + token, real, 0))
    base = tl.load(computed + row, drafted, 0)
    path = tl.load(trees + row * WIDTH + offset, drafted, 0)
    depth = tl.full((BLOCK,), -1, tl.int32)
    for node in range(WIDTH):
        depth += ((path >> node) & 1).to(tl.int32)
    tl.store(ids + token, tl.load(drafts + row * WIDTH + offset, drafted, given), inside)
    tl.store(positions + token, tl.where(drafted, base + depth, offset), inside)
    tl.store(places + token, base + offset, inside)
    tl.store(visible + token, tl.where(drafted, base, seen), inside)
    tl.store(ancestors + token, path, inside)


def gather_tokens(
    state: RowState, ids: Tensor, offsets: Tensor, out: Tokens, horizons: Tensor | None
) -> None:
    _gather_tokens[(triton.cdiv(len(ids), _BLOCK),)](
        state.computed, state.drafts, state.ancestors, ids, offsets,
        out.rows, out.ids, out.positions, out.places, out.visible, out.ancestors,
        horizons, len(ids), state.drafts.shape[1], _BLOCK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _accept(
    computed, drafts, ids, places, ancestors, rows, firsts, widths, roots, samples,
    counts, gained, nodes, count, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    tree = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    follow(CHAINED)
    row = tl.load(rows + tree, tree < count, -1)
    real = row >= 0
    first, root = tl.load(firsts + tree, real, 0), tl.load(roots + tree, real, 0)
    width = tl.load(widths + tree, real, 0)
    sample = tl.load(samples + first, real, 0)
    path = tl.full((BLOCK,), 1, tl.int64)
    length = tl.full((BLOCK,), 1, tl.int32)
    tl.store(gained + tree * WIDTH, sample, real)
    tl.store(nodes + tree * WIDTH, 0, real)
    for node in range(1, WIDTH):
        exists = node < width
        own = tl.load(ancestors + root + node, exists, 0)
        is_child = (own ^ path) == (tl.full((BLOCK,), 1, tl.int64) << node)
        taken = exists & is_child & (tl.load(ids + root + node, exists, 0) == sample)
        sample = tl.load(samples + first + node, taken, sample)
        tl.store(gained + tree * WIDTH + length, sample, taken)
        tl.store(nodes + tree * WIDTH + length, node, taken)
        path = tl.where(taken, own, path)
        length += taken.to(tl.int32)
    tl.store(counts + tree, length, real)
    tl.store(computed + row, tl.load(places + root, real, 0) + length, real)
    tl.store(drafts + row * WIDTH, tl.maximum(sample, 0), real)


def accept(
    chip: Chip, state: RowState, tokens: Tokens, trees: Trees, samples: Tensor, out: Accepted
) -> None:
    count = len(trees.rows)
    _accept[(triton.cdiv(count, _BLOCK),)](
        state.computed, state.drafts, tokens.ids, tokens.places, tokens.ancestors,
        trees.rows, trees.firsts, trees.widths, trees.roots, samples,
        out.counts, out.tokens, out.nodes, count, state.drafts.shape[1], _BLOCK, **chip.launch,
    )  # fmt: skip
