"""`--dp`: whole servers as child processes, and a router in front that passes for one of them."""

import asyncio
import contextlib
import gc
import logging
import secrets
import socket
import sys
import time
from dataclasses import replace

import uvloop
from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.responses import Response

from headrace.core.errors import RequestError
from headrace.core.options import ServerArgs
from headrace.engine.api.link import ENGINE_MODULE
from headrace.engine.child import Child, how_it_ended
from headrace.engine.logs import show_logs
from headrace.router.app import Workers
from headrace.router.call import Call
from headrace.router.launch import Front
from headrace.router.options import Listed, RouterArgs
from headrace.router.worker import Worker
from headrace.server.listening import open_port
from headrace.server.replies import METRICS_TYPE, json_response

log = logging.getLogger(__name__)

_MODULE = "headrace.server.replica"
_EXIT_GRACE_S = 15.0
_FOREVER_S = 1e9


def serve_replicas(args: ServerArgs, engine_module: str = ENGINE_MODULE) -> int:
    """Serve until a signal or a replica's end, and return the process's exit code."""
    began_s, key = time.monotonic(), secrets.token_urlsafe()  # so that only the router gets in
    show_logs(args.log_level)
    (listener,), args = open_port(args)
    with listener, contextlib.ExitStack() as stack:
        children, urls = [], []
        for rank in range(args.dp_size):
            own = _replica_args(args, rank, stack.enter_context(_reserved_port()), key)
            brief = {"options": vars(own), "rank": rank, "engine": engine_module}
            children.append(Child(_MODULE, brief, []))
            stack.callback(children[-1].close)
            urls.append(own.url())
        routing = RouterArgs(
            args,
            tuple(map(Listed, urls)),
            worker_api_key=key,
            policy="cache_aware"
            if args.load_balance_method == "auto"
            else args.load_balance_method,
            request_timeout_secs=_FOREVER_S,
            health_check_timeout_secs=args.watchdog_timeout,
            health_failure_threshold=1,
        )
        gc.freeze()
        replicas = _Replicas(routing)
        code = uvloop.run(_live(Front(replicas, listener), replicas, children, began_s))
        for child in children:
            child.interrupt()
        deadline_s = time.monotonic() + (_EXIT_GRACE_S if replicas.started and not code else 0)
        for child in children:
            child.close(max(deadline_s - time.monotonic(), 0))
        return code


def _reserved_port() -> socket.socket:
    """Bound but not listening: the system gives it to nobody else, yet a replica may take it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def _replica_args(args: ServerArgs, rank: int, holder: socket.socket, key: str) -> ServerArgs:
    seed = args.random_seed  # with one seed, each replica would draw the same samples
    return replace(
        args,
        host="127.0.0.1",
        port=holder.getsockname()[1],
        api_key=key,
        admin_api_key=None,
        ssl_certfile=None,
        ssl_keyfile=None,
        base_gpu_id=args.base_gpu_id + rank * args.tp_size * args.pp_size * args.gpu_id_step,
        random_seed=None if seed is None else seed ^ rank,
    )


async def _live(front: Front, replicas: "_Replicas", children: list[Child], began_s: float) -> int:
    serving = asyncio.create_task(front.live())
    args = replicas.args.front
    while not (await asyncio.wait([serving], timeout=1.0 if replicas.started else 0.05))[0]:
        if replicas.draining:
            continue
        if not replicas.started and replicas.ready():
            replicas.started, took_s = True, time.monotonic() - began_s
            log.info("Serving %d replicas at %s after %.1f s", len(children), args.url(), took_s)
        for rank, (child, worker) in enumerate(zip(children, replicas.fleet.workers, strict=True)):
            if child.exit_code.done():
                loss = how_it_ended(child.exit_code.result())
            elif replicas.started and worker.frozen:
                loss = f"hung for {args.watchdog_timeout:g} s (--watchdog-timeout)"
            else:
                continue
            log.error("Exiting: replica %d %s", rank, loss)
            front.end(within_s=0)
            await serving
            return 1
    serving.result()
    return 0


class _Replicas(Workers):
    def __init__(self, args: RouterArgs) -> None:
        super().__init__(args)
        self.started = False
        self.endpoints |= dict.fromkeys(("/health", "/ping"), self.readiness)
        self.endpoints |= dict.fromkeys(("/ready", "/health_generate"), self._probe_all)
        self.endpoints |= dict.fromkeys(("/server_info", "/get_server_info"), self._server_info)

    def body_limit(self, path: str) -> int:
        return sys.maxsize if path == "/update_weights_from_tensor" else super().body_limit(path)

    def at_work(self) -> list[Worker]:
        return self.fleet.workers

    def ready(self) -> bool:
        return super().ready() and all(each.healthy for each in self.fleet.workers)

    def pin(self, call: Call) -> Worker | None:
        for field in ("routed_dp_rank", "data_parallel_rank"):
            if (rank := getattr(call.fields, field)) is not None:
                if type(rank) is not int or not 0 <= rank < len(self.fleet.workers):
                    last = len(self.fleet.workers) - 1
                    raise RequestError(f"{field} must be from 0 to {last}", field=field)
                call.rewrite(routed_dp_rank=None, data_parallel_rank=None)
                return self.fleet.workers[rank]
        return None

    async def scrape(self, call: Call) -> Response:
        pages = []
        for worker in self.fleet.workers:
            pages.append("")
            if not worker.frozen:
                with contextlib.suppress(OSError):
                    pages[-1] = (await worker.fetch(call)).body.decode()
        text = generate_latest(_Merged(pages)) + generate_latest(self.metrics.registry)
        return Response(text, media_type=METRICS_TYPE)

    async def _probe_all(self, call: Call) -> Response:
        with contextlib.suppress(RequestError):
            if self.ready() and all(
                r.status == 200 for r in await self.ask_all(call, self.fleet.workers)
            ):
                return Response()
        return Response(status_code=503)

    async def _server_info(self, call: Call) -> Response:
        infos, own = await self.read_all(call, self.fleet.workers), self.args.front
        fields = {
            name: getattr(own, name) for name in ("host", "port", "ssl_certfile", "ssl_keyfile")
        }
        fields["internal_states"] = [state for each in infos for state in each["internal_states"]]
        return json_response(infos[0] | fields)


class _Merged(Collector):
    """The replicas' series, told apart by `dp_rank`."""

    def __init__(self, pages: list[str]) -> None:
        self._pages = pages

    def collect(self) -> list[Metric]:
        merged: dict[str, Metric] = {}
        for rank, page in enumerate(self._pages):
            for family in text_string_to_metric_families(page):
                for sample in family.samples:
                    sample.labels["dp_rank"] = str(rank)
                if merged.setdefault(family.name, family) is not family:
                    merged[family.name].samples += family.samples
        return list(merged.values())
