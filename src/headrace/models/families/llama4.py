"""Llama 4's text model: layers with RoPE see only their own chunk, and the others see all."""

from dataclasses import replace
from typing import ClassVar, Literal

from headrace.kernels.operands import Heads, Norm, Routing
from headrace.layers.attention import Attention
from headrace.layers.block import FeedForward
from headrace.layers.decoder import Decoder
from headrace.layers.experts import Experts
from headrace.layers.mlp import MLP
from headrace.layers.ranges import AboveOne, Count, Positive, Size
from headrace.layers.weights import Scope
from headrace.models.config import ACTIVATIONS
from headrace.models.families.llama import LlamaConfig, attention, llama_with
from headrace.models.fused_experts import Fusion
from headrace.models.registry import architecture


class Llama4Config(LlamaConfig, frozen=True, kw_only=True):
    fused_experts: ClassVar[Fusion] = Fusion(transposed=True)

    vocab_size: Count = 202048
    hidden_size: Count = 5120
    intermediate_size: Count = 8192  # of an expert
    intermediate_size_mlp: Count = 16384
    num_hidden_layers: Count = 48
    num_attention_heads: Count = 40
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    rope_theta: AboveOne = 500_000.0
    num_local_experts: Count = 16
    num_experts_per_tok: Count = 1
    moe_layers: tuple[int, ...] | None = None
    interleave_moe_layer_step: Count = 1
    use_qk_norm: bool = True
    no_rope_layers: tuple[int, ...] | None = None  # despite the name, 1 where a layer rotates
    no_rope_layer_interval: Count = 4
    attention_chunk_size: Count | None = 8192
    layer_types: tuple[Literal["full_attention", "chunked_attention"], ...] | None = None
    attn_temperature_tuning: bool | Size = True
    floor_scale: Count = 8192
    attn_scale: float = 0.1

    def __post_init__(self) -> None:
        self.check_each_layer("no_rope_layers", self.no_rope_layers or None)
        self.check_each_layer("layer_types", self.layer_types)
        if self.partial_rotary_factor not in (None, 1):
            raise ValueError("partial_rotary_factor must be 1")
        super().__post_init__()

    def rotates(self, layer: int) -> bool:
        if self.no_rope_layers:
            return bool(self.no_rope_layers[layer])
        return (layer + 1) % self.no_rope_layer_interval != 0

    def window(self, layer: int) -> int | None:
        chunked = self.rotates(layer)
        if self.layer_types is not None:
            chunked = self.layer_types[layer] == "chunked_attention"
        return self.attention_chunk_size if chunked else None

    def heads(self, layer: int) -> Heads:
        return replace(super().heads(layer), chunked=self.window(layer) is not None)

    def routing(self) -> Routing:
        return Routing(self.num_local_experts, self.num_experts_per_tok, "sigmoid")

    def feed_forward(self, scope: Scope, layer: int) -> FeedForward:
        sparse = (layer + 1) % self.interleave_moe_layer_step == 0
        if self.moe_layers is not None:
            sparse = layer in self.moe_layers
        activation = ACTIVATIONS[self.hidden_act]
        if not sparse:
            return MLP(scope, self.hidden_size, self.intermediate_size_mlp, activation)
        return Experts(
            scope,
            self.hidden_size,
            self.intermediate_size,
            activation,
            self.routing(),
            shared_size=self.intermediate_size,
            names=("router", "shared_expert"),
            weighs_inputs=True,
        )


def _attention(c: Llama4Config, scope: Scope, layer: int) -> Attention:
    plain = attention(c, scope, layer)
    if not c.rotates(layer):
        tempering = (c.floor_scale, c.attn_scale) if c.attn_temperature_tuning else None
        return plain(rotary=None, tempering=tempering)
    # The norm has no weights and follows RoPE. Before it, it only has to undo RoPE's amplitude.
    gain = 1 / c.rope_scaling.amplitude(c.rotary(layer))
    zeros = scope.ops.zeros((c.head_size,), scope.ops.activations)
    norm = Norm(zeros, c.rms_norm_eps * gain**2, offset=gain)
    return plain(paired=True, norms=(norm, norm) if c.use_qk_norm else None)


_NAMES = {r"^language_model\.": "", r"\.feed_forward\.": ".mlp."}


@architecture("Llama4ForCausalLM", "llama4_text", Llama4Config, renames=_NAMES)
@architecture(
    "Llama4ForConditionalGeneration",
    "llama4",
    Llama4Config,
    renames=_NAMES,
    extras=r"^(vision_model|multi_modal_projector)\.",
)
def llama4(c: Llama4Config, scope: Scope) -> Decoder:
    return llama_with(c, scope, lambda at, layer: _attention(c, at, layer))
