"""Routes for running a server: probes, descriptions, load, flushing, aborting and profiling."""

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from msgspec import Struct

from headrace.core.errors import RequestError
from headrace.engine.api.client import STUCK_AFTER_S, FlushOptions
from headrace.engine.reports import status
from headrace.engine.reports.profiling import ProfileOptions
from headrace.server.bodies import read_object
from headrace.server.exchange import client_of, started_client
from headrace.server.replies import json_response
from headrace.server.schemas import asks, takes
from headrace.text.params import convert

router = APIRouter()


class AbortBody(Struct):
    rid: str | None = None
    abort_all: bool | None = None


@router.get("/health", response_class=Response)
@router.get("/ping", response_class=Response)
async def health(request: Request) -> Response:
    """200 while the engine answers; 503 when it is starting, stuck or draining."""
    return Response(status_code=200 if client_of(request).healthy else 503)


@router.get("/ready", response_class=Response)
async def ready(request: Request) -> Response:
    """As /health, but also 503 while the engine is paused, or lacks its weights or memory."""
    client = client_of(request)
    return Response(status_code=200 if client.healthy and client.weights.serving else 503)


@router.get("/health_generate", response_class=Response)
async def health_generate(request: Request) -> Response:
    """As /health, but an idle engine must also generate a token."""
    client = client_of(request)
    if client.healthy and client.weights.serving and not client.busy:
        try:
            await asyncio.wait_for(client.probe(), STUCK_AFTER_S)
        except (TimeoutError, RequestError):
            return Response(status_code=503)
    return await health(request)


@router.get("/model_info")
@router.get("/get_model_info")
async def model_info(request: Request) -> Response:
    """The model's names, architecture and abilities."""
    client = started_client(request)
    return json_response(
        status.model_info(client.current_args, client.tokenizer.config, client.ready)
    )


@router.get("/server_info")
@router.get("/get_server_info")
async def server_info(request: Request) -> Response:
    """Every resolved flag but the keys, with the engine's sizes and load."""
    client = started_client(request)
    return json_response(status.server_info(client.current_args, client.ready, client.load))


@router.get("/get_weight_version")
async def weight_version(request: Request) -> Response:
    """The label of the weights that are being served."""
    return json_response({"weight_version": client_of(request).weights.version})


@router.get("/v1/loads")
async def loads(request: Request) -> Response:
    """Running and waiting requests, and the use of the KV pool. `?include=` changes nothing."""
    client = started_client(request)
    load = client.load
    figures = {
        "dp_rank": 0,
        "num_running_reqs": load.running,
        "num_waiting_reqs": load.waiting,
        "num_used_tokens": load.used_tokens,
        "max_total_num_tokens": load.pool_tokens,
        "max_running_requests": client.ready.rows,
        "token_usage": status.token_usage(load),
    }
    return json_response({"loads": [figures]})


@router.get("/get_load")
async def get_load(request: Request) -> Response:
    """The older form of /v1/loads, in which `num_reqs` counts waiting requests too."""
    load = started_client(request).load
    figures = {
        "dp_rank": 0,
        "num_reqs": load.running + load.waiting,
        "num_waiting_reqs": load.waiting,
        "num_tokens": load.used_tokens,
    }
    return json_response([figures])


@router.get("/flush_cache", response_class=PlainTextResponse, openapi_extra=asks(FlushOptions))
@router.post("/flush_cache", response_class=PlainTextResponse, openapi_extra=asks(FlushOptions))
async def flush_cache(request: Request) -> Response:
    """Forget every cached prefix, waiting up to `?timeout=` seconds for requests to end."""
    client = started_client(request)
    if not await client.flush_cache(dict(request.query_params)):
        return PlainTextResponse("Not flushed: requests are running or waiting.\n", 400)
    return PlainTextResponse("Cache flushed.\n")


@router.post("/abort_request", response_class=Response, openapi_extra=takes(AbortBody))
async def abort_request(request: Request) -> Response:
    """End the request named `rid`, or all. Each answers with what it has so far."""
    body = convert(await read_object(request), AbortBody)
    if not (body.abort_all or body.rid):
        raise RequestError("give rid or abort_all", field="rid")
    await client_of(request).peers.ask_all("abort", rid=None if body.abort_all else body.rid)
    return Response()


@router.get("/start_profile", response_class=PlainTextResponse)
@router.post(
    "/start_profile", response_class=PlainTextResponse, openapi_extra=takes(ProfileOptions)
)
async def start_profile(request: Request) -> Response:
    """Record the engine process with torch's profiler."""
    client = started_client(request)
    await client.start_profile(**await read_object(request, optional=True))
    return PlainTextResponse("Profiling started.\n")


@router.get("/stop_profile", response_class=PlainTextResponse)
@router.post("/stop_profile", response_class=PlainTextResponse)
async def stop_profile(request: Request) -> Response:
    """Write the profile as a Chrome trace, and say where."""
    client = started_client(request)
    return PlainTextResponse(f"Profile written to {await client.stop_profile()}\n")
