"""Phi-3 and Phi-4: Llama with its projections stored as one tensor each."""

from headrace.layers.decoder import Decoder
from headrace.layers.mlp import MLP
from headrace.layers.ranges import Count, Fraction, Positive
from headrace.layers.rope import Yarn
from headrace.layers.weights import Scope
from headrace.models.families.llama import WindowedConfig, attention, fused_mlp, llama_with
from headrace.models.registry import architecture

_FUSED_QKV = ("qkv_proj", "qkv_proj", "qkv_proj", "o_proj")


class Phi3Config(WindowedConfig, frozen=True, kw_only=True):
    vocab_size: Count = 32064
    hidden_size: Count = 3072
    intermediate_size: Count = 8192
    max_position_embeddings: Count = 4096
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None
    partial_rotary_factor: Fraction | None = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.rope_scaling, Yarn):
            raise ValueError("where Phi's RoPE type says yarn it means longrope: write that")

    def feed_forward(self, scope: Scope, layer: int) -> MLP:
        return fused_mlp(self, scope)


@architecture("Phi3ForCausalLM", "phi3", Phi3Config)
def phi3(c: Phi3Config, scope: Scope) -> Decoder:
    return llama_with(c, scope, lambda at, layer: attention(c, at, layer)(names=_FUSED_QKV))
