"""JSON replies, events and errors, which the router gives in the same shapes as a server."""

from http import HTTPStatus
from typing import Any

import msgspec
from starlette.responses import Response

from headrace.core.errors import RequestError

DONE = b"data: [DONE]\n\n"
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

encode = msgspec.json.Encoder().encode


def event(value: Any) -> bytes:
    return b"data: %b\n\n" % encode(value)


def named_event(name: str, fields: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode({"type": name, **fields}))


def json_response(value: Any, status: int = 200) -> Response:
    return Response(encode(value), status, media_type="application/json")


def error_fields(error: RequestError) -> dict[str, Any]:
    kind = HTTPStatus(error.status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    message = str(error).encode(errors="replace").decode()
    return {"message": message, "type": kind, "param": error.field, "code": error.status}


def error_response(error: RequestError) -> Response:
    """Both shapes at once: SGLang's flat keys, and the `error` that OpenAI's clients read."""
    fields = error_fields(error)
    return json_response({"object": "error", **fields, "error": fields}, error.status)
