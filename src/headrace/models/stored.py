"""A checkpoint's tensors under the model's names for them, and whether they fit its weights."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from headrace.core.errors import LaunchError
from headrace.kernels.coding import Coded
from headrace.layers.decoder import Decoder
from headrace.layers.weights import Weight
from headrace.models.checkpoint import Checkpoint
from headrace.models.formats import TensorFile, open_tensors
from headrace.models.fused_experts import Fusion, Unfused
from headrace.models.repository import Repository
from headrace.models.sentence_files import dense_file

logger = logging.getLogger(__name__)

# Bounds what loading needs beside the weights themselves.
CHUNK_ELEMENTS = 2**24
_LISTED_NAMES = 12
_OTHER_HEADS = ("lm_head.", "cls.", "pooler.")


@dataclass(frozen=True)
class Stored:
    file: TensorFile
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.file.shapes[self.name]

    def read(self, *axes: range) -> Tensor:
        values = self.read_as_stored(*axes)
        return values.decode() if isinstance(values, Coded) else values

    def read_as_stored(self, *axes: range) -> Tensor | Coded:
        values = self.file.read(self.name, tuple(slice(axis.start, axis.stop) for axis in axes))
        if isinstance(values, Tensor) and (not values.is_floating_point() or values.itemsize < 2):
            raise LaunchError(
                f"{self.name} is quantized ({values.dtype}), but has no scales of a known format. "
                "Check the quantization_config in config.json."
            )
        return values


def model_tensors(
    model: Decoder, checkpoint: Checkpoint, may_untie: bool = True
) -> dict[str, Stored] | None:
    """Those that belong to the model, or None for the `dummy` format."""
    if (tensors := list_tensors(checkpoint, checkpoint.weight_name)) is None:
        return None
    if checkpoint.quantized is not None:
        idle = set(map(checkpoint.weight_name, checkpoint.quantized.zero_biases))
        idle -= {weight.name for weight in model.weights}
        tensors = {name: tensor for name, tensor in tensors.items() if name not in idle}
    if checkpoint.pooling is not None:
        return _for_pooling(model, checkpoint.repository, tensors)
    settle_head(model, tensors, may_untie)
    return tensors


def list_tensors(
    checkpoint: Checkpoint, weight_name: Callable[[str], str | None]
) -> dict[str, Stored] | None:
    """The stored tensors by the model's names for them, or None for the `dummy` format."""
    if checkpoint.load_format == "dummy":
        return None
    quantized = checkpoint.quantized
    sources = [quantized] if quantized else map(open_tensors, checkpoint.weight_files())
    return name_tensors(sources, checkpoint.config.fused_experts, weight_name)


def name_tensors(
    sources: Iterable[TensorFile], fusion: Fusion, weight_name: Callable[[str], str | None]
) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for file in (Unfused(source, fusion) for source in sources):
        for stored_name in file.shapes:
            name = weight_name(stored_name)
            if name in tensors:
                raise LaunchError(f"The tensors hold {name} twice. Keep one set of weights.")
            if name is not None:
                tensors[name] = Stored(file, stored_name)
    return tensors


def _for_pooling(
    model: Decoder, repository: Repository, tensors: Mapping[str, Stored]
) -> dict[str, Stored]:
    """Leave out the heads of other tasks, and add the layers that have files of their own."""
    wanted, found = {weight.name for weight in model.weights}, {}
    for name, tensor in tensors.items():
        # A body that was saved alone lacks the prefix.
        name = f"model.{name}" if f"model.{name}" in wanted else name
        if name in wanted or not name.startswith(_OTHER_HEADS):
            found[name] = tensor
    for folder in {name.rpartition("/")[0] for name in wanted} - {""}:
        file = open_tensors(dense_file(repository, folder))
        found |= {f"{folder}/{name}": Stored(file, name) for name in file.shapes}
    return found


def settle_head(model: Decoder, tensors: dict[str, Stored], may_untie: bool) -> None:
    """A tied matrix may be stored under either name, or both. Two that differ are both kept."""
    if not model.tied or model.head_name not in tensors:
        return
    head = tensors.pop(model.head_name)
    embedding = tensors.setdefault(model.embedding.name, head)
    if embedding is not head and not _equal(embedding, head):
        if not may_untie:
            raise LaunchError(f"The head is tied, so {head.name} must equal {embedding.name}.")
        logger.warning("tie_word_embeddings is set, but the checkpoint has its own head: using it.")
        tensors[model.head_name] = head
        model.untie()
    head.file.release()


def _equal(first: Stored, second: Stored) -> bool:
    return first.shape == second.shape and all(
        torch.equal(first.read(rows), second.read(rows)) for rows in row_chunks(first.shape)
    )


def find_faults(weights: Sequence[Weight], tensors: Mapping[str, Stored]) -> list[str]:
    shapes = {weight.name: weight.stored_shape for weight in weights}
    faults = {
        "Weights that it does not fill": shapes.keys() - tensors.keys(),
        "Tensors that the model does not use": [
            tensor.name for name, tensor in tensors.items() if name not in shapes
        ],
        "Tensors of the wrong shape": [
            f"{tensor.name} is {list(tensor.shape)} instead of {list(shapes[name])}"
            for name, tensor in tensors.items()
            if name in shapes and tensor.shape != shapes[name]
        ],
    }
    return [f"{kind}: {some_names(names)}" for kind, names in faults.items() if names]


def some_names(names: Collection[str]) -> str:
    listed = ", ".join(sorted(names)[:_LISTED_NAMES])
    rest = len(names) - _LISTED_NAMES
    return f"{listed} and {rest} more" if rest > 0 else listed


def row_chunks(shape: Sequence[int]) -> Iterator[range]:
    step = max(CHUNK_ELEMENTS // max(prod(shape[1:]), 1), 1)
    return (range(shape[0])[start : start + step] for start in range(0, shape[0], step))
