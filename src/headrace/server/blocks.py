"""Replies that are a list of blocks, each of which opens, grows and closes.

OpenAI's responses and Anthropic's messages are both of this kind, and differ only in wording.
"""

from abc import ABC, abstractmethod
from typing import Any, Literal

from msgspec import Struct
from starlette.types import Receive, Scope, Send

from headrace.core.errors import RequestError
from headrace.engine.api.generation import Generation, Sequence
from headrace.server.exchange import GenerationResponse, shown_as
from headrace.server.replies import json_response, named_event
from headrace.text.parsers import Arguments, CallClosed, CallOpened, Content, Event, Reasoning


class Block(Struct):
    index: int
    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    name: str = ""
    parts: list[str] = []
    complete: bool = False

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.parts)


class BlockWriter(ABC):
    """Follows one sequence. Whole or streamed, the blocks are built in the same way."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.reason: str | None = None  # why the sequence ended
        self._events: list[bytes] | None = None  # None unless streamed

    @abstractmethod
    def body(self, sequence: Sequence) -> dict[str, Any]:
        """The reply as far as it has come."""

    # Each of these emits its dialect's events.

    @abstractmethod
    def started(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def opened(self, block: Block) -> None: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def closed(self, block: Block) -> None: ...

    @abstractmethod
    def ended(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def failed(self, sequence: Sequence, error: RequestError) -> None: ...

    def emit(self, name: str, /, **fields: Any) -> None:
        if self._events is not None:
            self._events.append(named_event(name, fields))

    async def follow(self, generation: Generation, send: Send | None = None) -> None:
        """Read to the end. A stream's events go to `send`, and so does its failure."""
        (sequence,) = generation.sequences
        self._events = [] if send else None
        try:
            self.started(sequence)
            while await generation.changes():
                self._read(sequence)
                if send and self._events:
                    await send(self._drain() | {"more_body": True})
        except Exception as error:
            shown = shown_as(error)
            self.failed(sequence, shown)
            if send is None:
                raise shown from None
        if send:
            await send(self._drain())

    def _drain(self) -> dict[str, Any]:
        events, self._events = self._events or [], []
        return {"type": "http.response.body", "body": b"".join(events)}

    def _read(self, sequence: Sequence) -> None:
        delta = sequence.read()
        for event in sequence.read_events(delta):
            self._add(event)
        if delta.reason is not None:
            self.reason = delta.reason
            self._close(cut=delta.reason != "stop")
            self.ended(sequence)

    def _add(self, event: Event) -> None:
        match event:
            case CallOpened(_, call_id, name):
                self._open(Block(len(self.blocks), "call", call_id, name))
            case CallClosed():
                self.blocks[-1].complete = True
            case Arguments(_, text):
                self._grow(text)
            case Reasoning(text) | Content(text):
                kind: Any = "text" if isinstance(event, Content) else "reasoning"
                if not self.blocks or self.blocks[-1].kind != kind:
                    self._open(Block(len(self.blocks), kind))
                self._grow(text)

    def _open(self, block: Block) -> None:
        self._close(cut=False)
        self.blocks.append(block)
        self.opened(block)

    def _grow(self, text: str) -> None:
        self.blocks[-1].parts.append(text)
        self.grew(self.blocks[-1], text)

    def _close(self, cut: bool) -> None:
        if self.blocks:
            block = self.blocks[-1]
            block.complete = block.complete if block.kind == "call" else not cut
            self.closed(block)


class BlockResponse(GenerationResponse):
    def __init__(self, generation: Generation, writer: BlockWriter) -> None:
        super().__init__(generation)
        self._writer = writer

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation, writer = self.generation, self._writer
        if generation.streamed:
            await self.open_stream(send)
            await writer.follow(generation, send)
        else:
            await writer.follow(generation)
            await json_response(writer.body(generation.sequences[0]))(scope, receive, send)
