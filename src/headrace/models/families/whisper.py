"""Whisper's decoder. Its encoder's states are the first tokens of every prompt.

Each layer has two KV groups. In one, those tokens leave the keys of cross-attention, so a clip is
paged, cached and preempted like any prefix. The other is self-attention with a window, which the
text's tokens place so that it begins where the clip ends.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from headrace.core.errors import LaunchError
from headrace.kernels.operands import Norm, Paging, Tokens
from headrace.layers.attention import Attention
from headrace.layers.batch import Batch
from headrace.layers.beside import beside
from headrace.layers.block import Block, no_mlp
from headrace.layers.decoder import Decoder, Names
from headrace.layers.linear import ColumnLinear
from headrace.layers.mlp import MLP
from headrace.layers.ranges import Count
from headrace.layers.sharding import Share
from headrace.layers.weights import Scope
from headrace.models.config import ACTIVATIONS, ActivationName, DecoderConfig
from headrace.models.registry import architecture

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")
_NAMES = Names(
    embedding="model.decoder.embed_tokens",
    positions="model.decoder.embed_positions",
    norm="model.decoder.layer_norm",
    head="proj_out",
)


class WhisperConfig(DecoderConfig, frozen=True, kw_only=True):
    aliases: ClassVar[Mapping[str, str]] = {
        "d_model": "hidden_size",
        "decoder_attention_heads": "num_attention_heads",
        "max_target_positions": "max_position_embeddings",
    }

    vocab_size: Count = 51865
    hidden_size: Count = 384
    num_hidden_layers: Count = 4  # the encoder's
    num_attention_heads: Count = 6
    max_position_embeddings: Count = 448
    tie_word_embeddings: bool = True
    decoder_layers: Count = 4
    decoder_ffn_dim: Count = 1536
    max_source_positions: Count = 1500
    activation_function: ActivationName = "gelu"

    @property
    def layers(self) -> int:
        """A block has one attention, so each layer is two."""
        return 2 * self.decoder_layers

    @property
    def context_tokens(self) -> int:
        return self.max_source_positions + self.max_position_embeddings


@dataclass(frozen=True, eq=False)
class _Sights(Tokens):
    """A step's tokens with their positions in the text, and as each attention sees them."""

    text: Tokens
    clip: Tokens


class _SelfAttention(Attention):
    def __call__(  # type: ignore[override]
        self, x: Tensor, norm: Norm, pages: Tensor, paging: Paging, tokens: _Sights, add_to: Tensor
    ) -> Tensor:
        return super().__call__(x, norm, pages, paging, tokens.text, add_to)


class _CrossAttention(Attention):
    def __init__(self, scope: Scope, size: int, *arguments: Any, **options: Any) -> None:
        super().__init__(scope, size, *arguments, **options)
        self.queries = ColumnLinear(scope, size, [("q_proj", Share.whole(size))], bias=True)

    def hear(self, states: Tensor, pages: Tensor, paging: Paging, tokens: Tokens) -> None:
        qkv = self.ops.linear(states, self.qkv.matrix, bias=self.qkv.bias)
        self.ops.store_kv(qkv, self.heads, pages, paging, tokens, units=self.units)

    def __call__(  # type: ignore[override]
        self, x: Tensor, norm: Norm, pages: Tensor, paging: Paging, tokens: _Sights, add_to: Tensor
    ) -> Tensor:
        place = self.heads, pages, paging, tokens.clip
        mixed = self.ops.attend(self.queries(x, norm), *place, self.scale, units=self.units)
        return self.output(mixed, add_to)


class Whisper(Decoder):
    # A shared prefix is read without masks, and so past the end of the clip.
    shares_prefixes = False

    def __init__(self, c: WhisperConfig, scope: Scope) -> None:
        self._clip_tokens, self._window = c.max_source_positions, c.max_position_embeddings
        size, heads = c.hidden_size, c.heads(0)
        biased: dict[str, Any] = {"qkv_bias": True, "output_bias": True, "names": _PROJECTIONS}

        def norm(at: Scope) -> Norm:
            return at.layer_norm(size, 1e-5)

        def block(_: Scope, half: int) -> Block:
            at = scope / "model.decoder.layers" / (half // 2)
            if half % 2 == 0:
                windowed = replace(heads, window=self._window)
                own: Any = _SelfAttention(at / "self_attn", size, windowed, **biased)
                first = norm(at / "self_attn_layer_norm")
                return Block(first, own, first, no_mlp)
            cross: Any = _CrossAttention(at / "encoder_attn", size, heads, **biased)
            activation = ACTIVATIONS[c.activation_function]
            mlp = MLP(at, size, c.decoder_ffn_dim, activation, bias=True, names=("fc1", "fc2"))
            return Block(
                norm(at / "encoder_attn_layer_norm"), cross, norm(at / "final_layer_norm"), mlp
            )

        text = replace(scope, context_tokens=self._window)
        super().__init__(text, c, block, norm, learned_positions=self._window, names=_NAMES)
        self.weights[:] = [each for each in self.weights if not each.name.endswith("k_proj.bias")]

    def forward(
        self,
        batch: Batch,
        hidden: Tensor | None = None,
        taps: tuple[Sequence[int], Tensor] | None = None,
        given: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        if given is not None:
            heard = Tokens(*(column[given[0]] for column in vars(batch.tokens).values()))
            for _, block, group, pool in self._stack:
                if isinstance(cross := block.attention, _CrossAttention):
                    pages = batch.groups[group]
                    cross.hear(given[1], pages.layers[pool], pages.paging, heard)
        return super().forward(replace(batch, tokens=self._sights(batch.tokens)), hidden, taps)

    def _sights(self, tokens: Tokens) -> _Sights:
        """The clip's own tokens run through the blocks too, but nothing reads what they yield."""
        end, pinned = self._clip_tokens, self._clip_tokens + self._window - 1
        in_text, windowed, visible, places = (torch.empty_like(tokens.ids) for _ in range(4))
        no_tree = torch.empty_like(tokens.ancestors)

        def derive() -> None:
            torch.sub(tokens.positions, end, out=in_text)
            windowed.copy_(tokens.positions).masked_fill_(in_text >= 0, pinned)
            torch.clamp(tokens.visible, max=end, out=visible)
            torch.clamp(tokens.places, max=end - 1, out=places)
            no_tree.zero_()

        beside(self.ops, derive)
        return _Sights(
            **vars(replace(tokens, positions=in_text)),
            text=replace(tokens, positions=windowed),
            clip=replace(tokens, places=places, visible=visible, ancestors=no_tree),
        )


@architecture(
    "WhisperForConditionalGeneration", "whisper", WhisperConfig, extras=r"^model\.encoder\."
)
def whisper(c: WhisperConfig, scope: Scope) -> Decoder:
    if scope.mesh.size > 1:
        raise LaunchError("Whisper runs on one rank: remove --tp-size and --pp-size.")
    return Whisper(c, scope)
