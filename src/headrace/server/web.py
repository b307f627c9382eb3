"""uvicorn as a server and a router both use it: on a socket that is open already."""

import asyncio
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from types import FrameType

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from headrace.core.options import ServerArgs
from headrace.server.acceptor import Acceptor

_FLUSH_S = 5  # for the last replies to leave
_KEEP_ALIVE_S = 75  # longer than clients and proxies keep a connection, so that they close it


class Web(uvicorn.Server):
    def __init__(self, app: ASGIApp, args: ServerArgs, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            proxy_headers=False,
            lifespan="off",
            log_level="warning",
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_FLUSH_S,
            ssl_keyfile=args.ssl_keyfile,
            ssl_certfile=args.ssl_certfile,
        )
        config.load()
        super().__init__(config)
        self._listener = listener
        self._drain_s = args.drain_timeout
        self.ending = asyncio.Event()
        self.end_by_s: float | None = None  # when running requests are cut, once it is ending

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A first SIGTERM lets running requests finish. Anything else ends them now."""
        patient = sig == signal.SIGTERM and self.end_by_s is None
        self.end(self._drain_s if patient else 0.0)

    def end(self, within_s: float) -> None:
        self.end_by_s = time.monotonic() + within_s
        self._loop.call_soon_threadsafe(self.ending.set)

    @property
    def may_wait(self) -> bool:
        """Whether running requests still have time to end."""
        return self.end_by_s is None or time.monotonic() < self.end_by_s

    @asynccontextmanager
    async def serving(
        self, cut: Callable[[], None], per_turn: int = 256
    ) -> AsyncIterator[asyncio.Task[None]]:
        """`cut` fails the requests that are still open afterwards, so that they get an answer."""
        self._loop = asyncio.get_running_loop()
        http = asyncio.create_task(self.serve(sockets=[]))
        acceptor = Acceptor(self._listener, self._protocol, self.config.ssl, per_turn)
        try:
            yield http
        finally:
            acceptor.close()
            cut()
            self.should_exit = True
            await http

    def _protocol(self) -> asyncio.Protocol:
        return HttpToolsProtocol(self.config, self.server_state, app_state={})
