"""The values that operations take, beside plain tensors. Indexes are int32 unless noted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh"]


class Matrix(Protocol):
    """Weights of shape [outputs, inputs], laid out as their `Ops` likes.

    A gated matrix has the gate in the first half of its rows and the values in the second.
    """

    outputs: int
    inputs: int
    gated: bool

    def write(self, first_row: int, values: Tensor) -> None:
        """Set whole rows, from any device, type and strides. The storage never moves."""

    def read(self, first_row: int, count: int) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS norm, or layer norm when `centered`: `normalized * (offset + weight) + bias`."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None
    centered: bool = False
    offset: float = 0.0


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates the first `table.shape[1]` channels of a head; channel i pairs with i + half."""

    table: Tensor  # float32 [positions, rotated channels]: the cosines, then the sines


@dataclass(frozen=True)
class Heads:
    """The shape of one attention layer. A token sees `window` keys, itself included.

    With `latent`, no values are stored: they are that many leading channels of the keys.
    When `chunked`, the window does not slide: it begins anew at each multiple of its length.
    A row with one token in a step, and at least `sparse_from` keys, is left to `attend_sparsely`.
    """

    query_heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    latent: int = 0
    chunked: bool = False
    sparse_from: int | None = None

    @property
    def halves(self) -> int:
        """What a page holds: keys and values, or keys alone."""
        return 1 if self.latent else 2


@dataclass(frozen=True, eq=False)
class Latent:
    """One layer of latent attention, but for its projections.

    A slot holds a token's latent, and then the rotated pairs that end every head's key.
    `expansion` turns the latent into the rest of a head's key, and into its value.
    """

    heads: Heads  # with one KV head, which is the slot
    key_dim: int  # without the rotated channels
    value_dim: int
    expansion: Tensor  # [query heads * (key_dim + value_dim), latent], of type `Ops.dtype`
    norm: Norm  # of the latent
    rope: Rope
    interleaved: bool  # the projections give each pair side by side too, and not in halves
    scale: float

    @property
    def rotated(self) -> int:
        return self.heads.head_dim - self.heads.latent


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """One gated delta layer, but for its projections. Its tensors are float32."""

    key_heads: int
    value_heads: int  # a multiple of `key_heads`
    key_dim: int
    value_dim: int
    convolution: Tensor  # [channels of queries, keys and values, 1, taps], the oldest tap first
    activation: Activation  # after the convolution
    log_decay: Tensor  # [value heads]
    interval_bias: Tensor  # [value heads]
    norm: Norm  # of each head's output

    @property
    def state_size(self) -> int:
        """The inputs that the convolution still needs, and a matrix for each value head."""
        channels, _, taps = self.convolution.shape
        return (taps - 1) * channels + self.value_heads * self.key_dim * self.value_dim


@dataclass(frozen=True)
class Routing:
    """How a token chooses experts, and weighs them by their scores. Ties go to the lowest.

    A `corrected` choice adds a learned bias to each score, which the weights do not see. Only
    the `kept_groups` best of `groups` equal runs of experts are open to a token. A group counts
    as its best expert, or as the sum of its best two if the choice is corrected.
    """

    experts: int
    chosen: int
    scores: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = False  # the weights add up to `scale`
    scale: float = 1.0
    corrected: bool = False
    groups: int = 1
    kept_groups: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.kept_groups <= self.groups or self.experts % self.groups:
            raise ValueError("n_group must divide the experts, and be at least topk_group")
        group_size = self.experts // self.groups
        if self.corrected and self.kept_groups < self.groups and group_size < 2:
            raise ValueError("n_group must leave at least two experts in each group")
        if not 1 <= self.chosen <= (offered := self.kept_groups * group_size):
            raise ValueError(f"num_experts_per_tok must be between 1 and {offered}")


@dataclass(frozen=True, eq=False)
class Router:
    """Every token also takes the `shared` experts, which are numbered after the others.

    Their weight is 1, or with `gates_shared` the sigmoid of the logit that follows the experts'.
    """

    rule: Routing
    matrix: Matrix  # a row for each logit, then padding to a multiple of 16
    bias: Tensor | None = None  # of each expert's logit
    correction: Tensor | None = None  # float32, if the rule is corrected
    shared: int = 0
    gates_shared: bool = False

    @property
    def slots(self) -> int:
        return self.rule.chosen + self.shared


@dataclass(frozen=True, eq=False)
class Routes:
    """Where tokens go, as contiguous [tokens, slots]. A token names an expert at most once."""

    experts: Tensor  # -1 for none
    weights: Tensor  # float32


@dataclass(frozen=True, eq=False)
class ExpertWeights:
    """Gated MLPs of one shape, stacked in two matrices. Each has a multiple of 32 rows there."""

    count: int
    up: Matrix  # the gates of every expert, then their values
    down: Matrix
    activation: Activation
    up_bias: Tensor | None = None  # an expert's gates and values, then the next expert's
    down_bias: Tensor | None = None  # by row of `down`
    # A slope and a limit. In place of the activation, `g * sigmoid(slope * g) * (v + 1)`, with
    # the gate g at most the limit and the value v within it.
    clamp: tuple[float, float] | None = None
    weighs_inputs: bool = False  # a route's weight scales what enters its expert, not what leaves

    @property
    def inner_size(self) -> int:
        return self.down.inputs

    @property
    def down_rows(self) -> int:
        return self.down.outputs // self.count


