"""Filling a model's weights from a checkpoint, or at random, a few rows at a time."""

import logging
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import prod
from typing import Never, Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from headrace.core.errors import LaunchError
from headrace.kernels.coding import Coded
from headrace.kernels.reference import Ops
from headrace.layers.decoder import Decoder
from headrace.layers.weights import Weight
from headrace.models.checkpoint import Checkpoint
from headrace.models.fallback import Fallback
from headrace.models.formats import TensorFile, open_tensors, reading_into
from headrace.models.fused_experts import Fusion, Unfused
from headrace.models.repository import Repository
from headrace.models.sentence_files import dense_file
from headrace.parallel import Mesh

logger = logging.getLogger(__name__)

# Bounds what loading needs beside the weights themselves.
_CHUNK_ELEMENTS = 2**24
# One thread reads far less than the bus takes. On a CPU, each copy uses every core already.
_GPU_THREADS = 8
_DUMMY_DEVIATION = 0.02
_LISTED_NAMES = 12
_OTHER_HEADS = ("lm_head.", "cls.", "pooler.")


class Weighted(Protocol):
    ops: Ops
    mesh: Mesh
    weights: list[Weight]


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


def load_weights(model: Decoder, checkpoint: Checkpoint, seed: int = 0) -> None:
    """Fill every weight and use every tensor, or fail. `seed` is for the `dummy` format.

    Names and shapes are checked before anything is written.
    """
    if isinstance(model, Fallback):
        files = [] if checkpoint.load_format == "dummy" else checkpoint.weight_files()
        model.load(files, checkpoint.repository.folder)
    else:
        fill_weights(model, model_tensors(model, checkpoint), seed)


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


def fill_weights(model: Weighted, tensors: Mapping[str, Stored] | None, seed: int = 0) -> None:
    if tensors is None:
        _fill_at_random(model, seed)
    else:
        _check(model.weights, tensors)
        _fill_from_files(model, tensors)
    _wait(model.ops.device)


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
        torch.equal(first.read(rows), second.read(rows)) for rows in _chunks(first.shape)
    )


def _check(weights: Sequence[Weight], tensors: Mapping[str, Stored]) -> None:
    if lines := find_faults(weights, tensors):
        advice = "Correct config.json or --json-model-override-args, or download the model again."
        raise LaunchError("\n".join(["The checkpoint does not fit its config.", *lines, advice]))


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


def _fill_from_files(model: Weighted, tensors: Mapping[str, Stored]) -> None:
    """For a GPU, each thread reads a chunk into pinned memory while another's crosses the bus."""
    device = model.ops.device
    on_host = device.type == "cpu"

    def copy(chunk: tuple[Weight, range]) -> int:
        weight, rows = chunk
        stored, axes = tensors[weight.name], [rows, *(axis.own for axis in weight.axes[1:])]
        with reading_into(None if on_host else _pinned):
            if weight.transposed:
                weight.write(rows, stored.read(*axes[::-1]).to(device).T)
            else:
                weight.write(rows, stored.read_as_stored(*axes).to(device))
        return prod(map(len, axes))

    by_file: dict[TensorFile, list[tuple[Weight, range]]] = {}
    for weight in model.weights:
        for _, rows in _own_chunks(weight):
            by_file.setdefault(tensors[weight.name].file, []).append((weight, rows))
    _wait(device)  # the threads' stream may not be the one that zeroed the weights
    with ThreadPoolExecutor(_GPU_THREADS) as pool, _progress(model) as progress:
        each = map if on_host else pool.map
        for file, chunks in by_file.items():
            for elements in each(copy, chunks):
                progress.update(elements)
            file.release()


def _pinned(size: int) -> Tensor:
    """Torch keeps pinned blocks for reuse by size, so one size leaves one block for each thread."""
    return torch.empty(max(size, 2 * _CHUNK_ELEMENTS), dtype=torch.uint8, pin_memory=True)[:size]


def _fill_at_random(model: Weighted, seed: int) -> None:
    device = model.ops.device
    generator = torch.Generator(device)
    with _progress(model) as progress:
        for weight in model.weights:
            for chunk, rows in _own_chunks(weight):
                if len(weight.axes) == 1:
                    weight.write(rows, torch.full((len(rows),), weight.neutral, device=device))
                    continue
                # Whole chunks are drawn, so that the values do not depend on the sharding.
                columns = weight.axes[1]
                generator.manual_seed(zlib.crc32(f"{seed} {weight.name} {chunk.start}".encode()))
                shape = len(chunk), *(axis.total for axis in weight.axes[1:])
                values = torch.empty(shape, dtype=torch.float32, device=device)
                values.normal_(std=_DUMMY_DEVIATION, generator=generator)
                values = values.narrow(0, rows.start - chunk.start, len(rows))
                weight.write(rows, values.narrow(1, columns.own.start, len(columns.own)))
            progress.update(weight.elements)


def _chunks(shape: Sequence[int]) -> Iterator[range]:
    step = max(_CHUNK_ELEMENTS // max(prod(shape[1:]), 1), 1)
    return (range(shape[0])[start : start + step] for start in range(0, shape[0], step))


def _own_chunks(weight: Weight) -> Iterator[tuple[range, range]]:
    """The chunks of the whole tensor in which this rank has rows, each with those rows."""
    own = weight.axes[0].own
    for chunk in _chunks([axis.total for axis in weight.axes]):
        rows = range(max(chunk.start, own.start), min(chunk.stop, own.stop))
        if rows and weight.elements:
            yield chunk, rows


def _progress(model: Weighted) -> "tqdm[Never]":
    return tqdm(
        desc="Loading weights",
        total=sum(weight.elements for weight in model.weights),
        unit=" weights",
        unit_scale=True,
        delay=0.5,
        mininterval=0.1 if sys.stderr.isatty() else 10,  # a log keeps every redrawing
        disable=model.mesh.rank > 0,
    )


def _wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
