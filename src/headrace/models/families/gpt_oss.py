"""gpt-oss: attention sinks, a window in every other layer, and clamped experts with biases."""

from typing import ClassVar

from headrace.kernels.operands import Routing
from headrace.layers.decoder import Decoder
from headrace.layers.experts import Experts
from headrace.layers.ranges import AboveOne, Count, Positive
from headrace.layers.rope import Scaling, Yarn
from headrace.layers.weights import Scope
from headrace.models.families.llama import WindowedConfig, attention, llama_with
from headrace.models.fused_experts import Fusion
from headrace.models.registry import architecture

_YARN = Yarn(
    factor=32, original_max_position_embeddings=4096, beta_fast=32, beta_slow=1, truncate=False
)


class GptOssConfig(WindowedConfig, frozen=True, kw_only=True):
    fused_experts: ClassVar[Fusion] = Fusion(transposed=True, interleaved=True)

    vocab_size: Count = 201088
    hidden_size: Count = 2880
    intermediate_size: Count = 2880
    num_hidden_layers: Count = 36
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    rope_theta: AboveOne = 150_000.0
    rope_scaling: Scaling = _YARN
    sliding_window: Count | None = 128
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0

    def routing(self) -> Routing:
        return Routing(self.num_local_experts, self.num_experts_per_tok, renormalize=True)

    def feed_forward(self, scope: Scope, layer: int) -> Experts:
        return Experts(
            scope,
            self.hidden_size,
            self.intermediate_size,
            "silu",
            self.routing(),
            bias=True,
            names=("router", ""),
            clamp=(self.swiglu_alpha, self.swiglu_limit),
        )


@architecture("GptOssForCausalLM", "gpt_oss", GptOssConfig)
def gpt_oss(c: GptOssConfig, scope: Scope) -> Decoder:
    return llama_with(c, scope, lambda at, layer: attention(c, at, layer)(sinks=True))
