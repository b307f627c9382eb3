"""The kernels around a draft: n-gram lookup, joining a head's inputs, keeping accepted KV."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow
from headrace.kernels.operands import Accepted, Norm, RowState, Tokens, Trees

_HISTORY_BLOCK = 2048


@triton.jit(do_not_specialize=["layer_pages", "row_pages"])
def _keep_paths(
    pages, table, places, rows, roots, counts, nodes, layer_pages, row_pages,
    HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    tree, first_page = tl.program_id(0), tl.program_id(1).to(tl.int64) * layer_pages
    head, channel = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    cells, inside = pages + head * (PAGE * DIM) + channel, (head < HEADS) & (channel < DIM)
    follow(CHAINED)
    row = tl.load(rows + tree)
    if row >= 0:
        page_ids, start = table + row * row_pages, tl.load(places + tl.load(roots + tree))
        # In order of depth: a node moves down, to a slot that has been read already.
        for depth in tl.range(1, tl.load(counts + tree), num_stages=1):
            old, new = start + tl.load(nodes + tree * WIDTH + depth), start + depth
            if old != new:
                source = (first_page + tl.load(page_ids + old // PAGE)) * (HEADS * PAGE)
                target = (first_page + tl.load(page_ids + new // PAGE)) * (HEADS * PAGE)
                values = tl.load(cells + (source + old % PAGE) * DIM, inside)
                tl.store(cells + (target + new % PAGE) * DIM, values, inside)
                tl.debug_barrier()


def keep_paths(
    chip: Chip, pools: Tensor, table: Tensor, tokens: Tokens, trees: Trees, accepted: Accepted
) -> None:
    layers, layer_pages, halves, kv_heads, page_size, head_dim = pools.shape
    heads = halves * kv_heads
    _keep_paths[len(trees.rows), layers](
        pools, table, tokens.places, trees.rows, trees.roots, accepted.counts, accepted.nodes,
        layer_pages, table.stride(0), heads, head_dim, page_size, accepted.nodes.stride(0),
        triton.next_power_of_2(heads), triton.next_power_of_2(head_dim), **chip.launch,
    )  # fmt: skip


@triton.jit(do_not_specialize=["row_tokens"])
def _look_up(
    computed, drafts, history, rows, counts, gained, lengths, row_tokens,
    WIDTH: tl.constexpr, LIMIT: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    tree, nodes = tl.program_id(0), tl.arange(0, BLOCK_WIDTH)
    follow(CHAINED)
    row = tl.load(rows + tree)
    if row >= 0:
        own, newest = history + row.to(tl.int64) * row_tokens, tl.load(computed + row)
        count = tl.load(counts + tree)
        new = tl.load(gained + tree * WIDTH + nodes, nodes < count, 0)
        tl.store(own + (newest + 1 - count) + nodes, tl.maximum(new, 0), nodes < count)
        tl.debug_barrier()

        # A match is its length above its end, so that the largest is the longest and latest.
        best = tl.zeros((BLOCK,), tl.int64)
        for start in tl.range(0, newest, BLOCK, num_stages=1):
            ends = start + tl.arange(0, BLOCK)
            going, length = ends < newest, tl.zeros((BLOCK,), tl.int32)
            for back in tl.static_range(LIMIT):
                # No load depends on another, so they all wait together.
                earlier = tl.load(own + ends - back, (ends < newest) & (ends >= back), -1)
                going &= earlier == tl.load(own + newest - back, newest >= back, -2)
                length += going.to(tl.int32)
            best = tl.maximum(best, tl.where(ends < newest, (length.to(tl.int64) << 32) + ends, 0))
        match = tl.max(best)
        end = match.to(tl.int32)
        drafted = nodes < WIDTH - 1
        sequel = tl.load(own + end + 1 + nodes % (newest - end), drafted)
        tl.store(drafts + row * WIDTH + 1 + nodes, sequel, drafted)
        tl.store(lengths + tree, (match >> 32).to(tl.int32))


def look_up(
    chip: Chip,
    state: RowState,
    history: Tensor,
    rows: Tensor,
    accepted: Accepted,
    limit: int,
    out: Tensor,
) -> None:
    width = state.drafts.shape[1]
    _look_up[(len(rows),)](
        state.computed, state.drafts, history, rows, accepted.counts, accepted.tokens, out,
        history.stride(0), width, limit, triton.next_power_of_2(width), _HISTORY_BLOCK,
        num_warps=16, **chip.launch,
    )  # fmt: skip


@triton.jit
def _place(x, gain, out, eps, offset, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    channels = tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    y = tl.load(x + channels, inside, 0.0).to(tl.float32)
    if gain is not None:
        weight = tl.load(gain + channels, inside).to(tl.float32) + offset
        y = y * tl.rsqrt(tl.sum(y * y) / CHANNELS + eps) * weight
    tl.store(out + channels, y, inside)


@triton.jit
def _join(
    left, right, left_gain, right_gain, out, left_stride, right_stride, eps, offset,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    own = out + token * (2 * CHANNELS)
    follow(CHAINED)
    if tl.program_id(1) == 0:
        _place(left + token * left_stride, left_gain, own, eps, offset, CHANNELS, BLOCK)
    else:
        source = right + token * right_stride
        _place(source, right_gain, own + CHANNELS, eps, offset, CHANNELS, BLOCK)


def join(
    chip: Chip, left: Tensor, right: Tensor, norms: tuple[Norm, Norm] | None, out: Tensor
) -> None:
    tokens, channels = left.shape
    gains = (norms[0].weight, norms[1].weight) if norms else (None, None)
    eps, offset = (norms[0].eps, float(norms[0].offset)) if norms else (0.0, 0.0)
    block = triton.next_power_of_2(channels)
    _join[tokens, 2](
        left, right, *gains, out, left.stride(0), right.stride(0), eps, offset, channels, block,
        num_warps=min(max(block // 512, 1), 8), **chip.launch,
    )  # fmt: skip
