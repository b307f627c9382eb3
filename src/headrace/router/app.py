"""The router's routes: its own, those that go to every worker, and the rest, which go to one."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import msgspec
from prometheus_client import generate_latest
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from headrace.core.errors import RequestError
from headrace.router.call import Call
from headrace.router.fleet import Fleet
from headrace.router.metrics import Metrics
from headrace.router.options import Listed, RouterArgs
from headrace.router.prefixes import Prefixes
from headrace.router.relay import Relay
from headrace.router.upstream import Reply
from headrace.router.worker import Worker
from headrace.server.access import ADMINISTRATIVE, RESTRICTED
from headrace.server.bodies import read_body
from headrace.server.replies import METRICS_TYPE, error_response, json_response

Endpoint: TypeAlias = Callable[[Call], Awaitable[Response]]

PROBES = ("/liveness", "/readiness")
WORKER_ROUTES = ("/workers", "/add_worker", "/remove_worker", "/list_workers", "/get_loads")
_METHODS = frozenset({"DELETE", "GET", "PATCH", "POST", "PUT"})


class Workers:
    """What a router and a set of replicas have in common: to a client, they are one server."""

    def __init__(self, args: RouterArgs) -> None:
        self.args, self.fleet = args, Fleet(args)
        self.metrics = Metrics(self.fleet, args.front.metrics_prefix)
        self.relay = Relay(args, self.fleet, self.metrics)
        self.draining = False
        self.endpoints: dict[str, Endpoint] = {
            **dict.fromkeys(ADMINISTRATIVE, self._tell_all),
            "/liveness": self.liveness,
            "/readiness": self.readiness,
            "/ready": self.readiness,
            "/metrics": self.scrape,
            "/v1/models": self._models,
            "/v1/loads": self._loads,
            "/get_load": self._loads,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["method"] not in _METHODS:
                raise RequestError("Method Not Allowed", status=405)
            call = Call(scope, await read_body(scope, receive, self.body_limit(scope["path"])))
            if endpoint := self.endpoint_of(call):
                response = await endpoint(call)
            elif self.draining:
                raise RequestError("the server is shutting down", status=503)
            else:
                if call.path.startswith("/v1/models/"):
                    call.model = call.path.removeprefix("/v1/models/")
                return await self.relay.serve(call, receive, send, self.pin(call))
        except RequestError as error:
            self.metrics.count(error.status)
            response = error_response(error)
        await response(scope, receive, send)

    def body_limit(self, path: str) -> int:
        return self.args.max_payload_size

    def endpoint_of(self, call: Call) -> Endpoint | None:
        return self.endpoints.get(call.path)

    def pin(self, call: Call) -> Worker | None:
        """The worker that the client insists on."""
        return None

    def ready(self) -> bool:
        return not self.draining and self.fleet.ready()

    async def liveness(self, call: Call) -> Response:
        return Response()

    async def readiness(self, call: Call) -> Response:
        return Response(status_code=200 if self.ready() else 503)

    async def scrape(self, call: Call) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=METRICS_TYPE)

    async def ask_all(self, call: Call, workers: list[Worker]) -> list[Reply]:
        """Every worker is asked, even if one fails."""
        if not workers:
            raise RequestError("no worker is available", status=503)
        timeout_s = self.args.request_timeout_secs
        asking = (asyncio.wait_for(each.fetch(call), timeout_s) for each in workers)
        replies = []
        for reply in await asyncio.gather(*asking, return_exceptions=True):
            if isinstance(reply, BaseException):
                raise RequestError(f"a worker failed: {reply or 'no answer'}", status=502)
            replies.append(reply)
        return replies

    async def read_all(self, call: Call, workers: list[Worker]) -> list[Any]:
        replies = await self.ask_all(call, workers)
        if refusal := next((each for each in replies if each.status != 200), None):
            status = refusal.status if refusal.status in (401, 405, 503) else 502
            raise RequestError(f"a worker answered {refusal.status}", status=status)
        return [msgspec.json.decode(each.body) for each in replies]

    def at_work(self) -> list[Worker]:
        return [each for each in self.fleet.workers if each.healthy or each.load]

    async def _tell_all(self, call: Call) -> Response:
        """It succeeds only if it does everywhere."""
        if call.path in RESTRICTED:  # a worker that is down must not miss new weights unnoticed
            workers = self.fleet.serving(call.model)
        else:
            asked = self.fleet.serving(call.model) if call.model else self.fleet.workers
            workers = [each for each in self.at_work() if each in asked]
        workers = workers.copy()
        replies = await self.ask_all(call, workers)
        for worker, reply in zip(workers, replies, strict=True):
            if call.path == "/flush_cache" and reply.status == 200:
                worker.prefixes = Prefixes()
        worst = max(replies, key=lambda each: each.status)
        kind = dict(worst.headers).get(b"content-type", b"").decode("latin-1")
        body = worst.body
        if kind.startswith("text/plain"):  # such as the name of each worker's profile
            body = b"".join(dict.fromkeys(r.body for r in replies if r.status == worst.status))
        return Response(body, worst.status, media_type=kind or None)

    async def _models(self, call: Call) -> Response:
        """One worker speaks for each model, so that the others' troubles do not matter."""
        workers = {tuple(each.models): each for each in self.fleet.workers if each.healthy}
        lists = await self.read_all(call, list(workers.values()))
        cards = {card["id"]: card for each in lists for card in each["data"]}
        return json_response({"object": "list", "data": list(cards.values())})

    async def _loads(self, call: Call) -> Response:
        nested = call.path == "/v1/loads"
        answers = await self.read_all(call, self.at_work())
        loads = [load for each in answers for load in (each["loads"] if nested else each)]
        loads = [load | {"dp_rank": rank} for rank, load in enumerate(loads)]
        return json_response({"loads": loads} if nested else loads)


