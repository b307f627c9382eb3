"""Files of tensors, read a slice at a time."""

import json
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from threading import Lock
from typing import Protocol, TypeAlias

import msgspec
import torch
from msgspec import Struct
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.core.errors import LaunchError
from headrace.kernels.coding import Coded

Allocate: TypeAlias = Callable[[int], Tensor]  # that many bytes, in host memory

_ALLOCATE: ContextVar[Allocate | None] = ContextVar("allocate", default=None)
_LEAST_COPIED_BYTES = 2**16
_TYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I8": torch.int8,
}


class TensorFile(Protocol):
    shapes: dict[str, tuple[int, ...]]

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor | Coded:
        """Part of a tensor, perhaps as a view of the mapped file. Threads may call it at once."""

    def release(self) -> None:
        """Give back the memory that reading took."""


def open_tensors(path: Path) -> TensorFile:
    return _Safetensors(path) if path.suffix == ".safetensors" else _Pickled(path)


@contextmanager
def reading_into(allocate: Allocate | None) -> Iterator[None]:
    """Meanwhile this thread gets large slices of safetensors as copies, in such memory."""
    token = _ALLOCATE.set(allocate)
    try:
        yield
    finally:
        _ALLOCATE.reset(token)


class _Entry(Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Safetensors:
    def __init__(self, path: Path) -> None:
        self.path = path
        # The library checks the header, but does not tell where a tensor lies.
        with _file_errors(path), safe_open(path, "pt"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._data_start = file.tell()
        header.pop("__metadata__", None)
        self._entries = msgspec.convert(header, dict[str, _Entry])
        self.shapes = {name: self._entries[name].shape for name in sorted(header)}

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        entry, allocate = self._entries[name], _ALLOCATE.get()
        if allocate is None or entry.dtype not in _TYPES:
            return self._mapped(name, index)
        part = torch.empty(entry.shape, dtype=_TYPES[entry.dtype], device="meta")[index]
        if part.nbytes < _LEAST_COPIED_BYTES:
            return self._mapped(name, index)
        cells = allocate(part.nbytes)
        values = cells.view(part.dtype).view(part.shape)
        if not part.is_contiguous():
            return values.copy_(self._mapped(name, index))
        # One long read spares a mapping's page faults, and is what a disk serves fastest.
        with _file_errors(self.path), self.path.open("rb") as file:
            skipped = int(part.storage_offset()) * part.itemsize
            file.seek(self._data_start + entry.data_offsets[0] + skipped)
            if file.readinto(cells.numpy().data) < part.nbytes:
                raise EOFError(f"it ends within {name}")
        return values

    def _mapped(self, name: str, index: tuple[slice, ...]) -> Tensor:
        # A mapping for each slice: its pages stay resident only while the slice lives.
        with _file_errors(self.path), safe_open(self.path, "pt") as file:
            return file.get_slice(name)[index]

    def release(self) -> None:
        pass


class _Pickled:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._load().items()}
        self._tensors: dict[str, Tensor] = {}
        self._lock = Lock()

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        with self._lock:
            self._tensors = self._tensors or self._load()
            return self._tensors[name][index].detach()

    def release(self) -> None:
        self._tensors = {}

    def _load(self) -> dict[str, Tensor]:
        with _file_errors(self.path):
            mappable = zipfile.is_zipfile(self.path)  # files from before torch 1.6 are not
            tensors = torch.load(self.path, "cpu", weights_only=True, mmap=mappable)
        if isinstance(tensors, dict) and all(isinstance(x, Tensor) for x in tensors.values()):
            return tensors
        raise LaunchError(f"{self.path} is not a dictionary of tensors. Save the state_dict alone.")


@contextmanager
def _file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise LaunchError(
            f"{path} is damaged, or holds more than tensors and could run code. "
            "Download it again, or convert it to safetensors."
        ) from error
    except (SafetensorError, OSError, EOFError, RuntimeError, LookupError) as error:
        raise LaunchError(f"Cannot read {path} ({error}). Download it again.") from error
