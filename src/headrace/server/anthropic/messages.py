"""`/v1/messages` and `/v1/messages/count_tokens`."""

from fastapi import APIRouter, Request, Response

from headrace.engine.api.native import UNSUPPORTED_IN_DIALECTS, refuse_unsupported
from headrace.engine.reports.status import model_name
from headrace.server.anthropic.reply import MessageWriter
from headrace.server.anthropic.request import CountBody, MessagesBody
from headrace.server.blocks import BlockResponse
from headrace.server.bodies import read_object
from headrace.server.conversation import conversation_job, prompt_ids
from headrace.server.exchange import client_of, generate, started_client
from headrace.server.replies import json_response
from headrace.server.schemas import takes
from headrace.text.params import convert

router = APIRouter()


@router.post("/v1/messages", openapi_extra=takes(MessagesBody))
async def messages(request: Request) -> Response:
    """Continue a conversation, in Anthropic's format."""
    client = client_of(request)
    refuse_unsupported(fields := await read_object(request), UNSUPPORTED_IN_DIALECTS)
    body = convert(fields, MessagesBody)
    writer = MessageWriter(body.model or model_name(client.args), body.stop_sequences or [])
    job = conversation_job(
        client,
        body.conversation(),
        body.params(),
        rid=writer.id,
        adapter=client.adapters.named_by(body.model, body.lora_path),
        priority=body.priority or 0,
        namespace=(body.cache_salt, body.extra_key),
    )
    generation = await generate(request, [job], streamed=bool(body.stream))
    return BlockResponse(generation, writer)


@router.post("/v1/messages/count_tokens", openapi_extra=takes(CountBody))
async def count_tokens(request: Request) -> Response:
    """Count the tokens of the prompt that these messages make, even if it is too long to run."""
    client = started_client(request)
    body = convert(await read_object(request), CountBody)
    return json_response({"input_tokens": len(await prompt_ids(client, body.conversation()))})