class Router(Workers):
    """Its workers come and go."""

    def __init__(self, args: RouterArgs) -> None:
        super().__init__(args)
        self.endpoints["/health"] = self.liveness

    def endpoint_of(self, call: Call) -> Endpoint | None:
        return self._manage if call.path.startswith(WORKER_ROUTES) else super().endpoint_of(call)

    async def _manage(self, call: Call) -> Response:
        workers = self.fleet.workers
        match call.method, call.path.split("/", 2)[1:]:
            case "GET", ["workers"]:
                described = [each.describe() for each in workers]
                return json_response({"workers": described, "total": len(workers)})
            case "POST", ["workers"]:
                try:
                    listed = msgspec.json.decode(call.body, type=Listed)
                except (ValueError, RecursionError, msgspec.DecodeError) as error:
                    raise RequestError(f"the body does not describe a worker: {error}") from None
                worker = await self._add(listed)
                return json_response(worker.describe() | {"worker_id": worker.id})
            case "GET", ["workers", name]:
                return json_response(self._find(name).describe())
            case "DELETE", ["workers", name]:
                self.fleet.remove(worker := self._find(name))
                return json_response(worker.describe())
            case "POST", ["add_worker"]:
                worker = await self._add(Listed(call.parameter("url") or ""))
                return PlainTextResponse(f"Successfully added worker: {worker.url}")
            case "POST", ["remove_worker"]:
                self.fleet.remove(worker := self._find(call.parameter("url") or ""))
                return PlainTextResponse(f"Successfully removed worker: {worker.url}")
            case "GET", ["list_workers"]:
                return json_response({"urls": [each.url for each in workers]})
            case "GET", ["get_loads"]:
                return json_response(
                    {"workers": [{"worker": w.url, "load": w.load} for w in workers]}
                )
        raise RequestError("Not Found", status=404)

    async def _add(self, listed: Listed) -> Worker:
        """If the worker is up, it takes requests by the time that this returns."""
        worker = self.fleet.add(listed)
        await self.fleet.check(worker)
        return worker

    def _find(self, name: str) -> Worker:
        if worker := self.fleet.find(name):
            return worker
        raise RequestError("there is no such worker", status=404)
