"""Lets a burst of work in a few requests at a time, so that probes and streams go on meanwhile."""

from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.engine.api.turns import Turns

ARRIVALS_PER_TURN = 2  # of the event loop; each takes a few hundred microseconds to check


class Paced:
    """POSTs keep their order, and one that comes alone does not wait."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._turns = Turns(ARRIVALS_PER_TURN)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST":
            await self._turns.wait()
        await self._app(scope, receive, send)
