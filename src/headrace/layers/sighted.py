"""Cross-attention to images whose encoder states are the first tokens of a prompt.

Those tokens leave their keys in the pages, so they are chunked, cached and preempted like any
prefix. Both kinds of attention have a window as long as the context, which a token places so that
it begins where it wants: after the images for self-attention, at its own image for the other.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headrace.kernels.operands import Paging, Tokens
from headrace.kernels.reference import Ops
from headrace.layers.attention import Attention, mix_plainly
from headrace.layers.beside import beside
from headrace.layers.block import Block


@dataclass(frozen=True, eq=False)
class Sighted(Tokens):
    """A step's tokens with their positions in the text, and as each attention sees them."""

    text: Tokens
    images: Tokens
    seeing: Tensor  # [tokens, 1]: 1 if the token has an image to look at, else 0
    states: tuple[Tensor, Tensor] | None = None  # which tokens are an image's, and their states


def sighted(ops: Ops, tokens: Tokens, bounds: Tensor, window: int) -> Sighted:
    """`bounds` is [3, tokens]: where a token's text begins, and its images begin and end."""
    begins, lows, highs = bounds
    in_text, at_text, at_image, visible, places = (torch.empty_like(tokens.ids) for _ in range(5))
    no_tree = torch.empty_like(tokens.ancestors)
    seeing = tokens.ids.new_empty(len(tokens.ids), 1, dtype=ops.activations)

    def derive() -> None:
        torch.sub(tokens.positions, begins, out=in_text).clamp_(min=0)
        torch.add(begins, window - 1, out=at_text)
        torch.add(lows, window - 1, out=at_image)
        torch.clamp(highs, min=1, out=visible)  # attention needs some key, even in vain
        torch.sub(visible, 1, out=places)
        seeing.copy_(highs[:, None] > 0)
        no_tree.zero_()

    beside(ops, derive)
    return Sighted(
        **vars(replace(tokens, positions=in_text)),
        text=replace(tokens, positions=at_text),
        images=Tokens(tokens.ids, tokens.rows, at_image, places, visible, no_tree),
        seeing=seeing,
    )


def mix_text(
    layer: Attention, queries: Tensor, pages: Tensor, paging: Paging, tokens: Tokens
) -> Tensor:
    sight = tokens.text if isinstance(tokens, Sighted) else tokens
    return mix_plainly(layer, queries, pages, paging, sight)


@dataclass(frozen=True, eq=False)
class CrossBlock(Block):
    """Adds nothing to a token that has no image. Each gate is one number, before its tanh."""

    attention: Attention
    attention_gate: Tensor
    mlp_gate: Tensor

    def __call__(self, x: Tensor, pages: Tensor, paging: Paging, tokens: Tokens) -> Tensor:
        if not isinstance(tokens, Sighted):  # the server takes only text
            return x
        ops, cross, seeing = self.attention.ops, self.attention, tokens.seeing

        def add(y: Tensor, gate: Tensor) -> None:
            beside(ops, lambda: x.addcmul_(y, seeing * gate.tanh()))

        # Text leaves keys too, so that no page is read before it is written.
        inputs = ops.normalize(x, self.attention_norm)
        if tokens.states is not None:
            inputs.index_copy_(0, *tokens.states)
        queries = cross.remember(inputs, None, pages, paging, tokens)
        mixed = mix_plainly(cross, queries, pages, paging, tokens.images)
        add(cross.output(mixed), self.attention_gate)
        add(self.mlp(x, self.mlp_norm, None), self.mlp_gate)
        return x
