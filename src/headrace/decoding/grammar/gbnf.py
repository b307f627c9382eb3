"""Reads GBNF, llama.cpp's grammar notation.

llguidance's own reader is not used: it garbles escapes like `\\u00e9`, lets `.` miss newlines,
and hands the lexer rules that it cannot match correctly (see `lexemes`).
"""

import re
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True, eq=False)
class Chars:
    """One character whose code lies in one of the inclusive ranges, or in none if `negated`."""

    ranges: tuple[tuple[int, int], ...]
    negated: bool = False


@dataclass(frozen=True, eq=False)
class Series:
    items: "list[Expression]"


@dataclass(frozen=True, eq=False)
class Choice:
    items: "list[Expression]"


@dataclass(frozen=True, eq=False)
class Repeat:
    item: "Expression"
    least: int
    most: int | None


@dataclass(frozen=True, eq=False)
class Reference:
    name: str


Expression: TypeAlias = Chars | Series | Choice | Repeat | Reference

_WORD = re.compile(
    r"""(?P<space>\s+|\#[^\n]*)
    | (?P<head>[\w-]+\s*::=) | (?P<name>[\w-]+)
    | (?P<literal>"(?:[^"\\]|\\.)*") | (?P<set>\[(?:[^\]\\]|\\.)*\])
    | (?P<repeat>[*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\}) | (?P<mark>[()|.]) | (?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "0": "\0"}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def _code(written: str) -> int:
    if len(written) > 2:
        code = int(written[2:], 16)
        if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
            raise ValueError(f"{written} is no Unicode character")
        return code
    if len(written) == 2 and written[1].isalnum():
        if written[1] not in _ESCAPES:
            raise ValueError(f"unknown escape {written}")
        return ord(_ESCAPES[written[1]])
    return ord(written[-1])


def _bounds(written: str) -> tuple[int, int | None]:
    if written in _REPEATS:
        return _REPEATS[written]
    least, comma, most = written[1:-1].partition(",")
    if most.strip() and int(most) < int(least):
        raise ValueError(f"the bounds of {written} are reversed")
    return int(least), int(most) if most.strip() else None if comma else int(least)


class _Reader:
    def __init__(self, source: str) -> None:
        self._source = source
        self._words = (word for word in _WORD.finditer(source) if word.lastgroup != "space")
        self._kind, self._text, self._offset = "", "", 0
        self._used: set[str] = {"root"}
        self._take()

    def _take(self) -> str:
        taken, word = self._text, next(self._words, None)
        self._kind, self._text = (word.lastgroup or "", word[0]) if word else ("end", "")
        self._offset = word.start() if word else len(self._source)
        return taken

    def _expected(self, what: str) -> ValueError:
        line = self._source.count("\n", 0, self._offset) + 1
        return ValueError(f"line {line}: expected {what}, found {self._text[:40] or 'the end'}")

    def rules(self) -> dict[str, Expression]:
        rules: dict[str, Expression] = {}
        while self._kind != "end":
            if self._kind != "head":
                raise self._expected("a rule like name ::= ...")
            name = self._take().removesuffix("::=").strip()
            if name in rules:
                raise ValueError(f"rule {name} is defined twice")
            rules[name] = self._choice()
        if missing := self._used - rules.keys():
            raise ValueError(f"rule {min(missing)} is not defined")
        return rules

    def _choice(self) -> Expression:
        options = [self._series()]
        while self._text == "|":
            self._take()
            options.append(self._series())
        return options[0] if len(options) == 1 else Choice(options)

    def _series(self) -> Expression:
        items: list[Expression] = []
        while self._kind in ("name", "literal", "set") or self._text in ("(", "."):
            item = self._atom()
            while self._kind == "repeat":
                least, most = _bounds(self._take())
                item = Series([]) if most == 0 else Repeat(item, least, most)
            items.append(item)
        return items[0] if len(items) == 1 else Series(items)

    def _atom(self) -> Expression:
        kind, text = self._kind, self._take()
        if kind == "name":
            self._used.add(text)
            return Reference(text)
        if kind == "literal":
            codes = map(_code, re.findall(_CHARACTER, text[1:-1], re.DOTALL))
            return Series([Chars(((code, code),)) for code in codes])
        if kind == "set":
            written = _RANGE.findall(text[1:-1].removeprefix("^"))
            ranges = tuple((_code(low), _code(high or low)) for low, high in written)
            if any(low > high for low, high in ranges):
                raise ValueError(f"a range in {text[:40]} is reversed")
            return Chars(ranges, negated=text[1] == "^")
        if text == ".":
            return Chars((), negated=True)
        group = self._choice()
        if self._text != ")":
            raise self._expected(")")
        self._take()
        return group


def read_gbnf(source: str) -> dict[str, Expression]:
    """The rules by name. A `ValueError` says what is wrong."""
    return _Reader(source).rules()
