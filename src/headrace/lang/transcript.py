"""A program's text and turns, and the prompt that they make.

Templates may rewrite earlier turns, by trimming them or dropping their reasoning, so each prompt
is rendered afresh. A stream cannot take text back, so `written` only grows: it gets what the
template puts around each turn, found by rendering marks in place of the contents.
"""

import contextlib
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import TypeAlias

from headrace.core.options import ServerArgs
from headrace.lang.errors import ProgramError
from headrace.text.chat import ChatTemplate
from headrace.text.tokenizer import Tokenizer

Turn: TypeAlias = tuple[str, str]  # role and content

_MARK = "\ue000{}\ue001"  # private-use characters, which no template trims


class Template(ChatTemplate):
    """The server's template, which here can also render a conversation that has ended."""

    def __init__(self, args: ServerArgs) -> None:
        self.tokenizer = Tokenizer.load(args)
        super().__init__(self.tokenizer, args)

    def closed(self, turns: tuple[Turn, ...], *, then_assistant: bool = False) -> str:
        if not self.exists:
            raise ProgramError("roles need a chat template, and this model has none")
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            shaped = self._shaped(messages, has_media=True)
            return self._apply(shaped, add_generation_prompt=then_assistant)
        except Exception as error:  # a template is a program, and may raise anything
            raise ProgramError(f"the chat template refused these turns: {error}") from None

    def open(self, turns: tuple[Turn, ...], role: str, content: str) -> str:
        """The text up to the end of a last turn that goes on."""
        if role == "assistant" and turns:
            return self.closed(turns, then_assistant=True) + content
        mark = _MARK.format("open")
        # Some templates show a system turn only inside the user's turn that follows.
        following = (("user", "?"),) if role == "system" else ()
        text, found, _ = self.closed((*turns, (role, content + mark), *following)).rpartition(mark)
        if not found:
            raise ProgramError(f"the chat template leaves out this {role} turn")
        return text


@dataclass(frozen=True)
class Transcript:
    """Immutable, so that a fork is a second reference."""

    written: str = ""
    turns: tuple[Turn, ...] = ()
    role: str | None = None  # of the turn that is open
    content: str = ""  # of that turn
    images: tuple[str, ...] = ()
    template: Template | None = None  # once there are roles
    closing: str = ""  # what was written after the last turn
    loose: bool = False  # there is text outside the turns, for which a template has no place

    def add(self, text: str) -> "Transcript":
        if self.role is None:
            return replace(self, written=self.written + text, loose=self.loose or bool(text))
        return replace(self, written=self.written + text, content=self.content + text)

    def begin(self, role: str, template: Template) -> "Transcript":
        if self.role is not None:
            raise ProgramError(f"a {role} turn cannot begin inside a {self.role} turn")
        marked = _marked(self.turns)
        between = template.open(marked, role, "")
        if marked:
            between = between.rpartition(marked[-1][1])[2]
        pairs = zip(between, self.closing, strict=False)
        opening = between[sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)) :]
        return replace(self, written=self.written + opening, role=role, template=template)

    def end(self, role: str) -> "Transcript":
        if self.role != role or self.template is None:
            raise ProgramError(f"there is no {role} turn to end")
        turns, closing = (*self.turns, (role, self.content)), ""
        marked = _marked(turns)
        with contextlib.suppress(ProgramError):  # it may accept them once more have come
            closing = self.template.closed(marked).partition(marked[-1][1])[2]
        written = self.written + closing
        return replace(self, written=written, turns=turns, role=None, content="", closing=closing)

    def prompt(self) -> str:
        if self.template is None or self.loose:
            return self.written
        if self.role is not None:
            return self.template.open(self.turns, self.role, self.content)
        return self.template.closed(self.turns) if self.closing else self.written


def _marked(turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
    return tuple((role, _MARK.format(n)) for n, (role, _) in enumerate(turns))
