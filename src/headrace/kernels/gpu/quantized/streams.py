"""Several tokens times a `QuantizedMatrix`, which is decoded as it streams past."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow, prefetch
from headrace.kernels.gpu.products import (
    Epilogue,
    Tiles,
    _finish_split,
    _place,
    _weight_rows,
    tile_programs,
)
from headrace.kernels.gpu.quantized.rounding import Rounded
from headrace.kernels.gpu.quantized.tiles import multiply, multiply_rounded, operands
from headrace.kernels.reference.quantized import QuantizedMatrix


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x, token_scales, cells, scales, offsets, factors, bias, out, partials, arrivals,
    tokens, outputs, x_stride, out_stride,
    KIND: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr, ADA: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_OUT: tl.constexpr, SPLITS: tl.constexpr, LINES: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, SOFTCAP: tl.constexpr, ADD: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    program, split, tile, own = _place(tokens, outputs, BLOCK_TOKENS, BLOCK_OUT, SPLITS, GATED)
    real, rows = own < tokens, _weight_rows(tile, outputs, BLOCK_OUT, GATED)

    blocks: tl.constexpr = (INPUTS + 127) // 128
    first, end = blocks * split // SPLITS, blocks * (split + 1) // SPLITS
    if CHAINED and LINES > 0:
        size: tl.constexpr = 64 if KIND == "int4" or KIND == "fp4" else 128
        lines = tl.minimum(first * size + tl.arange(0, LINES) * 128, end * size - 1)
        prefetch(cells + rows.to(tl.int64)[:, None] * (blocks * size) + lines[None, :])
    row_factors = tl.load(factors + rows)
    follow(CHAINED)

    present = tl.minimum(own, tokens - 1)
    xs = x + present.to(tl.int64) * x_stride
    if token_scales is None:
        y = multiply(xs, real, cells, scales, offsets, rows, first, end, KIND, GROUP, INPUTS, ADA)
    else:
        y = multiply_rounded(xs, cells, scales, rows, first, end, GROUP, INPUTS)
        y *= tl.load(token_scales + present)[None, :]
    y = tl.trans(y * row_factors[:, None])

    _finish_split(
        y, partials, arrivals, program, split, rows, bias, out, out_stride, own, real,
        tile, outputs, SPLITS, ACTIVATION, GATED, SOFTCAP, ADD,
    )  # fmt: skip


def matmul(
    chip: Chip, x: Tensor | Rounded, matrix: QuantizedMatrix, end: Epilogue, tiles: Tiles,
    arrivals: Tensor,
) -> None:  # fmt: skip
    """`tiles.prefetched` is in bytes. `arrivals` holds a zero for each tile, before and after."""
    values, token_scales = (x.codes, x.scales) if isinstance(x, Rounded) else (x, None)
    programs, partials = tile_programs(end.out, matrix.outputs, tiles)
    _matmul[(programs,)](
        values, token_scales, bias=end.bias, out=end.out, partials=partials, arrivals=arrivals,
        tokens=len(values), outputs=end.out.shape[1], x_stride=values.stride(0),
        out_stride=end.out.stride(0), ADA=chip.ada, BLOCK_TOKENS=tiles.tokens,
        BLOCK_OUT=tiles.outputs, SPLITS=tiles.splits, LINES=tiles.prefetched // 128,
        ACTIVATION=end.activation, GATED=matrix.gated, SOFTCAP=end.softcap, ADD=end.add,
        num_warps=tiles.warps, num_stages=tiles.stages, **operands(matrix), **chip.launch,
    )  # fmt: skip
