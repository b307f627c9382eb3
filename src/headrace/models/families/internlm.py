"""InternLM2: Llama under other names, with each KV head stored after its queries."""

from collections.abc import Mapping
from typing import ClassVar

from headrace.layers.decoder import Decoder
from headrace.layers.ranges import Count
from headrace.layers.weights import Scope
from headrace.models.families.llama import LlamaConfig, attention, llama_with
from headrace.models.registry import architecture

_AS_LLAMA = {
    r"\.tok_embeddings\.": ".embed_tokens.",
    r"^(model\.)?output\.": "lm_head.",
    r"\.attention\.": ".self_attn.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
    r"\.feed_forward\.w3\.": ".mlp.up_proj.",
    r"\.feed_forward\.w2\.": ".mlp.down_proj.",
}


class InternLM2Config(LlamaConfig, frozen=True, kw_only=True):
    aliases: ClassVar[Mapping[str, str]] = {"bias": "attention_bias"}

    vocab_size: Count = 103168
    attention_bias: bool = True


@architecture("InternLM2ForCausalLM", "internlm2", InternLM2Config, renames=_AS_LLAMA)
def internlm2(c: InternLM2Config, scope: Scope) -> Decoder:
    names = "wqkv", "wqkv", "wqkv", "wo"
    return llama_with(c, scope, lambda at, i: attention(c, at, i)(names=names, grouped=True))
