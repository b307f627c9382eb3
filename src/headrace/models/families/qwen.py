"""Qwen2, which biases queries, keys and values, and Qwen3, which normalizes each head instead."""

from collections.abc import Callable
from functools import partial

from headrace.core.errors import LaunchError
from headrace.layers.attention import Attention
from headrace.layers.decoder import Decoder
from headrace.layers.ranges import Count
from headrace.layers.rope import Unscaled
from headrace.layers.weights import Scope
from headrace.models.families.llama import LlamaConfig, WindowedConfig, attention, llama_with
from headrace.models.registry import architecture


class Qwen2Config(WindowedConfig, frozen=True, kw_only=True):
    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    max_window_layers: int = 28

    def slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers

    def slides(self, layer: int) -> bool:
        return self.use_sliding_window and super().slides(layer)


class Qwen3Config(Qwen2Config, frozen=True, kw_only=True):
    head_dim: Count | None = 128


def qwen_with(
    c: LlamaConfig, scope: Scope, finish: Callable[["partial[Attention]", Scope], Attention]
) -> Decoder:
    """Llama with the attention that `finish` makes, in dual chunks where the config has them."""
    chunks = c.dual_chunk_attention_config
    if chunks is None or not chunks.matters(scope.context_tokens):
        return llama_with(c, scope, lambda at, layer: finish(attention(c, at, layer), at))
    if c.rope_scaling != Unscaled() or any(map(c.window, range(c.layers))):
        raise LaunchError(
            "dual_chunk_attention_config cannot be combined with rope_scaling or a sliding window: "
            "set one of them to null with --json-model-override-args"
        )

    def chunked(at: Scope, layer: int) -> Attention:
        return finish(chunks.apply(at, attention(c, at, layer), c.rotary(layer)), at)

    model = llama_with(c, scope, chunked)
    model.shares_prefixes = False  # rows with one prefix may cut it into different parts
    return model


@architecture("Qwen2ForCausalLM", "qwen2", Qwen2Config)
def qwen2(c: Qwen2Config, scope: Scope) -> Decoder:
    return qwen_with(c, scope, lambda make, at: make(qkv_bias=True, output_bias=False))


@architecture("Qwen3ForCausalLM", "qwen3", Qwen3Config)
def qwen3(c: LlamaConfig, scope: Scope) -> Decoder:
    return qwen_with(c, scope, lambda make, at: make(norms=c.head_norms(at)))
