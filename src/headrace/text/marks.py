"""Media in a conversation. Each is a mark in its message's text until a template runs."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from headrace.core.errors import RequestError
from headrace.core.media import KINDS
from headrace.core.request import Kind

MARKS: dict[Kind, str] = {kind: f"<|media:{kind}|>" for kind in KINDS}
# The parts of chat, Responses, Messages and Transformers.
_KIND_OF: dict[str, Kind] = {
    name: kind for kind in KINDS for name in (f"{kind}_url", f"input_{kind}", kind)
}


class Attachment(Struct, frozen=True):
    kind: Kind
    source: Any  # a URL, base64 or a path; from Python also bytes or a Pillow image
    field: str  # where the request has it


def marked(messages: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[Attachment]]:
    """The messages with marks for their media, and those in order. Bad parts are left alone."""
    plain, attachments = [], []
    for index, message in enumerate(messages):
        content = message.get("content")
        if isinstance(content, list) and any(map(_kind_of, content)):
            runs: list[list[Any]] = []  # of parts that become one
            joins = False  # whether the last part ends in a mark, so that no newline follows
            for place, part in enumerate(content):
                if kind := _kind_of(part):
                    field = f"messages[{index}].content[{place}]"
                    attachments.append(Attachment(kind, _source(part, kind, field), field))
                    part = {"type": "text", "text": MARKS[kind]}
                if (kind or joins) and runs and _is_text(part) and _is_text(runs[-1][-1]):
                    runs[-1].append(part)
                else:
                    runs.append([part])
                joins = kind is not None
            message = message | {"content": [*map(_joined, runs)]}
        plain.append(message)
    return plain, attachments


def as_parts(message: dict[str, Any], kinds: Sequence[Kind], always: bool) -> dict[str, Any]:
    """A message with parts for the marks of those kinds. Some templates read text no other way."""
    text = message["content"]
    pieces = re.split(rf"<\|media:({'|'.join(kinds)})\|>", text) if kinds else [text]
    if len(pieces) == 1 and not always:
        return message
    parts = [
        {"type": piece} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(pieces)
        if piece or len(pieces) == 1
    ]
    return message | {"content": parts}


def _joined(run: list[Any]) -> Any:
    return run[0] if len(run) == 1 else run[-1] | {"text": "".join(part["text"] for part in run)}


def _kind_of(part: Any) -> Kind | None:
    return _KIND_OF.get(str(part.get("type"))) if isinstance(part, dict) else None


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


def _source(part: dict[str, Any], kind: Kind, field: str) -> str:
    for name in (f"{kind}_url", f"input_{kind}", "source", kind, "url"):
        value = part.get(name)
        if isinstance(value, dict):
            value = value.get("url") or value.get("data")
        if isinstance(value, str) and value:
            return value
    raise RequestError(f"{field} needs a URL or base64 data", field="messages")
