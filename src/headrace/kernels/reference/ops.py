"""The set of operations. Activations are [tokens, channels], of type `Ops.activations`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from mmap import MAP_ANONYMOUS, MAP_PRIVATE, mmap

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.kernels.arenas import MAP_NORESERVE, ReleasableArena
from headrace.kernels.coding import Coding
from headrace.kernels.long_context import Attend, DualChunks, Sparsity
from headrace.kernels.low_rank import AdapterTiles, LowRank
from headrace.kernels.operands import (
    Accepted,
    Activation,
    Beams,
    DeltaRule,
    ExpertWeights,
    Heads,
    Latent,
    Layout,
    Matrix,
    Norm,
    Paging,
    Rope,
    Router,
    Routes,
    RowState,
    SamplingState,
    Tokens,
    Trees,
)
from headrace.kernels.reference import (
    attention,
    compressed,
    dense,
    drafting,
    dual_chunks,
    experts,
    low_rank,
    quantized,
    recurrence,
    rows,
    sampling,
    sparse,
)
from headrace.kernels.reference.relay import Relay


class Ops:
    """Operations for one model, whose weights have type `dtype`, as do its pages by default.

    When `deterministic`, a token's results do not depend on what else is in its step.
    """

    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype, deterministic: bool = False):
        self.device = device
        self.dtype = dtype
        self.activations = dtype  # also the type of norm weights and biases
        self.deterministic = deterministic
        self.offloaded_bytes = 0  # of matrices that are kept off the device
        self.solo_sizes = range(0)  # the steps that `Paging.solo` makes faster
        self._relay = Relay()
        self._arena: ReleasableArena | None = None

    # Memory

    @contextmanager
    def within(self, arena: ReleasableArena | None) -> Iterator[None]:
        """Take long-lived storage from the arena, if there is one, for the length of the block."""
        self._arena = arena
        try:
            yield
        finally:
            self._arena = None
        if arena is not None:
            arena.keep_constants()

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Long-lived storage. On a CPU it takes memory only where it is written."""
        if self._arena is not None and 0 not in shape:
            return self._arena.zeros(prod(shape), dtype).view(shape)
        if self.device.type != "cpu" or not prod(shape):
            return torch.zeros(shape, dtype=dtype, device=self.device)
        flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE
        memory = mmap(-1, prod(shape) * dtype.itemsize, flags)
        return torch.frombuffer(memory, dtype=dtype).view(shape)

    def matrix(
        self, outputs: int, inputs: int, gated: bool = False, coding: Coding | None = None
    ) -> Matrix:
        """With a `coding`, it is a `CodedMatrix`."""
        if coding is not None:
            return quantized.QuantizedMatrix(outputs, inputs, gated, coding, self.zeros, self.dtype)
        return dense.DenseMatrix(self.zeros((outputs, inputs), self.dtype), gated)

    def pages(
        self, heads: Heads, count: int, page_size: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        """One layer's pool: [count, halves, kv heads, ...]. The rest of the layout is private."""
        shape = count, heads.halves, heads.kv_heads, page_size, heads.head_dim
        return self.zeros(shape, dtype or self.dtype)

    # Recording

    def record(self, function: Callable[[], None]) -> Callable[[], None]:
        """Return something that does what `function` does, with less work on the host.

        `function` may call only operations and take views, and its effects must end up in
        tensors that outlive it. It may or may not be run by this call. Recordings never run
        at the same time, so they may share their temporaries.
        """
        return function

    def foreign(self, function: Callable[[], None]) -> None:
        """Run code that cannot be recorded. A recording breaks here and calls it each time."""
        function()

    def _compute_foreign(
        self, function: Callable[..., Tensor], inputs: tuple[Tensor, ...], width: int
    ) -> Tensor:
        """`function(*inputs)`, of that width. It must be used before the next such call."""
        out = self._relay.buffer(0, inputs[0], width)
        relayed = [self._relay.buffer(role, x, x.shape[1]) for role, x in enumerate(inputs, 1)]
        for x, buffer in zip(inputs, relayed, strict=True):
            self.copy_rows(x, buffer)

        def compute() -> None:
            out.copy_(function(*relayed))

        self.foreign(compute)
        return out

    # The model

    def embed(
        self, matrix: Matrix, ids: Tensor, scale: float = 1.0, add_to: Tensor | None = None
    ) -> Tensor:
        """The rows `ids` of a matrix, times `scale`. An id outside it gives zeros."""
        inside = (ids >= 0) & (ids < matrix.outputs)
        x = quantized.weight_rows(matrix, (ids * inside).long(), self.dtype)
        x = x * inside[:, None] * scale
        return x if add_to is None else add_to.add_(x)

    def normalize(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
        y = dense.normalize(x, norm)
        return y if add_to is None else add_to.add_(y)

    def multiply(self, x: Tensor, factors: Tensor) -> None:
        """`x *= factors`, which are of its shape or one number. A graph can capture it as it is."""
        x.mul_(factors)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """`activation(norm(x) @ matrix.T + bias)`; with `add_to`, added to that in place.

        A gated matrix needs an activation, and yields `activation(gate) * values`.
        """
        if norm is not None:
            x = dense.normalize(x, norm)
        y = quantized.multiply(x, matrix, bias)
        if activation is not None:
            y = dense.activate(y, activation, matrix.gated)
        return y if add_to is None else add_to.add_(y)

    def logits(
        self, x: Tensor, matrix: Matrix, norm: Norm, out: Tensor, softcap: float | None = None
    ) -> None:
        """`norm(x) @ matrix.T` into the float32 `out`, through `softcap * tanh(y / softcap)`."""
        out.copy_(self.linear(x, matrix, norm=norm))
        if softcap is not None:
            out.div_(softcap).tanh_().mul_(softcap)

    def copy_rows(self, x: Tensor, out: Tensor, indexes: Tensor | None = None) -> None:
        """`out[:] = x[indexes]`, or all of `x`. Rows of either may be strided."""
        out.copy_(x if indexes is None else x[indexes.long()])

    # Adapters

    def adapter_tile_height(self, tokens: int) -> int:
        """The most tokens in one of the `AdapterTiles` of a step of this size."""
        return 16

    def shrink(self, x: Tensor, bank: LowRank, tiles: AdapterTiles) -> Tensor:
        """Each token times its adapter's shrinker, in a form that only `expand` reads."""
        return low_rank.shrink(x, bank, tiles)

    def linear_and_shrink(
        self,
        x: Tensor,
        matrix: Matrix,
        bank: LowRank,
        tiles: AdapterTiles,
        norm: Norm | None,
        bias: Tensor | None,
        add_to: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Both products of the same tokens, which a device may fuse. The matrix is not gated."""
        if norm is not None:
            x = self.normalize(x, norm)
        narrow = self.shrink(x, bank, tiles)
        return self.linear(x, matrix, bias=bias, add_to=add_to), narrow

    def expand(
        self,
        narrow: Tensor,
        bank: LowRank,
        tiles: AdapterTiles,
        y: Tensor,
        activation: Activation | None = None,
    ) -> Tensor:
        """`activation(y + narrow @ expander)`, gated as the bank is. `y` is overwritten."""
        low_rank.expand(narrow, bank, tiles, y)
        return y if activation is None else dense.activate(y, activation, bank.gated)

    # Experts

    def route(self, x: Tensor, router: Router) -> Routes:
        """Each token's experts, the best first. Even NaN yields experts that exist."""
        return experts.route(x, router)

    def run_experts(
        self, x: Tensor, routes: Routes, weights: ExpertWeights, add_to: Tensor | None = None
    ) -> Tensor:
        """Dispatch tokens to their experts, and combine what those yield in the order of slots."""
        y = experts.run(x, routes, weights)
        return y if add_to is None else add_to.add_(y)

    def mixture(
        self, x: Tensor, norm: Norm, router: Router, weights: ExpertWeights, add_to: Tensor | None
    ) -> Tensor:
        """Normalize, route and run experts that are all here, which a device may fuse."""
        x = self.normalize(x, norm)
        return self.run_experts(x, self.route(x, router), weights, add_to)

    # Attention

    def work_size(self, heads: Heads, row_count: int, token_count: int) -> int:
        """The most entries that `divide_attention` returns for steps within these sizes."""
        return 0

    def divide_attention(self, heads: Heads, layout: Layout) -> NDArray[np.int32]:
        """Plan a step's attention on the host. Layers find the outcome in `Paging.work`."""
        return np.empty(0, np.int32)

    def store_kv(
        self,
        qkv: Tensor,
        heads: Heads,
        pages: Tensor,
        paging: Paging,
        tokens: Tokens,
        rope: Rope | None = None,
        norms: tuple[Norm, Norm] | None = None,
        units: Tensor | None = None,
    ) -> Tensor:
        """Norm and rotate queries and keys by head, and write keys and values to their slots.

        `qkv` holds a token's query, key and value heads in that order, and may be overwritten.
        Returns the queries, perhaps as a view of it. With no KV heads, the pages are left alone.
        Pages of eight bits may have `units`, float32 [2, kv heads]: what a stored 1 stands for
        among each head's keys, and among its values. `attend` must then get the same.
        """
        return attention.store_kv(qkv, heads, pages, paging, tokens, rope, norms, units)

    def attend(
        self,
        queries: Tensor,
        heads: Heads,
        pages: Tensor,
        paging: Paging,
        tokens: Tokens,
        scale: float,
        softcap: float | None = None,
        lse: Tensor | None = None,
        sinks: Tensor | None = None,
        units: Tensor | None = None,
    ) -> Tensor:
        """Softmax attention over the keys that each token sees. Padding gives anything.

        Slots that no token of a row sees may hold NaN. `lse`, float32 [tokens, query heads],
        receives the log-sum-exp of the scores, with which partial results can be merged.
        `sinks` holds for each query head the score of a key without a value, which `lse` omits.
        """
        place = heads, pages, paging, tokens
        return attention.attend(queries, *place, scale, softcap, lse, sinks, units)

    def attend_dual_chunks(
        self, queries: Tensor, heads: Heads, chunks: DualChunks, tokens: Tokens, attend: Attend
    ) -> Tensor:
        """For queries and keys that are rotated to their offsets within their chunks.

        The step's work must have been divided without shared prefixes.
        """
        function = partial(
            dual_chunks.attend, heads=heads, chunks=chunks, tokens=tokens, attend_part=attend
        )
        return self._compute_foreign(function, (queries,), queries.shape[1])

    def attend_sparsely(
        self,
        queries: Tensor,
        heads: Heads,
        sparsity: Sparsity,
        pages: Tensor,
        paging: Paging,
        tokens: Tokens,
        scale: float,
    ) -> Tensor:
        """Reorder the keys that were just stored, and attend: sparsely where `heads` says so.

        `queries` may be overwritten.
        """
        halves = tuple(half[0] for half in self._keys_and_values(pages[None]))

        def densely(queries: Tensor, tokens: Tokens) -> Tensor:
            return self.attend(queries, heads, pages, paging, tokens, scale)

        def function(queries: Tensor) -> Tensor:
            return sparse.attend(queries, heads, sparsity, halves, paging, tokens, scale, densely)

        return self._compute_foreign(function, (queries,), queries.shape[1])

    def temper(self, queries: Tensor, positions: Tensor, interval: int, strength: float) -> None:
        """Multiply each token's queries by `1 + strength * log1p((position + 1) // interval)`."""
        queries.mul_(1 + strength * ((positions[:, None] + 1) // interval).float().log1p())

    def store_latent(
        self, slots: Tensor, latent: Latent, pages: Tensor, paging: Paging, tokens: Tokens
    ) -> None:
        """Norm each token's latent, rotate the channels after it, and write both to its slot."""
        compressed.store(slots, latent, pages, paging, tokens)

    def attend_latent(
        self,
        queries: Tensor,
        slots: Tensor,
        latent: Latent,
        pages: Tensor,
        paging: Paging,
        tokens: Tokens,
    ) -> Tensor:
        """`store_latent`, and then attention, which gives `value_dim` channels a head.

        A head's query ends in the channels that are yet to be rotated.
        """
        compressed.store(slots, latent, pages, paging, tokens)
        return compressed.attend(queries, latent, pages, paging, tokens)

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        """`x * sigmoid(gates)`."""
        function = partial(recurrence.gate, singly=self.deterministic)
        return self._compute_foreign(function, (x, gates), x.shape[1])

    # Recurrence

    def delta_rule(
        self, x: Tensor, rule: DeltaRule, states: Tensor, paging: Paging, tokens: Tokens
    ) -> Tensor:
        """Convolve, apply the gated delta rule, then normalize and gate each value head.

        `x` holds a token's queries, keys, values and gates, then a rate and an interval for each
        value head. A row goes on from the page of the place before its first token. It leaves a
        state after its last certain token, at each page edge whose entry is not -1, and, outside
        the pages, after each draft. Drafts are chains. No row reads what another writes.
        """

        def function(x: Tensor) -> Tensor:
            return recurrence.delta_rule(x, rule, states, paging, tokens, self.deterministic)

        return self._compute_foreign(function, (x,), rule.value_heads * rule.value_dim)

    def keep_states(
        self, pools: Tensor, paging: Paging, tokens: Tokens, trees: Trees, accepted: Accepted
    ) -> None:
        """Move the states of accepted drafts to their pages. `pools` holds every layer's."""
        self.foreign(lambda: recurrence.keep_states(pools, paging, tokens, trees, accepted))

    # The ends of a step

    def gather_tokens(
        self,
        state: RowState,
        ids: Tensor,
        offsets: Tensor,
        out: Tokens,
        horizons: Tensor | None = None,
    ) -> None:
        """Fill in `out`, whose `rows` are given.

        A token with an id is at position `offsets` of a prompt, and sees at least `horizons` keys.
        One with id -1 is node `offsets` of its row's tree.
        """
        rows.gather_tokens(state, ids, offsets, out, horizons)

    def sample(
        self, logits: Tensor, state: SamplingState, rows: Tensor, positions: Tensor, out: Tensor
    ) -> None:
        """Draw a token from each row of float32 logits, which stay as they are.

        `positions` are those of the tokens that the logits belong to. The noise depends on
        that, the seed and the candidate alone. `out` gets -1 where the logits hold NaN or
        nothing finite, and anything where `rows` is -1.
        """
        sampling.sample(logits, state, rows, positions, out)

    def accept(
        self, state: RowState, tokens: Tokens, trees: Trees, samples: Tensor, out: Accepted
    ) -> None:
        """Follow each tree while a child equals its parent's sample, and advance its row."""
        rows.accept(state, tokens, trees, samples, out)

    # Rules and scores. These are never recorded. Each works on the distinct rows `indexes` of
    # float32 logits, and its other operands have an entry for each index.

    def penalize(
        self,
        logits: Tensor,
        indexes: Tensor,
        rows: Tensor,
        counts: Tensor,
        strengths: Tensor,
        drafts: Tensor | None = None,
    ) -> None:
        """Apply `strengths[row]`, which are the frequency, presence and repetition penalties.

        A token's count is `counts[row, token]`, 16 bits read as unsigned, plus the times that
        it occurs in `drafts`, which is [indexes, any width] and padded with -1.
        """
        sampling.penalize(logits, indexes, rows, counts, strengths, drafts)

    def mask_logits(self, logits: Tensor, indexes: Tensor, masks: Tensor) -> None:
        """Set token t to minus infinity unless bit `t % 32` of its mask's word `t // 32` is set."""
        sampling.mask_logits(logits, indexes, masks)

    def softmax_terms(self, logits: Tensor, indexes: Tensor, temperatures: Tensor) -> Tensor:
        """[indexes, 2]: the largest logit m, and `logsumexp((logits - m) / temperature)`."""
        return sampling.softmax_terms(logits, indexes, temperatures)

    def top_tokens(self, logits: Tensor, indexes: Tensor, count: int) -> Tensor:
        """[indexes, count], largest logit first. If `deterministic`, ties go by lowest id."""
        return sampling.top_tokens(logits, indexes, count, self.deterministic)

    # Drafts

    def keep_paths(
        self, pools: Tensor, table: Tensor, tokens: Tokens, trees: Trees, accepted: Accepted
    ) -> None:
        """Move the KV of each accepted path to consecutive slots. `pools` holds every layer's."""
        halves = self._keys_and_values(pools)
        self.foreign(lambda: drafting.keep_paths(halves, table, tokens, trees, accepted))

    def _keys_and_values(self, pools: Tensor) -> tuple[Tensor, ...]:
        """Views of shape [layers, pages, kv heads, page size, head dim]."""
        return pools.unbind(2)

    def look_up(
        self,
        state: RowState,
        history: Tensor,
        rows: Tensor,
        accepted: Accepted,
        limit: int,
        out: Tensor,
    ) -> None:
        """Add what each row gained to its `history`, and draft what followed its ending before.

        The longest ending counts, up to `limit` tokens, and then its latest place; `out` gets
        its length. A sequel that reaches the end of the history repeats. Ancestors are not set.
        """
        self.foreign(lambda: drafting.look_up(state, history, rows, accepted, limit, out))

    def join(
        self, left: Tensor, right: Tensor, norms: tuple[Norm, Norm] | None, out: Tensor
    ) -> None:
        """Set `out` to two inputs of one shape side by side, after RMS norms of one epsilon."""
        for side, (x, half) in enumerate(zip((left, right), out.chunk(2, 1), strict=True)):
            self.copy_rows(self.normalize(x, norms[side]) if norms else x, half)

    def plant_beams(
        self,
        state: RowState,
        rows: Tensor,
        roots: Tensor,
        accepted: Accepted,
        lag: int,
        beams: Beams,
    ) -> None:
        """Start each row's beams at its newest token, placed `lag` slots before its position.

        Their sources are the last accepted node, as an index into the step's tokens. Only the
        first beam counts; the others fill the pass. Padding comes last.
        """
        self.foreign(lambda: drafting.plant_beams(state, rows, roots, accepted, lag, beams))

    def grow_beams(
        self, state: RowState, beams: Beams, logits: Tensor, vocabulary: Tensor | None, width: int
    ) -> None:
        """Take in a pass: set each row's tree to its best `width` nodes, and set up the next pass.

        `vocabulary` gives the token of each logit. Where there are too few candidates, the later
        nodes stay as they were, which can waste a node but never accept a wrong one.
        """
        self.foreign(lambda: drafting.grow_beams(state, beams, logits, vocabulary, width))
