"""The engine process. It reads its options from its parent, builds the loop and runs it."""

import gc
import logging
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any

from headrace.core.errors import LaunchError
from headrace.core.messages import Failed
from headrace.core.options import ServerArgs
from headrace.engine.channels import ManyClients, OneClient
from headrace.engine.child import read_brief
from headrace.engine.logs import show_logs
from headrace.engine.nodes.on_ray import started_nodes
from headrace.engine.reports.profiling import Profiled

log = logging.getLogger("headrace.engine.process")  # `__name__` is "__main__" here


def run(build: Callable[[ServerArgs], Any]) -> int:
    """Serve the assembly that `build` makes until told to stop, and return an exit code."""
    brief = read_brief()
    args, pipes = ServerArgs(**brief["options"]), brief["pipes"]
    show_logs(args.log_level)
    channel = OneClient(pipes) if len(pipes) == 1 else ManyClients(pipes)
    try:
        with (
            started_nodes(args) as args,
            closing(build(args)) as assembly,
            closing(Profiled(channel)) as profiled,
        ):
            gc.collect()
            gc.freeze()  # a full collection would otherwise walk all of torch between two steps
            channel.send(assembly.ready)
            assembly.serve(profiled)
        return 0
    except LaunchError as error:
        channel.send(Failed(str(error)))
        return 1
    except Exception as error:
        log.exception("The engine failed")
        channel.send(Failed(f"the engine failed: {type(error).__name__}: {error}"))
        return 1
    finally:
        channel.close()


def _build(args: ServerArgs) -> Any:
    from headrace.engine.wiring import build

    return build(args)


if __name__ == "__main__":
    sys.exit(run(_build))
