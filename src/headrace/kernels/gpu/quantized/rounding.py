"""Products of many tokens in 8 bits: rounding their inputs, and scaling what the library yields.

Each token gets one scale. The library multiplies bare codes, so both scales are applied by the
kernel that follows it, which is needed anyway for the activation or the residual.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow
from headrace.kernels.gpu.pointwise import activated, tanh
from headrace.kernels.gpu.products import Epilogue
from headrace.kernels.operands import Norm
from headrace.kernels.reference.quantized import BLOCK_INPUTS, QuantizedMatrix

TYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
# The widest row that one program holds in registers.
MOST_CHANNELS = 32768
_BLOCK = 2048


@dataclass(frozen=True, eq=False)
class Rounded:
    codes: Tensor  # [tokens, padded channels]
    scales: Tensor  # float32 [tokens]

    @classmethod
    def like(cls, x: Tensor, kind: str) -> "Rounded":
        tokens, channels = x.shape
        codes = x.new_empty(tokens, channels + -channels % BLOCK_INPUTS, dtype=TYPES[kind])
        return cls(codes, x.new_empty(tokens, dtype=torch.float32))


@triton.jit
def _store_rounded(y, codes, token_scales, token, CHANNELS: tl.constexpr):
    """`y` is a token's whole row, and then zeros."""
    padded: tl.constexpr = (CHANNELS + 127) // 128 * 128
    whole: tl.constexpr = codes.dtype.element_ty == tl.int8
    scale = tl.maximum(tl.max(tl.abs(y)), 1e-20) / (127.0 if whole else 448.0)
    y *= 1 / scale
    if whole:
        y = tl.floor(y + 0.5)
    else:  # so that the cast is exact: the interpreter's drops a carry into the exponent
        y = (y.to(tl.int32, bitcast=True) + 2**19 & -(2**20)).to(tl.float32, bitcast=True)
    channels = tl.arange(0, y.shape[0])
    tl.store(codes + token * padded + channels, y.to(codes.dtype.element_ty), channels < padded)
    tl.store(token_scales + token, scale)


@triton.jit
def _round(
    x, gain, codes, token_scales, x_stride, eps, offset,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    channels = tl.max_contiguous(tl.arange(0, BLOCK), 8)
    if gain is not None:
        gains = tl.load(gain + channels, channels < CHANNELS, 0.0).to(tl.float32) + offset
    follow(CHAINED)
    y = tl.load(x + token * x_stride + channels, channels < CHANNELS, 0.0).to(tl.float32)
    if gain is not None:
        y *= tl.rsqrt(tl.sum(y * y) / CHANNELS + eps) * gains
    _store_rounded(y, codes, token_scales, token, CHANNELS)


def round_inputs(chip: Chip, x: Tensor, norm: Norm | None, kind: str) -> Rounded:
    """After an RMS `norm`."""
    gain, eps, offset = (norm.weight, norm.eps, float(norm.offset)) if norm else (None, 0.0, 0.0)
    out = Rounded.like(x, kind)
    block = triton.next_power_of_2(out.codes.shape[1])
    _round[(len(x),)](
        x, gain, out.codes, out.scales, x.stride(0), eps, offset, x.shape[1], block,
        num_warps=_warps(block), **chip.launch,
    )  # fmt: skip
    return out


def _warps(block: int) -> int:
    return min(max(block // 512, 1), 16)


@triton.jit
def _scaled(raw, scale, factors, bias, rows, inside):
    y = tl.load(raw + rows, inside, 0).to(tl.float32) * (
        tl.load(factors + rows, inside, 0.0) * scale
    )
    if bias is not None:
        y += tl.load(bias + rows, inside, 0.0).to(tl.float32)
    return y


@triton.jit
def _scale(
    raw, raw_scales, factors, bias, out, codes, token_scales, out_stride,
    CHANNELS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, SOFTCAP: tl.constexpr,
    ADD: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    # Last tokens first: the product that made them has left those in the L2 cache.
    token = ((tl.num_programs(0) - 1 - tl.program_id(0)) // blocks).to(tl.int64)
    channels = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside, targets = channels < CHANNELS, out + token * out_stride + channels
    raw += token * (CHANNELS * (1 + GATED))
    follow(CHAINED)
    scale = tl.load(raw_scales + token)
    y = activated(_scaled(raw, scale, factors, bias, channels, inside), ACTIVATION)
    if GATED:
        y *= _scaled(raw, scale, factors, bias, channels + CHANNELS, inside)
    if SOFTCAP is not None:
        y = SOFTCAP * tanh(y / SOFTCAP)
    if ADD:
        y += tl.load(targets, inside, 0.0).to(tl.float32)
    tl.store(targets, y, inside)
    if codes is not None:
        _store_rounded(y, codes, token_scales, token, CHANNELS)


def library_matmul(
    chip: Chip, x: Rounded, matrix: QuantizedMatrix, end: Epilogue, one: Tensor
) -> Rounded | None:
    """An activation's output is also returned rounded, for the product that follows it."""
    weight, out, channels = matrix.cells.view(x.codes.dtype).T, end.out, end.out.shape[1]
    if weight.dtype == torch.int8:
        raw = torch._int_mm(x.codes, weight)
    else:
        # Sums of bare codes would overflow float16.
        wide = torch.bfloat16 if out.dtype == torch.bfloat16 else torch.float32
        raw = torch._scaled_mm(x.codes, weight, one, one, out_dtype=wide, use_fast_accum=True)
    rounded, block = None, _BLOCK
    if end.activation is not None and not end.add and channels <= MOST_CHANNELS:
        rounded = Rounded.like(out, matrix.coding.kind)
        block = triton.next_power_of_2(rounded.codes.shape[1])
    _scale[(len(out) * triton.cdiv(channels, block),)](
        raw, x.scales, matrix.factors, end.bias, out,
        *((rounded.codes, rounded.scales) if rounded else (None, None)), out.stride(0),
        channels, end.activation, matrix.gated, end.softcap, end.add, block,
        num_warps=_warps(block), **chip.launch,
    )  # fmt: skip
    return rounded
