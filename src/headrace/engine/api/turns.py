"""Keeps the event loop's turns short.

A new connection needs four turns to be answered, and must not wait in each of them for hundreds
of requests to be checked or streams to be written.
"""

import asyncio
from collections import deque
from functools import cached_property


class Turns:
    """Lets tasks go on in order, `per_turn` in each turn of the loop."""

    def __init__(self, per_turn: int) -> None:
        self._per_turn = per_turn
        self._taken = 0  # in this turn
        self._due: deque[asyncio.Future[None]] = deque()

    @cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    async def wait(self) -> None:
        """Returns at once if this turn has room."""
        if not self._take():
            self._due.append(waiter := self.loop.create_future())
            await waiter

    def wake(self, waiter: asyncio.Future[None]) -> None:
        if not self._take():
            self._due.append(waiter)
        elif not waiter.cancelled():
            waiter.set_result(None)

    def _take(self) -> bool:
        if self._taken == self._per_turn:
            return False
        if not self._taken:
            self.loop.call_soon(self._next_turn)
        self._taken += 1
        return True

    def _next_turn(self) -> None:
        if not self._due:
            self._taken = 0
            return
        # The turn stays full, so that no newcomer overtakes these.
        for _ in range(min(len(self._due), self._per_turn)):
            if not (waiter := self._due.popleft()).cancelled():
                waiter.set_result(None)
        self.loop.call_soon(self._next_turn)
