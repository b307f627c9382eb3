"""A client's request, and the little of its body that routing needs."""

import re
from codecs import BOM_UTF8
from typing import Any
from urllib.parse import parse_qsl

import msgspec
from msgspec import Raw, Struct
from starlette.types import Scope

from headrace.core.errors import RequestError
from headrace.router.upstream import HOP_HEADERS, Headers

# The router has judged a browser's request. A worker would take it for one from another site.
_DROPPED = HOP_HEADERS | {b"accept-encoding", b"origin", b"referer", b"sec-fetch-site"}
_NONE = Raw(b"")
# In a form, such as a transcription's.
_FORM_MODEL = re.compile(rb'; name="model"\r\n(?:[^\r\n]{1,256}\r\n){0,4}\r\n([^\r\n]{1,1024})\r\n')


class _Fields(Struct, gc=False):
    """Prompts stay undecoded. Whatever is wrong with a value is for the worker to say."""

    tools: Raw = _NONE
    system: Raw = _NONE
    instructions: Raw = _NONE
    messages: Raw = _NONE
    input: Raw = _NONE
    prompt: Raw = _NONE
    text: Raw = _NONE
    input_ids: Raw = _NONE
    cache_salt: Raw = _NONE
    extra_key: Raw = _NONE
    lora_path: Raw = _NONE
    model: Any = None
    session_id: Any = None
    session_params: Any = None
    previous_response_id: Any = None
    bootstrap_host: Any = None
    routed_dp_rank: Any = None
    data_parallel_rank: Any = None


_decode_fields = msgspec.json.Decoder(_Fields).decode
_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode


class Call:
    def __init__(self, scope: Scope, body: bytes) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.query: bytes = scope["query_string"]
        self.target: bytes = scope["raw_path"] + (self.query and b"?" + self.query)
        self.headers: Headers = [each for each in scope["headers"] if each[0] not in _DROPPED]
        self.body = body
        try:
            self.fields = _decode_fields(body.removeprefix(BOM_UTF8))
        except (ValueError, RecursionError, msgspec.DecodeError):
            form = _FORM_MODEL.search(body) if body.startswith(b"--") else None
            self.fields = _Fields(model=form and form[1].decode(errors="replace"))
        named = self.fields.model
        self.model = named if isinstance(named, str) else self.parameter("model")

    @classmethod
    def of(cls, path: str) -> "Call":
        """A GET of the router's own."""
        scope = {"method": "GET", "path": path, "raw_path": path.encode(), "query_string": b""}
        return cls(scope | {"headers": ()}, b"")

    def parameter(self, name: str) -> str | None:
        return dict(parse_qsl(self.query.decode("latin-1"))).get(name) if self.query else None

    def header(self, name: bytes) -> bytes | None:
        return next((value for each, value in self.headers if each == name), None)

    def prompt(self) -> bytes:
        """The prompt's JSON, roughly in the order in which the model reads it."""
        f = self.fields
        parts = f.tools, f.system, f.instructions, f.messages, f.input, f.prompt, f.text
        return b"".join((*parts, f.input_ids))  # type: ignore[arg-type]

    def namespace(self) -> bytes:
        """Prompts share a worker's cache only if this is equal too."""
        f = self.fields
        model = ascii(self.model).encode()  # it may name an adapter
        return b",".join((f.cache_salt, f.extra_key, f.lora_path, model))  # type: ignore[arg-type]

    def rewrite(self, **changes: Any) -> None:
        """Set fields of the body. The others keep their very bytes."""
        try:
            fields = _decode_object(self.body.removeprefix(BOM_UTF8))
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise RequestError(f"the body is not a JSON object: {error}") from None
        self.body = msgspec.json.encode(fields | changes)
