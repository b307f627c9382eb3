"""`/parse_function_call` and `/separate_reasoning`: the parsers, for text from `/generate`."""

import asyncio
from typing import Annotated, Any, Literal, TypeAlias

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from headrace.core.errors import RequestError
from headrace.server.bodies import read_object
from headrace.server.exchange import client_of
from headrace.server.replies import json_response
from headrace.server.schemas import takes
from headrace.text.params import convert
from headrace.text.parsers import Parsers
from headrace.text.parsers.formats import REASONING_FORMATS, TOOL_FORMATS

router = APIRouter()

Text: TypeAlias = Annotated[str, Meta(max_length=2**22)]


class CallsBody(Struct, frozen=True):
    text: Text
    tools: list[dict[str, Any]] = []
    tool_call_parser: Literal[*TOOL_FORMATS] | None = None  # type: ignore[valid-type]


class ReasoningBody(Struct, frozen=True):
    text: Text
    reasoning_parser: Literal[*REASONING_FORMATS] | None = None  # type: ignore[valid-type]


@router.post("/parse_function_call", openapi_extra=takes(CallsBody))
async def parse_function_call(request: Request) -> Response:
    """Find calls to `tools` in a text, with the named parser or the server's."""
    body = convert(await read_object(request), CallsBody)
    name = body.tool_call_parser or client_of(request).template.parsers.tool_parser
    turn = Parsers(_required(name, "tool_call_parser"), "none").turn(tools=body.tools)
    reply = await asyncio.to_thread(turn.parse, body.text)
    places = {name: place for place, name in enumerate(turn.tools)}
    calls = [
        {"tool_index": places[call.name], "name": call.name, "parameters": call.arguments}
        for call in reply.calls
    ]
    return json_response({"normal_text": reply.content, "calls": calls})


@router.post("/separate_reasoning", openapi_extra=takes(ReasoningBody))
async def separate_reasoning(request: Request) -> Response:
    """Split a text into its reasoning and the rest, with the named parser or the server's."""
    body = convert(await read_object(request), ReasoningBody)
    name = body.reasoning_parser or client_of(request).template.parsers.reasoning_parser
    turn = Parsers("none", _required(name, "reasoning_parser")).turn(variables={"thinking": True})
    reply = await asyncio.to_thread(turn.parse, body.text)
    return json_response({"reasoning_text": reply.reasoning, "text": reply.content})


def _required(name: str | None, field: str) -> str:
    if name is None:
        raise RequestError(f"give {field}: this server has none of its own", field=field)
    return name
