"""Filling a model's weights from a checkpoint, or at random, a few rows at a time."""

import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import Never, Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from headrace.core.errors import LaunchError
from headrace.kernels.reference import Ops
from headrace.layers.decoder import Decoder
from headrace.layers.weights import Weight
from headrace.models.checkpoint import Checkpoint
from headrace.models.fallback import Fallback
from headrace.models.formats import TensorFile, reading_into
from headrace.models.stored import CHUNK_ELEMENTS, Stored, find_faults, model_tensors, row_chunks
from headrace.parallel import Mesh

# One thread reads far less than the bus takes. On a CPU, each copy uses every core already.
_GPU_THREADS = 8
_DUMMY_DEVIATION = 0.02


class Weighted(Protocol):
    ops: Ops
    mesh: Mesh
    weights: list[Weight]


def load_weights(model: Decoder, checkpoint: Checkpoint, seed: int = 0) -> None:
    """Fill every weight and use every tensor, or fail. `seed` is for the `dummy` format.

    Names and shapes are checked before anything is written.
    """
    if isinstance(model, Fallback):
        files = [] if checkpoint.load_format == "dummy" else checkpoint.weight_files()
        model.load(files, checkpoint.repository.folder)
    else:
        fill_weights(model, model_tensors(model, checkpoint), seed)


def fill_weights(model: Weighted, tensors: Mapping[str, Stored] | None, seed: int = 0) -> None:
    if tensors is None:
        _fill_at_random(model, seed)
    else:
        _check(model.weights, tensors)
        _fill_from_files(model, tensors)
    _wait(model.ops.device)


def _check(weights: Sequence[Weight], tensors: Mapping[str, Stored]) -> None:
    if lines := find_faults(weights, tensors):
        advice = "Correct config.json or --json-model-override-args, or download the model again."
        raise LaunchError("\n".join(["The checkpoint does not fit its config.", *lines, advice]))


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
    return torch.empty(max(size, 2 * CHUNK_ELEMENTS), dtype=torch.uint8, pin_memory=True)[:size]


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


def _own_chunks(weight: Weight) -> Iterator[tuple[range, range]]:
    """The chunks of the whole tensor in which this rank has rows, each with those rows."""
    own = weight.axes[0].own
    for chunk in row_chunks([axis.total for axis in weight.axes]):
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
