"""GPT-2: learned positions, layer norms, and matrices kept as [inputs, outputs]."""

from collections.abc import Mapping
from typing import ClassVar

from headrace.kernels.operands import Norm
from headrace.layers.attention import Attention
from headrace.layers.block import Block
from headrace.layers.decoder import Decoder, Names
from headrace.layers.mlp import MLP
from headrace.layers.ranges import Count, Positive
from headrace.layers.weights import Scope
from headrace.models.config import ACTIVATIONS, ActivationName, DecoderConfig
from headrace.models.registry import architecture


class GPT2Config(DecoderConfig, frozen=True, kw_only=True):
    aliases: ClassVar[Mapping[str, str]] = {
        "n_embd": "hidden_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_positions": "max_position_embeddings",
    }

    vocab_size: Count = 50257
    hidden_size: Count = 768
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    max_position_embeddings: Count = 1024
    tie_word_embeddings: bool = True
    n_inner: Count | None = None
    activation_function: ActivationName = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.add_cross_attention:
            raise ValueError("add_cross_attention needs an encoder")

    def scale(self, layer: int) -> float:
        scale = self.head_size**-0.5 if self.scale_attn_weights else 1.0
        return scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale


@architecture(
    "GPT2LMHeadModel",
    "gpt2",
    GPT2Config,
    renames={r"^transformer\.": ""},
    extras=r"\.attn\.(masked_)?bias$",
)
def gpt2(c: GPT2Config, scope: Scope) -> Decoder:
    def norm(at: Scope) -> Norm:
        return at.layer_norm(c.hidden_size, c.layer_norm_epsilon)

    def block(at: Scope, layer: int) -> Block:
        attention = Attention(
            at / "attn",
            c.hidden_size,
            c.heads(layer),
            scale=c.scale(layer),
            qkv_bias=True,
            output_bias=True,
            names=("c_attn", "c_attn", "c_attn", "c_proj"),
            transposed=True,
        )
        mlp = MLP(
            at / "mlp",
            c.hidden_size,
            c.n_inner or 4 * c.hidden_size,
            ACTIVATIONS[c.activation_function],
            bias=True,
            names=("c_fc", "c_proj"),
            transposed=True,
        )
        return Block(norm(at / "ln_1"), attention, norm(at / "ln_2"), mlp)

    names = Names(embedding="wte", positions="wpe", blocks="h", norm="ln_f")
    return Decoder(scope, c, block, norm, learned_positions=c.max_position_embeddings, names=names)
