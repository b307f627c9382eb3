"""A route's way to the engine, and back to the client as one reply or as an event stream."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.core.errors import RequestError
from headrace.engine.api.allowance import Allowance
from headrace.engine.api.client import Client
from headrace.engine.api.generation import Generation, Sequence
from headrace.engine.api.preparations import Preparation
from headrace.server.disconnects import on_disconnect, while_connected
from headrace.server.replies import DONE, error_fields, event, json_response
from headrace.text.intake import Job

log = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def client_of(request: Request) -> Client:
    return request.app.state.client


def started_client(request: Request) -> Client:
    """For a route that needs what the engine says of itself, and works while it drains."""
    client = client_of(request)
    client.require_started()
    return client


class Writer(ABC):
    """A route's way of writing what is generated."""

    @abstractmethod
    def whole(self, sequences: list[Sequence]) -> Any:
        """The JSON body of a reply that is not streamed, or else its `Response`."""

    @abstractmethod
    def events(self, sequence: Sequence) -> bytes:
        """The events for what is new in a sequence; perhaps none."""

    def closing(self, sequences: list[Sequence]) -> bytes:
        """Any events that follow the last sequence's end."""
        return b""


async def generate(
    request: Request, jobs: list[Job], *, streamed: bool, **options: Any
) -> Generation:
    """As the client's, but if the caller leaves while the jobs are prepared, none is submitted."""
    async with while_connected(request.receive):
        return await client_of(request).generate(jobs, streamed=streamed, **options)


async def answer(
    request: Request,
    jobs: list[Job],
    writer: Writer,
    *,
    streamed: bool,
    within: Preparation | None = None,
) -> Response:
    generation = await generate(
        request, jobs, streamed=streamed, allowance=Allowance(), within=within
    )
    return (
        _StreamResponse(generation, writer)
        if streamed
        else _WholeResponse(generation, writer.whole)
    )


async def answer_whole(
    request: Request, jobs: list[Job], whole: Callable[[list[Sequence]], Any]
) -> Response:
    """For a route that never streams."""
    generation = await generate(request, jobs, streamed=False, allowance=Allowance())
    return _WholeResponse(generation, whole)


class GenerationResponse(Response, ABC):
    """Aborts if the client leaves. A `RequestError` escapes only while nothing has been sent."""

    def __init__(self, generation: Generation) -> None:
        super().__init__()
        self.generation = generation

    @abstractmethod
    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None: ...

    async def open_stream(self, send: Send) -> None:
        """No header goes before the engine's first word, so that its refusal is a status."""
        await self.generation.accepted()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self.generation, on_disconnect(receive, self.generation.abort):
                await self.respond(scope, receive, send)
        finally:
            self.generation.discard()


class _WholeResponse(GenerationResponse):
    def __init__(self, generation: Generation, whole: Callable[[list[Sequence]], Any]) -> None:
        super().__init__(generation)
        self._whole = whole

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.generation.finished()
        body = self._whole(self.generation.sequences)
        await (body if isinstance(body, Response) else json_response(body))(scope, receive, send)


class _StreamResponse(GenerationResponse):
    def __init__(self, generation: Generation, writer: Writer) -> None:
        super().__init__(generation)
        self._writer = writer

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.open_stream(send)
        generation, events = self.generation, self._writer.events
        body = b""  # the last events go with the ending, which saves a write
        try:
            # `send` waits while the socket is full, and the next read then takes all there is.
            while changed := await generation.changes():
                body = b"".join(map(events, changed))
                if body and generation.running:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    body = b""
            ending = self._writer.closing(generation.sequences)
        except Exception as error:
            ending = event({"error": error_fields(shown_as(error))})
        await send({"type": "http.response.body", "body": body + ending + DONE})


def shown_as(error: Exception) -> RequestError:
    """What the client hears of a failure in its reply. One that is the server's fault is logged."""
    if isinstance(error, RequestError):
        return error
    log.error("A reply failed", exc_info=error)
    return RequestError("the reply failed; the server's log says why", status=500)
