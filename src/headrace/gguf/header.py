"""The metadata and the table of tensors with which a GGUF file begins.

The `gguf` package's reader makes several arrays for each string, which takes it many seconds for
one vocabulary.
"""

import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from headrace.core.errors import LaunchError

MAGIC = b"GGUF"
Value = TypeVar("Value")

_VERSIONS = (2, 3)
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Entry:
    path: Path
    offset: int  # in the file
    type: int
    shape: tuple[int, ...]  # the outermost axis first, as torch has it


@dataclass(frozen=True, eq=False)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Entry]

    def need(self, key: str, kind: type[Value]) -> Value:
        if (value := self.get(key, kind)) is None:
            raise LaunchError(f"{self.path} does not state {key}. Convert the model again.")
        return value

    def get(self, key: str, kind: type[Value]) -> Value | None:
        try:
            return msgspec.convert(self.metadata[key], kind) if key in self.metadata else None
        except msgspec.ValidationError as error:
            raise LaunchError(f"The {key} of {self.path} is not supported: {error}.") from error

    def floats(self, name: str) -> list[float]:
        """A small float32 tensor that is really a setting."""
        entry = self.tensors[name]
        try:
            with entry.path.open("rb") as file:
                file.seek(entry.offset)
                return list(struct.unpack(f"<{entry.shape[0]}f", file.read(4 * entry.shape[0])))
        except (OSError, struct.error) as error:
            raise LaunchError(f"Cannot read {name} of {entry.path}. Download it again.") from error


def read_header(paths: Sequence[Path]) -> Header:
    """Of a file, or of all parts of a split one, whose first has the metadata."""
    parts = [_read_part(path) for path in paths]
    first, tensors = parts[0], {name: x for part in parts for name, x in part.tensors.items()}
    expected = first.get("split.tensors.count", int) or len(tensors)
    if not expected == len(tensors) == sum(len(part.tensors) for part in parts):
        raise LaunchError(
            f"{first.path} is part of a model with {expected} tensors, but its files have "
            f"{len(tensors)}. Keep all parts together, named like model-00001-of-00003.gguf."
        )
    return Header(first.path, first.metadata, tensors)


def _read_part(path: Path) -> Header:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            return _Parser(data).header(path)
    except (OSError, ValueError, ArithmeticError, RecursionError, struct.error) as error:
        raise LaunchError(f"Cannot read {path} as GGUF ({error}). Download it again.") from error


class _Parser:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._at = data, 0

    def header(self, path: Path) -> Header:
        magic, version, tensor_count, key_count = self._take("4sIQQ")
        if magic != MAGIC or version not in _VERSIONS:
            raise ValueError("it is not a little-endian file of version 2 or 3")
        metadata = {self._string(): self._value(*self._take("I")) for _ in range(key_count)}
        table: list[tuple[Any, ...]] = []
        for _ in range(tensor_count):
            name, (axes,) = self._string(), self._take("I")
            if not 1 <= axes <= 4:
                raise ValueError(f"a tensor has {axes} axes")
            table.append((name, self._take(f"{axes}Q")[::-1], *self._take("IQ")))
        alignment = Header(path, metadata, {}).get("general.alignment", int) or 32
        start = self._at + -self._at % alignment
        tensors = {name: Entry(path, start + at, kind, shape) for name, shape, kind, at in table}
        return Header(path, metadata, tensors)

    def _take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values

    def _string(self) -> str:
        start = self._at + _LENGTH.size
        self._at = start + _LENGTH.unpack_from(self._data, self._at)[0]
        return self._data[start : self._at].decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self._take(_NUMBERS[kind])[0]
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            raise ValueError(f"a value has the unknown type {kind}")
        kind, count = self._take("IQ")
        if kind in _NUMBERS:
            return list(self._take(f"{count}{_NUMBERS[kind]}"))
        return [self._value(kind) for _ in range(count)]
