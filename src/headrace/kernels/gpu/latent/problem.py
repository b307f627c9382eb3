"""What the kernels of both forms are given."""

from dataclasses import dataclass
from math import e, log2
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.operands import Latent, Paging, Tokens

# Finite, so that a token that has seen no key yet gives no NaN.
FLOOR = tl.constexpr(-1e30)


class Blocks(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    ahead: bool = False  # the next block of keys is asked for in L2
    panel: int = 256  # channels of the latent in one product


@dataclass(frozen=True, eq=False)
class Problem:
    """One layer in one step. Scores are in base 2 inside the kernels."""

    chip: Chip
    latent: Latent
    pages: Tensor
    paging: Paging
    tokens: Tokens

    @property
    def scale_log2(self) -> float:
        return self.latent.scale * log2(e)

    @property
    def rotation(self) -> tuple[Tensor, Tensor, int]:
        table = self.latent.rope.table
        return self.tokens.positions, table, len(table) - 1


def block_for(channels: int) -> int:
    """A product takes no fewer than 16 channels."""
    return max(triton.next_power_of_2(channels), 16)


@triton.jit
def angles_at(
    token, real, positions, angles, last_position, ROTATED: tl.constexpr, BLOCK: tl.constexpr
):
    pairs = tl.arange(0, BLOCK // 2)[None, :]
    position = tl.minimum(tl.load(positions + token, real, 0), last_position)
    cosines, inside = angles + position[:, None] * ROTATED + pairs, pairs < ROTATED // 2
    return tl.load(cosines, inside, 0.0), tl.load(cosines + ROTATED // 2, inside, 0.0)


@triton.jit
def load_rotated(starts, real, cos, sin, ROTATED: tl.constexpr, INTERLEAVED: tl.constexpr):
    """The channels from each of `starts`, rotated, in pairs, and padded with zeros."""
    if INTERLEAVED:
        channels = tl.arange(0, 2 * cos.shape[1])[None, :]
        x = tl.load(starts[:, None] + channels, real[:, None] & (channels < ROTATED), 0.0)
        low, high = tl.split(tl.reshape(x, (cos.shape[0], cos.shape[1], 2)))
    else:
        pairs = tl.arange(0, cos.shape[1])[None, :]
        lows, inside = starts[:, None] + pairs, real[:, None] & (pairs < ROTATED // 2)
        low, high = tl.load(lows, inside, 0.0), tl.load(lows + ROTATED // 2, inside, 0.0)
    return tl.interleave(low * cos - high * sin, high * cos + low * sin)


@triton.jit
def weigh(scores, scale, peak, mass):
    """One block of a running softmax: its weights, and by how much the earlier ones fade."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
    fade = tl.exp2(peak - new_peak)
    return weights, fade, new_peak, tl.fma(mass, fade, tl.sum(weights, 1))
