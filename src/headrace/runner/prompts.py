"""Computes one prompt's KV on a share of the device, beside the steps of the runner."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from headrace.core.capacity import Capacity
from headrace.core.plan import Arrival, PageWrites, Plan
from headrace.core.request import Request, Sampling
from headrace.kernels.replay import Buckets, Replays
from headrace.models import Decoder
from headrace.runner.inputs import Inputs
from headrace.runner.state import DeviceState

CHUNKS_IN_FLIGHT = 2
_BUCKET_TOKENS = 256


class Launched(Protocol):
    def query(self) -> bool:
        """Whether the device is done with it."""

    def synchronize(self) -> None: ...


class Shares(Protocol):
    """Two parts of one device. Work on either begins after all earlier steps of the runner."""

    def prompts(self) -> AbstractContextManager[None]:
        """Within it, operations use the prompts' share."""

    def launch(self, work: Callable[[], None]) -> Launched:
        """Do the work on the prompts' share. Later steps do not wait for it."""

    def decoding(self) -> AbstractContextManager[None]:
        """Within it, the runner's steps keep to the other share."""


class PromptRunner:
    """It has the runner's weights and pools, one row of its own, and no sampler."""

    def __init__(
        self,
        model: Decoder,
        capacity: Capacity,
        state: DeviceState,
        shares: Shares,
        recorded: bool,
    ) -> None:
        self.chunk_tokens = size = capacity.mixed_step_tokens
        self._model, self._shares = model, shares
        own = replace(capacity, rows=1, max_nodes=0, step_tokens=size)
        buckets = Buckets(range(size, 0, -_BUCKET_TOKENS) if recorded else ())
        with shares.prompts():
            self._state = state.with_one_row()
            self._inputs = Inputs(model.ops, own, self._state, buckets, CHUNKS_IN_FLIGHT)
        self._body = Replays(model.ops, self._inputs.token_buckets, self._run_layers)

    def record_all(self) -> None:
        """Call while the pools are empty, since a trial token goes to their first page."""
        request = Request(key=-1, tokens=np.zeros(1, np.int32), sampling=Sampling(max_new_tokens=0))

        def work() -> None:
            # What kernels set up on first use must not be part of a recording.
            self._run_layers(self._upload(request, range(1), ()))
            self._body.record_all()

        self._shares.launch(work).synchronize()

    def launch(self, request: Request, chunk: range, pages: Sequence[PageWrites]) -> Launched:
        """`pages` are new entries of the prompt's tables, under any number for its row."""
        return self._shares.launch(partial(self._compute, request, chunk, pages))

    def _compute(self, request: Request, chunk: range, pages: Sequence[PageWrites]) -> None:
        self._body(self._upload(request, chunk, pages))

    def _upload(self, request: Request, chunk: range, pages: Sequence[PageWrites]) -> int:
        rows, counts, starts = np.array([[0], [len(chunk)], [chunk.start]], np.int32)
        plan = Plan(
            rows=rows,
            counts=counts,
            starts=starts,
            samples=np.zeros(1, bool),
            decoding=0,
            arrivals=(
                Arrival(row=0, request=request, tokens=request.tokens, computed=chunk.start),
            ),
            pages=tuple(PageWrites(0 * each.rows, each.indexes, each.pages) for each in pages),
        )
        self._state.update(plan)
        return self._inputs.upload(plan).padded_tokens

    def _run_layers(self, padded_tokens: int) -> None:
        self._model.forward(self._inputs.gather(padded_tokens))
