"""What nodes say to each other, and where.

Each rank has two connections to node 0. One becomes its pipe. The other is its lifeline, which the
node keeps: the rank's exit code goes up it, and `Farewell` comes down it after an orderly end.
"""

import ipaddress
import socket
from typing import Any

from msgspec import Struct

from headrace import __version__
from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs, first_node
from headrace.stores.line import Service

NODES = Service(b"HRND\x01\x00", "node 0", "node", "node 0")
_LEAST_JOIN_S = 600.0
# A machine that loses power closes nothing. With these, its silence is noticed in 20 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 5}


class Hello(Struct, frozen=True):
    launch: str  # what all nodes must have in common
    rank: int
    is_lifeline: bool


class Welcome(Struct, frozen=True):
    brief: dict[str, Any] = {}
    refusal: str | None = None


class Farewell(Struct, frozen=True):
    pass


def launch_of(args: ServerArgs) -> str:
    layout = f"--nnodes {args.nnodes} --tp-size {args.tp_size} --pp-size {args.pp_size}"
    return f"Headrace {__version__} with {layout}"


def join_timeout_s(args: ServerArgs) -> float:
    return max(args.watchdog_timeout, _LEAST_JOIN_S)


def resolve(args: ServerArgs) -> tuple[socket.AddressFamily, Any]:
    """Where node 0 listens."""
    family, *_, address = socket.getaddrinfo(*first_node(args), type=socket.SOCK_STREAM)[0]
    if not (args.cluster_secret or ipaddress.ip_address(address[0]).is_loopback):
        raise LaunchError("Off loopback, every node needs --cluster-secret")
    return family, address


def keep_alive(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
