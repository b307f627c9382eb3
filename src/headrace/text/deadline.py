"""Ends a chat template that runs too long. Jinja's sandbox limits what it reads, but not that."""

import time
from functools import lru_cache

from jinja2 import Environment

VARIABLE = "headrace_deadline"
# Many templates take time with the square of the messages, which a client chooses.
_RENDER_S = 10.0


class Deadline:
    """Given to a template as `VARIABLE`. Testing it raises once the time is up."""

    def __init__(self) -> None:
        self._end_s = time.monotonic() + _RENDER_S

    def __bool__(self) -> bool:
        if time.monotonic() > self._end_s:
            raise TimeoutError(f"it ran for more than {_RENDER_S:g} s")
        return False


@lru_cache(16)
def with_deadline(source: str) -> str:
    """The template, testing `VARIABLE` whenever the body of a loop or of a macro begins."""
    parts: list[str] = []
    tag, line = None, 1
    for token_line, kind, text in Environment(keep_trailing_newline=True).lex(source):
        if kind == "block_begin":
            tag = ""
        elif kind == "name" and tag == "":
            tag = text
        elif kind == "block_end" and tag in ("for", "macro"):
            # The tag's own ending comes last, so that it trims the same whitespace.
            text = f"%}}{{% if {VARIABLE} %}}{{% endif {text}"
        # The lexer drops what a `-` trims. Its line breaks are put back for the sake of errors.
        parts += "\n" * (token_line - line), text
        line = token_line + text.count("\n")
    return "".join(parts)
