"""The routes of embeddings and classifiers."""

import base64
import time
import uuid
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response

from headrace.core.errors import RequestError
from headrace.engine.api.generation import Sequence
from headrace.engine.api.native import refuse_unsupported
from headrace.engine.api.vectors import (
    UNSUPPORTED,
    EncodeBody,
    Prompts,
    VectorBody,
    VectorCall,
    refuse_adapter,
    sigmoid,
)
from headrace.engine.reports.status import model_name
from headrace.server.bodies import check_prompt_count, read_object
from headrace.server.exchange import answer_whole, client_of
from headrace.server.schemas import takes
from headrace.text.params import convert

router = APIRouter()


class InputBody(VectorBody, frozen=True, kw_only=True):
    input: Prompts
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None


@router.post("/encode", openapi_extra=takes(EncodeBody))
@router.post("/classify", openapi_extra=takes(EncodeBody))
@router.put("/encode", include_in_schema=False)
@router.put("/classify", include_in_schema=False)
async def encode(request: Request) -> Response:
    """The model's vector for each prompt: an embedding, or a classifier's logits."""
    call = VectorCall.native(client_of(request), await read_object(request))
    check_prompt_count(len(call.prompts), "the batch")
    return await answer_whole(request, call.jobs(), call.whole)


@router.post("/v1/embeddings", openapi_extra=takes(InputBody))
async def embeddings(request: Request) -> Response:
    """OpenAI's embeddings."""
    body, call = await _read(request)

    def whole(sequences: list[Sequence]) -> dict[str, Any]:
        vectors: Any = call.vectors(sequences)
        if body.encoding_format == "base64":
            vectors = [base64.b64encode(each.astype("<f4").data).decode() for each in vectors]
        else:
            vectors = vectors.tolist()
        data = [{"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(vectors)]
        return _listing(request, body, data, sequences)

    return await answer_whole(request, call.jobs(), whole)


@router.post("/v1/classify", openapi_extra=takes(InputBody, without=["encoding_format"]))
async def classify(request: Request) -> Response:
    """The likeliest label of each input, and the probabilities of all."""
    body, call = await _read(request)
    if not (labels := call.pooling.labels):
        raise RequestError("this model has no labels; use /v1/embeddings")

    def whole(sequences: list[Sequence]) -> dict[str, Any]:
        logits = call.vectors(sequences)
        if call.pooling.exclusive:
            chances = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        else:
            chances = sigmoid(logits)
        data = [
            {"index": n, "label": labels[best], "probs": probs, "num_classes": len(labels)}
            for n, (best, probs) in enumerate(zip(logits.argmax(1), chances.tolist(), strict=True))
        ]
        named = {"id": f"classify-{uuid.uuid4().hex}", "created": int(time.time())}
        return named | _listing(request, body, data, sequences)

    return await answer_whole(request, call.jobs(), whole)


async def _read(request: Request) -> tuple[InputBody, VectorCall]:
    fields = await read_object(request)
    refuse_unsupported(fields, UNSUPPORTED)
    body = convert(fields, InputBody)
    call = VectorCall(client_of(request), body, "input", body.input)
    refuse_adapter(client_of(request), body.model)
    check_prompt_count(len(call.prompts), "input")
    return body, call


def _listing(
    request: Request, body: InputBody, data: list[dict[str, Any]], sequences: list[Sequence]
) -> dict[str, Any]:
    count = sum(sequence.prompt_tokens for sequence in sequences)
    return {
        "object": "list",
        "model": body.model or model_name(client_of(request).args),
        "data": data,
        "usage": {"prompt_tokens": count, "completion_tokens": 0, "total_tokens": count},
    }
