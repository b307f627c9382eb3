"""Gemma 2 and the text model of Gemma 3: windows, softcaps, and norms around each half."""

from dataclasses import replace
from typing import ClassVar

from headrace.kernels.operands import Norm
from headrace.layers.block import Block, SandwichBlock
from headrace.layers.decoder import Decoder
from headrace.layers.mlp import MLP
from headrace.layers.ranges import AboveOne, Count, Positive
from headrace.layers.rope import Rotary, Scaling, Unscaled
from headrace.layers.weights import Scope
from headrace.models.config import ACTIVATIONS, ActivationName
from headrace.models.families.llama import WindowedConfig, attention
from headrace.models.registry import architecture


class Gemma2Config(WindowedConfig, frozen=True, kw_only=True):
    normalizes_heads: ClassVar[bool] = False

    vocab_size: Count = 256000
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 8192
    tie_word_embeddings: bool = True
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0
    use_bidirectional_attention: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_bidirectional_attention:
            raise ValueError("use_bidirectional_attention is for embedding, not for generating")

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0

    def norm(self, scope: Scope, size: int | None = None) -> Norm:
        return scope.rms_norm(size or self.hidden_size, self.rms_norm_eps, offset=1.0)


class Gemma3Config(Gemma2Config, frozen=True, kw_only=True):
    normalizes_heads: ClassVar[bool] = True

    vocab_size: Count = 262208
    max_position_embeddings: Count = 131072
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool | None = False
    sliding_window_pattern: Count = 6
    rope_theta: AboveOne = 1_000_000.0
    rope_local_base_freq: AboveOne = 10_000.0
    rope_local_scaling: Scaling = Unscaled()

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def rotary(self, layer: int) -> Rotary:
        rotary = super().rotary(layer)
        if self.slides(layer):
            return replace(rotary, theta=self.rope_local_base_freq, scaling=self.rope_local_scaling)
        return rotary


@architecture("Gemma3ForCausalLM", "gemma3_text", Gemma3Config)
@architecture("Gemma2ForCausalLM", "gemma2", Gemma2Config)
def gemma(c: Gemma2Config, scope: Scope) -> Decoder:
    def block(at: Scope, layer: int) -> Block:
        return SandwichBlock(
            c.norm(at / "input_layernorm"),
            attention(c, at / "self_attn", layer)(
                norms=c.head_norms(at / "self_attn") if c.normalizes_heads else None,
                scale=c.query_pre_attn_scalar**-0.5,
                softcap=c.attn_logit_softcapping,
            ),
            c.norm(at / "pre_feedforward_layernorm"),
            MLP(at / "mlp", c.hidden_size, c.intermediate_size, ACTIVATIONS[c.hidden_activation]),
            c.norm(at / "post_attention_layernorm"),
            c.norm(at / "post_feedforward_layernorm"),
        )

    scale = c.hidden_size**0.5
    return Decoder(
        scope, c, block, c.norm, embedding_scale=scale, softcap=c.final_logit_softcapping
    )
