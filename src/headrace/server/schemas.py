"""What `/openapi.json` says: bodies, from the structs that check them, refusals and keys."""

import itertools
from collections.abc import Collection
from typing import Any

import msgspec

from headrace.server.reply_shapes import ANTHROPIC_REFUSAL, REFUSAL, REPLIES

# These also displace FastAPI's 422, which no route sends.
REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request or its key is refused; `error` says why"},
    "503": {"description": "The server is starting, full or draining"},
}
KEYS = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}


def takes(*bodies: type, without: Collection[str] = ()) -> dict[str, Any]:
    """The `openapi_extra` of a route whose body has the fields of these structs, but for some.

    Where two have a field of the same name, the first describes it.
    """
    schemas, named = msgspec.json.schema_components(bodies, ref_template="{name}")

    def inlined(part: Any) -> Any:
        if isinstance(part, list):
            return [inlined(each) for each in part]
        if not isinstance(part, dict):
            return part
        return {key: inlined(each) for key, each in named.get(part.get("$ref", ""), part).items()}

    schema, *others = map(inlined, schemas)
    for other in others:
        for name, described in other["properties"].items():
            schema["properties"].setdefault(name, described)
    for name in without:
        schema["properties"].pop(name, None)
    extra: dict[str, Any] = {
        "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}
    }
    if "stream" in schema["properties"]:
        extra["responses"] = {"200": {"content": {"text/event-stream": {}}}}
    return extra


def describe_replies(paths: dict[str, Any]) -> None:
    """Add the schemas of replies and refusals to the `paths` of an OpenAPI document."""
    for path, methods in paths.items():
        refusal = ANTHROPIC_REFUSAL if path.startswith("/v1/messages") else REFUSAL
        shapes = {"200": REPLIES.get(path), "4XX": (refusal, {"error": str})}  # the latter for keys
        for operation, (status, shape) in itertools.product(methods.values(), shapes.items()):
            if shape is not None:
                content = operation["responses"][status].setdefault("content", {})
                content["application/json"] = {"schema": _schema_of(shape)}


def _schema_of(shape: Any) -> dict[str, Any]:
    if isinstance(shape, dict):
        return {"type": "object", "properties": {k: _schema_of(v) for k, v in shape.items()}}
    if isinstance(shape, list):
        return {"type": "array", "items": _schema_of(shape[0])}
    if isinstance(shape, tuple):
        return {"anyOf": [*map(_schema_of, shape)]}
    return msgspec.json.schema(shape)


def asks(query: type) -> dict[str, Any]:
    """The `openapi_extra` of a route whose query has the fields of this struct."""
    _, named = msgspec.json.schema_components([query])
    fields = named[query.__name__]["properties"]
    return {"parameters": [{"name": n, "in": "query", "schema": s} for n, s in fields.items()]}
