"""Quantized experts, on the dispatch and the combining of `gpu/experts/groups.py`.

Both products of an expert are one kernel: for a pair alone while few tokens share an expert,
and else for a block of pairs. Activations are never rounded.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow
from headrace.kernels.gpu.experts.groups import _find, combine, dispatch
from headrace.kernels.gpu.experts.stack import gated, gating
from headrace.kernels.gpu.products import Tiles
from headrace.kernels.gpu.quantized.tiles import multiply, operands
from headrace.kernels.gpu.quantized.vectors import load_words, row_sums
from headrace.kernels.operands import ExpertWeights, Routes
from headrace.kernels.reference.quantized import QuantizedMatrix

_SCANNED_PAIRS = 8192
_COMBINED_CHANNELS = 1024


@triton.jit
def _product(
    x, cells, scales, offsets, factors, bias, shares, experts, members, counts, out, x_stride, room,
    KIND: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr, ADA: tl.constexpr,
    COUNT: tl.constexpr, LANES: tl.constexpr, SLOTS: tl.constexpr, UP: tl.constexpr,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
    HEIGHT: tl.constexpr, BLOCK_OUT: tl.constexpr, THREADS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """`out` has a row for each pair, and so has `x` unless this is the `UP` product."""
    width: tl.constexpr = BLOCK_OUT // (1 + UP)
    tiles: tl.constexpr = (CHANNELS + width - 1) // width
    block, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * width
    follow(CHAINED)
    if HEIGHT == 1:
        expert = tl.load(experts + block)
    else:
        expert, within = _find(counts, block, COUNT, LANES)
    if (expert < 0) | (expert >= COUNT):
        return
    # Gates and values alternate.
    lanes = tl.arange(0, BLOCK_OUT)
    rows = (lanes % (1 + UP) * COUNT + expert) * ROWS + tl.minimum(
        first + lanes // (1 + UP), CHANNELS - 1
    )
    if HEIGHT == 1:
        pairs = block + tl.arange(0, 1)
        words = load_words(cells, rows, 0, THREADS, KIND, INPUTS)
        y = row_sums(
            x + (block // SLOTS if UP else block) * x_stride, None, 0.0, None,
            words, cells, scales, offsets, factors, rows, KIND, GROUP, INPUTS, ADA,
        )[None, :]  # fmt: skip
    else:
        pairs = tl.load(members + expert * room + within * HEIGHT + tl.arange(0, HEIGHT))
        xs = x + (pairs // SLOTS if UP else pairs).to(tl.int64) * x_stride
        y = multiply(
            xs, pairs >= 0, cells, scales, offsets, rows, 0, (INPUTS + 127) // 128,
            KIND, GROUP, INPUTS, ADA,
        )  # fmt: skip
        y = tl.trans(y * tl.load(factors + rows)[:, None])

    channels, real = first + tl.arange(0, width)[None, :], (pairs >= 0)[:, None]
    if shares is not None:
        y *= tl.load(shares + pairs[:, None], real, 0.0)
    if UP:
        gate, values = tl.split(tl.reshape(y, (HEIGHT, width, 2)))
        z = gated(gate, values, bias, expert, channels, CHANNELS, ACTIVATION, SLOPE, LIMIT)
    elif bias is not None:
        z = y + tl.load(bias + rows).to(tl.float32)[None, :]
    else:
        z = y
    tl.store(
        out + pairs.to(tl.int64)[:, None] * CHANNELS + channels, z, real & (channels < CHANNELS)
    )


def run(
    chip: Chip, x: Tensor, routes: Routes, weights: ExpertWeights, out: Tensor, add: bool,
    plan: tuple[Tiles, Tiles],
) -> None:  # fmt: skip
    """The tiles of both products have the same `tokens`."""
    (tokens, hidden_size), slots = x.shape, routes.experts.shape[1]
    count, height, inner_size = weights.count, plan[0].tokens, weights.inner_size
    pairs, room = tokens * slots, tokens + -tokens % height
    blocks = (pairs + min(count, pairs) * (height - 1)) // height
    members = counts = None
    if height > 1:
        members, counts = dispatch(chip, routes, count, height, room)
    before, after = (routes.weights, None) if weights.weighs_inputs else (None, routes.weights)
    products = (
        (weights.up, weights.up_bias, before, inner_size, inner_size),
        (weights.down, weights.down_bias, None, weights.down_rows, hidden_size),
    )
    for (matrix, bias, shares, rows, channels), tiles in zip(products, plan, strict=True):
        assert isinstance(matrix, QuantizedMatrix)
        y = x.new_empty(pairs, channels)
        _product[(blocks * triton.cdiv(channels * (1 + matrix.gated), tiles.outputs),)](
            x, bias=bias, shares=shares, experts=routes.experts, members=members, counts=counts,
            out=y, x_stride=x.stride(0), room=room, ADA=chip.ada, COUNT=count,
            LANES=triton.next_power_of_2(count), SLOTS=slots, UP=matrix.gated, ROWS=rows,
            CHANNELS=channels, HEIGHT=height, BLOCK_OUT=tiles.outputs, THREADS=32 * tiles.warps,
            num_warps=tiles.warps, num_stages=tiles.stages,
            **gating(weights), **operands(matrix), **chip.launch,
        )  # fmt: skip
        x = y
    combine(chip, x, routes, after, out, add)
