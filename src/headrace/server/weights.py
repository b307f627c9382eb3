"""Routes for trainers: new weights, pauses, and lending the device's memory."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any, TypeAlias

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect

from headrace.core import updates
from headrace.core.errors import RequestError
from headrace.engine.api import weight_calls
from headrace.engine.api.trainer_methods import UPDATED
from headrace.server.bodies import read_object
from headrace.server.exchange import started_client
from headrace.server.replies import json_response
from headrace.server.schemas import takes
from headrace.text.params import convert

router = APIRouter()

Endpoint: TypeAlias = Callable[[Request], Awaitable[Any]]

_BYTES = "application/octet-stream"


def _weights(request: Request) -> weight_calls.WeightCalls:
    return started_client(request).weights


def _route(path: str, *bodies: type) -> Callable[[Endpoint], Endpoint]:
    return router.post(path, openapi_extra=takes(*bodies, without=["type"]) if bodies else None)


def _reported(endpoint: Endpoint) -> Endpoint:
    """Trainers read `success` and `message`, of a refusal too."""

    @wraps(endpoint)
    async def reporting(request: Request) -> Response:
        try:
            return json_response({"success": True} | await endpoint(request))
        except RequestError as error:
            return json_response({"success": False, "message": str(error)}, error.status)

    return reporting


@_route("/update_weights_from_disk", updates.FromDisk, weight_calls.UpdateOptions)
@_reported
async def update_from_disk(request: Request) -> Any:
    """Replace every weight with that of another checkpoint of the same configuration."""
    fields = await read_object(request)
    waiting = await _weights(request).update(convert(fields, updates.FromDisk), fields)
    return {"message": UPDATED, "num_paused_requests": waiting}


@_route("/update_weights_from_tensor", weight_calls.SerializedTensors, weight_calls.UpdateOptions)
@_reported
async def update_from_tensor(request: Request) -> Any:
    """Replace some weights. A body of application/octet-stream is a safetensors file."""
    weights = _weights(request)
    if request.headers.get("content-type") != _BYTES:
        await weights.update_from_bytes(await read_object(request))
        return {"message": UPDATED}
    with tempfile.NamedTemporaryFile(prefix="headrace-", suffix=".safetensors") as file:
        try:
            async for part in request.stream():
                await asyncio.to_thread(file.write, part)
            file.flush()
        except ClientDisconnect:
            raise RequestError("the body was cut short") from None
        except OSError as error:
            raise RequestError(f"there is no room for the body: {error}", status=503) from None
        await weights.update(updates.FromFile(file.name), dict(request.query_params))
    return {"message": UPDATED}


@_route("/init_weights_update_group", updates.JoinGroup)
@_reported
async def join_group(request: Request) -> Any:
    """Join a trainer's process group, with rank i of this server as `rank_offset + i`."""
    await _weights(request).tend(convert(await read_object(request), updates.JoinGroup))
    return {"message": "Joined the group."}


@_route("/destroy_weights_update_group", updates.LeaveGroup)
@_reported
async def leave_group(request: Request) -> Any:
    """Leave a trainer's process group."""
    fields = await read_object(request, optional=True)
    await _weights(request).tend(convert(fields, updates.LeaveGroup))
    return {"message": "Left the group."}


@_route("/update_weights_from_distributed", updates.FromGroup, weight_calls.UpdateOptions)
@_reported
async def update_from_group(request: Request) -> Any:
    """Replace some weights, each with one broadcast from the group's rank 0."""
    fields = await read_object(request)
    await _weights(request).update(convert(fields, updates.FromGroup), fields)
    return {"message": UPDATED}


@_route("/begin_weight_update")
@_reported
async def begin_update(request: Request) -> Any:
    """Let running requests end, and start no others until /end_weight_update."""
    await _weights(request).begin()
    return {"message": "Nothing is generated until the update ends."}


@_route("/end_weight_update")
@_reported
async def end_update(request: Request) -> Any:
    """Undo /begin_weight_update."""
    await _weights(request).end()
    return {"message": "The update has ended."}


@_route("/update_weight_version", weight_calls.NewVersion)
@_reported
async def update_version(request: Request) -> Any:
    """Change only the label that replies repeat."""
    version = await _weights(request).rename(await read_object(request))
    return {"message": "The version was changed.", "new_version": version}


@_route("/get_weights_by_name", weight_calls.NamedWeight)
async def get_weights(request: Request) -> Response:
    """The first rows of a tensor, as lists."""
    return json_response(await _weights(request).leading_rows(await read_object(request)))


@_route("/pause_generation", weight_calls.Pause)
async def pause(request: Request) -> Response:
    """Stop generating. Running requests are ended, requeued or kept, and new ones wait."""
    await _weights(request).pause(await read_object(request, optional=True))
    return json_response({"message": "Generation is paused.", "status": "ok"})


@_route("/continue_generation")
async def go_on(request: Request) -> Response:
    """Undo /pause_generation."""
    await _weights(request).go_on()
    return json_response({"message": "Generation continues.", "status": "ok"})


@_route("/release_memory_occupation", updates.ReleaseMemory)
async def release(request: Request) -> Response:
    """Give back the memory of the weights, the KV pool or both. The engine must be idle."""
    fields = await read_object(request, optional=True)
    await _weights(request).move_memory(convert(fields, updates.ReleaseMemory))
    return json_response(None)


@_route("/resume_memory_occupation", updates.ResumeMemory)
async def resume(request: Request) -> Response:
    """Take released memory again. Weights must then be updated, unless they were backed up."""
    fields = await read_object(request, optional=True)
    await _weights(request).move_memory(convert(fields, updates.ResumeMemory))
    return json_response(None)


@router.get("/weight_shapes")
async def weight_shapes(request: Request) -> Response:
    """Every tensor's shape, and a count of updates. `--load-format remote_instance` reads it."""
    return json_response(await _weights(request).tend(updates.ListWeights()))


@_route("/read_weight", updates.ReadRows)
async def read_weight(request: Request) -> Response:
    """Rows of a tensor as a safetensors file, in which they are named `rows`."""
    read = await _weights(request).tend(convert(await read_object(request), updates.ReadRows))
    return Response(read["rows"], media_type=_BYTES)
