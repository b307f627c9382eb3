"""Taking tokens to the experts of other attention groups, and bringing back what those yield.

A rank deals only with its peers: the ranks that have its own place in the other groups. So each
rank meets every token once, and the all-reduce within a group completes the sum.

A pass is a generator that pauses while its tokens travel. Two of them can then take turns.
"""

from collections.abc import Callable, Generator, Sequence
from functools import reduce
from typing import TypeAlias

import torch
from torch import Tensor

from headrace.kernels.operands import Routes
from headrace.kernels.reference import Ops
from headrace.layers.beside import beside
from headrace.parallel import Mesh
from headrace.parallel.placement import TURNS

Phases: TypeAlias = Generator[None, None, Tensor]
Run: TypeAlias = Callable[[Tensor, Routes], Tensor]

_ROW_BYTES = 64  # kernels load rows fastest if their pitch is a multiple of this


def interleave(passes: Sequence[Phases]) -> list[Tensor]:
    """Run each to its next pause in turn, so that within a layer earlier tokens come first."""
    results: dict[int, Tensor] = {}
    while len(results) < len(passes):
        for index, phases in enumerate(passes):
            try:
                if index not in results:
                    next(phases)
            except StopIteration as end:
                results[index] = end.value
    return [results[index] for index in range(len(passes))]


class Lane:
    """What the layers of one pass over some tokens share on their way to experts.

    In a recording every peer gets every token, since sizes are fixed. Otherwise the peers tell
    each other their counts, which waits for the device, and a token goes only where it is routed.
    """

    def __init__(
        self, ops: Ops, mesh: Mesh, rows: Tensor, number: int = 0, recorded: bool = True
    ) -> None:
        self.number, self.recorded = number, recorded
        self._ops, self._mesh = ops, mesh
        count = len(rows)
        self.turns = turns = rows.new_empty(count, 1)
        self.real = real = rows.new_empty(count, 1, dtype=torch.int64)
        order = torch.arange(count, dtype=rows.dtype, device=rows.device)

        def tell_padding() -> None:
            real[:, 0] = rows >= 0
            turns[:, 0] = (order % TURNS).masked_fill(rows < 0, TURNS)

        beside(ops, tell_padding)
        self._everyone = order.repeat(mesh.dp_size)

    def visit(
        self, x: Tensor, places: Tensor, weights: Tensor, run: Run, add_to: Tensor | None
    ) -> Phases:
        """The sum of what the peers' `run` makes of `x`, in `add_to` or else in `x`.

        `places` are [peers, tokens, slots], and `weights` those of the slots.
        """
        ops, mesh, (count, width) = self._ops, self._mesh, x.shape
        tokens, sent, received = self._everyone, [count] * mesh.dp_size, [count] * mesh.dp_size
        if not self.recorded:
            wanted = (places >= 0).any(2)
            tokens, places = wanted.nonzero()[:, 1].int(), places[wanted]
            counts = torch.stack([wanted.sum(1)] * 2)
            mesh.swap(ops, counts[0], counts[1])()
            sent, received = counts.tolist()

        slots = weights.shape[1]
        going = self._parcel("going", x, sent, slots)
        coming = self._parcel("coming", x, received, slots)
        if len(tokens):
            ops.copy_rows(x, going[:, :width], tokens)
        labels = _routes_in(going, slots)
        beside(ops, lambda: _copy(Routes(places.view(-1, slots), weights[tokens]), labels))
        arrive = mesh.swap(ops, going, coming, sent, received)
        yield
        arrive()
        shape = len(coming), slots
        routes = Routes(self.room("places", places, *shape), self.room("shares", weights, *shape))
        beside(ops, lambda: _copy(_routes_in(coming, slots), routes))
        yields = self.room("yields", x, len(coming), width)
        if len(yields):
            ops.copy_rows(run(coming[:, :width], routes), yields)
        back = self.room("back", x, len(going), width)
        arrive = mesh.swap(ops, yields, back, received, sent)
        yield
        arrive()
        if not self.recorded:
            terms = x.new_zeros(mesh.dp_size, count, width)
            terms[wanted] = back
            back = terms
        return self._add_up(back.view(-1, count, width), x, add_to)

    def _add_up(self, terms: Tensor, x: Tensor, add_to: Tensor | None) -> Tensor:
        ops, total, add = self._ops, self.room("yields", x, *x.shape), add_to is not None
        if add_to is not None:
            ops.copy_rows(add_to, total)

        def add_up() -> None:
            # The order of a library's sum depends on the number of tokens.
            y = reduce(Tensor.add_, terms) if ops.deterministic else terms.sum(0)
            (total.add_ if add else total.copy_)(y)

        beside(ops, add_up)
        ops.copy_rows(total, out := x if add_to is None else add_to)
        return out

    def _parcel(self, role: str, x: Tensor, counts: list[int], slots: int) -> Tensor:
        """Each row holds a token and then its routes, so that one transfer takes both."""
        size = x.shape[1] * x.itemsize + 8 * slots
        return self.room(role, x, sum(counts), (size + -size % _ROW_BYTES) // x.itemsize)

    def room(self, role: str, like: Tensor, *shape: int) -> Tensor:
        """It lasts across pauses, until this lane next asks for the role."""
        if self.recorded:
            return self._mesh.scratch(like, *shape, owner=f"{role} {self.number}")
        return like.new_empty(shape)


def _routes_in(parcel: Tensor, slots: int) -> Routes:
    words = parcel.view(torch.int32)[:, -2 * slots :]
    return Routes(words[:, :slots], words[:, slots:].view(torch.float32))


def _copy(routes: Routes, out: Routes) -> None:
    out.experts.copy_(routes.experts)
    out.weights.copy_(routes.weights)
