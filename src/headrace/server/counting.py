"""Counting HTTP requests and responses, for `/metrics`."""

from collections.abc import Awaitable, Iterable

from fastapi import APIRouter
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.engine.reports.metrics import HEADERS, Meter

_METHODS = frozenset({"DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT"})


class Counted:
    """Counts requests by route rather than by path, so that no client can add series."""

    def __init__(self, app: ASGIApp, meter: Meter, routers: Iterable[APIRouter]) -> None:
        self._app = app
        self._meter = meter
        routes = [each for r in routers for each in r.routes if isinstance(each, APIRoute)]
        self._paths = {route.path for route in routes}
        self._patterns = [route for route in routes if route.param_convertors]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint, method = scope["path"], scope["method"]
        if endpoint not in self._paths:
            matches = (each.path for each in self._patterns if each.path_regex.match(endpoint))
            endpoint = next(matches, "other")
        if method not in _METHODS:
            method = "other"
        self._meter.requests[endpoint, method] += 1
        HEADERS.set(scope["headers"])

        def noting(message: Message) -> Awaitable[None]:  # no coroutine: it runs for each chunk
            if "status" in message:
                self._meter.responses[endpoint, method, message["status"]] += 1
            return send(message)

        await self._app(scope, receive, noting)
