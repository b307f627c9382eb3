"""`/tokenize` and `/detokenize`. Both work on a thread, since their input may be long."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from headrace.core.errors import RequestError
from headrace.engine.api.client import Client
from headrace.server.bodies import check_prompt_count, read_object
from headrace.server.conversation import Effort, prompt_ids
from headrace.server.exchange import started_client
from headrace.server.replies import json_response
from headrace.server.schemas import takes
from headrace.text.conversation import Conversation
from headrace.text.params import convert, outside_vocabulary

router = APIRouter()

MAX_CHARS = 2**22  # a tokenizer needs hundreds of bytes for each


class TokenizeBody(Struct, frozen=True, kw_only=True):
    """Either `prompt`, or `messages` and the fields after it, which are those of a chat."""

    prompt: str | list[str] | None = None
    add_special_tokens: bool = True
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        return Conversation(
            messages=self.messages or [],
            tools=self.tools or [],
            tool_choice=self.tool_choice,
            effort=self.reasoning_effort,
            variables=self.chat_template_kwargs or {},
            continue_final_message=self.continue_final_message,
        )


class DetokenizeBody(Struct, frozen=True, kw_only=True):
    tokens: list[int | list[int]]
    skip_special_tokens: bool = True


@router.post("/tokenize", openapi_extra=takes(TokenizeBody))
@router.post("/v1/tokenize", openapi_extra=takes(TokenizeBody))
async def tokenize(request: Request) -> Response:
    """The token ids of a text, of each of several, or of a chat."""
    body = convert(await read_object(request), TokenizeBody)
    client = started_client(request)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("give either prompt or messages", field="prompt")
    if body.prompt is None:
        ids = [await prompt_ids(client, body.conversation())]
    else:
        texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        ids = await asyncio.to_thread(_encode, client, texts, body.add_special_tokens)
    batched = isinstance(body.prompt, list)
    tokens, count = (ids, [*map(len, ids)]) if batched else (ids[0], len(ids[0]))
    reply = {"tokens": tokens, "count": count, "max_model_len": client.intake.max_tokens}
    return json_response(reply)


@router.post("/detokenize", openapi_extra=takes(DetokenizeBody))
@router.post("/v1/detokenize", openapi_extra=takes(DetokenizeBody))
async def detokenize(request: Request) -> Response:
    """The text of a list of token ids, or of each of several."""
    body = convert(await read_object(request), DetokenizeBody)
    return json_response(await asyncio.to_thread(_detokenize, started_client(request), body))


def _encode(client: Client, texts: list[str], special: bool) -> list[list[int]]:
    client.tokenizer.require("prompt")
    check_prompt_count(len(texts), "prompt")
    if sum(map(len, texts)) > MAX_CHARS:
        raise RequestError(f"prompt may have at most {MAX_CHARS} characters", field="prompt")
    return [client.tokenizer.encode(text, add_special_tokens=special) for text in texts]


def _detokenize(client: Client, body: DetokenizeBody) -> dict[str, Any]:
    client.tokenizer.require("tokens")
    lists = [each for each in body.tokens if isinstance(each, list)]
    ids = [each for each in body.tokens if isinstance(each, int)]
    if lists and ids:
        raise RequestError("tokens mixes ids and lists of ids", field="tokens")
    check_prompt_count(len(lists), "tokens")
    texts, vocab_size = [], client.ready.vocab_size
    for tokens in lists or [ids]:
        if (stray := next((t for t in tokens if not 0 <= t < vocab_size), None)) is not None:
            raise outside_vocabulary(stray, vocab_size, "tokens")
        texts.append(client.tokenizer.decode(tokens, skip_special_tokens=body.skip_special_tokens))
    return {"text": texts if lists else texts[0]}
