"""The JSON replies of the routes that run a model or its tokenizer, for `/openapi.json` only.

A dict is an object, a list of one item is an array, and anything else is a type.
"""

from typing import Any, Literal

_Object = dict[str, Any]

_ERROR = {"message": str, "type": str, "param": str | None, "code": int | str}
REFUSAL = {"object": Literal["error"], **_ERROR, "error": _ERROR}
ANTHROPIC_REFUSAL = {"type": Literal["error"], "error": {"type": str, "message": str}}

_COUNTS = {"prompt_tokens": int, "completion_tokens": int, "total_tokens": int}
_META = {
    "id": str,
    "finish_reason": {"type": Literal["stop", "length", "abort"], "matched": str | int | None},
    "prompt_tokens": int,
    "cached_tokens": int,
    "weight_version": str,
    "e2e_latency": float,
}
_LOGPROBS = list[tuple[float | None, int, str | None]]
_GENERATED = {
    "text": str,
    "output_ids": [int],
    "meta_info": _META
    | {"completion_tokens": int, "reasoning_tokens": int, "num_retractions": int}
    | {"input_token_logprobs": _LOGPROBS, "output_token_logprobs": _LOGPROBS},
}
_ENCODED = {"embedding": [float], "meta_info": _META}


def _completion(**choice: Any) -> _Object:
    reason = Literal["stop", "length", "tool_calls", "abort"]
    ending = {"finish_reason": reason, "matched_stop": str | int | None}
    return {
        "id": str,
        "object": str,
        "created": int,
        "model": str,
        "choices": [{"index": int, **choice, "logprobs": _Object | None, **ending}],
        "usage": _COUNTS
        | {"reasoning_tokens": int, "prompt_tokens_details": {"cached_tokens": int}},
        "metadata": {"weight_version": str},
    }


def _listing(**item: Any) -> _Object:
    return {"object": str, "model": str, "data": [{"index": int, **item}], "usage": _COUNTS}


_CHAT = _completion(
    message={
        "role": Literal["assistant"],
        "content": str,
        "reasoning_content": str | None,
        "tool_calls": list[_Object] | None,
    }
)
_CALL = {"id": str, "name": str}
_RESPONSE = {
    "id": str,
    "object": Literal["response"],
    "created_at": int,
    "model": str,
    "status": Literal["in_progress", "completed", "incomplete", "cancelled", "failed"],
    "output": [
        {"type": Literal["reasoning", "message", "function_call"], "status": str}
        | {"content": [{"type": str, "text": str}], **_CALL, "call_id": str, "arguments": str}
    ],
    **dict.fromkeys(("usage", "error", "incomplete_details"), _Object | None),
}
_MESSAGE = {
    "id": str,
    "type": Literal["message"],
    "role": Literal["assistant"],
    "model": str,
    "content": [
        {"type": Literal["thinking", "text", "tool_use"], "thinking": str, "text": str}
        | {**_CALL, "input": _Object}
    ],
    "stop_reason": Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"],
    "stop_sequence": str | None,
    "usage": {"input_tokens": int, "cache_read_input_tokens": int, "output_tokens": int},
}
_TOKENS = {"tokens": list[int | list[int]], "count": int | list[int], "max_model_len": int}
_TEXT = {"text": str | list[str]}
_CARD = {"id": str, "created": int, "root": str, "parent": str | None, "max_model_len": int}

# By path. A tuple gives alternatives: here one reply, or one for each prompt of a batch.
REPLIES: dict[str, Any] = {
    "/generate": (_GENERATED, [_GENERATED]),
    **dict.fromkeys(("/encode", "/classify"), (_ENCODED, [_ENCODED])),
    **dict.fromkeys(("/v1/chat/completions", "/invocations"), _CHAT),
    "/v1/completions": _completion(text=str),
    "/v1/responses": _RESPONSE,
    "/v1/messages": _MESSAGE,
    "/v1/messages/count_tokens": {"input_tokens": int},
    "/v1/embeddings": _listing(embedding=list[float] | str),
    "/v1/classify": _listing(label=str, probs=[float], num_classes=int),
    "/v1/rerank": [{"index": int, "score": float, "document": str, "meta_info": _META}],
    "/v1/score": {"object": str, "model": str, "scores": [[float]], "usage": _COUNTS},
    **dict.fromkeys(("/tokenize", "/v1/tokenize"), _TOKENS),
    **dict.fromkeys(("/detokenize", "/v1/detokenize"), _TEXT),
    "/v1/models": {"object": str, "data": [_CARD]},
    "/v1/models/{name}": _CARD,
}
