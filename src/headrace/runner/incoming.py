"""Lets a step begin on its first layers while the pages of later ones are still being loaded."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from torch import Tensor

from headrace.kernels.reference import Ops
from headrace.layers.batch import Batch

# It holds back the work that is launched after it, and not the host.
Wait: TypeAlias = Callable[[], None]

_MOST_BANDS = 8  # each is a piece of a recording


class Incoming:
    """The first group's layers come in bands of `height`. Only this group's load is overlapped."""

    def __init__(self, layers: int) -> None:
        self.height = max(-(-layers // _MOST_BANDS), 1)
        self.possible = False  # until a copier says so
        self.waits: Sequence[Wait] = ()  # by band, while the next step has any to wait for

    def reach(self, band: int) -> None:
        if self.waits:
            self.waits[band]()

    def finish(self) -> None:
        self.reach(-1)
        self.waits = ()

    def guarding(self, ops: Ops, batch: Batch) -> Batch:
        """A batch in which a model that takes a band's first pool waits for it. Recordable."""
        first, *others = batch.groups
        pools = _GuardedPools(ops, self, first.layers)
        return replace(batch, groups=[replace(first, layers=pools), *others])


class _GuardedPools(Sequence[Tensor]):
    def __init__(self, ops: Ops, incoming: Incoming, pools: Sequence[Tensor]) -> None:
        self._ops, self._incoming, self._pools = ops, incoming, pools
        self._reached = 0  # the fence has waited for the first band

    def __len__(self) -> int:
        return len(self._pools)

    def __getitem__(self, layer: Any) -> Any:
        band = range(len(self))[layer] // self._incoming.height
        if band > self._reached:
            self._reached = band
            self._ops.foreign(partial(self._incoming.reach, band))
        return self._pools[layer]
