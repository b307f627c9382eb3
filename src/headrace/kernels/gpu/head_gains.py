"""Factors on what enters or leaves attention. As launches of their own they suit every kernel."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow

_BLOCK = 1024


@triton.jit
def _drain(
    mixed, lse, sinks,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, head = channels < HEADS * DIM, channels // DIM
    sink = tl.load(sinks + head, inside, 0.0).to(tl.float32)
    follow(CHAINED)
    kept = tl.sigmoid(tl.load(lse + token * HEADS + head, inside, 0.0) - sink)
    own = mixed + token * (HEADS * DIM) + channels
    tl.store(own, tl.load(own, inside).to(tl.float32) * kept, inside)


def drain(chip: Chip, mixed: Tensor, lse: Tensor, sinks: Tensor) -> None:
    """Take each sink's share of the softmax out of what its head has mixed."""
    tokens, channels = mixed.shape
    _drain[tokens, triton.cdiv(channels, _BLOCK)](
        mixed, lse, sinks, len(sinks), channels // len(sinks), _BLOCK, **chip.launch
    )


@triton.jit
def _temper(
    queries, positions, stride, strength,
    INTERVAL: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    intervals = (tl.load(positions + token) + 1) // INTERVAL
    gain = 1 + strength * tl.log(1 + intervals.to(tl.float32))
    follow(CHAINED)
    own, inside = queries + token * stride + channels, channels < CHANNELS
    tl.store(own, tl.load(own, inside).to(tl.float32) * gain, inside)


def temper(chip: Chip, queries: Tensor, positions: Tensor, interval: int, strength: float) -> None:
    tokens, channels = queries.shape
    _temper[tokens, triton.cdiv(channels, _BLOCK)](
        queries, positions, queries.stride(0), float(strength),
        interval, channels, _BLOCK, **chip.launch,
    )  # fmt: skip
