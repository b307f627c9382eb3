"""EAGLE and EAGLE3 heads: one Llama layer that goes on from a model's hidden states.

The head's token at position i is made of the model's state at i and the token at i + 1. With one
layer, its keys and values depend on those two alone, so `remember` needs no attention.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection

from torch import Tensor

from headrace.core.capacity import KVGroup
from headrace.kernels.operands import Norm
from headrace.layers.batch import Batch
from headrace.layers.decoder import Decoder
from headrace.layers.embedding import Vocabulary
from headrace.layers.linear import ColumnLinear, RowLinear
from headrace.layers.ranges import Count
from headrace.layers.sharding import Share
from headrace.layers.weights import Scope
from headrace.models.families.llama import LlamaConfig, mlp


class EagleConfig(LlamaConfig, frozen=True, kw_only=True):
    num_hidden_layers: Count = 1
    draft_vocab_size: Count | None = None
    taps: tuple[int, ...] | None = None  # the model's layers whose inputs EAGLE3 reads
    norm_before_residual: bool = False
    norm_output: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layers != 1:
            raise ValueError("num_hidden_layers must be 1")
        if self.norm_output:
            raise ValueError("norm_output must be false")


class EagleHead(ABC):
    """`stored` names the checkpoint's tensors, which decide the parts that are optional."""

    taps: tuple[int, ...] = ()  # with none, the head reads the model's last hidden state

    def __init__(
        self, scope: Scope, c: EagleConfig, target: Decoder, stored: Collection[str], inputs: int
    ) -> None:
        self.ops, self.mesh, self.weights = scope.ops, scope.mesh, scope.weights
        self.hidden_size, self.vocab_size = c.hidden_size, c.draft_vocab_size or c.vocab_size
        self.vocabulary: Tensor | None = None  # the token of each logit, if it is not its index
        self.embedding, self.head = target.embedding, target.head
        if "embed_tokens.weight" in stored:
            self.embedding = Vocabulary(scope / "embed_tokens", c.vocab_size, c.hidden_size)
        if "lm_head.weight" in stored or self.vocab_size != target.vocab_size:
            self.head = Vocabulary(scope / "lm_head", self.vocab_size, c.hidden_size)

        layer, heads = scope / "midlayer", c.heads(0)
        attention = layer / "self_attn"
        self.kv_groups = (KVGroup(1, **vars(heads)),)
        self._heads, self._rope = heads, scope.rope(c.rotary(0))
        queries = Share.whole(heads.query_heads * heads.head_dim)
        keys = Share.whole(heads.kv_heads * heads.head_dim)

        def has(name: str) -> bool:
            return attention.path + name in stored

        projections = [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)]
        self._qkv = ColumnLinear(attention, inputs, projections, bias=has("q_proj.bias"))
        self._head_norms = c.head_norms(attention) if has("q_norm.weight") else None
        self._output = RowLinear(
            attention / "o_proj", queries, c.hidden_size, bias=has("o_proj.bias")
        )
        self._mlp_norm, self._mlp = (
            c.norm(layer / "post_attention_layernorm"),
            mlp(c, layer / "mlp"),
        )

    def remember(self, batch: Batch, features: Tensor, joined: Tensor) -> Tensor:
        """Write the KV of tokens that the model has seen, and return their hidden states.

        `joined` is scratch space, [tokens, 2 * hidden].
        """
        embedded = self.embedding.embed(batch.tokens.ids, 1.0)
        hidden = self._condense(features)
        self._store(batch, self._mix(embedded, hidden, joined))
        return hidden

    def forward(self, batch: Batch, hidden: Tensor, joined: Tensor) -> Tensor:
        """The hidden states that follow `hidden`, which may be overwritten."""
        [group] = batch.groups
        x = self._mix(self.embedding.embed(batch.tokens.ids, 1.0), hidden, joined)
        queries, scale = self._store(batch, x), self._heads.head_dim**-0.5
        mixed = self.ops.attend(
            queries, self._heads, group.layers[0], group.paging, batch.tokens, scale
        )
        x = self._output(mixed, add_to=self._residual(x, hidden))
        return self._mlp(x, self._mlp_norm, add_to=x)

    def _store(self, batch: Batch, x: Tensor) -> Tensor:
        [group] = batch.groups
        qkv = self.ops.linear(x, self._qkv.matrix, bias=self._qkv.bias)
        place = group.layers[0], group.paging, batch.tokens
        return self.ops.store_kv(qkv, self._heads, *place, self._rope, self._head_norms)

    @abstractmethod
    def logits(self, hidden: Tensor, out: Tensor) -> None: ...

    @abstractmethod
    def _condense(self, features: Tensor) -> Tensor:
        """What the model gave, as hidden states of the head."""

    @abstractmethod
    def _mix(self, embedded: Tensor, hidden: Tensor, joined: Tensor) -> Tensor:
        """The input of attention."""

    @abstractmethod
    def _residual(self, mixed: Tensor, hidden: Tensor) -> Tensor: ...


class Eagle(EagleHead):
    """Predicts the model's next normalized state. It has no norm at either end."""

    def __init__(
        self, scope: Scope, c: EagleConfig, target: Decoder, stored: Collection[str]
    ) -> None:
        super().__init__(scope, c, target, stored, c.hidden_size)
        both = Share.whole(2 * c.hidden_size)
        self._fc = RowLinear(scope / "fc", both, c.hidden_size, bias="fc.bias" in stored)
        self._target_norm = target.norm

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self.ops.copy_rows(self.ops.linear(hidden, self.head.matrix), out)

    def _condense(self, features: Tensor) -> Tensor:
        return self.ops.normalize(features, self._target_norm)

    def _mix(self, embedded: Tensor, hidden: Tensor, joined: Tensor) -> Tensor:
        self.ops.join(embedded, hidden, None, joined)
        return self._fc(joined)

    def _residual(self, mixed: Tensor, hidden: Tensor) -> Tensor:
        return mixed


class Eagle3(EagleHead):
    """Reads several of the model's layers, and attends from the token and the state at once."""

    def __init__(
        self, scope: Scope, c: EagleConfig, target: Decoder, stored: Collection[str]
    ) -> None:
        super().__init__(scope, c, target, stored, 2 * c.hidden_size)
        assert c.taps
        self.taps, layer = c.taps, scope / "midlayer"
        tapped = Share.whole(len(c.taps) * target.hidden_size)
        self._fc = RowLinear(scope / "fc", tapped, c.hidden_size, bias="fc.bias" in stored)
        self._norms: tuple[Norm, Norm] = (
            c.norm(layer / "input_layernorm"),
            c.norm(layer / "hidden_norm"),
        )
        self._norm, self._norm_before_residual = c.norm(scope / "norm"), c.norm_before_residual

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self.head.logits(hidden, self._norm, out, None)

    def _condense(self, features: Tensor) -> Tensor:
        return self._fc(features)

    def _mix(self, embedded: Tensor, hidden: Tensor, joined: Tensor) -> Tensor:
        self.ops.join(embedded, hidden, self._norms, joined)
        return joined

    def _residual(self, mixed: Tensor, hidden: Tensor) -> Tensor:
        return self.ops.normalize(hidden, self._norms[1]) if self._norm_before_residual else hidden
