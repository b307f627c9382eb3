"""Products with weight matrices, with what follows them fused in.

With few tokens a product only streams its weights, so these kernels ask for their first weights
before the previous kernel has ended, and memory never idles between them.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow, prefetch
from headrace.kernels.gpu.pointwise import activate, activated, tanh
from headrace.kernels.operands import Activation, Norm
from headrace.kernels.reference.dense import DenseMatrix


@dataclass(frozen=True, eq=False)
class Epilogue:
    """What is done to a product on its way to `out`, in this order."""

    out: Tensor
    bias: Tensor | None = None
    activation: Activation | None = None
    softcap: float | None = None
    add: bool = False

    def is_usual(self, gated: bool) -> bool:
        """Whether it ends a layer's product in 16 bits, with SiLU if and only if that is gated."""
        wanted = "silu" if gated else None
        return self.activation == wanted and self.softcap is None and self.out.itemsize == 2


@dataclass(frozen=True)
class Tiles:
    """One program's share of a product, in weight rows, and how it walks the inputs."""

    tokens: int
    outputs: int
    inputs: int
    splits: int = 1  # programs that share the inputs of one tile
    warps: int = 4
    stages: int = 4
    prefetched: int = 0  # leading inputs of each weight row that are asked for early


@triton.jit
def _weight_rows(tile, outputs, BLOCK: tl.constexpr, GATED: tl.constexpr):
    """A gated tile alternates gates and values, so that each pair ends in one thread."""
    lanes = tile * BLOCK + tl.arange(0, BLOCK)
    if GATED:
        lanes = tl.minimum(lanes // 2, outputs - 1) + lanes % 2 * outputs
    else:
        lanes = tl.minimum(lanes, outputs - 1)
    return lanes


@triton.jit
def _finish(
    y, rows, bias, starts, real, tile, outputs,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, SOFTCAP: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    """Store y [tokens, weight rows]. `starts` points at each token's row of the output."""
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)[None, :]
    if GATED:
        gate, values = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        z = activated(gate, ACTIVATION) * values
    else:
        z = activated(y, ACTIVATION)
    if SOFTCAP is not None:
        z = SOFTCAP * tanh(z / SOFTCAP)
    columns = tile * z.shape[1] + tl.arange(0, z.shape[1])
    targets = starts[:, None] + columns[None, :]
    inside = real[:, None] & (columns < outputs)[None, :]
    if ADD:
        z += tl.load(targets, inside).to(tl.float32)
    tl.store(targets, z, inside)


@triton.jit
def _load_span(pointers, lanes, START: tl.constexpr, END: tl.constexpr, POLICY: tl.constexpr):
    if START + lanes.shape[1] <= END:
        return tl.load(pointers + START, eviction_policy=POLICY)
    else:
        return tl.load(pointers + START, lanes + START < END, 0.0, eviction_policy=POLICY)


@triton.jit
def _matvec(
    x, weight, gain, bias, out, outputs, eps, offset,
    INPUTS: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr, PREFETCHED: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, SOFTCAP: tl.constexpr, ADD: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    rows = _weight_rows(tile, outputs, BLOCK_OUT, GATED)
    lanes = tl.arange(0, BLOCK_IN)[None, :]
    row_starts = weight + rows.to(tl.int64)[:, None] * INPUTS
    weights = row_starts + lanes
    w = _load_span(weights, lanes, 0, INPUTS, "evict_first")
    if CHAINED and PREFETCHED > BLOCK_IN:
        prefetch(row_starts + tl.minimum(tl.arange(0, PREFETCHED // 64) * 64, INPUTS - 1)[None, :])
    follow(CHAINED)
    sums = tl.zeros((BLOCK_OUT, BLOCK_IN), tl.float32)
    squares = tl.zeros((1, BLOCK_IN), tl.float32)
    for start in tl.static_range(0, INPUTS, BLOCK_IN):
        if start > 0:
            w = _load_span(weights, lanes, start, INPUTS, "evict_first")
        v = _load_span(x + lanes, lanes, start, INPUTS, "").to(tl.float32)
        if gain is not None:
            squares += v * v
            v *= _load_span(gain + lanes, lanes, start, INPUTS, "").to(tl.float32) + offset
        sums += w.to(tl.float32) * v
    y = tl.sum(sums, 1)[None, :]
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    only = tl.arange(0, 1)
    _finish(y, rows, bias, out + only, only == 0, tile, outputs, ACTIVATION, GATED, SOFTCAP, ADD)


def matvec(
    chip: Chip, x: Tensor, matrix: DenseMatrix, norm: Norm | None, end: Epilogue, tiles: Tiles
) -> None:
    """One token. Every program applies the RMS `norm` for itself, which saves a launch."""
    gain, eps, offset = (norm.weight, norm.eps, float(norm.offset)) if norm else (None, 0.0, 0.0)
    _matvec[(triton.cdiv(matrix.outputs, tiles.outputs),)](
        x, matrix.weight, gain, end.bias, end.out, end.out.shape[1], eps, offset,
        matrix.inputs, tiles.outputs, tiles.inputs, tiles.prefetched,
        end.activation, matrix.gated, end.softcap, end.add,
        num_warps=tiles.warps, **chip.launch,
    )  # fmt: skip


@triton.jit
def _place(
    tokens, outputs,
    BLOCK_TOKENS: tl.constexpr, BLOCK_OUT: tl.constexpr, SPLITS: tl.constexpr, GATED: tl.constexpr,
):  # fmt: skip
    # Programs go down bands of 16 token tiles, so that those running together share L2.
    program, split = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
    band_size = 16 * tl.cdiv(outputs * (1 + GATED), BLOCK_OUT)
    band, within = program // band_size * 16, program % band_size
    height = tl.minimum(tl.cdiv(tokens, BLOCK_TOKENS) - band, 16)
    tile = within // height
    own = (band + within % height) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    return program, split, tile, own


@triton.jit
def _finish_split(
    y, partials, arrivals, program, split, rows, bias, out, out_stride, own, real,
    tile, outputs, SPLITS: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, SOFTCAP: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    last = True
    if SPLITS > 1:
        # The last program of a tile to arrive adds up the shares, always in the same order.
        size: tl.constexpr = y.shape[0] * y.shape[1]
        cells = tl.arange(0, y.shape[0])[:, None] * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
        shares = partials + program * (SPLITS * size) + cells
        tl.store(shares + split * size, y, real[:, None])
        tl.debug_barrier()
        last = tl.atomic_add(arrivals + program, 1) == SPLITS - 1
    if last:
        starts = out + own.to(tl.int64) * out_stride
        if SPLITS > 1:
            tl.store(arrivals + program, 0)
            total = tl.load(shares, real[:, None], 0.0, cache_modifier=".cg")
            for other in tl.static_range(1, SPLITS):
                total += tl.load(shares + other * size, real[:, None], 0.0, cache_modifier=".cg")
        else:
            total = y
        _finish(total, rows, bias, starts, real, tile, outputs, ACTIVATION, GATED, SOFTCAP, ADD)


def tile_programs(out: Tensor, weight_rows: int, tiles: Tiles) -> tuple[int, Tensor | None]:
    """How many programs fill `out`, and room for their shares if tiles are split."""
    programs = triton.cdiv(len(out), tiles.tokens) * triton.cdiv(weight_rows, tiles.outputs)
    programs *= tiles.splits
    if tiles.splits == 1:
        return programs, None
    return programs, out.new_empty(programs * tiles.tokens * tiles.outputs, dtype=torch.float32)


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x, weight, bias, out, partials, arrivals, tokens, outputs, inputs, x_stride, out_stride,
    BLOCK_TOKENS: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr,
    SPLITS: tl.constexpr, EVEN: tl.constexpr, PREFETCHED: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, SOFTCAP: tl.constexpr, ADD: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    program, split, tile, own = _place(tokens, outputs, BLOCK_TOKENS, BLOCK_OUT, SPLITS, GATED)
    real = own < tokens

    steps = tl.cdiv(inputs, BLOCK_IN * SPLITS)
    lanes = split * steps * BLOCK_IN + tl.arange(0, BLOCK_IN)
    rows = _weight_rows(tile, outputs, BLOCK_OUT, GATED)
    row_starts = weight + rows.to(tl.int64) * inputs
    if CHAINED and PREFETCHED > 0:
        lines = tl.minimum(tl.arange(0, PREFETCHED // 64) * 64, steps * BLOCK_IN - 1)
        lines = tl.minimum(split * steps * BLOCK_IN + lines, inputs - 1)
        prefetch(row_starts[:, None] + lines[None, :])
    follow(CHAINED)

    xs = x + own.to(tl.int64)[:, None] * x_stride + lanes[None, :]
    weights = row_starts[None, :] + lanes[:, None]
    y = tl.zeros((BLOCK_TOKENS, BLOCK_OUT), tl.float32)
    for step in range(steps):
        if EVEN:
            v, w = tl.load(xs, real[:, None], 0.0), tl.load(weights)
        else:
            inside = lanes < inputs - step * BLOCK_IN
            v = tl.load(xs, real[:, None] & inside[None, :], 0.0)
            w = tl.load(weights, inside[:, None], 0.0)
        y = tl.dot(v, w, y, input_precision="ieee")
        xs += BLOCK_IN
        weights += BLOCK_IN

    _finish_split(
        y, partials, arrivals, program, split, rows, bias, out, out_stride, own, real,
        tile, outputs, SPLITS, ACTIVATION, GATED, SOFTCAP, ADD,
    )  # fmt: skip


def matmul(
    chip: Chip, x: Tensor, matrix: DenseMatrix, end: Epilogue, tiles: Tiles, arrivals: Tensor
) -> None:
    """Any number of tokens. `arrivals` holds a zero for each tile, before and after."""
    tokens, inputs = x.shape
    programs, partials = tile_programs(end.out, matrix.outputs, tiles)
    _matmul[(programs,)](
        x, matrix.weight, end.bias, end.out, partials, arrivals,
        tokens, end.out.shape[1], inputs, x.stride(0), end.out.stride(0),
        tiles.tokens, tiles.outputs, tiles.inputs,
        tiles.splits, inputs % (tiles.inputs * tiles.splits) == 0, tiles.prefetched,
        end.activation, matrix.gated, end.softcap, end.add,
        num_warps=tiles.warps, num_stages=tiles.stages, **chip.launch,
    )  # fmt: skip


def library_matmul(chip: Chip, x: Tensor, matrix: DenseMatrix, end: Epilogue) -> None:
    """Through cuBLAS, which takes in the bias or the residual but no activation."""
    out, weight = end.out, matrix.weight
    if end.activation is not None:
        y = torch.nn.functional.linear(x, weight, end.bias)
        activate(chip, y, end.activation, matrix.gated, out, end.add)
    elif end.add:
        out.addmm_(x, weight.T)
        if end.bias is not None:
            out.add_(end.bias)
    elif end.bias is not None:
        torch.addmm(end.bias, x, weight.T, out=out)
    elif out.dtype != x.dtype:
        torch.mm(x, weight.T, out.dtype, out=out)
    else:
        torch.mm(x, weight.T, out=out)
    if end.softcap is not None:
        out.div_(end.softcap).tanh_().mul_(end.softcap)
