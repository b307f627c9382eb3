"""Turns a plan into the one buffer that a step reads.

Recordings need fixed addresses, and uploads should be short. So the buffer grows both ways from
an origin, in sections whose lengths depend only on the padded sizes:

    | sampled positions and trees: 6 columns | tokens: 4 columns | attention work by group |
                                             ^ origin
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from torch import Tensor

from headrace.core.arrays import Ints
from headrace.core.capacity import Capacity
from headrace.core.plan import Plan
from headrace.core.shape import StepShape
from headrace.kernels.operands import Layout, Paging, Tokens, Trees
from headrace.kernels.reference import Ops
from headrace.kernels.replay import Buckets
from headrace.kernels.staging import Staging, aligned
from headrace.layers.batch import Batch, GroupPages
from headrace.runner.state import DeviceState

_TOKEN_COLUMNS = 4
_NODE_COLUMNS = 6

Buffer = TypeVar("Buffer", Tensor, Ints)


def _columns(buffer: Buffer, start: int, columns: int, length: int) -> Buffer:
    pitch = aligned(length)
    return buffer[start : start + columns * pitch].reshape(columns, pitch)[:, :length]


@dataclass(frozen=True, eq=False)
class Sampled:
    """The positions whose logits are needed, and the trees that they form."""

    indexes: Tensor  # into the step's tokens
    rows: Tensor
    trees: Trees


class Inputs:
    def __init__(
        self, ops: Ops, capacity: Capacity, state: DeviceState, buckets: Buckets, depth: int
    ) -> None:
        self.token_buckets = buckets.up_to(capacity.step_tokens)
        self.node_buckets = buckets.up_to(capacity.nodes)
        self.tokens = Tokens.zeros(capacity.step_tokens, ops.device)  # `rows` is in the buffer
        self._ops = ops
        self._capacity = capacity
        self._state = state
        self._origin = _NODE_COLUMNS * aligned(capacity.nodes)
        self._staging = Staging(self._work_starts(capacity.step_tokens)[-1], ops.device, depth)
        self._counting = np.arange(max(capacity.step_tokens, capacity.nodes), dtype=np.int32)

    def upload(self, plan: Plan) -> StepShape:
        twin = self._staging.next_twin()
        ends = plan.counts.cumsum(dtype=np.int32)
        firsts = ends - plan.counts
        padded_tokens = self.token_buckets.fit(max(plan.least_tokens, *ends[-1:].tolist(), 1))
        self._write_tokens(
            _columns(twin, self._origin, _TOKEN_COLUMNS, padded_tokens), plan, firsts
        )
        end = self._write_work(twin, plan, padded_tokens)

        sampled = plan.samples.nonzero()[0].astype(np.int32)
        widths = plan.counts[sampled]
        widths[plan.decoding :] = 1
        roots, nodes = ends[sampled] - widths, int(widths.sum())
        padded_nodes = self.node_buckets.fit(nodes)
        start = self._nodes_start(padded_nodes)
        columns = _columns(twin, start, _NODE_COLUMNS, padded_nodes)
        self._write_trees(columns, plan.rows[sampled], widths, roots, nodes)

        self._staging.upload(start, end)
        return StepShape(firsts, padded_tokens, sampled, widths, roots, nodes, padded_nodes)

    def gather(self, padded_tokens: int, solo: bool = False) -> Batch:
        """Derive the step's tokens from the rows' exact state. Recordable."""
        batch, buffer = self.batch(padded_tokens, solo), self._staging.device
        _, ids, offsets, horizons = _columns(buffer, self._origin, _TOKEN_COLUMNS, padded_tokens)
        self._ops.gather_tokens(self._state.rows, ids, offsets, batch.tokens, horizons)
        return batch

    def batch(self, padded_tokens: int, solo: bool = False) -> Batch:
        buffer = self._staging.device
        rows = buffer[self._origin :][:padded_tokens]
        tokens = replace(self.tokens.first(padded_tokens), rows=rows)
        starts = self._work_starts(padded_tokens)
        groups = [
            GroupPages(pools, Paging(table, self._capacity.page_size, buffer[start:end], solo))
            for pools, table, start, end in zip(
                self._state.layers, self._state.tables, starts, starts[1:], strict=False
            )
        ]
        return Batch(tokens, groups)

    def sampled(self, padded_nodes: int) -> Sampled:
        start = self._nodes_start(padded_nodes)
        indexes, rows, *trees = _columns(self._staging.device, start, _NODE_COLUMNS, padded_nodes)
        return Sampled(indexes, rows, Trees(*trees))

    def _nodes_start(self, padded_nodes: int) -> int:
        return self._origin - _NODE_COLUMNS * aligned(padded_nodes)

    def _work_starts(self, padded_tokens: int) -> Sequence[int]:
        """Where each group's work begins, and last where the buffer ends."""
        starts = [self._origin + _TOKEN_COLUMNS * aligned(padded_tokens)]
        rows = min(padded_tokens, self._capacity.rows)
        for heads in self._state.heads:
            size = 0 if heads is None else self._ops.work_size(heads, rows, padded_tokens)
            starts.append(starts[-1] + aligned(size))
        return starts

    def _write_tokens(self, columns: Ints, plan: Plan, firsts: Ints) -> None:
        rows, ids, offsets, horizons = columns
        own_rows = plan.rows.repeat(plan.counts)
        total = len(own_rows)
        columns[:, total:] = -1
        rows[:total] = own_rows
        bases = plan.starts - firsts
        bases[: plan.decoding] = -firsts[: plan.decoding]
        np.add(bases.repeat(plan.counts), self._counting[:total], out=offsets[:total])
        ids[:total] = -1
        for index in range(plan.decoding, len(plan.rows)):
            arrival = self._state.arrivals[plan.rows[index]]
            first, start, count = firsts[index], plan.starts[index], plan.counts[index]
            ids[first : first + count] = arrival.tokens[start : start + count]
            horizons[first : first + count] = 0
            for low, high in arrival.request.bidirectional:
                if start <= low < start + count:
                    horizons[first + low - start : first + high - start] = high

    def _write_work(self, twin: Ints, plan: Plan, padded_tokens: int) -> int:
        lengths = plan.starts + plan.counts
        end = 0
        for heads, start in zip(self._state.heads, self._work_starts(padded_tokens), strict=False):
            if heads is None:
                continue
            prefixes = plan.prefixes if heads.window is None else ()
            layout = Layout(plan.rows, plan.counts, lengths, padded_tokens, prefixes)
            work = self._ops.divide_attention(heads, layout)
            end = start + len(work)
            twin[start:end] = work
        return end

    def _write_trees(
        self, columns: Ints, rows: Ints, widths: Ints, roots: Ints, nodes: int
    ) -> None:
        firsts = widths.cumsum(dtype=np.int32) - widths
        columns[0, :nodes] = (roots - firsts).repeat(widths) + self._counting[:nodes]
        columns[0, nodes:] = 0
        columns[1:3] = -1
        columns[1, :nodes] = rows.repeat(widths)
        columns[2:, : len(rows)] = rows, firsts, widths, roots
