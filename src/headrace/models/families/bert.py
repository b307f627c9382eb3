"""BERT and (XLM-)RoBERTa: encoders, in which a norm follows each residual sum."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import torch
from torch import Tensor

from headrace.kernels.operands import Norm, Paging, Tokens
from headrace.layers.attention import Attention
from headrace.layers.block import Block
from headrace.layers.decoder import Decoder, Names
from headrace.layers.embedding import Vocabulary
from headrace.layers.mlp import MLP
from headrace.layers.ranges import Count, Positive, Size
from headrace.layers.sharding import Share
from headrace.layers.weights import Scope, Weight
from headrace.models.config import ACTIVATIONS, ActivationName, DecoderConfig
from headrace.models.registry import architecture


class BertConfig(DecoderConfig, frozen=True, kw_only=True):
    classifier_names: ClassVar[tuple[str, str]] = "pooler.dense", "classifier"

    vocab_size: Count = 30522
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    max_position_embeddings: Count = 512
    tie_word_embeddings: bool = True
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: Positive = 1e-12
    type_vocab_size: Count = 2
    position_embedding_type: Literal["absolute"] | None = None
    is_decoder: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_decoder:
            raise ValueError("is_decoder is set, but it is served only as an encoder")

    @property
    def first_position(self) -> int:
        return 0

    @property
    def context_tokens(self) -> int:
        return self.max_position_embeddings - self.first_position


class RobertaConfig(BertConfig, frozen=True, kw_only=True):
    classifier_names: ClassVar[tuple[str, str]] = "classifier.dense", "classifier.out_proj"

    vocab_size: Count = 50265
    pad_token_id: Size = 1

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1


class XLMRobertaConfig(RobertaConfig, frozen=True, kw_only=True):
    vocab_size: Count = 30522


class SegmentedVocabulary(Vocabulary):
    """Embeds `word + segment * vocab_size`, so that a step needs no column for segments."""

    def __init__(self, segments: int, scope: Scope, vocab_size: int, hidden_size: int) -> None:
        super().__init__(scope, vocab_size, hidden_size)
        self.segments = self.ops.matrix(segments, hidden_size)
        axes = Share.whole(segments), Share.whole(hidden_size)
        scope.declare(Weight("segments", axes, self.segments))
        ids = torch.arange(segments * vocab_size, dtype=torch.int32, device=self.ops.device)
        self._word_of, self._segment_of = ids % vocab_size, ids // vocab_size

    def embed(self, ids: Tensor, scale: float) -> Tensor:
        words, segments = torch.empty_like(ids), torch.empty_like(ids)
        self.ops.copy_rows(self._word_of, words, ids)
        self.ops.copy_rows(self._segment_of, segments, ids)
        return self.ops.embed(self.segments, segments, add_to=super().embed(words, scale))


@dataclass(frozen=True, eq=False)
class PostNormBlock(Block):
    """Begins with the norm that ends the layer before it, so the last is the model's final one."""

    attention: Attention
    mlp: MLP

    def __call__(self, x: Tensor, pages: Tensor, paging: Paging, tokens: Tokens) -> Tensor:
        ops = self.attention.ops
        x = ops.normalize(x, self.attention_norm)
        x = self.attention(x, None, pages, paging, tokens, add_to=x)
        x = ops.normalize(x, self.mlp_norm)
        return self.mlp(x, None, add_to=x)


_encoder = partial(
    architecture,
    renames={
        r"^(bert|roberta)\.": "",
        r"LayerNorm\.gamma$": "LayerNorm.weight",
        r"LayerNorm\.beta$": "LayerNorm.bias",
        r"token_type_embeddings\.weight$": "word_embeddings.segments",
    },
    extras=r"embeddings\.(position|token_type)_ids$",
)


@_encoder("XLMRobertaModel", "xlm-roberta", XLMRobertaConfig)
@_encoder("RobertaModel", "roberta", RobertaConfig)
@_encoder("BertModel", "bert", BertConfig)
def bert(c: BertConfig, scope: Scope) -> Decoder:
    def norm(at: Scope) -> Norm:
        return at.layer_norm(c.hidden_size, c.layer_norm_eps)

    def norm_before(layer: int) -> str:
        return f"encoder.layer.{layer - 1}.output.LayerNorm" if layer else "embeddings.LayerNorm"

    def block(at: Scope, layer: int) -> Block:
        return PostNormBlock(
            norm(scope.only_if(at.held) / norm_before(layer)),
            Attention(
                at / "attention",
                c.hidden_size,
                c.heads(layer),
                qkv_bias=True,
                output_bias=True,
                names=("self.query", "self.key", "self.value", "output.dense"),
            ),
            norm(at / "attention.output.LayerNorm"),
            MLP(
                at,
                c.hidden_size,
                c.intermediate_size,
                ACTIVATIONS[c.hidden_act],
                bias=True,
                names=("intermediate.dense", "output.dense"),
            ),
        )

    return Decoder(
        scope,
        c,
        block,
        norm,
        vocabulary=partial(SegmentedVocabulary, c.type_vocab_size),
        learned_positions=c.max_position_embeddings,
        first_position=c.first_position,
        names=Names(
            embedding="embeddings.word_embeddings",
            positions="embeddings.position_embeddings",
            blocks="encoder.layer",
            norm=norm_before(c.layers),
        ),
    )
