"""JSON and Python values: where one ends in a stream, and what it means."""

import ast
import json
import re
import warnings
from typing import Any

from headrace.text.parsers.reader import Reader, Sink, Step

NOT_A_VALUE: Any = object()

_SCALAR = re.compile(r"[\w.+-]*")
# "<" and "`" start closing markers, so they end a value whose brackets were left open.
_BETWEEN = re.compile(r"""[^"'\[\]{}()<`]*""")
_INSIDE = {quote: re.compile(rf"[^\\{quote}]*") for quote in "\"'"}
_JSON_WORDS = {"true": True, "false": False, "null": None}


def read_value(reader: Reader, sink: Sink) -> Step[None]:
    """Pass on one value as it comes, by its quotes and brackets alone."""
    if (yield from reader.peek()) not in "\"'[{(":
        yield from reader.span(_SCALAR, sink)
        yield from reader.peek()
        return
    depth = 0
    while True:
        character = yield from reader.peek()
        if character in "\"'":
            yield from _read_string(reader, character, sink)
        elif character in "<`":
            return
        else:
            depth += 1 if character in "[{(" else -1
            reader.consume(1, sink)
        if depth == 0:
            return
        yield from reader.span(_BETWEEN, sink)


def _read_string(reader: Reader, quote: str, sink: Sink) -> Step[None]:
    closing = yield from reader.take(quote, 3 * quote, sink=sink)
    while True:
        yield from reader.span(_INSIDE[quote], sink)
        if (yield from reader.take(closing, "\\", sink=sink)) == closing:
            return
        yield from reader.peek()
        reader.consume(1, sink)


def value_text(reader: Reader) -> Step[str]:
    parts: list[str] = []
    yield from read_value(reader, parts.append)
    return "".join(parts)


def dump_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    # A lone surrogate, which an escape can make, has no UTF-8 form.
    return text.encode(errors="backslashreplace").decode()


def load_json(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return NOT_A_VALUE


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id])


def as_json(text: str) -> str | None:
    """A JSON or Python literal, or a mix of the two, as JSON. Nothing is executed."""
    if load_json(text) is not NOT_A_VALUE:
        return text.strip()
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes such as "\d"
            tree = ast.parse(text.strip(), mode="eval")
        return dump_json(ast.literal_eval(_JsonWords().visit(tree)))
    except (SyntaxError, ValueError, TypeError, KeyError, OverflowError):
        return None
    except (RecursionError, MemoryError):  # it is nested too deeply
        return None
