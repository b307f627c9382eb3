"""`/v1/responses`, and the routes of stored and background responses."""

import asyncio
from contextlib import suppress
from functools import partial

from fastapi import APIRouter, Request, Response

from headrace.core.errors import RequestError
from headrace.engine.api.generation import Generation
from headrace.engine.api.native import refuse_unsupported
from headrace.engine.reports.status import model_name
from headrace.server.blocks import BlockResponse
from headrace.server.conversation import conversation_job
from headrace.server.exchange import client_of, generate
from headrace.server.openai.common import read_fields
from headrace.server.openai.response_reply import ResponseWriter
from headrace.server.openai.response_request import Item, ResponsesBody
from headrace.server.openai.response_store import ResponseStore
from headrace.server.replies import json_response
from headrace.server.schemas import takes
from headrace.text.params import convert

router = APIRouter()
stored_router = APIRouter(prefix="/v1/responses/{response_id}")

MAX_BACKGROUND = 1024  # no connection bounds these


class _Background:
    """A response that runs on with nobody connected."""

    def __init__(self, generation: Generation, writer: ResponseWriter) -> None:
        self._generation = generation
        self._writer = writer
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        with self._generation, suppress(RequestError):  # the stored response tells of a failure
            await self._writer.follow(self._generation)

    def snapshot(self) -> Response:
        return json_response(self._writer.body(self._generation.sequences[0]))

    async def cancel(self) -> None:
        self._generation.abort()
        await asyncio.shield(self.task)


class _Responses:
    """What a server remembers."""

    def __init__(self) -> None:
        self.store = ResponseStore()
        self.running: dict[str, _Background] = {}

    @staticmethod
    def of(request: Request, wanted_by: str) -> "_Responses":
        if client_of(request).args.api_processes > 1:
            problem = "needs the response store, which is off when --api-processes is above 1"
            raise RequestError(f"{wanted_by} {problem}", field=wanted_by)
        state = request.app.state
        if not hasattr(state, "responses"):
            state.responses = _Responses()
        return state.responses

    def history(self, response_id: str) -> list[Item]:
        field = "previous_response_id"
        if response_id in self.running:
            raise RequestError(f"{field} names a response that is still running", field=field)
        return self.store.get(response_id, field).items()

    def run(self, generation: Generation, writer: ResponseWriter) -> Response:
        self.running[writer.id] = background = _Background(generation, writer)
        background.task.add_done_callback(lambda _: self.running.pop(writer.id))
        return background.snapshot()


@router.post("/v1/responses", openapi_extra=takes(ResponsesBody))
async def create_response(request: Request) -> Response:
    """Continue a conversation that is given as items, or that an earlier response ends."""
    client = client_of(request)
    fields = await read_fields(request)
    refuse_unsupported(fields, ("conversation", "prompt", "top_logprobs"))
    body = convert(fields, ResponsesBody)
    items = body.items()
    if body.previous_response_id is not None:
        memory = _Responses.of(request, "previous_response_id")
        items = memory.history(body.previous_response_id) + items
    if body.background:
        _check_background(body, _Responses.of(request, "background"))
    keep = None
    if body.store is not False and client.args.api_processes == 1:
        keep = partial(_Responses.of(request, "store").store.put, items)
    writer = ResponseWriter(body, model_name(client.args), keep)
    job = conversation_job(
        client,
        body.conversation(items),
        body.params(),
        field="input",
        grammar_field="text",
        rid=writer.id,
        adapter=client.adapters.named_by(body.model, body.lora_path),
        priority=body.priority or 0,
        namespace=(body.cache_salt, body.extra_key),
    )
    generation = await generate(request, [job], streamed=bool(body.stream))
    if body.background:
        return _Responses.of(request, "background").run(generation, writer)
    return BlockResponse(generation, writer)


def _check_background(body: ResponsesBody, memory: _Responses) -> None:
    field = "background"
    if body.stream or body.store is False:
        raise RequestError(f"a {field} response must be stored, and not streamed", field=field)
    if len(memory.running) >= MAX_BACKGROUND:
        message = f"{MAX_BACKGROUND} {field} responses are already running"
        raise RequestError(message, field=field, status=429)


@stored_router.get("")
async def get_response(request: Request, response_id: str) -> Response:
    """A stored response, or the state of one that runs in the background."""
    memory = _Responses.of(request, "response_id")
    if request.query_params.get("stream") == "true":
        raise RequestError("a stored response cannot be streamed", field="stream")
    if background := memory.running.get(response_id):
        return background.snapshot()
    stored = memory.store.get(response_id, "response_id")
    return Response(stored.response, media_type="application/json")


@stored_router.post("/cancel")
async def cancel_response(request: Request, response_id: str) -> Response:
    """End a background response, which keeps its output so far. One that has ended is unchanged."""
    if background := _Responses.of(request, "response_id").running.get(response_id):
        await background.cancel()
    return await get_response(request, response_id)


@stored_router.delete("")
async def delete_response(request: Request, response_id: str) -> Response:
    """Forget a response, cancelling it if it still runs."""
    await cancel_response(request, response_id)
    _Responses.of(request, "response_id").store.forget(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})
