"""A reply from `/v1/responses`: the response object, its items and its events."""

import itertools
import time
import uuid
from collections.abc import Callable
from typing import Any

from headrace.core.errors import RequestError
from headrace.engine.api.generation import Sequence
from headrace.server.blocks import Block, BlockWriter
from headrace.server.openai.response_request import Item, ResponsesBody
from headrace.server.replies import error_fields

_STATUSES = {None: "in_progress", "stop": "completed", "length": "incomplete", "abort": "cancelled"}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_GROWING = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseWriter(BlockWriter):
    def __init__(
        self, request: ResponsesBody, model: str, keep: Callable[[dict[str, Any]], None] | None
    ) -> None:
        """`keep` gets the final response before the client can, who may follow it up at once."""
        super().__init__()
        self._unique = uuid.uuid4().hex
        self.id = f"resp_{self._unique}"
        self._keep = keep
        self._numbers = itertools.count()
        self._error: dict[str, Any] | None = None
        self._fixed = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": request.model or model,
            "instructions": request.instructions,
            "previous_response_id": request.previous_response_id,
            "store": keep is not None,
            "background": bool(request.background),
            "max_output_tokens": request.max_output_tokens,
            "tools": [tool for tool in request.tools or () if tool.type == "function"],
            "tool_choice": request.tool_choice or "auto",
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "reasoning": request.reasoning,
            "text": request.text or {"format": {"type": "text"}},
            "truncation": "disabled",
            "metadata": request.metadata or {},
        }

    def body(self, sequence: Sequence) -> dict[str, Any]:
        status = "failed" if self._error else _STATUSES[self.reason]
        sampling = sequence.order.request.sampling
        return self._fixed | {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "status": status,
            "error": self._error,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": _usage(sequence) if self.reason else None,
        }

    def started(self, sequence: Sequence) -> None:
        response = self.body(sequence)
        self._emit("response.created", response=response)
        self._emit("response.in_progress", response=response)

    def opened(self, block: Block) -> None:
        item = self._item(block) | {"status": "in_progress"}
        item |= {} if block.kind == "call" else {"content": []}
        self._emit("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            self._emit("response.content_part.added", **self._place(block), part=_part(block))

    def grew(self, block: Block, text: str) -> None:
        self._emit_text(block, "delta", delta=text)

    def closed(self, block: Block) -> None:
        if block.kind == "call":
            self._emit_text(block, "done", name=block.name, arguments=block.text)
        else:
            self._emit_text(block, "done", text=block.text)
            self._emit("response.content_part.done", **self._place(block), part=_part(block))
        self._emit("response.output_item.done", output_index=block.index, item=self._item(block))

    def ended(self, sequence: Sequence) -> None:
        response = self.body(sequence)
        if self._keep is not None:
            self._keep(response)
        name = "incomplete" if response["status"] == "cancelled" else response["status"]
        self._emit(f"response.{name}", response=response)

    def failed(self, sequence: Sequence, error: RequestError) -> None:
        fields = error_fields(error)
        code = "invalid_prompt" if error.status < 500 else "server_error"
        self._error = {"code": code, "message": fields["message"]}
        self._emit("error", **self._error, param=error.field, error=fields)
        self.ended(sequence)

    def _emit(self, event: str, /, **fields: Any) -> None:
        self.emit(event, sequence_number=next(self._numbers), **fields)

    def _emit_text(self, block: Block, stage: str, **fields: Any) -> None:
        fields |= {"logprobs": []} if block.kind == "text" else {}
        self._emit(f"response.{_GROWING[block.kind]}.{stage}", **self._place(block), **fields)

    def _place(self, block: Block) -> dict[str, Any]:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._unique}{block.index:04x}"

    def _item(self, block: Block) -> Item:
        item = {
            "id": self._item_id(block),
            "status": "completed" if block.complete else "incomplete",
        }
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}
        call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
        return {"type": "function_call", **item, **call}


def _part(block: Block) -> Item:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage(sequence: Sequence) -> dict[str, Any]:
    return {
        "input_tokens": sequence.prompt_tokens,
        "input_tokens_details": {"cached_tokens": sequence.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": sequence.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": sequence.reasoning_tokens},
        "total_tokens": sequence.prompt_tokens + sequence.completion_tokens,
    }
