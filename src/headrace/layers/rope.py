"""Rotary position tables, and the ways in which checkpoints stretch them.

Cached keys must stay valid, so a table never changes. A scaling that depends on the length of
the sequence is worked out once, for a sequence that fills the served context.
"""

import math
from dataclasses import dataclass
from typing import TypeAlias

import torch
from msgspec import Struct
from torch import Tensor

from headrace.layers.ranges import Count, Fraction, Positive


class Unscaled(Struct, frozen=True, kw_only=True, tag_field="rope_type", tag="default"):
    """Plain RoPE, and the base of every scaling. Fields are named as in `config.json`."""

    def frequencies(self, rotary: "Rotary", context_tokens: int) -> Tensor:
        """Radians a position, for each pair of channels."""
        return 1 / rotary.periods()

    def channels(self, head_size: int, fraction: float | None) -> int:
        """How many of a head's channels are paired."""
        return int(head_size * (fraction or 1))

    def amplitude(self, rotary: "Rotary") -> float:
        return 1.0

    def latent_gain(self, max_positions: int) -> float:
        """What latent attention multiplies its scores by, since it rotates only some channels."""
        return 1.0

    def reach(self, max_positions: int) -> int:
        """The context that a checkpoint with this `max_position_embeddings` is meant for."""
        return max_positions


class Interpolated(Unscaled, frozen=True, kw_only=True, tag="linear"):
    factor: Positive

    def frequencies(self, rotary: "Rotary", context_tokens: int) -> Tensor:
        return 1 / rotary.periods() / self.factor


class Proportional(Unscaled, frozen=True, kw_only=True, tag="proportional"):
    """Pairs the channels of the whole head, but turns only the fastest pairs."""

    partial_rotary_factor: Fraction = 1.0
    factor: Positive = 1.0

    def channels(self, head_size: int, fraction: float | None) -> int:
        return head_size

    def frequencies(self, rotary: "Rotary", context_tokens: int) -> Tensor:
        frequencies = 1 / rotary.periods() / self.factor
        frequencies[int(self.partial_rotary_factor * rotary.channels // 2) :] = 0
        return frequencies


class Dynamic(Unscaled, frozen=True, kw_only=True, tag="dynamic"):
    """Raises the base once the context is longer than the checkpoint's own."""

    factor: Positive

    def frequencies(self, rotary: "Rotary", context_tokens: int) -> Tensor:
        excess = max(context_tokens / rotary.max_positions - 1, 0)
        growth = (1 + self.factor * excess) ** (rotary.channels / (rotary.channels - 2))
        return 1 / rotary.periods(growth)


class Llama3(Unscaled, frozen=True, kw_only=True, tag="llama3"):
    """Slows the channels that turned few times in the original context."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Count | None = None

    def frequencies(self, rotary: "Rotary", context_tokens: int) -> Tensor:
        plain = 1 / rotary.periods()
        turns = plain * (self.original_max_position_embeddings or rotary.max_positions) / math.tau
        kept = _ramp(turns, self.low_freq_factor, self.high_freq_factor)
        return _blend(plain / self.factor, plain, kept)


class _Extended(Unscaled, frozen=True, kw_only=True):
    factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    attention_factor: Positive | None = None

    def original(self, max_positions: int) -> int:
        return self.original_max_position_embeddings or max_positions

    def stretch(self, max_positions: int) -> float:
        return self.factor or max_positions / self.original(max_positions)


class Yarn(_Extended, frozen=True, kw_only=True, tag="yarn"):
    """Slows channels by their index, and sharpens attention to make up for it."""

    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    def frequencies(self, rotary: "Rotary", context_tokens: int) -> Tensor:
        # The pairs of channels that turn `beta` times in the original context.
        original = self.original(rotary.max_positions)
        fast, slow = (
            rotary.channels / 2 * math.log(original / (beta * math.tau), rotary.theta)
            for beta in (self.beta_fast or 32, self.beta_slow or 1)
        )
        if self.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        periods = rotary.periods()
        slowed = _ramp(torch.arange(len(periods)), max(fast, 0), min(slow, rotary.channels - 1))
        return _blend(1 / (periods * self.stretch(rotary.max_positions)), 1 / periods, 1 - slowed)

    def amplitude(self, rotary: "Rotary") -> float:
        gain = self._gain(rotary.max_positions)
        if self.attention_factor is None and self.mscale and self.mscale_all_dim:
            return (1 + gain * self.mscale) / (1 + gain * self.mscale_all_dim)
        return self.attention_factor or 1 + gain

    def reach(self, max_positions: int) -> int:
        return max(max_positions, int(self.original(max_positions) * self.stretch(max_positions)))

    def latent_gain(self, max_positions: int) -> float:
        return (1 + self._gain(max_positions) * (self.mscale_all_dim or 0)) ** 2

    def _gain(self, max_positions: int) -> float:
        return 0.1 * math.log(max(self.stretch(max_positions), 1))


class LongRope(_Extended, frozen=True, kw_only=True, tag="longrope"):
    """Slows each pair of channels by its own factor, from one of two lists."""

    short_factor: tuple[Positive, ...]
    long_factor: tuple[Positive, ...]

    def frequencies(self, rotary: "Rotary", context_tokens: int) -> Tensor:
        is_long = context_tokens > self.original(rotary.max_positions)
        factors = self.long_factor if is_long else self.short_factor
        return 1 / (rotary.periods() * torch.tensor(factors, dtype=torch.float32))

    def amplitude(self, rotary: "Rotary") -> float:
        stretch = max(self.stretch(rotary.max_positions), 1)
        gain = math.log(stretch, self.original(rotary.max_positions))
        return self.attention_factor or math.sqrt(1 + gain)


Scaling: TypeAlias = Unscaled | Interpolated | Proportional | Dynamic | Llama3 | Yarn | LongRope


@dataclass(frozen=True)
class Rotary:
    """How a layer rotates the first `channels` of each head."""

    channels: int
    theta: float
    scaling: Scaling
    max_positions: int
    period: int | None = None  # positions start again at its multiples

    def __post_init__(self) -> None:
        if self.channels < 4 or self.channels % 2:
            raise ValueError(f"RoPE needs an even number of channels from 4, not {self.channels}")
        if isinstance(self.scaling, LongRope):
            lengths = {len(self.scaling.short_factor), len(self.scaling.long_factor)}
            if lengths != {self.channels // 2}:
                raise ValueError(f"short_factor and long_factor need {self.channels // 2} entries")

    def periods(self, growth: float = 1.0) -> Tensor:
        """Positions a radian, before any scaling."""
        return (self.theta * growth) ** (torch.arange(0, self.channels, 2).float() / self.channels)

    def fill(self, table: Tensor) -> None:
        # Angles are rounded to float32, as they were in training.
        frequencies = self.scaling.frequencies(self, len(table)).to(table.device)
        positions = torch.arange(len(table), device=table.device) % (self.period or len(table))
        angles = positions.float().outer(frequencies)
        cosines, sines = table.chunk(2, 1)
        torch.cos(angles, out=cosines)
        torch.sin(angles, out=sines)
        table.mul_(self.scaling.amplitude(self))


def _blend(slow: Tensor, plain: Tensor, kept: Tensor) -> Tensor:
    # `torch.lerp` rounds otherwise, and a frequency's last bit shows at long positions.
    return slow * (1 - kept) + plain * kept


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    """0 up to `start` and 1 from `end`; a step if they are equal."""
    return ((x - start) / (end - start or 1e-3)).clamp(0, 1)
