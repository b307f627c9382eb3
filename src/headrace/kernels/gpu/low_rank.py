"""The two thin products of adapters, one on each side of the base's product.

A tile's tokens share an adapter, so a decoding step reads each adapter about once. The tiles and
the adapters are constant for the step, so both kernels fetch weights before their turn comes.
The first leaves its sums over stretches of the inputs apart, and the second adds them up: that
needs no atomics and no third launch. Where the base's product has done the first, for every token
and every slot, the second picks each token's own.
"""

from dataclasses import dataclass
from itertools import pairwise
from math import gcd

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow, prefetch
from headrace.kernels.gpu.pointwise import activated
from headrace.kernels.low_rank import AdapterTiles, LowRank
from headrace.kernels.operands import Activation


@dataclass(frozen=True)
class Blocks:
    """A program's share. `benchmarks/lora_tiles.py` tries others."""

    tokens: int
    # Shrinking
    ranks: int
    inputs: int
    splits: int  # the most programs that share a tile's inputs
    stages: int
    # Expanding
    outputs: int  # gates and values together
    warps: int


# Little shared memory, so that the base's product can start beside these.
FEW = Blocks(tokens=16, ranks=16, inputs=256, splits=16, stages=2, outputs=256, warps=8)
MANY = Blocks(tokens=64, ranks=64, inputs=128, splits=4, stages=4, outputs=128, warps=4)
_FEW_TOKENS = 256
_LEAST_STRETCH = 512


def choose_blocks(tokens: int, deterministic: bool) -> Blocks:
    return FEW if tokens <= _FEW_TOKENS and not deterministic else MANY


@triton.jit
def _pass(CHAINED: tl.constexpr):
    """For a program without work. One of them must keep the chain, in case none has any."""
    if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        follow(CHAINED)


