"""What a model stores for each token, and how much of everything an engine has."""

from dataclasses import dataclass

# A node's ancestors are the bits of one 64-bit word.
MAX_WIDTH = 64


@dataclass(frozen=True)
class KVGroup:
    """Layers that share a layout and a retention rule, and so one pool of pages.

    Head counts are those of one rank. With a `window`, a token sees that many keys, itself
    included, and the pages behind them may be freed. With `latent`, a slot holds only a key.

    A recurrent group has no heads. Its page is a state of `state_size` float32 values a layer:
    the one after the last computed token of that page, and so a snapshot once the page is full.
    A prompt leaves -1 in its table wherever no state is to be kept.
    """

    layers: int
    query_heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    latent: int = 0
    chunked: bool = False  # a token sees only the part of its window that lies in its own chunk
    sparse_from: int | None = None  # with double sparsity, the fewest keys at which it applies
    state_size: int = 0
    all_kv_heads: int = 1  # those of all tensor-parallel ranks, each counted once

    @property
    def slot_size(self) -> int:
        """The values that one token takes in one layer."""
        return self.kv_heads * self.head_dim * (1 if self.latent else 2)

    @classmethod
    def recurrent(cls, layers: int, state_size: int) -> "KVGroup":
        return cls(layers, 0, 0, 0, state_size=state_size)


@dataclass(frozen=True)
class Capacity:
    """The sizes that the scheduler and the runner agree on at start-up."""

    groups: tuple[KVGroup, ...]
    pages: tuple[int, ...]  # the size of each group's pool
    page_size: int
    rows: int
    context_tokens: int
    vocab_size: int
    step_tokens: int  # the most tokens in one step
    mixed_step_tokens: int  # the same beside a streamed row: bounds the gap between its tokens
    light_step_tokens: int = 0  # so few that reading the weights hides them; 0 never aims for that
    max_width: int = 1  # the most tokens that one step gives a decoding row
    max_nodes: int = 0  # the most positions sampled in one step, if that is more than `rows`
    max_drafts: int | None = None  # a limit of its own on one step's nodes beside their roots
    margin_tokens: int = 0  # slots that a drafter writes beyond a row's planned length
    steps_ahead: int = 1  # the most steps in flight that may name one decoding row

    @property
    def nodes(self) -> int:
        return max(self.rows, self.max_nodes)

    @property
    def drafts(self) -> int:
        """The most nodes in one step that may yet be rejected."""
        most = min(self.nodes - 1, self.rows * (self.max_width - 1))
        return most if self.max_drafts is None else min(most, self.max_drafts)

    @property
    def pages_ahead(self) -> int:
        """The most pages that a decoding row has beyond those that are full and committed."""
        reach = self.steps_ahead * self.max_width - 1 + self.margin_tokens
        return 1 + -(-reach // self.page_size)

    @property
    def row_pages(self) -> int:
        """The width of a page table. Steps in flight may run past the end of the context."""
        reach = self.context_tokens + self.steps_ahead * self.max_width + self.margin_tokens
        return -(-reach // self.page_size)
