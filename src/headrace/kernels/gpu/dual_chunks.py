"""Dual-chunk attention: each part's view of the tokens and its queries, and the merge.

Attention reads its tokens before the previous kernel has ended. So the views come first, and the
launch after them is not chained.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow
from headrace.kernels.long_context import TREE_KEYS, Attend, DualChunks
from headrace.kernels.operands import Heads, Tokens
from headrace.kernels.staging import aligned

_TOKENS, _HEADS = 128, 8  # of one program
_TREE_KEYS = tl.constexpr(TREE_KEYS)


@triton.jit(do_not_specialize=["count", "pitch"])
def _view(
    positions, places, visibles, trees, views, view_trees, count, pitch,
    LENGTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, part = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    inside = token < count
    position, base = tl.load(positions + token, inside, 0), tl.load(visibles + token, inside, 0)
    path = tl.load(trees + token, inside, 0)
    back = tl.minimum(position // LENGTH, 2) - part
    end = tl.where(back < 0, 1, (position // LENGTH - back + 1) * LENGTH)
    visible = tl.minimum(base, end)
    beyond = path
    for depth in range(tl.minimum(tl.max(end - visible), _TREE_KEYS)):
        beyond &= beyond - (depth < end - visible).to(tl.int64)
    # Hopper's kernel scans as far as a tree's last node says, and on a border nodes differ.
    on_border = (path != 0) & (base // LENGTH != (base + _TREE_KEYS) // LENGTH)
    place = tl.load(places + token, inside, 0)
    place = tl.where(on_border | (path != beyond), place, visible - 1)
    own = views + 3 * part * pitch + token
    tl.store(own, tl.minimum(position, end - 1), inside)
    tl.store(own + pitch, place, inside)
    tl.store(own + 2 * pitch, visible, inside)
    tl.store(view_trees + part * pitch + token, path ^ beyond, inside)


@triton.jit
def _turn(
    queries, positions, angles, out, query_stride,
    LENGTH: tl.constexpr, FARTHEST: tl.constexpr, TRAINED: tl.constexpr, PARTS: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    channels = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (head < HEADS) & (channels < DIM)
    low, rotated = channels < HALF, channels < 2 * HALF
    position = tl.load(positions + token)
    offset = position % LENGTH
    gain = 1.0
    if TRAINED:
        gain += 0.1 * tl.maximum(tl.log((position + 1).to(tl.float32) / TRAINED), 0.0)
    source = queries + token * query_stride + head * DIM
    x = tl.load(source + channels, inside, 0.0).to(tl.float32) * gain
    partner = tl.load(source + channels + tl.where(low, HALF, -HALF), inside & rotated, 0.0)
    partner = partner.to(tl.float32) * tl.where(low, -gain, gain)
    cosines = angles + tl.where(low, channels, channels - HALF)
    old = cosines + offset * (2 * HALF)
    old_cos, old_sin = tl.load(old, rotated, 1.0), tl.load(old + HALF, rotated, 0.0)
    for part in tl.static_range(PARTS):
        back = tl.maximum(tl.minimum(position // LENGTH, 2) - part, 0)
        target = tl.minimum(tl.where(back < 2, offset + back * LENGTH, 2 * LENGTH - 1), FARTHEST)
        new = cosines + target * (2 * HALF)
        cos, sin = tl.load(new, rotated, 1.0), tl.load(new + HALF, rotated, 0.0)
        y = x * (cos * old_cos + sin * old_sin) + partner * (sin * old_cos - cos * old_sin)
        cells = (part * tl.num_programs(0) + token) * HEADS + head
        tl.store(out + cells * DIM + channels, y, inside)


@triton.jit
def _fold(
    mixed, lse, part_mixed, part_lse, positions,
    FIRST: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Merge a part into the result so far, for the tokens from position `FIRST` on."""
    token = tl.program_id(0).to(tl.int64)
    follow(CHAINED)
    if tl.load(positions + token) >= FIRST:
        head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
        cells, real = token * HEADS + head, head < HEADS
        level, other = tl.load(lse + cells, real, 0.0), tl.load(part_lse + cells, real, 0.0)
        channels = tl.arange(0, BLOCK_DIM)[None, :]
        own, inside = cells[:, None] * DIM + channels, real[:, None] & (channels < DIM)
        x = tl.load(mixed + own, inside, 0.0).to(tl.float32)
        y = tl.load(part_mixed + own, inside, 0.0).to(tl.float32)
        tl.store(mixed + own, x + (y - x) * tl.sigmoid(other - level)[:, None], inside)
        total = tl.maximum(level, other) + tl.log(1 + tl.exp(-tl.abs(level - other)))
        tl.debug_barrier()  # other threads read the same `lse`
        tl.store(lse + cells, total, real)


def attend(
    chip: Chip,
    queries: Tensor,
    heads: Heads,
    chunks: DualChunks,
    tokens: Tokens,
    attend_part: Attend,
) -> Tensor:
    count, pitch = len(queries), aligned(len(queries))
    views = tokens.positions.new_empty(chunks.parts, 3, pitch)
    trees = tokens.ancestors.new_empty(chunks.parts, pitch)
    _view[triton.cdiv(count, _TOKENS), chunks.parts](
        tokens.positions, tokens.places, tokens.visible, tokens.ancestors, views, trees,
        count, pitch, chunks.length, _TOKENS,
    )  # fmt: skip
    turned, angles = queries.new_empty(chunks.parts, *queries.shape), chunks.rope.table
    grid = count, triton.cdiv(heads.query_heads, _HEADS)
    shape = heads.query_heads, heads.head_dim
    block = _HEADS, triton.next_power_of_2(heads.head_dim)
    _turn[grid](
        queries, tokens.positions, angles, turned, queries.stride(0), chunks.length,
        chunks.farthest, chunks.trained, chunks.parts, *shape, angles.shape[1] // 2, *block,
    )  # fmt: skip

    def one(part: int) -> tuple[Tensor, Tensor]:
        positions, places, visible = views[part, :, :count]
        view = Tokens(tokens.ids, tokens.rows, positions, places, visible, trees[part, :count])
        lse = queries.new_empty(count, heads.query_heads, dtype=torch.float32)
        return attend_part(turned[part], chunks.heads(heads, part), view, lse), lse

    mixed, lse = one(0)
    for part in range(1, chunks.parts):
        first = part * chunks.length
        _fold[grid](mixed, lse, *one(part), tokens.positions, first, *shape, *block, **chip.launch)
    return mixed
