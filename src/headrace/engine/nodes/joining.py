"""The life of every node but the first: it starts its ranks, and ends them when node 0 is gone."""

import logging
import socket
import time
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from typing import Any

from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs, node_ranks
from headrace.engine.child import Child, how_it_ended
from headrace.engine.logs import show_logs
from headrace.engine.nodes import protocol
from headrace.engine.nodes.protocol import Farewell, Hello, Welcome
from headrace.engine.ranks import RANK_MODULE
from headrace.stores.line import GREETING_S, Line

log = logging.getLogger(__name__)

_RETRY_S = 0.5
# These describe a machine, or let it run foreign code. All other options are those of node 0.
_OWN_OPTIONS = (
    "model_path",
    "tokenizer_path",
    "speculative_draft_model_path",
    "download_dir",
    "trust_remote_code",
    "base_gpu_id",
    "node_rank",
    "log_level",
)


def serve_node(args: ServerArgs) -> int:
    """Run this node's ranks for as long as node 0 serves, and return the process's exit code."""
    show_logs(args.log_level)
    log.info("Joining node 0 at %s", args.dist_init_addr)
    ranks = range(args.node_rank * node_ranks(args), (args.node_rank + 1) * node_ranks(args))
    with ThreadPoolExecutor(len(ranks)) as listeners, ExitStack() as stack:
        started = {rank: _start_rank(args, rank, stack) for rank in ranks}
        log.info("Joined with ranks %s", ", ".join(map(str, ranks)))
        farewells = [listeners.submit(line.hear, Farewell) for _, line in started.values()]
        try:
            ended = wait(farewells, return_when=FIRST_EXCEPTION).done
        except SystemExit:
            # A service manager signals every node at once, and draining needs them all.
            wait(farewells, args.drain_timeout, FIRST_EXCEPTION)
            raise
        if not any(farewell.exception() for farewell in ended):
            return 0
        for rank, (child, _) in started.items():
            if child.exit_code.done() and child.exit_code.result():
                log.error("Rank %d %s", rank, how_it_ended(child.exit_code.result()))
        log.error("Node 0 has failed or is out of reach; its log may say why")
        return 1


def _start_rank(args: ServerArgs, rank: int, stack: ExitStack) -> tuple[Child, Line]:
    launch = protocol.launch_of(args)
    lifeline, brief = _call(args, Hello(launch, rank, is_lifeline=True))
    stack.callback(_hang_up, lifeline)
    pipe, _ = _call(args, Hello(launch, rank, is_lifeline=False))
    addresses = pipe.getsockname()[0], pipe.getpeername()[0]
    descriptor, line = pipe.detach(), Line(lifeline)
    protocol.keep_alive(lifeline)
    brief["options"] |= {name: getattr(args, name) for name in _OWN_OPTIONS}
    brief |= {"rank": rank, "pipe": descriptor, "addresses": addresses}
    child = Child(RANK_MODULE, brief, [descriptor])
    stack.callback(child.close)

    def report(exit_code: Future[int]) -> None:
        with suppress(OSError):
            line.tell(exit_code.result())

    child.exit_code.add_done_callback(report)
    return child, line


def _hang_up(connection: socket.socket) -> None:
    with connection, suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)  # wakes the thread that reads it


def _call(args: ServerArgs, hello: Hello) -> tuple[socket.socket, dict[str, Any]]:
    """Nodes start in any order, so node 0 may not listen yet, or even have its name."""
    deadline_s = time.monotonic() + protocol.join_timeout_s(args)
    failure = f"Cannot join node 0 at {args.dist_init_addr}"
    while True:
        with ExitStack() as attempt:
            try:
                address = protocol.resolve(args)[1][:2]
                connection = attempt.enter_context(socket.create_connection(address, GREETING_S))
            except OSError as error:
                if time.monotonic() > deadline_s:
                    raise LaunchError(f"{failure}: {error}") from None
                time.sleep(_RETRY_S)
                continue
            try:
                line = Line(connection)
                connection.settimeout(protocol.join_timeout_s(args))  # callers are heard in turn
                line.answer_greeting(args.cluster_secret, protocol.NODES)
                line.tell(hello)
                welcome = line.hear(Welcome)
            except OSError as error:
                raise LaunchError(f"{failure}: {error}") from None
            if welcome.refusal is not None:
                raise LaunchError(f"{failure}: {welcome.refusal}")
            attempt.pop_all()
            return connection, welcome.brief
