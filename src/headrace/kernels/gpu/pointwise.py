"""Kernels that touch each token on its own: embedding, norms, activations and copies."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow
from headrace.kernels.operands import Activation, Norm

_BLOCK = 2048


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def activated(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    return x


@triton.jit(do_not_specialize=["vocabulary"])
def _embed(
    weight, ids, out, vocabulary, scale,
    CHANNELS: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    row = tl.load(ids + token).to(tl.int64)
    known = (row >= 0) & (row < vocabulary)
    x = tl.load(weight + row * CHANNELS + channels, inside & known, 0.0).to(tl.float32) * scale
    if ADD:
        x += tl.load(out + token * CHANNELS + channels, inside).to(tl.float32)
    tl.store(out + token * CHANNELS + channels, x, inside)


def embed(weight: Tensor, ids: Tensor, scale: float, out: Tensor, add: bool) -> None:
    # Not chained: it starts a step's chain, whose kernels read the tokens before they wait.
    vocabulary, channels = weight.shape
    grid = len(ids), triton.cdiv(channels, _BLOCK)
    _embed[grid](weight, ids, out, vocabulary, float(scale), channels, add, _BLOCK)


@triton.jit
def _normalize(
    x, weight, bias, out, x_stride, eps, offset,
    CHANNELS: tl.constexpr, CENTERED: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    gain = tl.load(weight + channels, inside).to(tl.float32) + offset
    follow(CHAINED)
    y = tl.load(x + token * x_stride + channels, inside, 0.0).to(tl.float32)
    if CENTERED:
        y = tl.where(inside, y - tl.sum(y) / CHANNELS, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y) / CHANNELS + eps) * gain
    if bias is not None:
        y += tl.load(bias + channels, inside).to(tl.float32)
    if ADD:
        y += tl.load(out + token * CHANNELS + channels, inside).to(tl.float32)
    tl.store(out + token * CHANNELS + channels, y, inside)


def normalize(chip: Chip, x: Tensor, norm: Norm, out: Tensor, add: bool) -> None:
    tokens, channels = x.shape
    block = triton.next_power_of_2(channels)
    _normalize[(tokens,)](
        x, norm.weight, norm.bias, out, x.stride(0), norm.eps, float(norm.offset),
        channels, norm.centered, add, block,
        num_warps=min(max(block // 512, 1), 8), **chip.launch,
    )  # fmt: skip


@triton.jit
def _activate(
    x, out,
    CHANNELS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    # Last tokens first: the product that made them has left those in the L2 cache.
    token = ((tl.num_programs(0) - 1 - tl.program_id(0)) // blocks).to(tl.int64)
    channels = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    source = x + token * (CHANNELS * (1 + GATED)) + channels
    follow(CHAINED)
    y = activated(tl.load(source, inside).to(tl.float32), ACTIVATION)
    if GATED:
        y *= tl.load(source + CHANNELS, inside).to(tl.float32)
    if ADD:
        y += tl.load(out + token * CHANNELS + channels, inside).to(tl.float32)
    tl.store(out + token * CHANNELS + channels, y, inside)


def activate(
    chip: Chip, x: Tensor, activation: Activation, gated: bool, out: Tensor, add: bool
) -> None:
    tokens, channels = out.shape
    block = _BLOCK if channels % _BLOCK == 0 else _BLOCK // 2
    grid = (tokens * triton.cdiv(channels, block),)
    _activate[grid](x, out, channels, activation, gated, add, block, **chip.launch)


@triton.jit
def _copy_rows(
    x, indexes, out, x_stride, out_stride,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    follow(CHAINED)
    source = row
    if indexes is not None:
        source = tl.load(indexes + row).to(tl.int64)
    values = tl.load(x + source * x_stride + channels, inside)
    tl.store(out + row * out_stride + channels, values, inside)


def copy_rows(chip: Chip, x: Tensor, out: Tensor, indexes: Tensor | None) -> None:
    channels = out.shape[1] if out.dim() > 1 else 1
    block = min(triton.next_power_of_2(channels), _BLOCK)
    grid = len(out), triton.cdiv(channels, block)
    _copy_rows[grid](x, indexes, out, x.stride(0), out.stride(0), channels, block, **chip.launch)
