"""The process of one replica of `--dp`: a whole server, which ends with the router in front."""

import logging
import os
import sys

import psutil

from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.engine.child import read_brief
from headrace.engine.logs import stderr_handler
from headrace.server.launch import serve


def _main() -> int:
    brief = read_brief()
    args, name = ServerArgs(**brief["options"]), f"replica {brief['rank']}"
    logging.basicConfig(handlers=[stderr_handler(f"{name}: ")])
    # Engines that each took every core would be many times slower.
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or sys.maxsize)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(cores // args.dp_size, 1)))
    try:
        return serve(args, brief["engine"], brief["rank"])
    except LaunchError as error:
        print(f"headrace: {name}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 0


if __name__ == "__main__":
    sys.exit(_main())
