"""Two-batch overlap: a step's tokens as two batches, one computing while the other travels.

The cut is in the middle, whatever row lies there, so that a recording serves every step of its
size. In each layer the first half stores its keys before the second attends.
"""

from dataclasses import replace

import numpy as np

from headrace.core.capacity import Capacity
from headrace.core.plan import Plan, SharedPrefix
from headrace.kernels.operands import Layout, Tokens
from headrace.kernels.reference import Ops
from headrace.kernels.staging import Staging, aligned
from headrace.layers.batch import Batch, GroupPages
from headrace.layers.dispatch import Lane
from headrace.parallel import Mesh
from headrace.runner.state import DeviceState

# Each half reads the weights, which a smaller step would spend most of its time on.
_LEAST_TOKENS = 16


class Halves:
    """Each half has its own division of attention's work, in an upload beside the step's."""

    def __init__(
        self, ops: Ops, mesh: Mesh, capacity: Capacity, state: DeviceState, depth: int
    ) -> None:
        self._ops, self._mesh, self._rows = ops, mesh, capacity.rows
        self._heads = [heads for heads in state.heads if heads is not None]
        self._staging = Staging(self._starts(capacity.step_tokens)[-1][-1], ops.device, depth)

    def upload(self, plan: Plan, padded_tokens: int) -> None:
        if padded_tokens < _LEAST_TOKENS:
            return
        twin, end = self._staging.next_twin(), 0
        for own, starts in zip(_cut(padded_tokens), self._starts(padded_tokens), strict=True):
            layout = layout_between(plan, own.start, own.stop)
            for heads, start in zip(self._heads, starts, strict=False):
                seen = replace(layout, prefixes=()) if heads.window else layout
                work = self._ops.divide_attention(heads, seen)
                end = start + len(work)
                twin[start:end] = work
        self._staging.upload(0, end)

    def of(self, batch: Batch, recorded: bool) -> list[tuple[slice, Batch]]:
        """Both halves, each with its tokens among the step's; or none of a small step."""
        if (count := len(batch.tokens.ids)) < _LEAST_TOKENS:
            return []
        halves = []
        for number, (own, starts) in enumerate(zip(_cut(count), self._starts(count), strict=True)):
            tokens = Tokens(*(column[own] for column in vars(batch.tokens).values()))
            groups = [
                GroupPages(group.layers, replace(group.paging, work=self._staging.device[low:high]))
                for group, low, high in zip(batch.groups, starts, starts[1:], strict=False)
            ]
            lane = Lane(self._ops, self._mesh, tokens.rows, number, recorded)
            halves.append((own, Batch(tokens, groups, lane)))
        return halves

    def _starts(self, padded_tokens: int) -> list[list[int]]:
        """For each half, where each group's work begins and where the last one's ends."""
        halves, end = [], 0
        tokens = _cut(padded_tokens)[0].stop  # the larger half
        for _ in range(2):
            starts = [end]
            for heads in self._heads:
                end += aligned(self._ops.work_size(heads, min(tokens, self._rows), tokens))
                starts.append(end)
            halves.append(starts)
        return halves


def _cut(padded_tokens: int) -> tuple[slice, slice]:
    middle = aligned(-(-padded_tokens // 2))
    return slice(0, middle), slice(middle, padded_tokens)


def layout_between(plan: Plan, start: int, end: int) -> Layout:
    """Of those tokens of a step, as if they were all."""
    ends = plan.counts.cumsum(dtype=np.int32)
    firsts = ends - plan.counts
    counts = np.minimum(ends, end) - np.maximum(firsts, start)
    own = counts > 0
    lengths = plan.starts + np.minimum(ends, end) - firsts
    indexes = own.cumsum(dtype=np.int32) - 1
    prefixes = [
        SharedPrefix(prefix.start, prefix.end, indexes[members])
        for prefix in plan.prefixes
        if len(members := prefix.members[own[prefix.members]]) > 1
    ]
    return Layout(plan.rows[own], counts[own], lengths[own], end - start, prefixes)
