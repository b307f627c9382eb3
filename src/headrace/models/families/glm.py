"""GLM-4, which rotates neighbouring channels, and GLM-4.5, which has DeepSeek V3's experts."""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar

from headrace.layers.attention import Attention
from headrace.layers.block import Block, SandwichBlock
from headrace.layers.decoder import Decoder
from headrace.layers.mlp import MLP
from headrace.layers.ranges import Count, Fraction, Positive, Size
from headrace.layers.weights import Scope
from headrace.models.families.deepseek import DeepseekSparseConfig, Method
from headrace.models.families.llama import LlamaConfig, attention, fused_mlp, llama_with
from headrace.models.registry import architecture


class GlmConfig(LlamaConfig, frozen=True, kw_only=True):
    vocab_size: Count = 151552
    intermediate_size: Count = 13696
    num_hidden_layers: Count = 40
    num_key_value_heads: Count | None = 2
    head_dim: Count | None = 128
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1.5625e-07
    attention_bias: bool = True
    partial_rotary_factor: Fraction | None = 0.5

    def feed_forward(self, scope: Scope, layer: int) -> MLP:
        return fused_mlp(self, scope)


def _paired_attention(c: GlmConfig, scope: Scope, layer: int) -> Attention:
    return attention(c, scope, layer)(paired=True, output_bias=False)


@architecture("GlmForCausalLM", "glm", GlmConfig)
def glm(c: GlmConfig, scope: Scope) -> Decoder:
    return llama_with(c, scope, partial(_paired_attention, c))


@architecture("Glm4ForCausalLM", "glm4", GlmConfig)
def glm4(c: GlmConfig, scope: Scope) -> Decoder:
    def block(at: Scope, layer: int) -> Block:
        return SandwichBlock(
            c.norm(at / "input_layernorm"),
            _paired_attention(c, at / "self_attn", layer),
            c.norm(at / "post_attention_layernorm"),
            c.feed_forward(at / "mlp", layer),
            c.norm(at / "post_self_attn_layernorm"),
            c.norm(at / "post_mlp_layernorm"),
        )

    return Decoder(scope, c, block, c.norm)


class Glm4MoeConfig(DeepseekSparseConfig, frozen=True, kw_only=True):
    aliases: ClassVar[Mapping[str, str]] = {"num_mtp_layers": "num_nextn_predict_layers"}

    vocab_size: Count = 151552
    intermediate_size: Count = 10944
    num_hidden_layers: Count = 46
    num_attention_heads: Count = 96
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: Fraction | None = 0.5
    use_qk_norm: bool = False
    first_k_dense_replace: Size = 1
    moe_intermediate_size: Count = 1408
    n_routed_experts: Count = 128
    n_shared_experts: Size | None = 1
    num_experts_per_tok: Count | None = 8
    n_group: Count | None = 1
    topk_group: Count | None = 1
    topk_method: Method = "noaux_tc"
    norm_topk_prob: bool | None = True
    num_nextn_predict_layers: Size = 1


@architecture("Glm4MoeForCausalLM", "glm4_moe", Glm4MoeConfig)
def glm4_moe(c: Glm4MoeConfig, scope: Scope) -> Decoder:
    def attend(at: Scope, layer: int) -> Attention:
        norms = c.head_norms(at) if c.use_qk_norm else None
        return attention(c, at, layer)(norms=norms, output_bias=False)

    return llama_with(c, scope, attend)
