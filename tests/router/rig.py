"""A router and mock workers on the test's own event loop."""

import asyncio
import functools
import json
import time
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import aiohttp
import uvloop
from aiohttp import web

from headrace.router.app import Router
from headrace.router.launch import Front
from headrace.router.options import parse_flags
from headrace.server.listening import open_port
from tests.server.running import events_of


def on_loop(test):
    @functools.wraps(test)
    def run(*arguments, **keywords):
        uvloop.run(asyncio.wait_for(test(*arguments, **keywords), 60))

    return run


async def until(condition):
    deadline_s = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline_s, "it never happened"
        await asyncio.sleep(0.005)


class Mock:
    """Answers with its name, unless `act` is set to another handler."""

    def __init__(self, name, model="model"):
        self.name, self.model, self.port = name, model, 0
        self.seen, self.running, self.act, self.health = [], 0, None, 200

    async def start(self, host="127.0.0.1"):
        self._server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        loop = asyncio.get_running_loop()
        self._listener = await loop.create_server(self._server, host, self.port)
        self.port = self._listener.sockets[0].getsockname()[1]
        self.url = f"http://{host}:{self.port}"
        return self

    def kill(self):
        self._listener.close()
        self.hang_up()

    def hang_up(self):
        for connection in self._server.connections:
            if connection.transport:
                connection.transport.abort()

    async def _handle(self, request):
        if request.path == "/health":
            return web.Response(status=self.health) if self.health else await hang(request)
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": self.model}]})
        body = await request.read()
        self.seen.append(
            SimpleNamespace(target=request.raw_path, headers=request.headers, body=body)
        )
        self.running += 1
        try:
            return await self.act(request) if self.act else web.json_response({"by": self.name})
        finally:
            self.running -= 1

    @property
    def last(self):
        return json.loads(self.seen[-1].body)


async def hang(request):
    await asyncio.Event().wait()


def answering(status, value=None):
    async def act(request):
        return web.json_response({"status": status} if value is None else value, status=status)

    return act


def streaming(*steps):
    """Each step is bytes to send, or a handler to wait for."""

    async def act(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for step in steps:
            await (response.write(step) if isinstance(step, bytes) else step(request))
        return response

    return act


async def drop(request):
    request.transport.close()
    await hang(request)


class Rig:
    def __init__(self, router, front, session):
        self.router, self.front, self.session = router, front, session
        self.fleet = router.fleet

    async def call(self, path="/generate", body=None, method=None, **keywords):
        if body is None and path == "/generate":
            body = {"text": "Hello"}
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        method = method or ("GET" if body is None else "POST")
        async with self.session.request(method, path, data=data, **keywords) as reply:
            text = await reply.text()
        return SimpleNamespace(
            status=reply.status,
            text=text,
            headers=reply.headers,
            json=json.loads(text) if "json" in reply.content_type else None,
            events=lambda: events_of(text),
        )

    async def by(self, *arguments, **keywords):
        """The name of the mock that answered."""
        reply = await self.call(*arguments, **keywords)
        assert reply.status == 200, reply.text
        return reply.json["by"]


@asynccontextmanager
async def routing(mocks, *flags, listed=True):
    for mock in mocks:
        if not mock.port:
            await mock.start()
    urls = ["--worker-urls", *(mock.url for mock in mocks)] if listed else []
    args = parse_flags(["--port", "0", *urls, *map(str, flags)])
    (listener,), address = open_port(args.front)
    router = Router(replace(args, front=address))
    front = Front(router, listener)
    life = asyncio.create_task(front.live())
    try:
        await until(lambda: len(router.fleet.workers) >= len(args.workers))
        await until(lambda: all(worker.healthy for worker in router.fleet.workers))
        async with aiohttp.ClientSession(f"http://127.0.0.1:{address.port}") as session:
            yield Rig(router, front, session)
        await until(lambda: not any(worker.load for worker in router.fleet.workers))
    finally:
        front.end(within_s=0)
        await life
        for mock in mocks:
            mock.kill()


def mocks(names):
    return [Mock(name) for name in names]
