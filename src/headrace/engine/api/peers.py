"""Calls among the API processes of one server. With one process they are plain function calls."""

import asyncio
import inspect
import itertools
import logging
from collections.abc import Callable, Mapping
from typing import Any

from headrace.core.errors import RequestError
from headrace.core.messages import Call, Reply
from headrace.core.wire import Codec
from headrace.engine.pipe import Pipe

log = logging.getLogger(__name__)


class PeerLost(RequestError):
    def __init__(self, index: int) -> None:
        super().__init__(f"API process {index} has ended", status=503)


class Peers:
    """Process `index`, with a pipe to each other one. Process 0 started the rest.

    Arguments and results are plain data, and a `RequestError` reaches the caller as it is.
    """

    def __init__(self, index: int = 0, descriptors: Mapping[int, int] | None = None) -> None:
        self.index = index
        self._pipes = {peer: Pipe(end) for peer, end in (descriptors or {}).items()}
        self.count = len(self._pipes) + 1
        self._offers: dict[str, Callable[..., Any]] = {}
        self._codec: Codec[Call | Reply] = Codec(Call | Reply)
        self._keys = itertools.count()
        self._asked: dict[int, tuple[int, asyncio.Future[Reply]]] = {}
        self._answering: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly

    def offer(self, name: str, function: Callable[..., Any]) -> None:
        """Let every process call this function or coroutine here. Offer before `listen`."""
        self._offers[name] = function

    def listen(self) -> None:
        for peer, pipe in self._pipes.items():
            asyncio.get_running_loop().add_reader(pipe.fileno(), self._receive, peer)

    async def ask(self, peer: int, name: str, /, **arguments: Any) -> Any:
        if peer == self.index:
            result = self._offers[name](**arguments)
            return await result if inspect.isawaitable(result) else result
        if self._pipes[peer].ended:
            raise PeerLost(peer)
        key, answer = next(self._keys), asyncio.get_running_loop().create_future()
        self._asked[key] = peer, answer
        try:
            self._pipes[peer].send(self._codec.encode(Call(key, name, arguments)))
            reply = await answer
        finally:
            del self._asked[key]
        if reply.error is not None:
            raise RequestError(reply.error, **reply.value)
        return reply.value

    async def ask_all(self, name: str, /, **arguments: Any) -> list[Any]:
        """The answers of every process that is alive, this one included."""
        asking = (self.ask(peer, name, **arguments) for peer in range(self.count))
        answers = await asyncio.gather(*asking, return_exceptions=True)
        for answer in answers:
            if isinstance(answer, BaseException) and not isinstance(answer, PeerLost):
                raise answer
        return [answer for answer in answers if not isinstance(answer, PeerLost)]

    def tell_others(self, name: str, /, **arguments: Any) -> None:
        """Call without waiting for an answer."""
        for pipe in self._pipes.values():
            pipe.send(self._codec.encode(Call(next(self._keys), name, arguments)))

    def _receive(self, peer: int) -> None:
        loop, pipe = asyncio.get_running_loop(), self._pipes[peer]
        for message in map(self._codec.decode, pipe.receive()):
            if isinstance(message, Call):
                task = loop.create_task(self._answer(pipe, message))
                self._answering.add(task)
                task.add_done_callback(self._answering.discard)
            elif message.key in self._asked and not self._asked[message.key][1].done():
                self._asked[message.key][1].set_result(message)
        if pipe.ended:
            loop.remove_reader(pipe.fileno())
            for asked, answer in self._asked.values():
                if asked == peer and not answer.done():
                    answer.set_exception(PeerLost(peer))

    async def _answer(self, pipe: Pipe, call: Call) -> None:
        try:
            value = await self.ask(self.index, call.name, **call.arguments)
            reply = self._codec.encode(Reply(call.key, value))
        except RequestError as error:
            details = {"field": error.field, "status": error.status}
            reply = self._codec.encode(Reply(call.key, details, str(error)))
        except Exception:
            log.exception("Cannot answer another API process")
            reply = self._codec.encode(Reply(call.key, {"status": 500}, f"{call.name} failed"))
        pipe.send(reply)
