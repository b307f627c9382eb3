"""Starting a server, in the order that fails soonest and is ready soonest."""

import contextlib
import time

from headrace.core.options import ServerArgs
from headrace.engine.api.link import ENGINE_MODULE, Link
from headrace.engine.logs import show_logs
from headrace.engine.nodes.joining import serve_node
from headrace.server.crew import start_crew
from headrace.server.listening import open_port

_EXIT_GRACE_S = 10.0


def serve(args: ServerArgs, engine_module: str = ENGINE_MODULE, dp_rank: int | None = None) -> int:
    """Serve until a signal or the engine's death, and return the process's exit code."""
    if args.node_rank > 0:
        return serve_node(args)
    began_s = time.monotonic()
    show_logs(args.log_level)
    listeners, args = open_port(args, args.api_processes)
    with contextlib.ExitStack() as stack:
        for listener in listeners:
            stack.enter_context(listener)
        link = Link(args, engine_module, args.api_processes)
        stack.callback(link.close)
        peers, crew = start_crew(args, dp_rank, link.spare, listeners[1:], stack)

        # These take seconds, which the engine process spends loading the model.
        from headrace.engine.api.client import Client
        from headrace.server.lifetime import Leader
        from headrace.text.tokenizer import keep_torch_out

        if not args.trust_remote_code:
            keep_torch_out()
        code = Leader(Client(args, link, peers, dp_rank), listeners[0], crew, began_s).run()
        for child in (link, *crew):
            child.close(_EXIT_GRACE_S)
        return code
