"""The application: the routers, behind CORS and the keys."""

import contextlib
from collections.abc import Awaitable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace import __version__
from headrace.core.errors import RequestError
from headrace.engine.api.client import Client
from headrace.server import (
    adapters,
    generate,
    metrics,
    operations,
    pages,
    parsing,
    rerank,
    score,
    sessions,
    tokens,
    vectors,
    weights,
)
from headrace.server.access import Access, open_to_pages
from headrace.server.anthropic import messages
from headrace.server.anthropic.reply import anthropic_refusal
from headrace.server.bodies import header
from headrace.server.openai import chat, completions, models, responses, transcriptions
from headrace.server.replies import error_response
from headrace.server.schemas import KEYS, REFUSALS, describe_replies

# The endpoints of these take the `Request` alone and return a `Response`.
DIRECT_ROUTERS = (
    generate.router,
    chat.router,
    completions.router,
    responses.router,
    messages.router,
    parsing.router,
    operations.router,
    vectors.router,
    rerank.router,
)
ROUTERS = (
    *DIRECT_ROUTERS,
    adapters.router,
    metrics.router,
    pages.router,
    models.router,
    responses.stored_router,
    score.router,
    sessions.router,
    tokens.router,
    transcriptions.router,
    weights.router,
)


def create_routes(client: Client) -> FastAPI:
    # FastAPI's own documentation pages load scripts from a CDN.
    app = _App(
        title="Headrace", version=__version__, docs_url=None, redoc_url=None, responses=REFUSALS
    )
    app.state.client = client
    for router in ROUTERS:
        app.include_router(router)
    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)
    return app


def create_app(client: Client) -> ASGIApp:
    guarded = Access(_Direct(create_routes(client)), client.args)
    shared = open_to_pages(guarded)

    def serve(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """CORS wraps every chunk, and has nothing to say to a POST that no page sent."""
        plain = scope["method"] == "POST" and header(scope, b"origin") is None
        return (guarded if plain else shared)(scope, receive, send)

    return serve


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """`Access` checks the keys, so FastAPI does not know of them."""
        if self.openapi_schema is None:
            describe_replies(super().openapi()["paths"])
        return super().openapi() | {"components": KEYS, "security": [{"key": []}, {}]}


class _Direct:
    """Calls the busiest endpoints without FastAPI, which still describes them.

    Its routing and injection cost more than parsing a request, and its layers wrap every chunk.
    """

    def __init__(self, app: FastAPI) -> None:
        self._app = app
        self._endpoints = {
            (method, route.path): route.endpoint
            for router in DIRECT_ROUTERS
            for route in router.routes
            if isinstance(route, APIRoute)
            for method in route.methods or ()
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint = self._endpoints.get((scope["method"], scope["path"]))
        if endpoint is None:
            return await self._app(scope, receive, send)
        scope["app"] = self._app
        request = Request(scope, receive)
        try:
            response = await endpoint(request)
            await response(scope, receive, send)
        except Exception as error:
            with contextlib.suppress(RuntimeError):  # the reply had begun
                await (await _explain(request, error))(scope, receive, send)
            if not isinstance(error, RequestError):
                raise  # for uvicorn to log


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(error.detail, status=error.status_code)
    if not isinstance(error, RequestError):
        error = RequestError("the server failed; its log says why", status=500)
    is_anthropic = request.scope["path"].startswith("/v1/messages")
    return (anthropic_refusal if is_anthropic else error_response)(error)
