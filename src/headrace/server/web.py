"""uvicorn as a server and a router both use it: on a socket that is open already."""

import asyncio
import socket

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

    def accept(self, per_turn: int = 256) -> Acceptor:
        """Take connections until the result is closed, beside `serve(sockets=[])`."""
        return Acceptor(self._listener, self._protocol, self.config.ssl, per_turn)

    def _protocol(self) -> asyncio.Protocol:
        return HttpToolsProtocol(self.config, self.server_state, app_state={})
