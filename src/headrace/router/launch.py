"""The router's life: listening, serving, and draining."""

import asyncio
import gc
import logging
import socket
from dataclasses import replace

import uvloop
from prometheus_client import start_http_server
from starlette.types import Receive, Scope, Send

from headrace.core.errors import LaunchError, RequestError
from headrace.engine.logs import show_logs
from headrace.router.app import PROBES, WORKER_ROUTES, Router, Workers
from headrace.router.options import RouterArgs
from headrace.server.access import Access, open_to_pages
from headrace.server.listening import open_port
from headrace.server.web import Web

log = logging.getLogger(__name__)


def route(args: RouterArgs) -> int:
    """Serve until a signal comes, and return the process's exit code."""
    show_logs(args.front.log_level)
    (listener,), front = open_port(args.front)
    with listener:
        router = Router(replace(args, front=front))
        if port := args.prometheus_port:
            try:
                start_http_server(port, args.prometheus_host or front.host, router.metrics.registry)
            except OSError as error:
                raise LaunchError(f"cannot use --prometheus-port: {error.strerror}") from None
        log.info("Routing at %s with the policy %s", front.url(), args.policy)
        gc.freeze()  # a full collection would otherwise pause every stream
        uvloop.run(Front(router, listener).live())
    return 0


class Front(Web):
    def __init__(self, workers: Workers, listener: socket.socket) -> None:
        args = workers.args.front
        guarded = Access(workers, args, WORKER_ROUTES)

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            await (workers if scope["path"] in PROBES else guarded)(scope, receive, send)

        super().__init__(open_to_pages(app), args, listener)
        self._workers = workers

    def end(self, within_s: float) -> None:
        self._workers.draining = True
        super().end(within_s)

    async def live(self) -> None:
        workers = self._workers
        try:
            workers.fleet.start()
        except RequestError as error:
            raise LaunchError(str(error)) from None
        async with self.serving(lambda: workers.fleet.close("the server is shutting down")):
            await self.ending.wait()
            while workers.relay.open_requests and self.may_wait:
                await asyncio.sleep(0.05)
