"""What every route needs of HTTP: a JSON body in, and a reply or an event stream out."""

import asyncio
import logging
import re
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Callable
from typing import Any, Protocol

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.core.errors import RequestError
from headrace.engine.api.allowance import Allowance
from headrace.engine.api.client import Client
from headrace.engine.api.generation import Generation, Sequence
from headrace.server.replies import error_fields as error_fields
from headrace.server.replies import error_response as error_response
from headrace.server.replies import json_response as json_response
from headrace.text.intake import Job

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 * 2**20
MAX_NESTING = 128  # well inside the stack of all that later walks a body
MAX_PROMPTS = 4096

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_CONTAINERS = frozenset({dict, list})
_DONE = b"data: [DONE]\n\n"
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")

encode = msgspec.json.Encoder().encode


def client_of(request: Request) -> Client:
    return request.app.state.client


def header(scope: Scope, name: bytes) -> bytes | None:
    for key, value in scope["headers"]:
        if key == name:
            return value
    return None


def event(value: Any) -> bytes:
    return b"data: %b\n\n" % encode(value)


async def read_body(request: Request) -> bytearray:
    if int(header(request.scope, b"content-length") or 0) > MAX_BODY_BYTES:
        raise _too_large()
    data = bytearray()
    while (message := await request.receive())["type"] == "http.request":
        data += message.get("body", b"")
        if len(data) > MAX_BODY_BYTES:
            raise _too_large()
        if not message.get("more_body"):
            return data
    raise RequestError("the body was cut short")


async def read_object(request: Request, *, optional: bool = False) -> dict[str, Any]:
    data = await read_body(request)
    if optional and not data:
        return {}
    try:
        body = msgspec.json.decode(data.removeprefix(BOM_UTF8))
    except RecursionError:
        raise _too_deep() from None
    except (msgspec.DecodeError, ValueError) as error:
        # The decoder calls half a surrogate pair truncation.
        hint = r"; look for a lone \ud800 to \udfff" if _SURROGATE.search(data) else ""
        raise RequestError(f"the body is not valid JSON: {error}{hint}") from None
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object")
    if data.count(b"[") + data.count(b"{") > MAX_NESTING:
        _check_nesting(body)
    return body


def _check_nesting(body: dict[str, Any]) -> None:
    level: list[Any] = [body]
    for _ in range(MAX_NESTING):
        inside = (each.values() if type(each) is dict else each for each in level)
        level = [part for parts in inside for part in parts if type(part) in _CONTAINERS]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> RequestError:
    return RequestError(f"the body may nest at most {MAX_NESTING} levels deep")


def _too_large() -> RequestError:
    return RequestError(f"the body may have at most {MAX_BODY_BYTES} bytes", status=413)


def check_prompt_count(count: int, field: str) -> None:
    if count > MAX_PROMPTS:
        raise RequestError(f"{field} has {count} prompts; the most is {MAX_PROMPTS}", field=field)


class Writer(Protocol):
    """A route's way of writing what is generated."""

    def whole(self, sequences: list[Sequence]) -> Any:
        """The JSON body of a reply that is not streamed, or else its `Response`."""

    def events(self, sequence: Sequence) -> bytes:
        """The events for what is new in a sequence; perhaps none."""

    def closing(self, sequences: list[Sequence]) -> bytes:
        """Any events that follow the last sequence's end."""


async def answer(request: Request, jobs: list[Job], writer: Writer, *, streamed: bool) -> Response:
    client = client_of(request)
    generation = await client.generate(jobs, streamed=streamed, allowance=Allowance())
    return _WrittenResponse(generation, writer)


async def answer_whole(
    request: Request, jobs: list[Job], whole: Callable[[list[Sequence]], Any]
) -> Response:
    """For a route that never streams."""
    return await answer(request, jobs, _Unstreamed(whole), streamed=False)


class _Unstreamed:
    def __init__(self, whole: Callable[[list[Sequence]], Any]) -> None:
        self._whole = whole

    def whole(self, sequences: list[Sequence]) -> Any:
        return self._whole(sequences)

    def events(self, sequence: Sequence) -> bytes:
        return b""

    def closing(self, sequences: list[Sequence]) -> bytes:
        return b""


class GenerationResponse(Response, ABC):
    """Sends no header before the engine's first word, and aborts if the client leaves."""

    def __init__(self, generation: Generation) -> None:
        super().__init__()
        self.generation = generation

    @abstractmethod
    async def whole(self) -> Any:
        """Wait for the end, and return the JSON body or a `Response`."""

    @abstractmethod
    async def stream(self, send: Send) -> None:
        """Send the body, with any failure as an event."""

    def refusal(self, error: RequestError) -> Response:
        return error_response(error)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.generation as generation:
            watcher = asyncio.create_task(_on_disconnect(receive, generation.abort))
            try:
                if generation.streamed:
                    await generation.accepted()
                    start = {"type": "http.response.start", "status": 200}
                    await send(start | {"headers": _STREAM_HEADERS})
                    await self.stream(send)
                else:
                    body = await self.whole()
                    reply = body if isinstance(body, Response) else json_response(body)
                    await reply(scope, receive, send)
            except RequestError as error:
                await self.refusal(error)(scope, receive, send)
            finally:
                watcher.cancel()
        generation.discard()


class _WrittenResponse(GenerationResponse):
    def __init__(self, generation: Generation, writer: Writer) -> None:
        super().__init__(generation)
        self._writer = writer

    async def whole(self) -> Any:
        await self.generation.finished()
        return self._writer.whole(self.generation.sequences)

    async def stream(self, send: Send) -> None:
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
        except RequestError as error:
            ending = event({"error": error_fields(error)})
        except Exception:
            log.exception("A stream failed")
            ending = event({"error": error_fields(RequestError("the stream failed", status=500))})
        await send({"type": "http.response.body", "body": body + ending + _DONE})


async def _on_disconnect(receive: Receive, act: Callable[[], None]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    act()
