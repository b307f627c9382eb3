"""A prefill server, as the source of one request's pages, and what is said to it."""

import ipaddress
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import Struct

from headrace.core.request import Handoff
from headrace.stores.line import GREETING_S, Line, Service
from headrace.stores.store import Name
from headrace.stores.transport import Link, Links, Window

PAGES = Service(b"HRPD\x01\x00", "prefill", "decode", "a prefill server")


class Claim(Struct, frozen=True):
    room: int
    identity: bytes
    names: list[Name]
    transport: str | None = None  # by which it could read frames in place


class Offer(Struct, frozen=True):
    has: list[bool]
    refusal: str | None = None
    window: Window | None = None


class Pull(Struct, frozen=True):
    """In place of a list of names: asks where their frames lie, instead of for their entries."""

    names: list[Name]


class Peer:
    """`has` is asked once, and then `get`, or `locate` if it has left a `link`.

    Both raise at their end unless the prompt succeeded.
    """

    def __init__(
        self,
        handoff: Handoff,
        identity: bytes,
        secret: str | None,
        timeout_s: float,
        entry_bytes: int,
        links: Links | None,
    ) -> None:
        self._handoff, self._identity, self._secret = handoff, identity, secret
        self._timeout_s, self._entry_bytes = timeout_s, entry_bytes
        self._socket: socket.socket | None = None
        self._links = links
        self.link: Link | None = None
        self.window: Window | None = None

    def __str__(self) -> str:
        return f"the prefill server at {self._handoff.host}:{self._handoff.port}"

    def has(self, names: Sequence[Name]) -> list[bool]:
        """Waits until the request has reached the server, and says what it is going to have."""
        self._socket = self._connect()
        self._line = Line(self._socket)
        self._line.answer_greeting(self._secret, PAGES)
        self._socket.settimeout(self._timeout_s)
        transport = self._links.transport.name if self._links else None
        self._line.tell(Claim(self._handoff.room, self._identity, list(names), transport))
        offer = self._line.hear(Offer)
        if offer.refusal is not None or len(offer.has) != len(names):
            raise OSError(f"it refused: {offer.refusal!r:.200}")
        if self._links is not None:
            self.link, self.window = self._links.to(str(self), offer.window), offer.window
        return offer.has

    def get(self, names: Sequence[Name]) -> Iterator[memoryview]:
        self._line.tell(list(names))
        for _ in names:
            yield self._line.receive(self._entry_bytes)
        self._hear_verdict()

    def locate(self, names: Sequence[Name]) -> Iterator[list[int]]:
        """Their frames in the `window`, some at a time. Each must be read before the next come."""
        self._line.tell(Pull(list(names)))
        left = len(names)
        while left:
            if not 0 < len(frames := self._line.hear(list[int])) <= left:
                raise OSError("it sent a malformed message")
            left -= len(frames)
            yield frames
        # No checksum guards these reads. An answer to this proves that it held the frames so long.
        self._line.tell(True)
        self._hear_verdict()

    def interrupt(self) -> None:
        """From another thread: end whatever is being waited for."""
        if self._socket is not None:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def unlink(self) -> None:
        """After a failure: it may be dead, and a link would keep its memory from being freed."""
        if self._links is not None:
            self._links.forget(str(self))

    def close(self) -> None:
        self.link = None
        if self._socket is not None:
            self._socket.close()

    def _hear_verdict(self) -> None:
        if not self._line.hear(bool):
            raise OSError("the prompt failed there")

    def _connect(self) -> socket.socket:
        host, port = self._handoff.host, self._handoff.port
        failure = OSError("it is not on loopback, so both servers need --cluster-secret")
        for *_, address in socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM):
            if self._secret or ipaddress.ip_address(address[0]).is_loopback:
                try:
                    return socket.create_connection((str(address[0]), port), GREETING_S)
                except OSError as error:
                    failure = error
        raise failure
