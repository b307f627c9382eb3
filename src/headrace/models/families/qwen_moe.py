"""Qwen2-MoE and Qwen3-MoE, and the experts that later Qwen models keep."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from headrace.kernels.operands import Routing
from headrace.layers.block import FeedForward
from headrace.layers.decoder import Decoder
from headrace.layers.experts import Experts
from headrace.layers.ranges import AboveOne, Count, Size
from headrace.layers.weights import Scope
from headrace.models.config import ACTIVATIONS
from headrace.models.families.llama import LlamaConfig
from headrace.models.families.qwen import qwen3, qwen_with
from headrace.models.fused_experts import Fusion
from headrace.models.registry import architecture


class QwenSparseConfig(LlamaConfig, frozen=True, kw_only=True):
    aliases: ClassVar[Mapping[str, str]] = {"num_local_experts": "num_experts"}

    vocab_size: Count = 151936
    hidden_size: Count = 2048
    intermediate_size: Count = 5632
    num_hidden_layers: Count = 24
    num_attention_heads: Count = 16
    max_position_embeddings: Count = 32768
    num_experts: Size = 0
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Size = 512
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] | None = ()

    def routing(self) -> Routing | None:
        if not self.num_experts:
            return None
        return Routing(self.num_experts, self.num_experts_per_tok, renormalize=self.norm_topk_prob)

    def feed_forward(self, scope: Scope, layer: int) -> FeedForward:
        routing, skipped = self.routing(), (layer + 1) % self.decoder_sparse_step
        if routing is None or skipped or layer in (self.mlp_only_layers or ()):
            return super().feed_forward(scope, layer)
        return Experts(
            scope,
            self.hidden_size,
            self.moe_intermediate_size,
            ACTIVATIONS[self.hidden_act],
            routing,
            shared_size=self.shared_expert_intermediate_size,
            shared_gate="shared_expert_gate" if self.shared_expert_intermediate_size else None,
            names=("gate", "shared_expert"),
        )


class Qwen3MoeConfig(QwenSparseConfig, frozen=True, kw_only=True):
    intermediate_size: Count = 6144
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = 4
    num_experts: Size = 128
    moe_intermediate_size: Count = 768
    shared_expert_intermediate_size: Size = 0
    norm_topk_prob: bool = False
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096

    def window(self, layer: int) -> int | None:
        return (self.use_sliding_window and self.sliding_window) or None


class Qwen3VLMoeConfig(Qwen3MoeConfig, frozen=True, kw_only=True):
    intermediate_size: Count = 5632
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 16
    max_position_embeddings: Count = 128000
    rope_theta: AboveOne = 500000.0
    tie_word_embeddings: bool = True
    num_experts: Size = 60
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1408

    @property
    def fused_experts(self) -> Fusion:  # type: ignore[override]
        """The published checkpoints are transposed, and those that Transformers saves are not."""
        return Fusion(hidden_size=self.hidden_size)

    def routing(self) -> Routing | None:
        return Routing(self.num_experts, self.num_experts_per_tok, renormalize=True)


class Qwen2MoeConfig(Qwen3MoeConfig, frozen=True, kw_only=True):
    intermediate_size: Count = 5632
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 16
    num_experts: Size = 60
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1408
    shared_expert_intermediate_size: Size = 5632
    qkv_bias: bool = True
    max_window_layers: int = 28
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_each_layer("layer_types", self.layer_types)

    def window(self, layer: int) -> int | None:
        slides = layer % 2 == 0 and layer < self.max_window_layers
        if self.layer_types is not None:
            slides = self.layer_types[layer] == "sliding_attention"
        return super().window(layer) if slides else None


@architecture("Qwen2MoeForCausalLM", "qwen2_moe", Qwen2MoeConfig)
def qwen2_moe(c: Qwen2MoeConfig, scope: Scope) -> Decoder:
    return qwen_with(c, scope, lambda make, at: make(qkv_bias=c.qkv_bias, output_bias=False))


architecture("Qwen3MoeForCausalLM", "qwen3_moe", Qwen3MoeConfig)(qwen3)
architecture("Qwen3VLMoeTextModel", "qwen3_vl_moe_text", Qwen3VLMoeConfig)(qwen3)
