"""Tells each token of a step which images it attends to, for a model that reads them apart."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from headrace.core.arrays import Ints
from headrace.core.capacity import Capacity
from headrace.core.plan import Arrival, Plan
from headrace.core.request import Request
from headrace.core.shape import StepShape
from headrace.decoding.transfer import upload
from headrace.kernels.reference import Ops
from headrace.layers.batch import Batch
from headrace.layers.sighted import sighted


class Sights:
    """A token sees the image of the last mark up to it, and those of marks just before that."""

    def __init__(self, ops: Ops, capacity: Capacity) -> None:
        self._ops, self._window = ops, capacity.context_tokens
        self._bounds = ops.zeros((3, capacity.step_tokens), torch.int32)
        self._after_prompts = np.zeros((3, capacity.rows), np.int32)

    def prepare(self, plan: Plan, shape: StepShape, arrivals: Mapping[int, Arrival]) -> None:
        bounds = np.zeros((3, shape.padded_tokens), np.int32)
        rows, counts = plan.rows[: plan.decoding], plan.counts[: plan.decoding]
        bounds[:, : counts.sum()] = self._after_prompts[:, rows].repeat(counts, 1)
        for index in range(plan.decoding, len(plan.rows)):
            row, count = plan.rows[index], plan.counts[index]
            own = _bounds(arrivals[row].request, plan.starts[index] + np.arange(count))
            bounds[:, shape.firsts[index] :][:, :count] = own
            self._after_prompts[:, row] = own[:, -1]
        self._bounds[:, : shape.padded_tokens] = upload(bounds, self._ops.device)

    def apply(self, batch: Batch, holds_media: bool) -> Batch:
        bounds = self._bounds[:, : len(batch.tokens.ids)]
        return replace(batch, tokens=sighted(self._ops, batch.tokens, bounds, self._window))


def _bounds(request: Request, places: Ints) -> Ints:
    """As `sighted` takes them. An image's own tokens see only themselves."""
    if not request.media:
        return np.zeros((3, len(places)), np.int32)
    edges = np.cumsum([0, *(len(medium.places) for medium in request.media)])
    tokens, text = request.tokens, edges[-1]
    marks = text + np.flatnonzero(tokens[text:] == tokens[0])
    leads = np.diff(marks, prepend=-2) > 1
    lows = np.maximum.accumulate(np.append(0, edges[:-1] * leads))
    passed = marks.searchsorted(places, "right")
    return np.stack([np.minimum(places, text), lows[passed], edges[passed]]).astype(np.int32)
