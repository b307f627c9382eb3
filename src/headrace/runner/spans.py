"""Finds the tokens of a step whose embeddings came with their request, or from an encoder."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headrace.core.plan import Arrival, Plan
from headrace.core.shape import StepShape
from headrace.decoding.transfer import upload
from headrace.layers.batch import Batch
from headrace.models import Decoder
from headrace.runner.axes import Axes
from headrace.runner.encodings import Encodings
from headrace.runner.sights import Sights


@dataclass(frozen=True)
class Spans:
    """Only the first rank has `encodings`. It sends the others of its stage what a step needs."""

    model: Decoder
    levels: int = 1  # vectors for each token: its embedding, then what deepstack adds
    encodings: Encodings | None = None
    placing: Axes | Sights | None = None  # where media leave the other tokens

    def given(
        self, plan: Plan, shape: StepShape, arrivals: Mapping[int, Arrival]
    ) -> tuple[Tensor, Tensor] | None:
        """Indexes into the step's tokens, and vectors for each. A chunk may cut a span."""
        if self.placing is not None:
            self.placing.prepare(plan, shape, arrivals)
        indexes, parts = [], []
        for index in range(plan.decoding, len(plan.rows)):
            request, start = arrivals[plan.rows[index]].request, int(plan.starts[index])
            end, offset = start + int(plan.counts[index]), int(shape.firsts[index]) - start
            for span in request.spans:
                low, high = max(start, span.start), min(end, span.start + len(span.embeddings))
                if low < high:
                    indexes.append(np.arange(low, high) + offset)
                    parts.append(
                        torch.tensor(span.embeddings[low - span.start : high - span.start])
                    )
            for medium in request.media:
                if own := medium.between(start, end):
                    indexes.append(medium.places[own.start : own.stop].astype(np.int64) + offset)
                    if self.encodings is not None:
                        parts.append(self.encodings[medium.digest][own.start : own.stop])
        if not indexes:
            return None
        where = upload(np.concatenate(indexes), self.model.ops.device)
        return where, self._gathered(parts, len(where))

    def positioned(self, batch: Batch, given: bool) -> Batch:
        return batch if self.placing is None else self.placing.apply(batch, given)

    def _gathered(self, parts: list[Tensor], count: int) -> Tensor:
        ops, mesh = self.model.ops, self.model.mesh
        width = self.levels * self.model.hidden_size if mesh.is_first_stage else 0
        pinned = ops.device.type != "cpu"
        vectors = torch.empty(count, width, dtype=ops.activations, pin_memory=pinned)
        first = 0
        for part in parts if mesh.is_first_stage and mesh.tp_rank == 0 else ():
            own = vectors[first : first + len(part)]
            own[:, : part.shape[1]], own[:, part.shape[1] :] = part, 0
            first += len(part)
        vectors = vectors.to(ops.device, non_blocking=True)
        if mesh.is_first_stage:
            mesh.broadcast(ops, vectors)
        return vectors
