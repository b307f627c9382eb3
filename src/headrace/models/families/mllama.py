"""Llama 3.2 Vision: Llama, with gated layers between its own that attend to images."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs
from torch import Tensor

from headrace.core.errors import LaunchError
from headrace.layers.attention import Attention
from headrace.layers.batch import Batch
from headrace.layers.beside import beside
from headrace.layers.block import Block
from headrace.layers.decoder import Decoder
from headrace.layers.embedding import Vocabulary
from headrace.layers.ranges import AboveOne, Count, Positive, Size
from headrace.layers.sighted import CrossBlock, Sighted, mix_text
from headrace.layers.weights import Scope
from headrace.models.families.llama import LlamaConfig, mlp
from headrace.models.registry import architecture

_UNSAID_TOKENS = 8  # such as the image's: they have embeddings, but no row in the head
_NEVER = -1e30


class MllamaConfig(LlamaConfig, frozen=True, kw_only=True):
    vocab_size: Count = 128256
    intermediate_size: Count = 14336
    num_hidden_layers: Count = 40
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    rope_theta: AboveOne = 500_000.0
    cross_attention_layers: tuple[Size, ...] = (3, 8, 13, 18, 23, 28, 33, 38)


class Mllama(Decoder):
    def __init__(self, c: MllamaConfig, scope: Scope) -> None:
        self._words, size = c.vocab_size, c.hidden_size
        heads = replace(c.heads(0), window=scope.context_tokens)

        def block(at: Scope, layer: int) -> Block:
            before, after = c.norm(at / "input_layernorm"), c.norm(at / "post_attention_layernorm")
            if layer not in c.cross_attention_layers:
                own = Attention(at / "self_attn", size, heads, rotary=c.rotary(layer), mix=mix_text)
                return Block(before, own, after, mlp(c, at / "mlp"))
            cross = Attention(at / "cross_attn", size, heads, norms=c.head_norms(at / "cross_attn"))
            gates = (at.vector(f"cross_attn_{half}_gate", 1) for half in ("attn", "mlp"))
            return CrossBlock(before, cross, after, mlp(c, at / "mlp"), *gates)

        longer = replace(scope, context_tokens=scope.context_tokens + 1)  # so the window is kept
        embedded = structs.replace(c, vocab_size=c.vocab_size + _UNSAID_TOKENS)
        super().__init__(longer, embedded, block, c.norm)

    def untie(self) -> None:
        self.head = Vocabulary(self._head_scope, self._words, self.hidden_size)

    def forward(
        self,
        batch: Batch,
        hidden: Tensor | None = None,
        taps: tuple[Sequence[int], Tensor] | None = None,
        given: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        if isinstance(batch.tokens, Sighted):
            batch = replace(batch, tokens=replace(batch.tokens, states=given))
        return super().forward(batch, hidden, taps, given)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        said = out.new_empty(len(hidden), self._words)
        super().logits(hidden, said)
        self.ops.copy_rows(said, out[:, : self._words])
        beside(self.ops, lambda: out[:, self._words :].fill_(_NEVER))


@architecture("MllamaForCausalLM", "mllama_text_model", MllamaConfig)
def mllama(c: MllamaConfig, scope: Scope) -> Decoder:
    if scope.mesh.pp_size > 1:
        raise LaunchError("Mllama's layers all read its images, so --pp-size must be 1.")
    if c.tie_word_embeddings:
        raise LaunchError("Mllama's head is not its embedding: set tie_word_embeddings to false.")
    return Mllama(c, scope)
