"""An API process's life: starting, serving, draining, and ending with its engine."""

import asyncio
import contextlib
import gc
import logging
import socket
import time
from types import FrameType

import uvloop

from headrace.core.errors import LaunchError
from headrace.engine.api.client import Client
from headrace.engine.api.peers import PeerLost
from headrace.engine.child import Child, how_it_ended
from headrace.engine.reports.status import model_name
from headrace.server.app import ROUTERS, create_app
from headrace.server.counting import Counted
from headrace.server.pacing import ARRIVALS_PER_TURN, Paced
from headrace.server.web import Web

log = logging.getLogger(__name__)

_PING_S = 2.0
_DISMISSAL_S = 5.0  # how long a follower without an engine waits to be told to exit


class _Lifetime(Web):
    """HTTP is up before the engine and outlasts it, so that every request gets an answer."""

    def __init__(self, client: Client, listener: socket.socket) -> None:
        app = Counted(Paced(create_app(client)), client.meter, ROUTERS)
        super().__init__(app, client.args, listener)
        self._client = client
        client.peers.offer("drain", self._refuse_more)

    def run(self) -> int:  # type: ignore[override]
        return uvloop.run(self._serve_http())

    async def _live(self) -> int:
        """Start the client, and return an exit code when it is time to end."""
        raise NotImplementedError

    async def _serve_http(self) -> int:
        life = asyncio.create_task(self._live())
        async with self.serving(self._stop, ARRIVALS_PER_TURN) as http:
            await asyncio.wait([life, http], return_when=asyncio.FIRST_COMPLETED)
            return life.result() if life.done() else 1

    async def _start(self) -> None:
        await self._client.start()
        gc.collect()
        gc.freeze()  # a full collection would otherwise pause every stream

    def _stop(self) -> None:
        self._client.stop()

    def _refuse_more(self) -> bool:
        """Returns whether requests still run here."""
        self._client.refusal = self._client.refusal or "the server is shutting down"
        return self._client.busy


class Leader(_Lifetime):
    """The first API process. It started the engine and the `crew`, and decides when all end."""

    def __init__(
        self, client: Client, listener: socket.socket, crew: list[Child], began_s: float
    ) -> None:
        super().__init__(client, listener)
        self._crew = crew
        self._began_s = began_s

    async def _live(self) -> int:
        engine = asyncio.create_task(self._engine_life())
        crew = [asyncio.create_task(self._crew_life(*each)) for each in enumerate(self._crew, 1)]
        waits = [engine, *crew, asyncio.create_task(self.ending.wait())]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            losses = [task.result() for task in (engine, *crew) if task.done()]
        finally:
            for task in waits:
                task.cancel()
        if losses:
            log.error("Exiting: %s", losses[0])
        if self._client.refusal is None:
            await self._drain()
        elif not self._client.ended.done():  # nothing was served, and they may not hear yet
            for child in self._crew:
                child.kill()
        return 1 if losses else 0

    def _stop(self) -> None:
        super()._stop()
        self._client.peers.tell_others("exit", reason=self._client.ended.result())

    async def _engine_life(self) -> str:
        """Returns why the engine ended, or raises why it never began."""
        client = self._client
        await self._start()
        ready = client.ready
        log.info(
            "Serving %s at %s after %.1f s (%s, %s, %s kernels, %d tokens of context)",
            model_name(client.args),
            client.args.url(),
            time.monotonic() - self._began_s,
            ready.device,
            ready.dtype,
            ready.kernels,
            client.intake.max_tokens,
        )
        return await asyncio.shield(client.ended)

    async def _crew_life(self, index: int, child: Child) -> str:
        """Returns why that API process ended. One that hangs is ended here."""
        client, timeout_s = self._client, self._client.args.watchdog_timeout
        exit_code = asyncio.wrap_future(child.exit_code)
        while not exit_code.done():
            if client.refusal is None:
                try:
                    with contextlib.suppress(PeerLost):
                        await asyncio.wait_for(client.peers.ask(index, "settled"), timeout_s)
                except TimeoutError:
                    child.kill()
                    return f"API process {index} hung for {timeout_s:g} s (--watchdog-timeout)"
            await asyncio.wait([exit_code], timeout=_PING_S)
        return f"API process {index} {how_it_ended(exit_code.result())}"

    async def _drain(self) -> None:
        if self.end_by_s is None:
            self.end(self._client.args.drain_timeout)
        if await self._any_busy():
            log.info("Shutting down once running requests end")
        while self.may_wait and await self._any_busy():
            await asyncio.sleep(0.05)

    async def _any_busy(self) -> bool:
        try:
            return any(await asyncio.wait_for(self._client.peers.ask_all("drain"), _PING_S))
        except TimeoutError:
            return True


class Follower(_Lifetime):
    """Any other API process. It serves until the leader tells it to exit."""

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        pass

    async def _live(self) -> int:
        client, dismissed = self._client, asyncio.Event()

        def dismiss(reason: str) -> None:
            dismissed.set()
            client.stop(reason)

        client.peers.offer("exit", dismiss)
        try:
            await self._start()
            reason = await asyncio.shield(client.ended)
        except LaunchError as error:
            reason = str(error)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(dismissed.wait(), _DISMISSAL_S)
            return 0
        log.error("API process %d is exiting: %s", client.peers.index, reason)
        return 1
