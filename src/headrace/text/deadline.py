"""Ends a chat template that runs too long. Jinja's sandbox limits what it reads, but not that."""

import time
from functools import lru_cache

from jinja2 import Environment

# Many templates take time with the square of the messages, which a client chooses.
_RENDER_S = 10.0
# Transformers hands a template only plain data, so the test uses the functions that it provides.
_TEST = (
    "strftime_now('%s.%f')|float > headrace_deadline.end_s"
    " and raise_exception(headrace_deadline.message)"
)
# Reading the clock costs as much as many turns of a short loop.
_TESTS = {"for": f"loop.index0 % 256 == 0 and {_TEST}", "macro": _TEST}
RESERVED_NAMES = frozenset({"headrace_deadline", "raise_exception", "strftime_now"})


def deadline_variables() -> dict[str, object]:
    """What a template needs that has been through `with_deadline` and starts now."""
    message = f"it ran for more than {_RENDER_S:g} s"
    return {"headrace_deadline": {"end_s": time.time() + _RENDER_S, "message": message}}


@lru_cache(16)
def with_deadline(source: str) -> str:
    """The template, testing the time where the body of a loop or of a macro begins."""
    parts: list[str] = []
    tag, line = "none", 1
    for token_line, kind, text in Environment(keep_trailing_newline=True).lex(source):
        if kind == "block_begin":
            tag = ""
        elif kind == "name" and tag == "":
            tag = text
        elif kind == "block_end" and tag in _TESTS:
            # The tag's own ending comes last, so that it trims the same whitespace.
            text = f"%}}{{% if {_TESTS[tag]} %}}{{% endif {text}"
        # The lexer drops what a `-` trims. Its line breaks are put back for the sake of errors.
        parts += "\n" * (token_line - line), text
        line = token_line + text.count("\n")
    return "".join(parts)