@triton.jit
def _shrink(
    x, shrinkers, slots, members, narrow, x_stride, slot_stride,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr, STEPS: tl.constexpr,
    HEIGHT: tl.constexpr, BLOCK_RANKS: tl.constexpr, BLOCK_IN: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    split, tile = tl.program_id(1), tl.program_id(2)
    slot = tl.load(slots + tile)
    own = tl.load(members + tile * HEIGHT + tl.arange(0, HEIGHT))
    if slot < 0:
        _pass(CHAINED)
    else:
        real = own >= 0
        ranks = tl.program_id(0) * BLOCK_RANKS + tl.arange(0, BLOCK_RANKS)
        rows = shrinkers + slot.to(tl.int64) * slot_stride + tl.minimum(ranks, WIDTH - 1) * INPUTS
        first = split * (STEPS * BLOCK_IN)
        if CHAINED:
            lines = first + tl.minimum(tl.arange(0, 16) * 64, STEPS * BLOCK_IN - 1)
            prefetch(rows[:, None] + tl.minimum(lines, INPUTS - 1)[None, :])
        follow(CHAINED)

        lanes = first + tl.arange(0, BLOCK_IN)
        xs = x + own.to(tl.int64)[:, None] * x_stride + lanes[None, :]
        weights = rows[None, :] + lanes[:, None]
        z = tl.zeros((HEIGHT, BLOCK_RANKS), tl.float32)
        for step in range(STEPS):
            inside = lanes < INPUTS - step * BLOCK_IN
            v = tl.load(xs, real[:, None] & inside[None, :], 0.0)
            z = tl.dot(v, tl.load(weights, inside[:, None], 0.0), z, input_precision="ieee")
            xs += BLOCK_IN
            weights += BLOCK_IN
        places = ((tile * SPLITS + split) * HEIGHT + tl.arange(0, HEIGHT)).to(tl.int64)
        wanted = real[:, None] & (ranks < WIDTH)[None, :]
        tl.store(narrow + places[:, None] * WIDTH + ranks[None, :], z, wanted)


def shrink(chip: Chip, x: Tensor, bank: LowRank, tiles: AdapterTiles, blocks: Blocks) -> Tensor:
    """[tiles, splits, height, parts * rank], written only for tokens with an adapter."""
    count, inputs, width = len(tiles.slots), x.shape[1], bank.parts * bank.rank
    block_in = blocks.inputs * 2 // x.itemsize
    stretch = max(triton.cdiv(inputs, blocks.splits), min(inputs, _LEAST_STRETCH))
    steps = triton.cdiv(stretch, block_in)
    splits = triton.cdiv(inputs, steps * block_in)
    block_ranks = min(blocks.ranks, triton.next_power_of_2(width))
    narrow = x.new_empty(count, splits, blocks.tokens, width)
    _shrink[triton.cdiv(width, block_ranks), splits, count](
        x, bank.shrinkers, tiles.slots, tiles.members, narrow,
        x.stride(0), bank.shrinkers.stride(0), inputs, width, splits, steps,
        blocks.tokens, block_ranks, block_in,
        num_stages=blocks.stages if x.itemsize == 2 else 2,  # to fit in 64 KiB
        **chip.launch,
    )  # fmt: skip
    return narrow


@triton.jit
def _add_product(y, shares, w):
    z = tl.sum(shares.to(tl.float32), 0).to(w.dtype)
    return tl.dot(z, w, y.to(tl.float32), input_precision="ieee")


@triton.jit
def _expand(
    narrow, expanders, bounds, slots, members, y, out, y_stride, out_stride, slot_stride,
    narrow_stride, PITCH: tl.constexpr,
    OUTPUTS: tl.constexpr, RANK: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr,
    ALIGNED: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    HEIGHT: tl.constexpr, BLOCK_SPLITS: tl.constexpr, BLOCK_RANKS: tl.constexpr,
    BLOCK_OUT: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    tile, part = tl.program_id(1), tl.program_id(2)
    slot = tl.load(slots + tile)
    own = tl.load(members + tile * HEIGHT + tl.arange(0, HEIGHT))
    # The rounding changes nothing, but lets the compiler use wide loads.
    begin = tl.load(bounds + part) // ALIGNED * ALIGNED + tl.program_id(0) * BLOCK_OUT
    end = tl.load(bounds + part + 1) // ALIGNED * ALIGNED
    # Tokens without an adapter still need their activation.
    chosen = slot if ACTIVATION is None else tl.load(members + tile * HEIGHT)
    if (chosen < 0) | (begin >= end):
        _pass(CHAINED)
    else:
        half: tl.constexpr = OUTPUTS // 2
        columns, ranks = begin + tl.arange(0, BLOCK_OUT), tl.arange(0, BLOCK_RANKS)
        weights = expanders + slot.to(tl.int64) * slot_stride
        weights += ranks[:, None] * OUTPUTS + columns[None, :]
        wanted = ((columns < end) & (slot >= 0))[None, :]
        w = tl.load(weights, wanted, 0.0)
        if GATED:
            value_w = tl.load(weights + half, wanted, 0.0)
        follow(CHAINED)

        # Every load comes before the first sum, whose barriers would make them wait in turn.
        splits = tl.arange(0, BLOCK_SPLITS)[:, None, None]
        if PITCH is None:
            places = (tile * SPLITS + splits) * HEIGHT + tl.arange(0, HEIGHT)[None, :, None]
            starts = places.to(tl.int64) * WIDTH
        else:
            starts = own[None, :, None] * narrow_stride + slot * PITCH
        sums = narrow + starts + (part * RANK + ranks)[None, None, :]
        live = ((own >= 0) & (slot >= 0))[None, :, None] & (splits < SPLITS)
        inside = (own >= 0)[:, None] & (columns < end)[None, :]
        tokens = own.to(tl.int64)[:, None]
        ys = y + tokens * y_stride + columns[None, :]
        shares, z = tl.load(sums, live, 0.0), tl.load(ys, inside, 0.0)
        if GATED:
            value_shares, values = tl.load(sums + RANK, live, 0.0), tl.load(ys + half, inside, 0.0)
            values = _add_product(values, value_shares, value_w)
        z = _add_product(z, shares, w)
        if RANK > BLOCK_RANKS:
            for _ in range(RANK // BLOCK_RANKS - 1):
                sums += BLOCK_RANKS
                weights += BLOCK_RANKS * OUTPUTS
                z = _add_product(z, tl.load(sums, live, 0.0), tl.load(weights, wanted, 0.0))
                if GATED:
                    value_w = tl.load(weights + half, wanted, 0.0)
                    values = _add_product(values, tl.load(sums + RANK, live, 0.0), value_w)
        z = activated(z, ACTIVATION)
        if GATED:
            z *= values
        tl.store(out + tokens * out_stride + columns[None, :], z, inside)


def expand(
    chip: Chip,
    narrow: Tensor,
    bank: LowRank,
    tiles: AdapterTiles,
    y: Tensor,
    activation: Activation | None,
    blocks: Blocks,
) -> Tensor:
    count, height, width = len(tiles.slots), blocks.tokens, narrow.shape[-1]
    splits, pitch = (1, narrow.stride(1)) if narrow.dim() == 3 else (narrow.shape[1], None)
    out = y.new_empty(len(y), y.shape[1] // 2) if bank.gated else y
    block_out = blocks.outputs // (1 + bank.gated)
    widest = max(end - begin for begin, end in pairwise(bank.bounds))
    _expand[triton.cdiv(widest, block_out), count, 1 if bank.gated else bank.parts](
        narrow, bank.expanders, bank.device_bounds, tiles.slots, tiles.members, y, out,
        y.stride(0), out.stride(0), bank.expanders.stride(0), narrow.stride(0), pitch,
        y.shape[1], bank.rank, width, splits, gcd(16, *bank.bounds), activation, bank.gated,
        height, triton.next_power_of_2(splits), min(bank.rank, 32), block_out,
        num_warps=blocks.warps, num_stages=1, **chip.launch,
    )  # fmt: skip
    return out
