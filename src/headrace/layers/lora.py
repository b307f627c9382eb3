"""Room for adapters beside the projections. A slot holds one whole adapter, contiguously."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor

from headrace.core.errors import RequestError
from headrace.kernels.low_rank import AdapterTiles, LowRank, TileLayout
from headrace.kernels.operands import Activation, Matrix, Norm
from headrace.kernels.reference import Ops

if TYPE_CHECKING:
    from headrace.layers.weights import Weight

# By the name of the base's weight: A [rank, inputs], and B [outputs, rank] with its scale.
Pairs: TypeAlias = Mapping[str, tuple[Tensor, Tensor]]

_LEAST_RANK = 16  # that a tensor core multiplies


def module_of(weight_name: str) -> str:
    """What PEFT's `target_modules` calls the projection, such as q_proj."""
    return weight_name.split(".")[-2]


class AdapterSlots:
    """Projections claim their room while the model is built. `allocate` then makes it.

    `targets` are the modules that get room, or None for all.
    """

    storage: Tensor  # [slots, size]

    def __init__(self, ops: Ops, count: int, max_rank: int, targets: Collection[str] | None):
        self.ops, self.count, self.max_rank = ops, count, max_rank
        self.rank = max(1 << (max_rank - 1).bit_length(), _LEAST_RANK)
        self.size = 0
        self.modules: set[str] = set()  # that could be targets
        self._targets = targets
        self._offered: dict[str, Weight] = {}  # on any rank
        self._adaptable: set[str] = set()
        self._held: list[Adapted] = []
        self._tiles = torch.empty(0)

    def claim(self, weights: Sequence["Weight"], gated: bool, held: bool) -> "Adapted | None":
        """For a product whose rows are these weights', in their order."""
        self._offered |= {weight.name: weight for weight in weights}
        modules = {module_of(weight.name) for weight in weights}
        self.modules |= modules
        if self._targets is not None and modules.isdisjoint(self._targets):
            return None
        self._adaptable |= {weight.name for weight in weights}
        if not held:
            return None
        self._held.append(adapted := Adapted(self, weights, gated, self.size))
        self.size = adapted.end
        return adapted

    def allocate(self) -> None:
        self.storage = self.ops.zeros((self.count, self.size), self.ops.dtype)
        for adapted in self._held:
            adapted.attach(self.storage)

    def read_tiles_from(self, buffer: Tensor) -> None:
        """Where each step's tiles will be, in the `layout` of its size."""
        self._tiles = buffer

    def layout(self, tokens: int) -> TileLayout:
        return TileLayout(tokens, self.count, self.ops.adapter_tile_height(tokens))

    def tiles(self, tokens: int) -> AdapterTiles:
        return self.layout(tokens).view(self._tiles)

    def pack(self, pairs: Pairs) -> Tensor:
        """This rank's share of an adapter as a slot holds it, but in the host's memory."""
        for name, (a, b) in pairs.items():
            self._check(name, a, b)
        pinned = self.ops.device.type != "cpu"
        packed = torch.zeros(1, self.size, dtype=self.ops.dtype, pin_memory=pinned)
        for adapted in self._held:
            adapted.write(packed, pairs)
        return packed[0]

    def _check(self, name: str, a: Tensor, b: Tensor) -> None:
        place = name.removesuffix(".weight")
        if name not in self._offered:
            raise RequestError(
                f"it adapts {place}, which is not among this model's projections that can be "
                f"adapted: {', '.join(sorted(self.modules))}, outside experts"
            )
        if name not in self._adaptable:
            raise RequestError(f"it adapts {place}: add that module to --lora-target-modules")
        if len(a) > self.max_rank:
            raise RequestError(f"{place} has rank {len(a)}: raise --max-lora-rank to that")
        found, wanted = [len(b), a.shape[1]], [axis.total for axis in self._offered[name].axes]
        if found != wanted:
            raise RequestError(f"it is for another model: its {place} is {found}, not {wanted}")
        if not all(matrix.to(self.ops.dtype).isfinite().all() for matrix in (a, b)):
            raise RequestError(f"{place} has values that are not finite in {self.ops.dtype}")


class Adapted:
    """One product, with what each token's adapter adds to it.

    The base's matrix must not be gated, since the activation has to wait for that sum.
    """

    _bank: LowRank

    def __init__(
        self, slots: AdapterSlots, weights: Sequence["Weight"], gated: bool, start: int
    ) -> None:
        self._slots, self._weights, self._gated = slots, weights, gated
        self._inputs = weights[0].axes[1].own
        self._outputs = sum(len(weight.axes[0].own) for weight in weights)
        # Neighbouring rows of one tensor share their A, unless they are gates and values.
        self._parts = [
            weight
            for index, weight in enumerate(weights)
            if gated or not index or weight.name != weights[index - 1].name
        ]
        self._start = start
        self._middle = start + len(self._parts) * slots.rank * len(self._inputs)
        self.end = self._middle + slots.rank * self._outputs

    def attach(self, storage: Tensor) -> None:
        bounds = (*(part.first_row for part in self._parts), self._outputs)
        device_bounds = torch.tensor(bounds, dtype=torch.int32, device=storage.device)
        self._bank = LowRank(*self._matrices(storage), bounds, device_bounds, self._gated)

    def write(self, packed: Tensor, pairs: Pairs) -> None:
        [shrinker], [expander] = self._matrices(packed)
        for part, rows in zip(self._parts, shrinker.split(self._slots.rank), strict=True):
            if part.name in pairs:
                a = pairs[part.name][0]
                rows[: len(a)] = a[:, self._inputs.start : self._inputs.stop]
        for weight in self._weights:
            if weight.name in pairs:
                b, own = pairs[weight.name][1], weight.axes[0].own
                # B's rows are sharded and reordered as the base's are.
                replace(weight, target=expander[: b.shape[1]].T).write(own, b[own.start : own.stop])

    def __call__(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """As `Ops.linear`, with an activation or `add_to` but not both."""
        ops, tiles = self._slots.ops, self._slots.tiles(len(x))
        y, narrow = ops.linear_and_shrink(x, matrix, self._bank, tiles, norm, bias, add_to)
        return ops.expand(narrow, self._bank, tiles, y, activation)

    def _matrices(self, storage: Tensor) -> tuple[Tensor, Tensor]:
        return (
            storage[:, self._start : self._middle].unflatten(1, (-1, len(self._inputs))),
            storage[:, self._middle : self.end].unflatten(1, (-1, self._outputs)),
        )
