"""One assistant turn: the grammar that its output is held to, and the parser that reads it."""

from collections.abc import Mapping
from typing import Any

import msgspec
from llguidance import regex_to_lark
from msgspec import Struct

from headrace.core.errors import RequestError
from headrace.core.request import Grammar
from headrace.text.parsers.calls import CallReader
from headrace.text.parsers.events import Event, Reply, join
from headrace.text.parsers.formats import (
    CHANNEL_MARKERS,
    CHANNEL_REASONING,
    Envelope,
    ReasoningFormat,
    Thinking,
    ToolFormat,
)
from headrace.text.parsers.grammars import CallRules, after_block, channel_text, on_channels
from headrace.text.parsers.lark import ANY_TEXT, Lark, Tokens, quoted
from headrace.text.parsers.reader import Cut, Reader, Step
from headrace.text.parsers.thoughts import read_block, read_channels
from headrace.text.parsers.tools import Tool
from headrace.text.parsers.writer import Writer
from headrace.text.reasoning import ReasoningSpan

_MOST_BUDGET_TOKENS = 1 << 24  # longer than any context; llguidance counts in 32 bits


class Turn(Struct, frozen=True, kw_only=True):
    """Made by `Parsers.turn`, and shared by the choices of one request."""

    tokens: Tokens
    tool_format: ToolFormat
    reasoning_format: ReasoningFormat
    thinking: Thinking
    tools: Mapping[str, Tool]  # those that may be called
    required: bool
    parallel: bool
    earlier_calls: int
    separate_reasoning: bool

    @property
    def may_reason(self) -> bool:
        return self.thinking is not Thinking.OFF

    @property
    def has_markup(self) -> bool:
        """Whether there may be markers in the output even without a call."""
        return self.may_reason or self.reasoning_format is CHANNEL_REASONING

    @property
    def markers(self) -> frozenset[str]:
        """Those that the parser looks for."""
        form = self.reasoning_format
        if form is CHANNEL_REASONING:
            return frozenset(CHANNEL_MARKERS)
        of_calls = self.tool_format.markers if self.tools else ()
        return frozenset((*of_calls, form.opening, form.closing) if self.has_markup else of_calls)

    @property
    def reasoning_span(self) -> ReasoningSpan | None:
        if self.thinking is Thinking.OFF:
            return None
        form = self.reasoning_format
        opening = "" if self.thinking is Thinking.INSIDE else form.opening
        closing = "<|end|>" if form is CHANNEL_REASONING else form.closing
        return ReasoningSpan(opening.encode(), closing.encode())

    def parser(self) -> "Parser":
        return Parser(self)

    def parse(self, text: str) -> Reply:
        parser = self.parser()
        return join(parser.feed(text) + parser.finish())

    def grammar(
        self, answer: Grammar | None = None, budget_tokens: int | None = None
    ) -> Grammar | None:
        """Free reasoning within the budget, and then valid calls or content that fits `answer`."""
        if budget_tokens is not None and not 0 <= budget_tokens <= _MOST_BUDGET_TOKENS:
            raise RequestError(f"a thinking budget must be from 0 to {_MOST_BUDGET_TOKENS} tokens")
        if answer and self.required:
            problem = "a required or named tool_choice cannot be combined with an output constraint"
            raise RequestError(problem, field="tool_choice")
        if self.thinking is Thinking.OFF:
            budget_tokens = None
        # Other kinds could not be told from a call, and a structural tag describes its own.
        tools = self.tools if not answer or answer.kind in ("json_schema", "regex") else {}
        if not tools and budget_tokens is None and not (answer and self.may_reason):
            return answer

        lark = Lark(self.tokens)
        content = _embedded(lark, answer) if answer else None
        if self.reasoning_format is CHANNEL_REASONING:
            content = None if self.required else content or channel_text(lark)
            start = on_channels(lark, tools.values(), self.thinking, budget_tokens, content)
        else:
            rest = self._calls_or(lark, content) if tools else content or ANY_TEXT
            start = after_block(lark, self.reasoning_format, self.thinking, budget_tokens, rest)
        return Grammar(kind="lark", source=lark.source(start))

    def _calls_or(self, lark: Lark, content: str | None) -> str:
        layouts = self.tool_format.layouts
        if content:  # a bare JSON call could not be told from a JSON answer
            layouts = tuple(x for x in layouts if x.trigger or type(x.arguments) is not Envelope)
        if not layouts:
            return content or ANY_TEXT
        calls = CallRules(lark, layouts, self.tools.values(), self.parallel)
        if content:
            return f"({calls.required()} | {content})"
        return calls.required() if self.required else calls.amid_text()


def _embedded(lark: Lark, answer: Grammar) -> str:
    if answer.kind == "regex":
        return lark.terminal(f"/{regex_to_lark(answer.source, '')}/") if answer.source else '""'
    if answer.kind != "json_schema":
        return lark.rule(f"%{answer.kind} {quoted(answer.source)}")
    try:
        schema = msgspec.json.decode(answer.source, type=dict[str, Any] | bool)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"json_schema cannot be used: {error}", field="json_schema") from None
    return lark.json(schema if isinstance(schema, dict) else {"allOf": [schema]})


class Parser:
    """Reads one choice's text as it comes. The events do not depend on how it was split."""

    def __init__(self, turn: Turn) -> None:
        self.cut = False  # the text ended inside a call or other markup; known after `finish`
        self._reader = Reader()
        numbered = any(layout.numbered for layout in turn.tool_format.layouts)
        self._writer = Writer(turn.earlier_calls if numbered else None)
        self._steps = _read(turn, self._reader, self._writer)

    @property
    def calls(self) -> int:
        """How many calls have been opened."""
        return self._writer.calls

    def feed(self, text: str) -> list[Event]:
        self._reader.add(text)
        next(self._steps)
        return self._writer.drain()

    def finish(self) -> list[Event]:
        """Release what was held back."""
        self._reader.ended = True
        try:
            next(self._steps, None)
        except Cut:
            self.cut = True
            self._writer.content.marker()
        self._writer.reasoning.flush()
        self._writer.content.flush()
        return self._writer.drain()


def _read(turn: Turn, reader: Reader, writer: Writer) -> Step[None]:
    form, start, separate = turn.reasoning_format, turn.thinking, turn.separate_reasoning
    if form is CHANNEL_REASONING:
        yield from read_channels(reader, writer, turn.tools, start, separate)
        return
    if start is not Thinking.OFF:
        yield from read_block(reader, writer, form, start, separate)
    if turn.tools:
        yield from CallReader(reader, writer, turn.tool_format, turn.tools).read(turn.required)
    else:
        yield from reader.until((), writer.content)
