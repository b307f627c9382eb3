"""Dual-chunk attention, with which Qwen's checkpoints go beyond the length of their training."""

from dataclasses import dataclass, replace
from functools import partial

from msgspec import Struct
from torch import Tensor

from headrace.kernels.long_context import DualChunks
from headrace.kernels.operands import Paging, Tokens
from headrace.layers.attention import Attention
from headrace.layers.ranges import Count, Size
from headrace.layers.rope import Rotary
from headrace.layers.weights import Scope


class DualChunkConfig(Struct, frozen=True, kw_only=True):
    """`dual_chunk_attention_config`. Its `sparse_attention_*` only approximate the same result."""

    chunk_size: Count
    local_size: Size
    original_max_position_embeddings: Size = 0

    def __post_init__(self) -> None:
        if 2 * self.local_size >= self.chunk_size:
            raise ValueError("local_size must be less than half of chunk_size")

    def matters(self, context_tokens: int) -> bool:
        """In a shorter context, plain attention gives the same."""
        trained = self.original_max_position_embeddings or self.chunk_size
        return context_tokens > min(self.chunk_size, trained)

    def apply(
        self, scope: Scope, attention: "partial[Attention]", rotary: Rotary
    ) -> "partial[Attention]":
        length, reach = self.chunk_size - self.local_size, self.chunk_size + 1
        chunks = DualChunks(
            length=length,
            farthest=self.chunk_size,
            trained=self.original_max_position_embeddings,
            parts=min(-(-scope.context_tokens // length), 3),
            rope=replace(scope, context_tokens=reach).rope(replace(rotary, period=reach)),
        )
        return partial(attention, rotary=replace(rotary, period=length), mix=_Mix(chunks))


@dataclass(frozen=True)
class _Mix:
    chunks: DualChunks

    def __call__(
        self, layer: Attention, queries: Tensor, pages: Tensor, paging: Paging, tokens: Tokens
    ) -> Tensor:
        attend = partial(layer.attend, pages, paging)
        return layer.ops.attend_dual_chunks(queries, layer.heads, self.chunks, tokens, attend)
