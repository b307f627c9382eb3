"""`/v1/score`."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from headrace.engine.api.generation import Sequence
from headrace.engine.api.labels import LabelCall, ScoreBody
from headrace.engine.reports.status import model_name
from headrace.server.bodies import check_prompt_count, read_object
from headrace.server.exchange import answer_whole, client_of
from headrace.server.schemas import takes

router = APIRouter()


@router.post("/v1/score", openapi_extra=takes(ScoreBody))
async def score(request: Request) -> Response:
    """The probability that each label comes next, after the query joined with each item."""
    client = client_of(request)
    call = LabelCall(client, await read_object(request))
    check_prompt_count(len(call.items), "items")

    def whole(sequences: list[Sequence]) -> dict[str, Any]:
        scores = call.scores(sequences)
        count = scores.prompt_tokens
        return {
            "object": "scoring",
            "created": int(time.time()),
            "model": call.body.model or model_name(client.args),
            "scores": scores.scores,
            "usage": {"prompt_tokens": count, "completion_tokens": 0, "total_tokens": count},
        }

    return await answer_whole(request, call.jobs(), whole)