@dataclass(frozen=True, eq=False)
class RowState:
    """What the device alone knows exactly about each row."""

    computed: Tensor  # [rows]: tokens with KV
    drafts: Tensor  # [rows, width]: the tree to verify next; node 0 is the newest token
    # int64 [rows, width]: bit j is set if node j is this node or above it. Parents come before
    # their children, so any leading part of a tree is a tree.
    ancestors: Tensor


@dataclass(frozen=True, eq=False)
class Tokens:
    """A step's tokens, one entry each, a row's tokens side by side. Padding has row -1.

    A token sees its row's keys below `visible`, and key `visible + j` if bit j of `ancestors`
    is set. A window also hides those keys below `visible` that lie before
    `position + 1 - window`. A chunk hides every key, even an ancestor, of an earlier chunk.
    """

    ids: Tensor
    rows: Tensor
    positions: Tensor  # for RoPE; below `places` on the side branches of a tree
    places: Tensor  # which of its row's keys this token is
    visible: Tensor
    ancestors: Tensor  # int64

    @classmethod
    def zeros(cls, count: int, device: torch.device) -> "Tokens":
        ids, rows, positions, places, visible = (
            torch.zeros(count, dtype=torch.int32, device=device) for _ in range(5)
        )
        ancestors = torch.zeros(count, dtype=torch.int64, device=device)
        return cls(ids, rows, positions, places, visible, ancestors)

    def first(self, count: int) -> "Tokens":
        return Tokens(*(column[:count] for column in vars(self).values()))


class Prefix(Protocol):
    """Rows (indexes into a `Layout`) whose keys `start` to `end` lie in the same pages.

    One with `start > 0` comes after the one that ends there and holds all its members.
    """

    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...
    @property
    def members(self) -> NDArray[np.int32]: ...


@dataclass(frozen=True, eq=False)
class Layout:
    """The host's view of a step, from which attention divides its work."""

    rows: NDArray[np.int32]
    counts: NDArray[np.int32]  # tokens of each row, in the order of `Tokens`
    lengths: NDArray[np.int32]  # at least as many keys as the row has after this step
    padded_tokens: int  # the length of `Tokens`
    prefixes: Sequence[Prefix] = ()  # a hint: ignoring it changes only rounding


@dataclass(frozen=True, eq=False)
class Paging:
    """Where the rows of one KV group keep their keys, and how this step's work is divided."""

    table: Tensor  # [rows, pages a row]; entries outside what a row can see are arbitrary pages
    page_size: int
    work: Tensor  # begins with what `Ops.divide_attention` returned
    solo: bool = False  # a promise that each row has one token and shares no prefix


@dataclass(frozen=True, eq=False)
class SamplingState:
    """Sampling settings by row, written once when a request arrives."""

    temperature: Tensor  # float32; 0 is greedy
    top_p: Tensor  # float32
    top_k: Tensor  # 0 keeps every token
    min_p: Tensor  # float32
    seed: Tensor  # int64


@dataclass(frozen=True, eq=False)
class Trees:
    """The rows that sample in a step, one entry each. Padding has row -1.

    A row's nodes are consecutive among the step's sampled positions. The end of a prompt is a
    tree of one node.
    """

    rows: Tensor
    firsts: Tensor  # index of the root among the sampled positions
    widths: Tensor
    roots: Tensor  # index of the root in `Tokens`


@dataclass(frozen=True, eq=False)
class Accepted:
    """What each of `Trees` gained: the samples at the nodes of its accepted path."""

    counts: Tensor  # [trees]
    tokens: Tensor  # [trees, width]
    nodes: Tensor  # [trees, width]: the path, which starts at node 0


@dataclass(frozen=True, eq=False)
class Beams:
    """A beam search in a draft model for each of a step's trees, one level a pass.

    A tree has `branches` tokens in each pass, which take the next free slots of its row. Each
    yields that many candidates, and a candidate's score is the log-probability of its whole path.
    """

    branches: int
    tokens: Tokens  # [trees * branches]: those of the coming pass
    sources: Tensor  # by token: which token of the pass before it is its parent
    scores: Tensor  # float32, by token
    # The candidates so far, [trees, depth * branches**2], by level and then by parent.
    found_ids: Tensor
    found_scores: Tensor  # float32
    found_above: Tensor  # int64: the slots of its ancestors, as in `Tokens.ancestors`
    found_slots: Tensor  # int64: the bit of its own slot, or 0 if it never became a token

    def first(self, trees: int) -> "Beams":
        count = trees * self.branches
        by_token = self.tokens.first(count), self.sources[:count], self.scores[:count]
        found = self.found_ids, self.found_scores, self.found_above, self.found_slots
        return Beams(self.branches, *by_token, *(each[:trees] for each in found))
