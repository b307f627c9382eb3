"""Takes every waiting connection at once, and opens a few in each turn of the loop, probes first.

libuv takes one for each turn, so a probe would wait behind a whole burst. Opening one costs ten
times as much as taking it, so opening all at once would hold up probes and streams as well.
"""

import asyncio
import contextlib
import fcntl
import logging
import os
import select
import socket
import ssl
from collections import OrderedDict
from collections.abc import Callable

log = logging.getLogger(__name__)

_RETRY_S = 0.5
_PROBE = b"GET "
_USUAL_DESCRIPTORS = 16_384


def _grow_descriptor_table(listener: socket.socket) -> None:
    """Linux doubles it on demand, and each time stalls a process with threads for about 10 ms."""
    last = min(os.sysconf("SC_OPEN_MAX"), _USUAL_DESCRIPTORS) - 1
    with contextlib.suppress(OSError):
        os.close(fcntl.fcntl(listener, fcntl.F_DUPFD_CLOEXEC, last))


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
        per_turn: int,
    ) -> None:
        self._listener = listener
        self._protocol = protocol
        self._tls = tls
        self._per_turn = per_turn
        self._loop = asyncio.get_running_loop()
        self._waiting: OrderedDict[int, socket.socket] = OrderedDict()  # by descriptor
        self._silent = select.poll()  # those of them that have sent nothing yet
        self._opening: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly
        _grow_descriptor_table(listener)
        listener.setblocking(False)
        self._resume()

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        self._open_first(len(self._waiting))

    def _resume(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept_all)

    def _accept_all(self) -> None:
        turn_is_due = bool(self._waiting)
        try:
            while True:
                connection, _ = self._listener.accept()
                self._waiting[connection.fileno()] = connection
                self._silent.register(connection, select.POLLIN)
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError as error:  # out of descriptors or memory: trying at once would spin
            log.warning("Cannot accept a connection: %s", error)
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(_RETRY_S, self._resume)
        if not turn_is_due:
            self._take_turn()

    def _take_turn(self) -> None:
        if len(self._waiting) > self._per_turn:
            self._put_probes_first()
        self._open_first(min(len(self._waiting), self._per_turn))
        if self._waiting:
            self._loop.call_soon(self._take_turn)

    def _put_probes_first(self) -> None:
        for descriptor, _ in self._silent.poll(0):
            self._silent.unregister(descriptor)
            peek = socket.MSG_PEEK | socket.MSG_DONTWAIT
            with contextlib.suppress(OSError):
                if self._waiting[descriptor].recv(len(_PROBE), peek) == _PROBE:
                    self._waiting.move_to_end(descriptor, last=False)

    def _open_first(self, count: int) -> None:
        for _ in range(count):
            descriptor, connection = self._waiting.popitem(last=False)
            with contextlib.suppress(KeyError):
                self._silent.unregister(descriptor)
            task = self._loop.create_task(self._open(connection))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, connection: socket.socket) -> None:
        """uvloop sets TCP_NODELAY."""
        with contextlib.suppress(OSError):  # the client left, or failed the handshake
            await self._loop.connect_accepted_socket(self._protocol, connection, ssl=self._tls)
