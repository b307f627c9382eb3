"""The gates on what a hybrid model's layers yield."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow
from headrace.kernels.operands import DeltaRule

_BLOCK, _HEADS = 1024, 8


@triton.jit
def _gate(
    x, gates, out, x_stride, gate_stride,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    follow(CHAINED)
    share = tl.sigmoid(tl.load(gates + token * gate_stride + channels, inside).to(tl.float32))
    y = tl.load(x + token * x_stride + channels, inside) * share
    tl.store(out + token * CHANNELS + channels, y, inside)


def gate(chip: Chip, x: Tensor, gates: Tensor) -> Tensor:
    (tokens, channels), out = x.shape, x.new_empty(x.shape)
    _gate[tokens, triton.cdiv(channels, _BLOCK)](
        x, gates, out, x.stride(0), gates.stride(0), channels, _BLOCK, **chip.launch
    )
    return out


@triton.jit
def _gate_heads(
    x, gates, gain, rows, out, gate_stride, eps,
    CHANNELS: tl.constexpr, DIM: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_DIM)[None, :]
    channels = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None] * DIM + dims
    inside = (dims < DIM) & (channels < CHANNELS)
    gains, real = tl.load(gain + dims, dims < DIM, 0.0), inside & (tl.load(rows + token) >= 0)
    follow(CHAINED)
    y = tl.load(x + token * CHANNELS + channels, real, 0.0)
    z = tl.load(gates + token * gate_stride + channels, real, 0.0).to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y, 1) / DIM + eps)[:, None] * gains
    tl.store(out + token * CHANNELS + channels, y * z * tl.sigmoid(z), inside)


def gate_heads(chip: Chip, x: Tensor, gates: Tensor, rule: DeltaRule, rows: Tensor) -> Tensor:
    """Each head of `x` normalized, times `silu(gates)`. Padding becomes zeros."""
    (tokens, channels), out = x.shape, gates.new_empty(x.shape)
    _gate_heads[tokens, triton.cdiv(rule.value_heads, _HEADS)](
        x, gates, rule.norm.weight, rows, out, gates.stride(0), rule.norm.eps,
        channels, rule.value_dim, _HEADS, triton.next_power_of_2(rule.value_dim), **chip.launch,
    )  # fmt: skip
    return out
