"""Drafting with a model: a beam search from each row's newest token, one pass a level.

The passes write to the drafter's slots just beyond the row's tokens, which the capacity's margin
reserves, and the next step overwrites them. Their attention is divided once, from bounds.
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from headrace.core.arrays import Ints
from headrace.core.capacity import KVGroup
from headrace.core.plan import Plan
from headrace.core.shape import StepShape
from headrace.decoding.drafting.drafter import Drafter, Stage, Widths
from headrace.decoding.drafting.pacing import Acceptance, Costs, choose_widths
from headrace.kernels.operands import Beams, Heads, Layout, Tokens
from headrace.kernels.replay import Replays
from headrace.kernels.staging import Staging, aligned
from headrace.layers.batch import Batch, GroupPages


@dataclass(frozen=True)
class DraftShape:
    depth: int
    branches: int
    width: int  # the nodes that are verified, with the root

    @property
    def slots(self) -> int:
        return self.depth * self.branches


class DraftModel(Protocol):
    @property
    def kv_groups(self) -> Sequence[KVGroup]: ...
    @property
    def vocab_size(self) -> int: ...
    def logits(self, hidden: Tensor, out: Tensor) -> None: ...


class BeamDrafter(Drafter):
    """With `costs`, it makes only the passes that the rows' widths can use, perhaps none."""

    lag = 0  # how many slots before its position the model keeps a token
    vocabulary: Tensor | None = None  # the token of each logit, if it is not its index

    def __init__(
        self, stage: Stage, model: DraftModel, shape: DraftShape, costs: Costs | None
    ) -> None:
        capacity, ops = stage.capacity, stage.ops
        self._stage, self._shape, self._costs = stage, shape, costs
        self._project = model.logits
        self._heads = [
            Heads(g.query_heads, g.kv_heads, g.head_dim, g.window, g.latent, g.chunked)
            for g in model.kv_groups
        ]
        self._buckets = stage.node_buckets.up_to(capacity.rows)
        size = self._work_starts(capacity.rows)[-1]
        self._staging = Staging(size, ops.device, capacity.steps_ahead)

        tokens, found = (
            capacity.rows * shape.branches,
            (capacity.rows, shape.slots * shape.branches),
        )
        self._logits = ops.zeros((tokens, model.vocab_size), torch.float32)
        self._beams = Beams(
            shape.branches,
            Tokens.zeros(tokens, ops.device),
            sources=ops.zeros((tokens,), torch.int32),
            scores=ops.zeros((tokens,), torch.float32),
            found_ids=ops.zeros(found, torch.int32),
            found_scores=ops.zeros(found, torch.float32),
            found_above=ops.zeros(found, torch.int64),
            found_slots=ops.zeros(found, torch.int64),
        )
        self._following = Replays(ops, stage.token_buckets, self._remember)
        self._first_pass = Replays(ops, self._buckets, lambda trees: self._pass(trees, first=True))
        self._next_pass = Replays(ops, self._buckets, lambda trees: self._pass(trees, first=False))

        self._acceptance = Acceptance(capacity.rows, shape.width)
        # By node after the root, the passes to make for it: a tree's best nodes go deep first.
        self._passes_for = np.minimum(np.arange(1, shape.width), shape.depth)
        # A width takes effect up to `steps_ahead` steps after it is chosen.
        self._recent_passes: deque[int] = deque(maxlen=capacity.steps_ahead)
        self._widths = np.empty(0, np.int32)

    @abstractmethod
    def _remember(self, padded_tokens: int) -> None:
        """Write the KV of the step's tokens. Recordable."""

    @abstractmethod
    def _forward(self, batch: Batch, sources: Tensor, first: bool) -> Tensor:
        """The hidden states of one pass, which must begin with `embed`. Recordable."""

    def record_all(self) -> None:
        for replays in (self._following, self._first_pass, self._next_pass):
            replays.record_all()

    def prepare(self, plan: Plan, shape: StepShape) -> None:
        if plan.arrivals:
            self._acceptance.admit([arrival.row for arrival in plan.arrivals])
        if not shape.nodes:
            return
        rows = plan.rows[shape.sampled]
        self._widths = self._choose_widths(rows)
        self._recent_passes.append(min(int(self._widths.max()) - 1, self._shape.depth))
        if max(self._recent_passes):
            self._upload(plan, shape, rows)

    def follow(self, plan: Plan, shape: StepShape) -> None:
        self._following(shape.padded_tokens)

    def propose(self, plan: Plan, shape: StepShape) -> Widths:
        padded_trees, wanted = self._buckets.fit(len(shape.sampled)), self._widths
        for level in range(max(self._recent_passes)):
            (self._next_pass if level else self._first_pass)(padded_trees)

        def widths(counts: Ints) -> Ints:
            if self._costs is not None and (end := plan.decoding):
                self._acceptance.observe(plan.rows[:end], shape.widths[:end], counts[:end])
            return wanted

        return widths

    def _choose_widths(self, rows: Ints) -> Ints:
        if (costs := self._costs) is None:
            return np.full_like(rows, self._shape.width)
        one_pass = costs.draft_pass * (1 + costs.token * len(rows) * self._shape.branches)
        drafting = (one_pass * self._passes_for).astype(np.float32)
        return choose_widths(self._acceptance.chances(rows), costs, drafting)

    def _work_starts(self, padded_trees: int) -> list[int]:
        """The upload is the trees' rows, their roots, and each group's work. Last comes its end."""
        starts, tokens = [2 * aligned(padded_trees)], padded_trees * self._shape.branches
        for heads in self._heads:
            size = self._stage.ops.work_size(heads, padded_trees, tokens)
            starts.append(starts[-1] + aligned(size))
        return starts

    def _upload(self, plan: Plan, shape: StepShape, rows: Ints) -> None:
        twin, padded_trees = self._staging.next_twin(), self._buckets.fit(len(rows))
        starts = self._work_starts(padded_trees)
        end = starts[0]
        twin[:end] = -1
        twin[:end].reshape(2, -1)[:, : len(rows)] = rows, shape.roots
        counts = np.full_like(rows, self._shape.branches)
        lengths = (plan.starts + plan.counts)[shape.sampled] + self._shape.slots
        for heads, start in zip(self._heads, starts, strict=False):
            # Decoding rows come first among the trees too, so the plan's prefixes hold.
            prefixes = plan.prefixes if heads.window is None else ()
            layout = Layout(rows, counts, lengths, padded_trees * self._shape.branches, prefixes)
            work = self._stage.ops.divide_attention(heads, layout)
            end = start + len(work)
            twin[start:end] = work
        self._staging.upload(0, end)

    def _own_batch(self, padded_tokens: int) -> Batch:
        """The step's tokens, with the drafter's groups."""
        batch = self._stage.batch(padded_tokens)
        return Batch(batch.tokens, batch.groups[-len(self._heads) :])

    def _pass(self, padded_trees: int, first: bool) -> None:
        stage, buffer = self._stage, self._staging.device
        beams, starts = self._beams.first(padded_trees), self._work_starts(padded_trees)
        if first:
            rows, roots = buffer[: starts[0]].view(2, -1)[:, :padded_trees]
            accepted = stage.accepted(padded_trees)
            stage.ops.plant_beams(stage.rows, rows, roots, accepted, self.lag, beams)
        groups = [
            GroupPages(group.layers, replace(group.paging, work=buffer[start:end]))
            for group, start, end in zip(
                self._own_batch(1).groups, starts, starts[1:], strict=False
            )
        ]
        hidden = self._forward(Batch(beams.tokens, groups), beams.sources, first)
        logits = self._logits[: len(hidden)]
        self._project(hidden, logits)
        usable = logits[:, : stage.capacity.vocab_size]  # a vocabulary may be padded further
        stage.ops.grow_beams(stage.rows, beams, usable, self.vocabulary, self._shape.width)
