"""Mistral: Llama with a sliding window. Mixtral adds experts."""

from headrace.kernels.operands import Routing
from headrace.layers.experts import Experts
from headrace.layers.ranges import AboveOne, Count, Positive
from headrace.layers.weights import Scope
from headrace.models.config import ACTIVATIONS
from headrace.models.families.llama import WindowedConfig, llama
from headrace.models.registry import architecture


class MistralConfig(WindowedConfig, frozen=True, kw_only=True):
    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072


class MixtralConfig(MistralConfig, frozen=True, kw_only=True):
    sliding_window: Count | None = None
    rms_norm_eps: Positive = 1e-5
    rope_theta: AboveOne = 1_000_000.0
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def routing(self) -> Routing:
        return Routing(self.num_local_experts, self.num_experts_per_tok, renormalize=True)

    def feed_forward(self, scope: Scope, layer: int) -> Experts:
        activation = ACTIVATIONS[self.hidden_act]
        return Experts(scope, self.hidden_size, self.intermediate_size, activation, self.routing())


_MIXTRAL_NAMES = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}

architecture("MistralForCausalLM", "mistral", MistralConfig)(llama)
architecture("MixtralForCausalLM", "mixtral", MixtralConfig, renames=_MIXTRAL_NAMES)(llama)
