"""A reply in Anthropic's form: the message, its events and its errors."""

import uuid
from typing import Any

from fastapi import Response
from msgspec import Raw
from pydantic_core import from_json

from headrace.core.errors import RequestError
from headrace.engine.api.generation import Sequence
from headrace.server.blocks import Block, BlockWriter
from headrace.server.replies import error_fields, json_response

_ERROR_TYPES = {413: "request_too_large", 429: "rate_limit_error", 503: "overloaded_error"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def anthropic_refusal(error: RequestError) -> Response:
    return json_response({"type": "error", "error": _error(error)}, error.status)


def _error(error: RequestError) -> dict[str, Any]:
    usual = "invalid_request_error" if error.status < 500 else "api_error"
    return {
        "type": _ERROR_TYPES.get(error.status, usual),
        "message": error_fields(error)["message"],
    }


class MessageWriter(BlockWriter):
    def __init__(self, model: str, stop_sequences: list[str]) -> None:
        super().__init__()
        self.id = f"msg_{uuid.uuid4().hex}"
        self._model = model
        self._stop_sequences = stop_sequences

    def body(self, sequence: Sequence) -> dict[str, Any]:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [_content(block) for block in self.blocks],
            **self._stop(sequence),
            "usage": _usage(sequence),
        }

    def started(self, sequence: Sequence) -> None:
        self.emit("message_start", message=self.body(sequence))

    def opened(self, block: Block) -> None:
        self.emit("content_block_start", index=block.index, content_block=_content(block))

    def grew(self, block: Block, text: str) -> None:
        kind, field = _DELTAS[block.kind]
        self.emit("content_block_delta", index=block.index, delta={"type": kind, field: text})

    def closed(self, block: Block) -> None:
        self.emit("content_block_stop", index=block.index)

    def ended(self, sequence: Sequence) -> None:
        self.emit("message_delta", delta=self._stop(sequence), usage=_usage(sequence))
        self.emit("message_stop")

    def failed(self, sequence: Sequence, error: RequestError) -> None:
        self.emit("error", error=_error(error))

    def _stop(self, sequence: Sequence) -> dict[str, Any]:
        matched = sequence.output.matched_text
        if self.reason != "stop":  # an abort has no name here, and must not pass for a whole turn
            return {"stop_reason": self.reason and "max_tokens", "stop_sequence": None}
        if sequence.called:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if matched in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        return {"stop_reason": "end_turn", "stop_sequence": None}


def _content(block: Block) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = Raw(block.text) if block.complete else _so_far(block.text)
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _so_far(arguments: str) -> dict[str, Any]:
    """The finished members of a cut object, which is what a client makes of its stream."""
    try:
        members = from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
    return members if isinstance(members, dict) else {}


def _usage(sequence: Sequence) -> dict[str, Any]:
    return {
        "input_tokens": sequence.prompt_tokens - sequence.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": sequence.cached_tokens,
        "output_tokens": sequence.completion_tokens,
        "output_tokens_details": {"thinking_tokens": sequence.reasoning_tokens},
    }
