"""Drafts with an EAGLE, EAGLE3 or MTP head, which goes on from the model's hidden states.

The head's slot at a position holds the token after it. So the last slot of a cached prefix holds
the continuation of the row that wrote it, and a row that goes on otherwise reads that one slot as
it is. This can only cost acceptance, and no row ever writes to a page that it borrowed.
"""

from dataclasses import replace

import numpy as np
from torch import Tensor

from headrace.core.arrays import Ints
from headrace.core.plan import Plan
from headrace.core.shape import StepShape
from headrace.decoding.drafting.beam import BeamDrafter, DraftShape
from headrace.decoding.drafting.drafter import Stage
from headrace.decoding.drafting.pacing import Costs
from headrace.decoding.transfer import upload
from headrace.layers.batch import Batch
from headrace.layers.prediction import PredictionHead
from headrace.models.eagle import EagleHead


class EagleDrafter(BeamDrafter):
    lag = 1

    def __init__(
        self, stage: Stage, head: EagleHead | PredictionHead, shape: DraftShape, costs: Costs | None
    ) -> None:
        super().__init__(stage, head, shape, costs)
        capacity, ops, channels = stage.capacity, stage.ops, head.hidden_size
        self.vocabulary = head.vocabulary
        self._head, self._branching = head, shape.branches > 1
        self._features = stage.hidden
        if head.taps:
            tapped = capacity.step_tokens, len(head.taps) * channels
            self._features = ops.zeros(tapped, ops.activations)
            self.taps = head.taps, self._features
        tokens = max(capacity.step_tokens, capacity.rows * shape.branches)
        self._joined = ops.zeros((tokens, 2 * channels), ops.activations)
        # The hidden states of the step or the pass before, and those of them that this pass takes.
        self._before = ops.zeros((tokens, channels), ops.activations)
        self._taken = ops.zeros((capacity.rows * shape.branches, channels), ops.activations)
        self._prompts: dict[int, Ints] = {}

    def follow(self, plan: Plan, shape: StepShape) -> None:
        for arrival in plan.arrivals:
            self._prompts[arrival.row] = arrival.tokens
        if plan.decoding < len(plan.rows):
            self._spread_samples(plan, shape)
        super().follow(plan, shape)

    def _spread_samples(self, plan: Plan, shape: StepShape) -> None:
        """Make the samples hold the token after each of the step's, as they do without prompts."""
        start, samples = int(shape.firsts[plan.decoding]), self._stage.samples
        sequels = np.zeros(int(plan.counts[plan.decoding :].sum()), np.int32)
        for index in range(plan.decoding, len(plan.rows)):
            known = self._prompts[plan.rows[index]][plan.starts[index] + 1 :][: plan.counts[index]]
            sequels[shape.firsts[index] - start :][: len(known)] = known
        packed = upload(
            np.concatenate([sequels, shape.roots[plan.decoding :] - start]), samples.device
        )
        following, ends = packed[: len(sequels)], packed[len(sequels) :]
        following.index_put_((ends,), samples[start : shape.nodes])
        samples[start : start + len(sequels)] = following

    def _remember(self, padded_tokens: int) -> None:
        batch, own = self._own_batch(padded_tokens), slice(padded_tokens)
        batch = replace(batch, tokens=replace(batch.tokens, ids=self._stage.samples[own]))
        hidden = self._head.remember(batch, self._features[own], self._joined[own])
        self._stage.ops.copy_rows(hidden, self._before[own])

    def _forward(self, batch: Batch, sources: Tensor, first: bool) -> Tensor:
        ops, own = self._stage.ops, slice(len(sources))
        taken = self._taken[own]
        if first or self._branching:
            ops.copy_rows(self._before, taken, sources)
        hidden = self._head.forward(batch, taken, self._joined[own])
        if self._branching:
            ops.copy_rows(hidden, self._before[own])
        elif hidden is not taken:
            ops.copy_rows(hidden, taken)
        return hidden
