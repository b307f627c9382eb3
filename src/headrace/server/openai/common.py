"""What chat and completions share: most of the request, the envelope and the usage."""

import secrets
import time
from abc import abstractmethod
from typing import Any, ClassVar, Literal

from fastapi import Request
from msgspec import Struct

from headrace.core.errors import RequestError
from headrace.engine.api.client import Client
from headrace.engine.api.generation import Delta, Sequence
from headrace.engine.api.native import UNSUPPORTED_IN_DIALECTS, Rid, refuse_unsupported
from headrace.engine.reports.status import model_name
from headrace.server.bodies import header, read_object
from headrace.server.exchange import Writer
from headrace.server.replies import event
from headrace.server.schemas import takes
from headrace.text.bootstrap import Bootstrap
from headrace.text.params import Priority, SamplingParams, Seed, TokenCount

# OpenAI's value for a token that cannot occur, since JSON has no infinity.
_IMPOSSIBLE = -9999.0
_RENAMED = "max_new_tokens", "min_new_tokens", "sampling_seed"  # OpenAI's names for them win


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SchemaFormat(Struct, frozen=True):
    schema: dict[str, Any]


class ResponseFormat(Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: SchemaFormat | None = None
    schema: dict[str, Any] | None = None


class Body(Bootstrap, frozen=True, kw_only=True):
    """Fields that `sampling_params` has under the same name are checked there instead."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: TokenCount | None = None
    seed: Seed | None = None
    response_format: ResponseFormat | None = None
    rid: Rid | None = None
    priority: Priority | None = None
    lora_path: str | None = None
    cache_salt: str | None = None
    extra_key: str | None = None
    return_token_ids: bool | None = None
    return_hidden_states: bool | None = None
    custom_logit_processor: str | None = None


def described(body: type[Body]) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    return takes(body, SamplingParams, without=_RENAMED)


async def read_fields(request: Request) -> dict[str, Any]:
    if b"json" not in (header(request.scope, b"content-type") or b"json").lower():
        raise RequestError("Content-Type must be application/json")
    fields = await read_object(request)
    refuse_unsupported(fields, UNSUPPORTED_IN_DIALECTS)
    return fields


def sampling_params(fields: dict[str, Any], body: Body) -> dict[str, Any]:
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    params = {name: fields.get(name) for name in SamplingParams.__struct_fields__}
    renamed = zip(_RENAMED, (limit, body.min_tokens, body.seed), strict=True)
    params = {name: value for name, value in (*params.items(), *renamed) if value is not None}
    constraint = _constraint(body.response_format, fields) if body.response_format else {}
    if clash := params.keys() & constraint.keys():
        field = "response_format"
        raise RequestError(f"give only one of {field} and {clash.pop()}", field=field)
    return params | constraint


def _constraint(wanted: ResponseFormat, fields: dict[str, Any]) -> dict[str, Any]:
    if wanted.type == "text":
        return {}
    if wanted.type == "json_object":
        return {"json_schema": {"type": "object"}}
    if wanted.type == "structural_tag":
        return {"structural_tag": fields["response_format"]}
    schema = wanted.json_schema.schema if wanted.json_schema else wanted.schema
    if schema is None:
        raise RequestError("response_format needs json_schema.schema", field="response_format")
    return {"json_schema": schema}


def finite(logprob: float) -> float:
    return max(_IMPOSSIBLE, logprob)


def usage(sequences: list[Sequence]) -> dict[str, Any]:
    prompts = [sequence for sequence in sequences if sequence.order.choice == 0]
    prompt_tokens = sum(sequence.prompt_tokens for sequence in prompts)
    completion_tokens = sum(sequence.completion_tokens for sequence in sequences)
    reasoning_tokens = sum(sequence.reasoning_tokens for sequence in sequences)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "reasoning_tokens": reasoning_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in prompts)},
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }


class Call(Writer):
    """One call's jobs and replies. A route adds the shape of a choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, client: Client, body: Body) -> None:
        self._adapter = client.adapters.named_by(body.model, body.lora_path)
        self.tokenizer = client.tokenizer
        self._body = body
        self._options = body.stream_options or StreamOptions()
        self._envelope = {
            "id": body.rid or self.id_prefix + secrets.token_hex(16),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": body.model or model_name(client.args),
        }

    def job_fields(self) -> dict[str, Any]:
        """What every job of this call has in common."""
        wanted = self._body.response_format
        return {
            "grammar_field": "response_format" if wanted and wanted.type != "text" else None,
            "rid": self._envelope["id"],
            "adapter": self._adapter,
            "priority": self._body.priority or 0,
            "namespace": (self._body.cache_salt, self._body.extra_key),
            "bootstrap": self._body if self._body.bootstrap_host else None,
            "hidden": "output" if self._body.return_hidden_states else None,
            "processor": self._body.custom_logit_processor,
        }

    @abstractmethod
    def whole_choice(self, sequence: Sequence, delta: Delta) -> dict[str, Any]: ...

    @abstractmethod
    def chunk_choices(self, sequence: Sequence, delta: Delta) -> list[dict[str, Any]]:
        """A choice for each chunk to send."""

    def ending(self, sequence: Sequence, delta: Delta) -> dict[str, Any]:
        matched = sequence.output.matched if delta.reason == "stop" else None
        reason = "tool_calls" if delta.reason == "stop" and sequence.called else delta.reason
        return {"finish_reason": reason, "matched_stop": matched}

    def token_ids(self, sequence: Sequence, delta: Delta) -> dict[str, Any]:
        if not self._body.return_token_ids:
            return {}
        prompt = {"prompt_token_ids": sequence.order.request.tokens.tolist()} if delta.first else {}
        return {"token_ids": delta.tokens} | prompt

    def hidden_state(self, sequence: Sequence, delta: Delta) -> dict[str, Any]:
        if not self._body.return_hidden_states or delta.reason is None:
            return {}
        return {"hidden_states": sequence.last_hidden_state()}

    def whole(self, sequences: list[Sequence]) -> dict[str, Any]:
        choices = [self.whole_choice(sequence, sequence.read()) for sequence in sequences]
        metadata = {"weight_version": sequences[0].weight_version}
        totals = {"usage": usage(sequences), "metadata": metadata}
        return self._envelope | {"choices": choices} | totals

    def events(self, sequence: Sequence) -> bytes:
        events = b""
        for choice in self.chunk_choices(sequence, sequence.read()):
            chunk = {**self._envelope, "choices": [choice]}
            if self._options.continuous_usage_stats:
                chunk["usage"] = usage(sequence.generation.sequences)
            events += event(chunk)
        return events

    def closing(self, sequences: list[Sequence]) -> bytes:
        if not self._options.include_usage:
            return b""
        return event(self._envelope | {"choices": [], "usage": usage(sequences)})
