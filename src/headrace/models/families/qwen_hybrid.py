"""Qwen3-Next and the text model of Qwen3.5: gated delta layers, and gated attention in a few."""

from functools import partial
from typing import Literal

from headrace.kernels.operands import Norm
from headrace.layers.block import Block, Mixer
from headrace.layers.decoder import Decoder
from headrace.layers.delta import DeltaHeads, GatedDelta
from headrace.layers.linear import interleaved
from headrace.layers.prediction import PredictionNames
from headrace.layers.ranges import Count, Fraction, Size
from headrace.layers.sharding import Share
from headrace.layers.weights import Scope
from headrace.models.config import ACTIVATIONS
from headrace.models.families.llama import attention
from headrace.models.families.qwen_moe import QwenSparseConfig
from headrace.models.registry import architecture


class Qwen35Config(QwenSparseConfig, frozen=True, kw_only=True):
    vocab_size: Count = 248320
    hidden_size: Count = 4096
    intermediate_size: Count = 12288
    num_hidden_layers: Count = 32
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    partial_rotary_factor: Fraction | None = 0.25
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    layer_types: tuple[Literal["full_attention", "linear_attention"], ...] | None = None
    full_attention_interval: Count = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_each_layer("layer_types", self.layer_types)
        if not any(map(self.attends, range(self.layers))):
            raise ValueError("layer_types needs a layer of full_attention")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")

    def attends(self, layer: int) -> bool:
        if layer == self.layers:  # the MTP head
            return True
        if self.layer_types is None:
            return (layer + 1) % self.full_attention_interval == 0
        return self.layer_types[layer] == "full_attention"

    def prediction_names(self) -> PredictionNames:
        norms = "pre_fc_norm_embedding", "pre_fc_norm_hidden"
        return PredictionNames("mtp", "layers.0", *norms, projection="fc", norm="norm")

    def norm(self, scope: Scope, size: int | None = None) -> Norm:
        return scope.rms_norm(size or self.hidden_size, self.rms_norm_eps, offset=1.0)

    def delta_inputs(self, heads: DeltaHeads) -> list[tuple[str, Share]]:
        sizes = heads.convolved, heads.values, heads.value_heads, heads.value_heads
        names = "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"
        return list(zip(names, map(Share.whole, sizes), strict=True))


class Qwen35MoeConfig(Qwen35Config, frozen=True, kw_only=True):
    hidden_size: Count = 2048
    num_hidden_layers: Count = 40
    num_key_value_heads: Count | None = 2
    num_experts: Size = 256


class Qwen3NextConfig(Qwen35Config, frozen=True, kw_only=True):
    vocab_size: Count = 151936
    hidden_size: Count = 2048
    intermediate_size: Count = 5632
    num_hidden_layers: Count = 48
    num_key_value_heads: Count | None = 2
    num_experts: Size = 512
    num_experts_per_tok: Count = 10

    def delta_inputs(self, heads: DeltaHeads) -> list[tuple[str, Share]]:
        """Two tensors, each with everything for one key head side by side."""
        groups, served = Share.whole(heads.key_heads), heads.value_heads // heads.key_heads
        widths = heads.key_dim, heads.key_dim, served * heads.value_dim, served * heads.value_dim
        parts = interleaved("in_proj_qkvz", groups, widths)
        parts += interleaved("in_proj_ba", groups, (served, served))
        return [piece for part in parts for piece in part]


_qwen35 = partial(
    architecture, renames={r"^model\.language_model\.": "model."}, extras=r"^(mtp|model\.visual)\."
)


@_qwen35("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", Qwen35MoeConfig)
@_qwen35("Qwen3_5ForCausalLM", "qwen3_5_text", Qwen35Config)
@architecture("Qwen3NextForCausalLM", "qwen3_next", Qwen3NextConfig, extras=r"^mtp\.")
def qwen_hybrid(c: Qwen35Config, scope: Scope) -> Decoder:
    heads = DeltaHeads(
        c.linear_num_key_heads,
        c.linear_num_value_heads,
        c.linear_key_head_dim,
        c.linear_value_head_dim,
        c.linear_conv_kernel_dim,
    )

    def mixer(at: Scope, layer: int) -> Mixer:
        if c.attends(layer):
            at /= "self_attn"
            return attention(c, at, layer)(norms=c.head_norms(at), output_gate=True)
        inputs, activation = c.delta_inputs(heads), ACTIVATIONS[c.hidden_act]
        return GatedDelta(
            at / "linear_attn", c.hidden_size, heads, inputs, activation, c.rms_norm_eps
        )

    def block(at: Scope, layer: int) -> Block:
        return Block(
            c.norm(at / "input_layernorm"),
            mixer(at, layer),
            c.norm(at / "post_attention_layernorm"),
            c.feed_forward(at / "mlp", layer),
        )

    return Decoder(scope, c, block, c.norm)
