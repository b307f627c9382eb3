"""Llama, whose shape most other families vary."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from headrace.kernels.operands import Norm
from headrace.layers.attention import Attention
from headrace.layers.block import Block, FeedForward, Mixer
from headrace.layers.decoder import Decoder
from headrace.layers.dual_chunks import DualChunkConfig
from headrace.layers.mlp import MLP
from headrace.layers.ranges import AboveOne, Count, Fraction, Positive
from headrace.layers.rope import Rotary, Scaling, Unscaled
from headrace.layers.weights import Scope
from headrace.models.config import ACTIVATIONS, ActivationName, DecoderConfig
from headrace.models.registry import architecture


class LlamaConfig(DecoderConfig, frozen=True, kw_only=True):
    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    max_position_embeddings: Count = 2048
    hidden_act: ActivationName = "silu"
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: AboveOne = 10_000.0
    rope_scaling: Scaling = Unscaled()
    partial_rotary_factor: Fraction | None = None
    dual_chunk_attention_config: DualChunkConfig | None = None  # Qwen's families honour it

    def __post_init__(self) -> None:
        super().__post_init__()
        for layer in range(self.layers):
            self.rotary(layer)  # refuses what it could not build

    @property
    def context_tokens(self) -> int:
        return self.rope_scaling.reach(self.max_position_embeddings)

    def rotary(self, layer: int) -> Rotary:
        channels = self.rope_scaling.channels(self.head_size, self.partial_rotary_factor)
        return Rotary(channels, self.rope_theta, self.rope_scaling, self.max_position_embeddings)

    def norm(self, scope: Scope, size: int | None = None) -> Norm:
        return scope.rms_norm(size or self.hidden_size, self.rms_norm_eps)

    def feed_forward(self, scope: Scope, layer: int) -> FeedForward:
        return mlp(self, scope)

    def head_norms(self, scope: Scope) -> tuple[Norm, Norm]:
        """For the families that normalize each query and key."""
        size = self.head_size
        return self.norm(scope / "q_norm", size), self.norm(scope / "k_norm", size)


class WindowedConfig(LlamaConfig, frozen=True, kw_only=True):
    """For the families in which some layers see only a window."""

    sliding_window: Count | None = 4096
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    def __post_init__(self) -> None:
        self.check_each_layer("layer_types", self.layer_types)
        super().__post_init__()

    def slides_by_default(self, layer: int) -> bool:
        return True

    def slides(self, layer: int) -> bool:
        if self.layer_types is None:
            return self.slides_by_default(layer)
        return self.layer_types[layer] == "sliding_attention"

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer) else None


def attention(c: LlamaConfig, scope: Scope, layer: int) -> "partial[Attention]":
    """Llama's attention, to be called with whatever a family does otherwise."""
    return partial(
        Attention,
        scope,
        c.hidden_size,
        c.heads(layer),
        rotary=c.rotary(layer),
        qkv_bias=c.attention_bias,
        output_bias=c.attention_bias,
    )


def mlp(c: LlamaConfig, scope: Scope) -> MLP:
    activation = ACTIVATIONS[c.hidden_act]
    return MLP(scope, c.hidden_size, c.intermediate_size, activation, bias=c.mlp_bias)


def fused_mlp(c: LlamaConfig, scope: Scope) -> MLP:
    names = "gate_up_proj", "gate_up_proj", "down_proj"
    return MLP(scope, c.hidden_size, c.intermediate_size, ACTIVATIONS[c.hidden_act], names=names)


def llama_with(c: LlamaConfig, scope: Scope, attend: Callable[[Scope, int], Mixer]) -> Decoder:
    """Llama with another attention."""

    def block(at: Scope, layer: int) -> Block:
        return Block(
            c.norm(at / "input_layernorm"),
            attend(at / "self_attn", layer),
            c.norm(at / "post_attention_layernorm"),
            c.feed_forward(at / "mlp", layer),
        )

    return Decoder(scope, c, block, c.norm)


@architecture("LlamaForCausalLM", "llama", LlamaConfig)
def llama(c: LlamaConfig, scope: Scope) -> Decoder:
    return llama_with(c, scope, lambda at, layer: attention(c, at, layer)())
