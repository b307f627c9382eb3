"""Stop strings and patterns: where one begins in a text, and where one still might."""

import math
from typing import Any

import regex  # type: ignore[import-untyped]

from headrace.core.errors import RequestError

_SEARCH_TIMEOUT_S = 0.025  # every other stream waits meanwhile
_MAX_REPEATS = 100_000  # compiling unrolls counted repeats, and nested ones multiply
_REPEAT_COUNT = regex.compile(r"\{\s*(\d+)")
# Lookarounds, references, boundaries, and atomic or fuzzy parts mean something else backwards.
_ONE_WAY = regex.compile(r"\(\?(?![is]*[:)])|\(\*|\\[^\WdDsSwWnrt]|\$|[*+?}]\+|\{[^}]*[deis]")


class Stops:
    """Holds no state, so that the choices of a request share one."""

    def __init__(self, strings: str | list[str], patterns: str | list[str]) -> None:
        self._strings = _listed(strings)
        self._patterns = [_compile(source) for source in _listed(patterns)]
        self._backwards = [_reversed(pattern) for pattern in self._patterns]

    def __bool__(self) -> bool:
        return bool(self._strings or self._patterns)

    def mention(self, token_text: str) -> bool:
        """Whether a token that is left out of the text is meant by one of these stops."""
        return any(token_text in string for string in self._strings) or any(
            (match := _try(pattern.search, token_text, 0, partial=True)) and match.span()[0] == 0
            for pattern in self._patterns
        )

    def find(self, text: str, start: int, seen: int) -> tuple[int, int, str] | None:
        """The earliest stop from `start` on: where it begins and ends, and what was asked for.

        The first `seen` characters are known to hold none.
        """
        found = [
            (at, at + len(string), string)
            for string in self._strings
            if (at := text.find(string, start)) >= 0
        ]
        for pattern, backwards in zip(self._patterns, self._backwards, strict=True):
            # After the `a` of `a.*z`, a search would scan all that is held once for each `a` in it.
            if backwards and seen > start:
                ends = range(seen + 1, len(text) + 1)
                if not any(_try(backwards.match, text, start, end) for end in ends):
                    continue
            if match := _try(pattern.search, text, start):
                found.append((*match.span(), pattern.pattern))
        return min(found, default=None)

    def undecided_from(self, text: str, start: int) -> int:
        """Where the text's longest ending that could grow into a stop begins."""
        earliest = len(text)
        for string in self._strings:
            at = text.find(string[0], max(start, len(text) - len(string) + 1), earliest)
            while at >= 0 and not string.startswith(text[at:]):
                at = text.find(string[0], at + 1, earliest)
            earliest = earliest if at < 0 else at
        for pattern in self._patterns:
            if _try(pattern.match, text, start, partial=True):
                return start
            if match := _try(pattern.search, text, start, partial=True):
                earliest = min(earliest, match.start())
        return earliest


def _listed(stops: str | list[str]) -> list[str]:
    return [stop for stop in ([stops] if isinstance(stops, str) else stops) if stop]


def _refusal(source: str, problem: str) -> RequestError:
    return RequestError(f"stop_regex {source!r} {problem}", field="stop_regex")


def _compile(source: str) -> "regex.Pattern[str]":
    if math.prod(max(int(count), 1) for count in _REPEAT_COUNT.findall(source)) > _MAX_REPEATS:
        raise _refusal(source, "has too many counted repeats")
    try:
        pattern = regex.compile(source, cache_pattern=False)
    except (regex.error, ValueError, KeyError, OverflowError, RecursionError) as error:
        raise _refusal(source, f"is not valid: {error}") from None
    if _try(pattern.search, "", 0):
        raise _refusal(source, "matches the empty text, and so would stop at once")
    return pattern


def _reversed(pattern: "regex.Pattern[str]") -> "regex.Pattern[str] | None":
    """The same texts, matched from their end, where that is possible."""
    if _ONE_WAY.search(pattern.pattern):
        return None
    return regex.compile(pattern.pattern, regex.REVERSE, cache_pattern=False)


def _try(method: Any, text: str, *span: int, partial: bool = False) -> "regex.Match[str] | None":
    """Call a pattern's `search` or `match`."""
    try:
        return method(text, *span, partial=partial, concurrent=False, timeout=_SEARCH_TIMEOUT_S)
    except (TimeoutError, MemoryError):
        raise _refusal(method.__self__.pattern, "takes too long to match") from None
