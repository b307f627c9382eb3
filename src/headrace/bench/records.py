"""Files of JSON objects: the datasets that come in and the results that go out."""

import json
import re
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from headrace.core.errors import LaunchError

Record: TypeAlias = dict[str, Any]

FORMAT_VERSION = 1
_BLANK = re.compile(r"[\s\ufeff]*")  # files that were joined each bring a byte-order mark


def read_records(path: str) -> list[Record]:
    """The objects of a JSON list or of JSON Lines, whatever the encoding mark and line ends."""
    try:
        data = Path(path).expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise LaunchError(f"cannot read --dataset-path {path!r}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise LaunchError(f"{path} is not UTF-8 text (byte {error.start})") from None
    records, at, decoder = [], 0, json.JSONDecoder()
    while (at := _BLANK.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise LaunchError(f"{path}, line {error.lineno}, is not JSON: {error.msg}") from None
        records += value if isinstance(value, list) else [value]
    if not records or not all(isinstance(record, dict) for record in records):
        raise LaunchError(f"{path} must hold JSON objects, in a list or one to a line")
    return records


class Results:
    """A JSON Lines file that is only added to. A path that cannot be written fails at once."""

    def __init__(self, path: str | None) -> None:
        self.path = Path(path).expanduser() if path else None
        self._append(b"")

    def add(self, record: Record) -> None:
        """An infinite number is written as null, since JSON has none."""
        self._append(msgspec.json.encode({"format_version": FORMAT_VERSION} | record) + b"\n")

    def _append(self, data: bytes) -> None:
        if self.path is None:
            return
        try:
            with self.path.open("ab") as file:
                file.write(data)
        except OSError as error:
            raise LaunchError(f"cannot write {self.path}: {error.strerror}") from None
