"""Has a Ray cluster start the other nodes. From there on they are like any others."""

import logging
import os
import secrets
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs, node_ranks, without_secrets
from headrace.engine.nodes import protocol
from headrace.engine.nodes.joining import serve_node

log = logging.getLogger(__name__)

_VISIBLE = "CUDA_VISIBLE_DEVICES"


class _Node:
    """Ray runs this in a worker that sees only its node's GPUs."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._args = ServerArgs(**options)

    def describe(self) -> tuple[str, str]:
        return protocol.launch_of(self._args), os.environ.get(_VISIBLE, "")

    def serve(self) -> int:
        return serve_node(self._args)


@contextmanager
def started_nodes(args: ServerArgs) -> Iterator[ServerArgs]:
    """The options of node 0, which is this process. It must not have used a GPU yet."""
    if args.distributed_executor_backend != "ray":
        yield args
        return
    ray = _connect()
    with ExitStack() as stack:
        stack.callback(ray.shutdown)  # which ends the actors and frees what they reserved
        own_address = ray.util.get_node_ip_address()
        gpus = (
            node_ranks(args) if args.device != "cpu" and ray.cluster_resources().get("GPU") else 0
        )
        group = _reserve(ray, args, gpus, own_address)
        args = replace(
            args,
            distributed_executor_backend="mp",
            dist_init_addr=args.dist_init_addr or _free_endpoint(own_address),
            cluster_secret=args.cluster_secret or secrets.token_hex(32),
        )
        options = without_secrets(args) | {"cluster_secret": args.cluster_secret}
        actor, nodes = ray.remote(num_cpus=1, num_gpus=gpus)(_Node), []
        for index in range(args.nnodes):
            place = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, index)
            placed = actor.options(scheduling_strategy=place)
            nodes.append(placed.remote(options | {"node_rank": index}))
        try:
            launches, visible = zip(*ray.get([n.describe.remote() for n in nodes]), strict=True)
        except ray.exceptions.RayError as error:
            raise LaunchError(f"Ray could not start Headrace on a node: {error}") from None
        if others := set(launches) - {protocol.launch_of(args)}:
            raise LaunchError(f"A node of the Ray cluster has another version: {min(others)}")
        if gpus:
            os.environ[_VISIBLE] = visible[0]  # the first actor only holds them for this process
        for node in nodes[1:]:
            node.serve.remote()
        yield args


def _connect() -> Any:
    try:
        import ray
    except ImportError:
        raise LaunchError("The Ray backend needs `pip install 'headrace[ray]'`") from None
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address="auto", logging_level=logging.WARNING)
    except ConnectionError:
        raise LaunchError("Found no Ray cluster: use `ray start`, or set RAY_ADDRESS") from None
    signal.signal(signal.SIGTERM, handler)  # Ray's own would cut a drain short
    return ray


def _reserve(ray: Any, args: ServerArgs, gpus: int, own_address: str) -> Any:
    bundle: dict[str, float] = {"CPU": 1, "GPU": gpus} if gpus else {"CPU": 1}
    total = ray.cluster_resources()
    for kind, count in bundle.items():
        if (found := total.get(kind, 0)) < (needed := count * args.nnodes):
            raise LaunchError(f"This takes {needed} {kind}s, but the Ray cluster has {found:g}")
    here = bundle | {f"node:{own_address}": 0.001}
    group = ray.util.placement_group([here, *[bundle] * (args.nnodes - 1)], strategy="SPREAD")
    log.info("Waiting for Ray to place %d nodes", args.nnodes)
    if not group.wait(protocol.join_timeout_s(args)):
        raise LaunchError(f"Ray found no room for {args.nnodes} times {bundle}, once here")
    return group


def _free_endpoint(address: str) -> str:
    family, host = (
        (socket.AF_INET6, f"[{address}]") if ":" in address else (socket.AF_INET, address)
    )
    with socket.create_server((address, 0), family=family) as free:
        return f"{host}:{free.getsockname()[1]}"
