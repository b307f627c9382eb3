"""`/v1/chat/completions`."""

from collections import defaultdict
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from headrace.core.errors import RequestError
from headrace.engine.api.client import Client
from headrace.engine.api.generation import Delta, Sequence
from headrace.server.conversation import Effort, conversation_job, function_call
from headrace.server.exchange import answer, client_of
from headrace.server.openai.common import (
    Body,
    Call,
    described,
    finite,
    read_fields,
    sampling_params,
)
from headrace.text.conversation import Conversation
from headrace.text.intake import Logprobs
from headrace.text.params import TokenCount, TopCount, convert
from headrace.text.parsers import Arguments, CallOpened, Content, Reasoning, join

router = APIRouter()


class CustomParams(Struct, frozen=True):
    thinking_budget: TokenCount | None = None


class ChatBody(Body, frozen=True, kw_only=True):
    messages: list[dict[str, Any]] | None = None
    input_ids: list[int] | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    max_thinking_tokens: TokenCount | None = None
    custom_params: CustomParams | None = None
    separate_reasoning: bool | None = None
    stream_reasoning: bool | None = None
    continue_final_message: bool | None = None


@router.post("/v1/chat/completions", openapi_extra=described(ChatBody))
@router.post("/invocations", openapi_extra=described(ChatBody))
async def chat_completions(request: Request) -> Response:
    """Continue a conversation."""
    client = client_of(request)
    fields = await read_fields(request)
    body = convert(fields, ChatBody)
    call = _ChatCall(client, body)
    own = call.job_fields()
    if body.logprobs:
        own["logprobs"] = Logprobs(top=body.top_logprobs or 0)
    if body.input_ids is not None:
        own |= {"prompt": body.input_ids, "field": "input_ids"}
    elif not body.messages:
        raise RequestError("messages is empty", field="messages")
    job = conversation_job(client, _conversation(body), sampling_params(fields, body), **own)
    return await answer(request, [job], call, streamed=bool(body.stream))


def _conversation(body: ChatBody) -> Conversation:
    budget_tokens = body.max_thinking_tokens
    if budget_tokens is None and body.custom_params:
        budget_tokens = body.custom_params.thinking_budget
    return Conversation(
        messages=body.messages or [],
        tools=body.tools or [],
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls is not False,
        effort=body.reasoning_effort,
        budget_tokens=budget_tokens,
        separate_reasoning=body.separate_reasoning is not False,
        variables=body.chat_template_kwargs or {},
        continue_final_message=bool(body.continue_final_message),
    )


class _ChatCall(Call):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, client: Client, body: ChatBody) -> None:
        super().__init__(client, body)
        self._holds_reasoning = body.stream_reasoning is False
        self._held: dict[int, list[str]] = defaultdict(list)  # reasoning, by choice

    def whole_choice(self, sequence: Sequence, delta: Delta) -> dict[str, Any]:
        reply = join(sequence.read_events(delta))
        calls = [function_call(call.id, call.name, call.arguments) for call in reply.calls]
        return {
            "index": sequence.index,
            "message": {
                "role": "assistant",
                "content": reply.content,
                "reasoning_content": reply.reasoning or None,
                "tool_calls": calls or None,
            },
            "logprobs": self._logprobs(sequence, delta),
            **self.ending(sequence, delta),
            **self.token_ids(sequence, delta),
            **self.hidden_state(sequence, delta),
        }

    def chunk_choices(self, sequence: Sequence, delta: Delta) -> list[dict[str, Any]]:
        plain = {"index": sequence.index, "delta": {}, "logprobs": None, "finish_reason": None}
        choices = [plain | {"delta": {"role": "assistant", "content": ""}}] if delta.first else []
        logprobs, ids = self._logprobs(sequence, delta), self.token_ids(sequence, delta)
        if sequence.parser is not None:
            news = self._parsed(sequence, delta)
        else:
            news = [{"content": delta.text}] if delta.text else []
        if news or (delta.tokens and (logprobs or ids)) or (delta.first and ids):
            first = news.pop(0) if news else {"content": ""}
            choices.append({**plain, "delta": first, "logprobs": logprobs, **ids})
            for new in news:
                choices.append(plain | {"delta": new})
        if delta.reason is not None:
            last = {"delta": self.hidden_state(sequence, delta)}
            choices.append(plain | last | self.ending(sequence, delta))
        return choices

    def _parsed(self, sequence: Sequence, delta: Delta) -> list[dict[str, Any]]:
        """A chunk's `delta` for each event, since many clients read only one field of it."""
        news: list[dict[str, Any]] = []
        held = self._held[sequence.index]
        for event in sequence.read_events(delta):
            match event:
                case Reasoning(text) if self._holds_reasoning:
                    held.append(text)
                case Reasoning(text):
                    news.append({"reasoning_content": text})
                case Content(text):
                    news.append({"content": text})
                case CallOpened(index, call_id, name):
                    call = function_call(call_id, name, "")
                    news.append({"tool_calls": [{"index": index, **call}]})
                case Arguments(index, text):
                    more = {"id": None, "function": {"name": None, "arguments": text}}
                    news.append({"tool_calls": [{"index": index, **more}]})
        if held and (news or delta.reason):
            news.insert(0, {"reasoning_content": "".join(held)})
            held.clear()
        return news

    def _logprobs(self, sequence: Sequence, delta: Delta) -> dict[str, Any] | None:
        if sequence.order.job.logprobs is None:
            return None
        content = [
            self._entry(position.logprob or 0.0, position.token)
            | {"top_logprobs": [self._entry(*pair) for pair in position.top or ()]}
            for position in sequence.read_positions(delta)
        ]
        return {"content": content}

    def _entry(self, logprob: float, token: int) -> dict[str, Any]:
        return {
            "token": self.tokenizer.token_text(token),
            "logprob": finite(logprob),
            "bytes": list(self.tokenizer.pieces[token]),
        }
