"""`/v1/rerank`, with a cross-encoder, an embedding model, or a Qwen3 that answers yes or no."""

from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from fastapi import APIRouter, Request, Response
from msgspec import Meta
from msgspec.structs import replace

from headrace.core.errors import RequestError
from headrace.engine.api.client import Client
from headrace.engine.api.generation import Sequence
from headrace.engine.api.labels import LabelCall
from headrace.engine.api.native import refuse_unsupported
from headrace.engine.api.vectors import (
    OTHER_INPUTS,
    PairCall,
    VectorBody,
    check_rids,
    meta_info,
    ranks_by_asking,
    refuse_adapter,
)
from headrace.server.bodies import check_prompt_count, read_object
from headrace.server.exchange import answer_whole, client_of
from headrace.server.schemas import takes
from headrace.text.intake import Job
from headrace.text.params import convert

router = APIRouter()

Scorer: TypeAlias = Callable[[list[Sequence]], tuple[list[Sequence], list[float]]]

# What Qwen3-Reranker was trained on, word for word.
_QUESTION = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {}\n<Query>: {}\n<Document>: "
)
_ANSWER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


class RerankBody(VectorBody, frozen=True, kw_only=True):
    query: str
    documents: Annotated[list[str], Meta(min_length=1)]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = True
    instruct: str | None = None
    model: str | None = None
    lora_path: str | None = None


@router.post("/v1/rerank", openapi_extra=takes(RerankBody))
@router.put("/v1/rerank", include_in_schema=False)
async def rerank(request: Request) -> Response:
    """The documents with their scores against the query, best first."""
    client = client_of(request)
    client.require_service()
    refuse_unsupported(fields := await read_object(request), OTHER_INPUTS)
    body = convert(fields, RerankBody)
    check_prompt_count(len(body.documents), "documents")
    jobs, scored = (_by_asking if ranks_by_asking(client) else _by_pooling)(client, body)

    def whole(sequences: list[Sequence]) -> list[dict[str, Any]]:
        sequences, scores = scored(sequences)
        return [
            {"score": scores[n], "index": n, "meta_info": meta_info(sequences[n])}
            | ({"document": body.documents[n]} if body.return_documents else {})
            for n in sorted(range(len(scores)), key=lambda n: -scores[n])[: body.top_n]
        ]

    return await answer_whole(request, jobs, whole)


def _by_pooling(client: Client, body: RerankBody) -> tuple[list[Job], Scorer]:
    call = PairCall(client, body, "documents", [[body.query, each] for each in body.documents])
    refuse_adapter(client, body.model, body.lora_path)
    if body.instruct:
        raise RequestError("this model takes no instruct; put it in the query", field="instruct")
    return call.jobs(), call.scored


def _by_asking(client: Client, body: RerankBody) -> tuple[list[Job], Scorer]:
    client.tokenizer.require("documents")
    labels = [client.tokenizer.encode(word, add_special_tokens=False)[0] for word in ("yes", "no")]
    fields = {
        "query": _QUESTION.format(body.instruct or _INSTRUCTION, body.query),
        "items": [document + _ANSWER for document in body.documents],
        "rid": body.rid if isinstance(body.rid, str) else None,
        "model": body.model,
        "lora_path": body.lora_path,
        "priority": body.priority,
        "cache_salt": body.cache_salt,
        "extra_key": body.extra_key,
    }
    call = LabelCall(client, fields | {"label_token_ids": labels, "apply_softmax": True})
    jobs = call.jobs()
    if isinstance(body.rid, list):
        check_rids(body.rid, len(jobs))
        jobs = [replace(job, rid=rid) for job, rid in zip(jobs, body.rid, strict=True)]
    return jobs, lambda sequences: (sequences, [yes for yes, _ in call.scores(sequences)])
