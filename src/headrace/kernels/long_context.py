"""The operands of two kinds of attention for long contexts: dual chunks, and double sparsity."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from torch import Tensor

from headrace.kernels.operands import Heads, Rope, Tokens

# `Ops.attend` over one layer's pages, given its queries, heads, tokens and `lse`.
Attend: TypeAlias = Callable[[Tensor, Heads, Tokens, Tensor | None], Tensor]

TREE_KEYS = 64  # the bits of `Tokens.ancestors`


@dataclass(frozen=True, eq=False)
class DualChunks:
    """Positions start again in each chunk of `length` tokens, so no distance exceeds `farthest`.

    A query at offset `o` is rotated to `o` for its own chunk, to `min(o + length, farthest)` for
    the one before, and to `min(2 * length - 1, farthest)` for all earlier ones. These are the
    three parts of its attention. The first part is always the one that begins at key 0: it needs
    no window, so it gets the fastest kernel, and a short sequence has no other.
    """

    length: int
    farthest: int
    trained: int  # past this many tokens, scores grow by `0.1 * log(tokens / trained)`; 0 for never
    parts: int  # the most that a token of the served context has
    rope: Rope  # up to `farthest`, without starting again

    def heads(self, whole: Heads, part: int) -> Heads:
        return replace(whole, window=self.length, chunked=True) if part else whole


@dataclass(frozen=True, eq=False)
class Sparsity:
    """A query head attends to the `keys` keys that score highest on `channels` channels alone.

    Keys are stored with those channels first, and queries are put in the same order. So there is
    no second copy of them, and pages stay what every other part of the engine expects.
    The `recent` newest keys always count among the highest. Ties go to the newer key.
    """

    order: Tensor  # [kv heads, head dim]: each head's channels, the heaviest first
    channels: int
    keys: int
    recent: int
