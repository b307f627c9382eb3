"""Opening and closing sessions. Their turns go to `/generate`."""

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from headrace.engine.api.sessions import Id, OpenSession
from headrace.server.bodies import read_object
from headrace.server.exchange import client_of
from headrace.server.replies import json_response
from headrace.server.schemas import takes
from headrace.text.params import convert

router = APIRouter()


class CloseSession(Struct, frozen=True):
    session_id: Id


@router.post("/open_session", openapi_extra=takes(OpenSession))
async def open_session(request: Request) -> Response:
    """Start a session, and answer with its id."""
    asked = convert(await read_object(request), OpenSession)
    return json_response(client_of(request).sessions.open(asked))


@router.post("/close_session", response_class=Response, openapi_extra=takes(CloseSession))
async def close_session(request: Request) -> Response:
    """Forget a session's turns. An unknown id is no error."""
    client_of(request).sessions.close(convert(await read_object(request), CloseSession).session_id)
    return Response()
