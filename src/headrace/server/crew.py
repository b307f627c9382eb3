"""The API processes beyond the first: how they are started, and what each of them runs."""

import itertools
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from headrace.core.options import ServerArgs
from headrace.engine.api.link import SpareLink
from headrace.engine.api.peers import Peers
from headrace.engine.child import Child, read_brief
from headrace.engine.logs import show_logs
from headrace.engine.pipe import pipe_ends

_MODULE = "headrace.server.crew"


def start_crew(
    args: ServerArgs,
    dp_rank: int | None,
    to_engine: Sequence[int],
    listeners: list[socket.socket],
    stack: ExitStack,
) -> tuple[Peers, list[Child]]:
    """Start a process for each listener, to be ended with `stack`. Returns this one's peers too."""
    ends: list[dict[int, int]] = [{} for _ in range(len(listeners) + 1)]
    for one, other in itertools.combinations(range(len(ends)), 2):
        ends[one][other], ends[other][one] = pipe_ends()
    crew = []
    for index, (engine, listener) in enumerate(zip(to_engine, listeners, strict=True), 1):
        port = listener.detach()
        brief = {
            "options": vars(args),  # with the keys, which so pass through no command line
            "index": index,
            "dp_rank": dp_rank,
            "peers": list(ends[index].items()),
            "engine": engine,
            "listener": port,
        }
        crew.append(Child(_MODULE, brief, [engine, port, *ends[index].values()]))
        stack.callback(crew[-1].close)
    return Peers(0, ends[0]), crew


def _follow() -> int:
    brief = read_brief()
    args = ServerArgs(**brief["options"])
    show_logs(args.log_level)

    from headrace.core.errors import LaunchError
    from headrace.engine.api.client import Client
    from headrace.server.lifetime import Follower
    from headrace.text.tokenizer import keep_torch_out

    if not args.trust_remote_code:
        keep_torch_out()
    peers = Peers(brief["index"], dict(brief["peers"]))
    try:
        client = Client(args, SpareLink(brief["engine"]), peers, brief["dp_rank"])
    except LaunchError:
        return 1  # the first process meets the same error, and reports it
    return Follower(client, socket.socket(fileno=brief["listener"])).run()


if __name__ == "__main__":
    sys.exit(_follow())
