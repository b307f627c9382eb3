"""Checking new tensors against a model that is serving, writing them, and reading them back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from msgspec import structs
from torch import Tensor

from headrace.core.errors import RequestError
from headrace.kernels.reference import Ops
from headrace.layers.decoder import Decoder
from headrace.layers.weights import Weight
from headrace.models.checkpoint import Checkpoint
from headrace.models.formats import TensorFile, open_tensors
from headrace.models.loading import (
    Stored,
    fill_weights,
    find_faults,
    model_tensors,
    name_tensors,
    settle_head,
)
from headrace.parallel import Mesh


class InMemory:
    """Tensors on any device, as if they were a file."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        return self._tensors[name][index]

    def release(self) -> None:
        pass


@dataclass
class _Part:
    ops: Ops
    mesh: Mesh
    weights: list[Weight]


def open_upload(path: str) -> TensorFile:
    return open_tensors(Path(path))


def whole_update(model: Decoder, served: Checkpoint, other: Checkpoint) -> dict[str, Stored] | None:
    """The checked tensors of another checkpoint, or None for random ones."""
    if changed := _differences(served, other):
        raise RequestError(f"the checkpoint's config differs in {', '.join(changed)}: restart")
    if (tensors := model_tensors(model, other, may_untie=False)) is not None:
        _check(model.weights, tensors)
    return tensors


def partial_update(model: Decoder, served: Checkpoint, source: TensorFile) -> dict[str, Stored]:
    """Checked tensors for some of the weights."""
    tensors = name_tensors([source], served.config.fused_experts, served.weight_name)
    settle_head(model, tensors, may_untie=False)
    _check([weight for weight in model.weights if weight.name in tensors], tensors)
    return tensors


def write(model: Decoder, tensors: Mapping[str, Stored] | None) -> None:
    """Into the storage that the model has, so that its recordings stay valid."""
    named = [weight for weight in model.weights if tensors is None or weight.name in tensors]
    write_some(model, named, tensors)


def write_some(model: Decoder, weights: list[Weight], tensors: Mapping[str, Stored] | None) -> None:
    own = tensors and {weight.name: tensors[weight.name] for weight in weights}
    fill_weights(_Part(model.ops, model.mesh, weights), own)


def _differences(served: Checkpoint, other: Checkpoint) -> list[str]:
    if type(served.config) is not type(other.config):
        return ["architectures"]
    old, new = (structs.asdict(each.config) for each in (served, other))
    for fields, each in ((old, served), (new, other)):
        del fields["stored_dtype"], fields["codings"]
        fields["quantization_config"] = vars(each.config.codings)
    old["pooling"], new["pooling"] = served.pooling, other.pooling
    return [name for name in old if old[name] != new[name]]


def _check(weights: Sequence[Weight], tensors: Mapping[str, Stored]) -> None:
    if faults := find_faults(weights, tensors):
        raise RequestError("\n".join(["The update does not fit the model.", *faults]))
    for tensor in tensors.values():  # a type that cannot be used shows only on reading
        tensor.read_as_stored(range(min(tensor.shape[0], 1)), *map(range, tensor.shape[1:]))


def parts_of(model: Decoder, served: Checkpoint, name: str) -> list[Weight]:
    """The weights that make up a tensor, under the checkpoint's name for it or the model's."""
    for own in (name, served.weight_name(name)):
        own = model.embedding.name if model.tied and own == model.head_name else own
        if parts := [weight for weight in model.weights if weight.name == own]:
            return parts
    raise RequestError(f"the model has no weight {name!r}", field="name")


def read_rows(parts: Sequence[Weight], rows: range) -> Tensor:
    """Those rows of the stored tensor in float32, with NaN where this rank holds nothing."""
    if parts[0].transposed:
        return _read(parts, range(parts[0].axes[0].total)).T[rows.start : rows.stop]
    return _read(parts, rows)


def _read(parts: Sequence[Weight], rows: range) -> Tensor:
    whole = torch.full((len(rows), *(axis.total for axis in parts[0].axes[1:])), torch.nan)
    for weight in parts:
        own, *others = (axis.own for axis in weight.axes)
        held = range(max(rows.start, own.start), min(rows.stop, own.stop))
        if weight.target is None or not held or not weight.elements:
            continue
        places = _unpaired(torch.arange(held.start, held.stop), weight.paired)
        places += weight.first_row - own.start
        first, end = int(places.min()), int(places.max()) + 1
        if isinstance(weight.target, Tensor):
            values = weight.target[first:end]
        else:
            values = weight.target.read(first, end - first)
        index = slice(held.start - rows.start, held.stop - rows.start)
        columns = (slice(axis.start, axis.stop) for axis in others)
        whole[index, *columns] = values.cpu()[places - first].reshape(len(held), *map(len, others))
    return whole


def _unpaired(rows: Tensor, paired: tuple[int, int] | None) -> Tensor:
    """Where `Weight.write` puts these rows."""
    if paired is None:
        return rows
    size, turned = paired
    within = rows % size
    moved = rows - within + within % 2 * (turned // 2) + within // 2
    return torch.where(within < turned, moved, rows)
