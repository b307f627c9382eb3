"""Opening the port, for a server or a router."""

import contextlib
import resource
import socket
import ssl
from dataclasses import replace

from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs

_BACKLOG = 4096


def open_port(args: ServerArgs, count: int = 1) -> tuple[list[socket.socket], ServerArgs]:
    """A socket for each of `count` processes, and the options with the port that they have."""
    _check_certificate(args)
    _allow_many_connections()
    listeners = _listen(args, count)
    return listeners, replace(args, port=listeners[0].getsockname()[1])


def _listen(args: ServerArgs, count: int) -> list[socket.socket]:
    """The kernel deals connections out among the sockets."""
    family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
    try:
        sole = socket.create_server((args.host, args.port), family=family, backlog=_BACKLOG)
        if count == 1:
            return [sole]
        with sole:  # shared sockets would have joined another server's without complaint
            address = sole.getsockname()
        return [
            socket.create_server(address, family=family, backlog=_BACKLOG, reuse_port=True)
            for _ in range(count)
        ]
    except OSError as error:
        raise LaunchError(
            f"cannot listen on {args.url()}: {error.strerror}; change --port or --host"
        ) from None


def _check_certificate(args: ServerArgs) -> None:
    if args.ssl_certfile is None:
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(args.ssl_certfile, args.ssl_keyfile)
    except OSError as error:
        raise LaunchError(f"cannot use --ssl-certfile and --ssl-keyfile: {error}") from None


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
