"""Loading and unloading LoRA adapters while serving."""

from fastapi import APIRouter, Request, Response
from msgspec import structs

from headrace.core.adapters import AdapterSource
from headrace.engine.api.adapter_names import AdapterUpdate, UnloadBody
from headrace.server.bodies import read_object
from headrace.server.exchange import started_client
from headrace.server.replies import json_response
from headrace.server.schemas import takes

router = APIRouter()


@router.post("/load_lora_adapter", openapi_extra=takes(AdapterSource))
async def load_lora_adapter(request: Request) -> Response:
    """Load a PEFT adapter from a folder or the Hub, under a name that requests can then give."""
    return _reply(await started_client(request).adapters.load(await read_object(request)))


@router.post("/unload_lora_adapter", openapi_extra=takes(UnloadBody))
async def unload_lora_adapter(request: Request) -> Response:
    """Refuse new requests for an adapter, wait for its open ones, and free its memory."""
    return _reply(await started_client(request).adapters.unload(await read_object(request)))


def _reply(update: AdapterUpdate) -> Response:
    return json_response(structs.asdict(update), 200 if update.success else 400)
