"""The hot path: choose a worker, try others until the first byte, and pass the reply on."""

import asyncio
import re
import time
from contextlib import closing
from dataclasses import replace

import msgspec
from starlette.types import Receive, Send

from headrace.core.errors import RequestError
from headrace.router.attempts import Attempt
from headrace.router.call import Call
from headrace.router.fleet import Fleet
from headrace.router.metrics import Metrics
from headrace.router.options import RouterArgs
from headrace.router.pairing import Pairing
from headrace.router.policies import Homes, make_policy
from headrace.router.upstream import Reply
from headrace.router.worker import Worker
from headrace.server.access import OPEN
from headrace.server.disconnects import ClientLeft, while_connected
from headrace.server.replies import DONE, error_fields, event, named_event

_NAMED_EVENTS = ("/v1/messages", "/v1/responses")
_REDIRECTS = range(300, 400)
_COMMON = OPEN | {"/openapi.json"}  # the same for every model
# Routes that leave something in one worker's memory, and where their replies name it.
_STORING = {
    "/open_session": re.compile(rb'\A(".*")'),
    "/v1/responses": re.compile(rb'"id": ?("resp_\w+")'),
}


class Relay:
    def __init__(self, args: RouterArgs, fleet: Fleet, metrics: Metrics) -> None:
        self._args, self._fleet, self._metrics = args, fleet, metrics
        self._tries = 1 if args.disable_retries else 1 + args.retry_max_retries
        self._policy = make_policy(replace(args, policy=args.decode_policy or args.policy))
        self._pairing = Pairing(args) if args.pd_disaggregation else None
        self._homes = Homes()
        limit = args.max_concurrent_requests
        self._places = asyncio.Semaphore(limit) if limit > 0 else None
        self.open_requests = 0

    async def serve(self, call: Call, receive: Receive, send: Send, pin: Worker | None) -> None:
        """Raises `RequestError` only while nothing has been sent."""
        client = _Client(call, send, self._metrics)
        self.open_requests += 1
        try:
            async with asyncio.timeout(self._args.request_timeout_secs), while_connected(receive):
                await self._in_turn(call, client, pin)
        except ClientLeft:
            pass
        except TimeoutError:
            limit = f"{self._args.request_timeout_secs:g} s (--request-timeout-secs)"
            await client.fail(RequestError(f"the request took over {limit}", status=504))
        finally:
            self.open_requests -= 1

    async def _in_turn(self, call: Call, client: "_Client", pin: Worker | None) -> None:
        if self._places is None:
            return await self._try(call, client, pin)
        args, full = self._args, RequestError("the router's queue is full", status=429)
        if self.open_requests > args.max_concurrent_requests + args.queue_size:
            raise full
        try:
            async with asyncio.timeout(args.queue_timeout_secs):
                await self._places.acquire()
        except TimeoutError:
            raise full from None
        try:
            await self._try(call, client, pin)
        finally:
            self._places.release()

    async def _try(self, call: Call, client: "_Client", pin: Worker | None) -> None:
        """Each worker gets one try. If all fail, the client hears from the last that answered."""
        tried: list[Worker] = []
        last: Reply | None = None
        problem = "no worker is available"
        pin = pin or self._home_of(call)
        while len(tried) < self._tries and (worker := self._choose(call, tried, pin)):
            if tried:
                self._metrics.retries.inc()
            with closing(self._attempt(worker, call)) as attempt:
                await attempt.begin()
                if attempt.reply is not None and attempt.failure is None:
                    return await self._deliver(call, client, worker, attempt.reply)
            tried.append(worker)
            last, problem = attempt.reply or last, f"the worker failed: {attempt.failure}"
        if last is None:
            raise RequestError(problem, status=503)
        if last.streamed and not last.ended:
            last.body += DONE * (b"[DONE]" not in last.body)
        await client.begin(last, whole=True)

    def _home_of(self, call: Call) -> Worker | None:
        homes = {self._homes.find(name, self._fleet.workers) for name in _stored_names(call)}
        if len(homes := homes - {None}) > 1:
            message = "these sessions live on different workers: send a request for each"
            raise RequestError(message, field="session_params")
        return next(iter(homes), None)

    def _attempt(self, worker: Worker, call: Call) -> Attempt:
        if self._pairing is None or call.path in _COMMON:
            return Attempt(worker, call)
        return self._pairing.attempt(worker, call, self._fleet.serving(call.model))

    def _choose(self, call: Call, tried: list[Worker], pin: Worker | None) -> Worker | None:
        if pin is not None:
            workers = [pin]
        elif call.path in _COMMON:
            workers = self._fleet.workers
        else:
            workers = self._fleet.serving(call.model)
        fit = [w for w in workers if w.healthy and w.kind != "prefill" and w not in tried]
        # With every circuit open, the fault may be in one client's requests: others still get by.
        fit = [each for each in fit if not each.resting()] or fit
        return self._policy(fit, call) if fit else None

    async def _deliver(self, call: Call, client: "_Client", worker: Worker, reply: Reply) -> None:
        if (pattern := _STORING.get(call.path)) and (name := pattern.search(reply.body)):
            self._homes.settle(msgspec.json.decode(name[1]), worker)
        if reply.status in _REDIRECTS:  # it would send the client around the router
            own = worker.url.encode()
            reply.headers = [(name, value.removeprefix(own)) for name, value in reply.headers]
        await client.begin(reply, whole=not reply.streamed)
        if reply.streamed:
            try:
                await client.follow(reply)
            except OSError as error:
                worker.failed(error)
                await client.fail(RequestError(f"the worker failed: {error}", status=502))


class _Client:
    """The reply's way to the client."""

    def __init__(self, call: Call, send: Send, metrics: Metrics) -> None:
        self._path, self._send, self._metrics = call.path, send, metrics
        self._began_s = time.monotonic()
        self._sent: bytes | None = None  # the latest part of a stream

    async def begin(self, reply: Reply, *, whole: bool) -> None:
        self._metrics.count(reply.status)
        self._metrics.first_byte.observe(time.monotonic() - self._began_s)
        length = [(b"content-length", b"%d" % len(reply.body))] if whole else []
        headers = reply.headers + length
        await self._send(
            {"type": "http.response.start", "status": reply.status, "headers": headers}
        )
        self._sent = reply.body
        await self._send({"type": "http.response.body", "body": reply.body, "more_body": not whole})

    async def follow(self, reply: Reply) -> None:
        send = self._send
        while True:
            data = await reply.read()
            more = not reply.ended
            await send({"type": "http.response.body", "body": data, "more_body": more})
            if not more:
                return
            self._sent = data

    async def fail(self, error: RequestError) -> None:
        if self._sent is None:
            raise error
        fields = error_fields(error)
        if self._path in _NAMED_EVENTS:
            named = {"message": str(error), "error": fields | {"type": "api_error"}}
            ending = named_event("error", named)
        else:
            ending = event({"error": fields}) + DONE
        gap = b"" if self._sent.endswith(b"\n\n") else b"\n"
        await self._send({"type": "http.response.body", "body": gap + ending})


def _stored_names(call: Call) -> list[str]:
    """The sessions or the stored response that a request depends on."""
    fields = call.fields
    if call.path.startswith("/v1/responses/"):
        return [call.path.split("/")[3]]
    turns = fields.session_params
    turns = turns if isinstance(turns, list) else [turns]
    names = [turn.get("id") for turn in turns if isinstance(turn, dict)]
    names = names or [fields.previous_response_id or fields.session_id]
    return [name for name in names if isinstance(name, str)]
