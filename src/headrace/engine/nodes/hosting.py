"""Node 0's side: it admits the other nodes' ranks, and holds each as it would a child."""

import logging
import socket
import threading
import time
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from typing import Any

from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs, node_ranks
from headrace.engine.nodes import protocol
from headrace.engine.nodes.protocol import Farewell, Hello, Welcome
from headrace.stores.line import Line

log = logging.getLogger(__name__)

LOST = 256  # in place of an exit code, which no process has


class RemoteRank:
    """Like a `Child`. Its node ends it when the lifeline closes."""

    def __init__(self, pipe: socket.socket, lifeline: socket.socket) -> None:
        self.own_address: str = pipe.getsockname()[0]  # this machine's, as that node reached it
        self.descriptor = pipe.detach()
        self.exit_code: Future[int] = Future()
        self._socket, self._line = lifeline, Line(lifeline)
        lifeline.settimeout(None)
        threading.Thread(target=self._keep, name="headrace-keeper", daemon=True).start()

    def _keep(self) -> None:
        try:
            code = self._line.hear(int)
        except OSError:
            code = LOST
        self.exit_code.set_result(code)

    def kill(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self, grace_s: float = 0.0) -> None:
        if wait([self.exit_code], grace_s).done and self.exit_code.result() == 0:
            with suppress(OSError):
                self._line.tell(Farewell())
        self.kill()
        wait([self.exit_code])
        self._socket.close()


def admit_ranks(args: ServerArgs, brief: dict[str, Any]) -> dict[int, RemoteRank]:
    """Wait for every rank of the other nodes. Then nothing listens any more."""
    if args.nnodes == 1:
        return {}
    ranks = range(node_ranks(args), node_ranks(args) * args.nnodes)
    joined: dict[tuple[int, bool], socket.socket] = {}
    deadline_s = time.monotonic() + protocol.join_timeout_s(args)
    with _listen(args) as listener, ExitStack() as connections:
        log.info("Waiting for the other nodes at %s", args.dist_init_addr)
        while missing := [r for r in ranks if (r, True) not in joined or (r, False) not in joined]:
            listener.settimeout(max(deadline_s - time.monotonic(), 1e-3))
            try:
                connection, (caller, *_) = listener.accept()
            except TimeoutError:
                nodes = ", ".join(map(str, sorted({r // node_ranks(args) for r in missing})))
                raise LaunchError(f"These nodes did not join in time: {nodes}") from None
            try:
                hello = _welcome(args, Line(connection), brief, missing)
                protocol.keep_alive(connection)
                joined[hello.rank, hello.is_lifeline] = connections.enter_context(connection)
            except OSError as error:
                log.warning("Turned away a caller from %s: %s", caller, error)
                connection.close()
        connections.pop_all()
    return {rank: RemoteRank(joined[rank, False], joined[rank, True]) for rank in ranks}


def _listen(args: ServerArgs) -> socket.socket:
    try:
        family, address = protocol.resolve(args)
        return socket.create_server(address, family=family)
    except OSError as error:
        problem = f"Cannot listen on --dist-init-addr {args.dist_init_addr}: {error.strerror}"
        raise LaunchError(problem) from None


def _welcome(args: ServerArgs, line: Line, brief: dict[str, Any], missing: list[int]) -> Hello:
    line.greet(args.cluster_secret, protocol.NODES)
    hello = line.hear(Hello)
    if hello.launch != (launch := protocol.launch_of(args)):
        refusal = f"node 0 runs {launch!r}, not {hello.launch!r}"
    elif hello.rank not in missing:
        refusal = f"--node-rank {hello.rank // node_ranks(args)} is taken"
    else:
        line.tell(Welcome(brief))
        return hello
    line.tell(Welcome(refusal=refusal))
    raise OSError(refusal)
