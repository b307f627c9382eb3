"""Reading a request, within the limits that a server and a router put on its body."""

import re
from codecs import BOM_UTF8
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.types import Receive, Scope

from headrace.core.errors import RequestError

MAX_BODY_BYTES = 32 * 2**20
MAX_NESTING = 128  # well inside the stack of all that later walks a body
MAX_PROMPTS = 4096

_CONTAINERS = frozenset({dict, list})
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


def header(scope: Scope, name: bytes) -> bytes | None:
    for key, value in scope["headers"]:
        if key == name:
            return value
    return None


async def read_body(scope: Scope, receive: Receive, most_bytes: int = MAX_BODY_BYTES) -> bytes:
    if int(header(scope, b"content-length") or 0) > most_bytes:
        raise _too_large(most_bytes)
    parts, size = [], 0
    while (message := await receive())["type"] == "http.request":
        parts.append(message.get("body", b""))
        if (size := size + len(parts[-1])) > most_bytes:
            raise _too_large(most_bytes)
        if not message.get("more_body"):
            return b"".join(parts)
    raise RequestError("the body was cut short")


async def read_object(request: Request, *, optional: bool = False) -> dict[str, Any]:
    data = await read_body(request.scope, request.receive)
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


def _too_large(most_bytes: int) -> RequestError:
    return RequestError(f"the body may have at most {most_bytes} bytes", status=413)


def check_prompt_count(count: int, field: str) -> None:
    if count > MAX_PROMPTS:
        raise RequestError(f"{field} has {count} prompts; the most is {MAX_PROMPTS}", field=field)
