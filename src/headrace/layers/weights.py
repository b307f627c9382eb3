"""How layers get storage, and declare which of a checkpoint's tensors fills it."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import cast

import torch
from torch import Tensor

from headrace.core.errors import LaunchError
from headrace.kernels.coding import Coded, CodedMatrix
from headrace.kernels.operands import Matrix, Norm, Rope
from headrace.kernels.reference import Ops
from headrace.layers.codings import Codings, Parts
from headrace.layers.lora import Adapted, AdapterSlots
from headrace.layers.rope import Rotary
from headrace.layers.sharding import Share
from headrace.parallel import Mesh


@dataclass(frozen=True, eq=False)
class Weight:
    """This rank's part of a named tensor, and its place: `target`, from `first_row` on.

    Several weights name the same tensor if it holds several projections.
    """

    name: str
    axes: tuple[Share, ...]  # [outputs] or [outputs, inputs]
    target: Matrix | Tensor | None  # None where another rank holds the layer
    first_row: int = 0
    transposed: bool = False  # the checkpoint keeps it as [inputs, outputs]
    neutral: float = 0.0  # for a vector: the value that has no effect
    read_chance: float = 1.0  # that a token needs it
    # A head's rows, and how many of its first ones are two halves that the checkpoint interleaves.
    paired: tuple[int, int] | None = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape = tuple(axis.total for axis in self.axes)
        return shape[::-1] if self.transposed else shape

    @property
    def elements(self) -> int:
        """How many values this rank holds."""
        return 0 if self.target is None else prod(len(axis.own) for axis in self.axes)

    def held_bytes(self, dtype: torch.dtype) -> float:
        coding = getattr(self.target, "coding", None)
        return self.elements * (coding.bytes_per_weight if coding else dtype.itemsize)

    def write(self, rows: range, values: Tensor | Coded) -> None:
        """Store this rank's columns of some of its rows, numbered as in the whole tensor."""
        if self.paired is None:
            self._store(rows.start, values)
            return
        size, turned = self.paired
        for head in range(rows.start - rows.start % size, rows.stop, size):
            own = range(max(head, rows.start), min(head + turned, rows.stop))
            for row in own[:2]:
                pair, half = divmod(row - head, 2)
                alike = values[row - rows.start : own.stop - rows.start : 2]
                self._store(head + half * turned // 2 + pair, alike)
            if rest := range(max(head + turned, rows.start), min(head + size, rows.stop)):
                self._store(rest.start, values[rest.start - rows.start : rest.stop - rows.start])

    def _store(self, row: int, values: Tensor | Coded) -> None:
        assert self.target is not None
        first = self.first_row + row - self.axes[0].own.start
        if isinstance(values, Coded) and getattr(self.target, "coding", None):
            cast(CodedMatrix, self.target).write_codes(first, values)
            return
        values = values.decode() if isinstance(values, Coded) else values
        if isinstance(self.target, Tensor):
            self.target[first : first + len(values)].copy_(values)
        else:
            self.target.write(first, values)


@dataclass(frozen=True, eq=False)
class Scope:
    """A place in a model under construction. `scope / "mlp"` is named as in the checkpoint."""

    ops: Ops
    mesh: Mesh
    context_tokens: int
    path: str = ""
    weights: list[Weight] = field(default_factory=list)  # of the whole model
    ropes: dict[Rotary, Rope] = field(default_factory=dict)
    held: bool = True
    read_chance: float = 1.0
    codings: Codings = field(default_factory=Codings)
    adapters: AdapterSlots | None = None

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, path=f"{self.path}{name}.")

    def only_if(self, held: bool) -> "Scope":
        """What another rank holds is still declared here, but takes no memory."""
        if held:
            return self
        return replace(self, ops=Ops(torch.device("meta"), self.ops.dtype), ropes={}, held=False)

    def declare(self, weight: Weight) -> None:
        """Add a weight whose name is relative to this scope."""
        name, target = self.path + weight.name, weight.target if self.held else None
        self.weights.append(replace(weight, name=name, target=target, read_chance=self.read_chance))

    def matrix(self, outputs: int, inputs: int, parts: Parts, gated: bool = False) -> Matrix:
        """Storage for these weights, each with its share of the inputs, quantized as they are."""
        coding = self.codings.of_matrix(self.path, parts)
        return self.ops.matrix(outputs, inputs, gated, coding)

    def adapt(self, weights: list[Weight], gated: bool = False) -> Adapted | None:
        """Room for adapters beside the product of these weights, if they are to have any."""
        if self.adapters is None:
            return None
        named = [replace(weight, name=self.path + weight.name) for weight in weights]
        return self.adapters.claim(named, gated, self.held)

    def vector(self, name: str, size: int, neutral: float = 0.0) -> Tensor:
        return self._whole(name, (size,), self.ops.activations, neutral)

    def exact(self, name: str, *shape: int, neutral: float = 0.0) -> Tensor:
        """A small weight that stays float32, whatever the model's precision."""
        return self._whole(name, shape, torch.float32, neutral)

    def _whole(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, neutral: float
    ) -> Tensor:
        tensor = self.ops.zeros(shape, dtype)
        self.declare(Weight(name, tuple(map(Share.whole, shape)), tensor, neutral=neutral))
        return tensor

    def rms_norm(self, size: int, eps: float, offset: float = 0.0) -> Norm:
        return Norm(self.vector("weight", size, neutral=1.0 - offset), eps, offset=offset)

    def layer_norm(self, size: int, eps: float) -> Norm:
        weight = self.vector("weight", size, neutral=1.0)
        return Norm(weight, eps, self.vector("bias", size), centered=True)

    def kv_units(self, heads: Share) -> Tensor | None:
        """The `units` of `Ops.store_kv` for these KV heads, if the checkpoint has scales here."""
        if (scales := self.codings.kv_scales.get(self.path)) is None:
            return None
        if any(len(half) not in (1, heads.total) for half in scales):
            raise LaunchError(f"{self.path}k_scale and v_scale need 1 or {heads.total} values.")
        whole = torch.stack([torch.tensor(half).expand(heads.total) for half in scales])
        units = self.ops.zeros((2, len(heads.own)), torch.float32)
        return units.copy_(whole[:, heads.own.start : heads.own.stop])

    def rope(self, rotary: Rotary) -> Rope:
        """Layers that rotate alike share one table."""
        if rotary not in self.ropes:
            table = self.ops.zeros((self.context_tokens, rotary.channels), torch.float32)
            if not table.is_meta:
                rotary.fill(table)
            self.ropes[rotary] = Rope(table)
        return self.ropes[rotary]
