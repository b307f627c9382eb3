"""DeepSeek V2 and V3, and so Kimi K2: latent attention, and experts after the first layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Literal, TypeAlias

from headrace.kernels.operands import Routing
from headrace.layers.block import FeedForward
from headrace.layers.decoder import Decoder
from headrace.layers.experts import Experts
from headrace.layers.latent import LatentAttention, LatentHeads
from headrace.layers.ranges import Count, Positive, Size
from headrace.layers.weights import Scope
from headrace.models.config import ACTIVATIONS
from headrace.models.families.llama import LlamaConfig, llama, llama_with
from headrace.models.registry import architecture

Method: TypeAlias = Literal["greedy", "group_limited_greedy", "noaux_tc"]


class DeepseekSparseConfig(LlamaConfig, frozen=True, kw_only=True):
    """The experts, which other families have adopted."""

    first_k_dense_replace: Size = 0
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: Count = 1407
    n_routed_experts: Count = 64
    n_shared_experts: Size | None = 2
    num_experts_per_tok: Count | None = None
    n_group: Count | None = None
    topk_group: Count | None = None
    topk_method: Method = "greedy"
    norm_topk_prob: bool | None = False
    routed_scaling_factor: Positive = 1.0

    def routing(self) -> Routing:
        rule = Routing(
            self.n_routed_experts,
            self.num_experts_per_tok or 1,
            renormalize=bool(self.norm_topk_prob),
            scale=self.routed_scaling_factor,
        )
        if self.topk_method == "noaux_tc":
            rule = replace(rule, scores="sigmoid", corrected=True)
        if self.topk_method != "greedy":
            rule = replace(rule, groups=self.n_group or 1, kept_groups=self.topk_group or 1)
        return rule

    def feed_forward(self, scope: Scope, layer: int) -> FeedForward:
        if layer < self.first_k_dense_replace:
            return super().feed_forward(scope, layer)
        size, activation = self.moe_intermediate_size, ACTIVATIONS[self.hidden_act]
        shared = size * (self.n_shared_experts or 0)
        return Experts(
            scope, self.hidden_size, size, activation, self.routing(), shared_size=shared
        )


class DeepseekV2Config(DeepseekSparseConfig, frozen=True, kw_only=True):
    vocab_size: Count = 102400
    kv_lora_rank: Count = 512
    q_lora_rank: Count | None = 1536
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool | None = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention_bias or self.mlp_bias:
            raise ValueError("attention_bias and mlp_bias must be false")

    @property
    def head_size(self) -> int:
        """The channels that RoPE acts on."""
        return self.qk_rope_head_dim


class DeepseekV3Config(DeepseekV2Config, frozen=True, kw_only=True):
    aliases: ClassVar[Mapping[str, str]] = {"num_mtp_layers": "num_nextn_predict_layers"}

    vocab_size: Count = 129280
    hidden_size: Count = 7168
    intermediate_size: Count = 18432
    num_hidden_layers: Count = 61
    num_attention_heads: Count = 128
    max_position_embeddings: Count = 4096
    first_k_dense_replace: Size = 3
    moe_intermediate_size: Count = 2048
    n_routed_experts: Count = 256
    n_shared_experts: Size | None = 1
    num_experts_per_tok: Count | None = 8
    n_group: Count | None = 8
    topk_group: Count | None = 4
    topk_method: Method = "noaux_tc"
    norm_topk_prob: bool | None = True
    routed_scaling_factor: Positive = 2.5
    num_nextn_predict_layers: Size = 1


class DeepseekVL2Config(DeepseekV2Config, frozen=True, kw_only=True):
    """The published files leave out what equals their makers' defaults."""

    num_hidden_layers: Count = 30
    n_shared_experts: Size | None = None


class DeepseekMoeConfig(DeepseekSparseConfig, frozen=True, kw_only=True):
    vocab_size: Count = 102400
    num_hidden_layers: Count = 30
    n_shared_experts: Size | None = None


# The experts with Llama's attention, as in the smallest DeepSeek-VL2.
architecture("DeepseekForCausalLM", "deepseek", DeepseekMoeConfig)(llama)


@architecture("DeepseekVLV2ForCausalLM", "deepseek_vl_v2", DeepseekVL2Config)
@architecture("DeepseekV3ForCausalLM", "deepseek_v3", DeepseekV3Config)
@architecture("DeepseekV2ForCausalLM", "deepseek_v2", DeepseekV2Config)
def deepseek(c: DeepseekV2Config, scope: Scope) -> Decoder:
    heads = LatentHeads(
        c.num_attention_heads, c.qk_nope_head_dim, c.v_head_dim, c.kv_lora_rank, c.q_lora_rank
    )

    def attend(at: Scope, layer: int) -> LatentAttention:
        return LatentAttention(at, c.hidden_size, heads, c.rotary(layer), bool(c.rope_interleave))

    return llama_with(c, scope, attend)
