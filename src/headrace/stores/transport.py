"""Ways for a decode server to read a prefill server's frames in place, beside their TCP line."""

import logging
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

log = logging.getLogger(__name__)


class Rows(NamedTuple):
    """One copy. Each end is an offset into its server's frames, and the bytes from row to row."""

    target: int
    target_pitch: int
    source: int
    source_pitch: int
    rows: int
    width: int

    def runs(self) -> Iterator[tuple[int, int, int]]:
        """As targets, sources and lengths."""
        target, target_pitch, source, source_pitch, rows, width = self
        if target_pitch == source_pitch == width:
            rows, width = 1, rows * width
        for row in range(rows):
            yield target + row * target_pitch, source + row * source_pitch, width


class Strip(Struct, frozen=True):
    """Some layers and heads of a group's pages, frame after frame from `offset` on."""

    offset: int
    first_layer: int
    first_head: int
    shape: tuple[int, int, int, int]  # layers, halves, heads and bytes


class Window(Struct, frozen=True):
    """A server's frames, as its transport names them and as they are laid out, by group."""

    handle: bytes
    address: int
    nbytes: int
    strips: list[list[Strip]]


class Unsettled(OSError):
    """A read was given up, but may yet write to its target."""


class Link(Protocol):
    """It lets go of the other server when it is collected."""

    def read(self, copies: Sequence[Rows]) -> None:
        """Blocks. After any `OSError` but `Unsettled`, nothing more is written."""


class Transport(Protocol):
    name: str
    handle: bytes  # by which others reach this server's frames

    def link(self, window: Window) -> Link:
        """Raises `OSError` if that window cannot be reached from here."""


class Links:
    """A link to each prefill server, which lasts until that fails or starts again."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._known: dict[str, tuple[Window | None, Link | None]] = {}
        self._lock = threading.Lock()

    def to(self, peer: str, window: Window | None) -> Link | None:
        """None means TCP, which is announced once for each server."""
        with self._lock:
            if peer not in self._known or self._known[peer][0] != window:
                self._known.pop(peer, None)
                self._known[peer] = window, self._open(peer, window)
            return self._known[peer][1]

    def forget(self, peer: str) -> None:
        with self._lock:
            if self._known.get(peer, (None, None))[1] is not None:
                del self._known[peer]

    def close(self) -> None:
        with self._lock:
            self._known.clear()

    def _open(self, peer: str, window: Window | None) -> Link | None:
        try:
            if window is None:
                raise OSError("it does not offer that")
            return self.transport.link(window)
        except OSError as error:
            name = self.transport.name
            log.warning("Pages from %s travel over TCP instead of %s: %s", peer, name, error)
            return None
