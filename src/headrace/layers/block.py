"""One layer of a decoder. Norms and residual sums ride on the neighbouring products."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from headrace.core.capacity import KVGroup
from headrace.kernels.operands import Norm, Paging, Tokens
from headrace.kernels.reference import Ops
from headrace.layers.dispatch import Lane, Phases
from headrace.layers.experts import Experts
from headrace.layers.mlp import MLP


class Mixer(Protocol):
    """The half of a block in which a token learns of those before it."""

    ops: Ops
    group: KVGroup  # what this one layer keeps

    def __call__(
        self,
        x: Tensor,
        norm: Norm,
        pages: Tensor,
        paging: Paging,
        tokens: Tokens,
        add_to: Tensor | None,
    ) -> Tensor: ...


class FeedForward(Protocol):
    """The half that treats each token alone: an MLP, or a mixture of experts."""

    def __call__(self, x: Tensor, norm: Norm, add_to: Tensor | None) -> Tensor: ...


def no_mlp(x: Tensor, norm: Norm, add_to: Tensor | None) -> Tensor:
    return x


@dataclass(frozen=True, eq=False)
class Block:
    attention_norm: Norm
    attention: Mixer
    mlp_norm: Norm
    mlp: FeedForward

    def __call__(self, x: Tensor, pages: Tensor, paging: Paging, tokens: Tokens) -> Tensor:
        """The next residual stream. `x` may be overwritten."""
        x = self.attention(x, self.attention_norm, pages, paging, tokens, add_to=x)
        return self.mlp(x, self.mlp_norm, add_to=x)

    @property
    def experts(self) -> Experts | None:
        """Those of a block with no more to it than its two halves."""
        return self.mlp if type(self) is Block and isinstance(self.mlp, Experts) else None

    @property
    def ends_plainly(self) -> bool:
        """Whether its second half needs nothing but a token's state: no adapter, and no route."""
        if type(self) is not Block or not isinstance(self.mlp, MLP):
            return False
        return self.mlp.up.adapted is None and self.mlp.down.adapted is None

    def phases(
        self, x: Tensor, pages: Tensor, paging: Paging, tokens: Tokens, lane: Lane | None
    ) -> Phases:
        """The same as a call, with a pause wherever tokens travel."""
        if lane is None or self.experts is None:
            return self(x, pages, paging, tokens)
        x = self.attention(x, self.attention_norm, pages, paging, tokens, add_to=x)
        return (yield from self.experts.phases(x, self.mlp_norm, x, lane))


@dataclass(frozen=True, eq=False)
class SandwichBlock(Block):
    """Also normalizes what each half adds to the residual stream."""

    attention_output_norm: Norm
    mlp_output_norm: Norm

    def __call__(self, x: Tensor, pages: Tensor, paging: Paging, tokens: Tokens) -> Tensor:
        ops = self.attention.ops
        y = self.attention(x, self.attention_norm, pages, paging, tokens, add_to=None)
        x = ops.normalize(y, self.attention_output_norm, add_to=x)
        y = self.mlp(x, self.mlp_norm, add_to=None)
        return ops.normalize(y, self.mlp_output_norm, add_to=x)
