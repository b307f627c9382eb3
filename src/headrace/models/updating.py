"""Checking new tensors against a model that is serving, and writing them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs
from torch import Tensor

from headrace.core.errors import RequestError
from headrace.kernels.reference import Ops
from headrace.layers.decoder import Decoder
from headrace.layers.weights import Weight
from headrace.models.checkpoint import Checkpoint
from headrace.models.formats import TensorFile, open_tensors
from headrace.models.loading import fill_weights
from headrace.models.stored import (
    Stored,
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
