"""`/v1/models`."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from headrace.core.errors import RequestError
from headrace.engine.reports.status import model_name
from headrace.server.exchange import started_client
from headrace.server.replies import error_fields, json_response

router = APIRouter()

_CREATED = int(time.time())


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    """The model that is served, then its adapters."""
    return json_response({"object": "list", "data": _cards(request)})


@router.get("/v1/models/{name:path}")
async def get_model(request: Request, name: str) -> Response:
    """One model's card, or 404."""
    for card in _cards(request):
        if name == card["id"]:
            return json_response(card)
    error = RequestError(f"there is no model named {name!r}", field="model", status=404)
    return json_response({"error": error_fields(error) | {"code": "model_not_found"}}, 404)


def _cards(request: Request) -> list[dict[str, Any]]:
    client = started_client(request)
    name = model_name(client.args)
    base = {
        "id": name,
        "object": "model",
        "created": _CREATED,
        "owned_by": "headrace",
        "root": name,
        "parent": None,
        "max_model_len": client.intake.max_tokens,
    }
    adapters = client.adapters.by_name.items()
    own = ({"id": key, "root": each.source.lora_path, "parent": name} for key, each in adapters)
    return [base, *(base | fields for fields in own)]
