"""Noticing that a client has left. For use once its request's body has been read."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from starlette.types import Receive

from headrace.core.errors import RequestError


class ClientLeft(RequestError):
    def __init__(self) -> None:
        super().__init__("the client has left")


@contextmanager
def on_disconnect(receive: Receive, react: Callable[[], None]) -> Iterator[None]:
    """Calls `react` if the client leaves during the block."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        react()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()


@asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
    """Ends the block with `ClientLeft` if the client leaves."""
    try:
        async with asyncio.timeout(None) as deadline:
            with on_disconnect(receive, lambda: deadline.reschedule(0)):
                yield
    except TimeoutError:
        if deadline.expired():
            raise ClientLeft from None
        raise
