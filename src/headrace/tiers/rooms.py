"""A prefill server's side of the line: a room for each prompt, which one decode server claims."""

import logging
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile

from headrace.cache.pool import MISSING
from headrace.core.arrays import Ints
from headrace.core.copies import address_of
from headrace.stores import entry
from headrace.stores.line import Line
from headrace.stores.peer import PAGES, Claim, Offer, Pull
from headrace.stores.store import Name
from headrace.stores.transport import Transport, Window
from headrace.tiers.frames import Frames
from headrace.tiers.storage import POLL_S, names_at

log = logging.getLogger(__name__)

# How long a finished prompt keeps its frames for a decode server that has not come.
LEASE_S = 10.0
_PULLED_FRAMES = 32  # at a time: the most that one read which never ends can take out of use


class Room:
    """The pinned frames of a prompt's pages. The first `copied` positions are on their way."""

    def __init__(self, keys: Sequence[bytes], frames: Ints) -> None:
        self.frames: Ints | None = frames  # until it is closed
        self.places = dict(zip(*names_at(keys, frames != MISSING), strict=True))
        self.copied = 0
        self.sound: bool | None = None  # known once the prompt has ended
        self.claimed = False
        self.expires_s = float("inf")
        self.changed = threading.Condition()

    def advance(self, copied: int) -> None:
        with self.changed:
            self.copied = copied
            self.changed.notify()

    def end(self, sound: bool) -> None:
        with self.changed:
            if self.sound is None:
                self.sound, self.expires_s = sound, time.monotonic() + LEASE_S
                self.changed.notify()

    def await_page(self, position: int, timeout_s: float) -> bool:
        """Whether it has been copied, and is still worth sending."""
        with self.changed:
            self.changed.wait_for(
                lambda: self.copied > position or self.sound is not None, timeout_s
            )
            return self.copied > position and self.sound is not False

    def await_end(self, timeout_s: float) -> bool:
        with self.changed:
            self.changed.wait_for(lambda: self.sound is not None, timeout_s)
            return bool(self.sound)


class Rooms:
    def __init__(
        self,
        listener: socket.socket,
        frames: Frames,
        identity: bytes,
        secret: str | None,
        timeout_s: float,
        transport: Transport | None,
    ) -> None:
        self._listener, self._frames, self.identity = listener, frames, identity
        self._secret, self._timeout_s = secret, timeout_s
        self._transport = transport
        self._rooms: dict[int, Room] = {}
        self._opened = threading.Condition()
        self._closed = False
        threading.Thread(target=self._accept, name="headrace-rooms", daemon=True).start()

    def open(self, number: int, room: Room) -> None:
        with self._opened:
            if (older := self._rooms.get(number)) is not None and not older.claimed:
                self._vacate(number, older)
            self._rooms[number] = room
            self._opened.notify_all()

    def expire(self) -> None:
        now_s = time.monotonic()
        with self._opened:
            for number, room in list(self._rooms.items()):
                if now_s > room.expires_s and not room.claimed:
                    self._vacate(number, room)

    def close(self) -> None:
        self._closed = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _vacate(self, number: int, room: Room) -> None:
        with self._opened, self._frames.lock:
            if self._rooms.get(number) is room:
                del self._rooms[number]
            assert room.frames is not None
            self._frames.unpin(room.frames)
            room.frames = None

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # closed, or out of descriptors for now
                time.sleep(0.1)
            else:
                threading.Thread(target=self._attend, args=(connection,), daemon=True).start()

    def _attend(self, connection: socket.socket) -> None:
        try:
            with connection:
                line = Line(connection)
                line.greet(self._secret, PAGES)
                claim = line.hear(Claim)
                connection.settimeout(self._timeout_s)
                if claim.identity != self.identity:
                    line.tell(Offer([], "its weights, precision, page size or drafter differ"))
                if (room := self._claim(claim.room)) is not None:
                    try:
                        if claim.identity == self.identity:
                            self._send(line, claim, room)
                    finally:
                        self._vacate(claim.room, room)
        except OSError as error:  # the decode server says so, and computes the prompt itself
            log.debug("A transfer ended early: %s", error)

    def _claim(self, number: int) -> Room | None:
        def unclaimed() -> Room | None:
            room = self._rooms.get(number)
            return None if room is None or room.claimed else room

        with self._opened:
            if (room := self._opened.wait_for(unclaimed, self._timeout_s)) is not None:
                room.claimed = True
            return room

    def _send(self, line: Line, claim: Claim, room: Room) -> None:
        has, window = [name in room.places for name in claim.names], self._window_for(claim)
        line.tell(Offer(has, window=window))
        if not any(has):
            return
        memory = self._frames.memory
        wanted: list[Name] | Pull = line.hear(list[Name] | Pull)
        if isinstance(wanted, Pull):
            for batch in self._as_filled(room, wanted.names, _PULLED_FRAMES):
                line.tell([frame for _, frame in batch])
            line.hear(bool)  # it has read them all
        else:
            blanks = [entry.blank(size) for size in memory.layout.page_bytes]
            for [(name, frame)] in self._as_filled(room, wanted, 1):
                whole, page = blanks[name.group]
                memory.read(name.group, frame, page)
                entry.seal(whole, claim.identity, name)
                line.send(whole)
        line.tell(room.await_end(self._timeout_s))

    def _window_for(self, claim: Claim) -> Window | None:
        if self._transport is None or self._transport.name != claim.transport:
            return None
        cells, strips = self._frames.memory.cells, self._frames.memory.strips
        return Window(self._transport.handle, address_of(cells), cells.nbytes, strips)

    def _as_filled(
        self, room: Room, names: Sequence[Name], most: int
    ) -> Iterator[list[tuple[Name, int]]]:
        """The names with their frames, as soon as those hold their pages."""
        frames = room.frames
        assert frames is not None
        if not all(name in room.places for name in names):
            raise OSError("it asked for a page that was not offered")
        while names:
            if not room.await_page(room.places[names[0]][1], self._timeout_s):
                raise OSError("the prompt has failed or is late")
            batch = list(takewhile(lambda name: room.places[name][1] < room.copied, names[:most]))
            places = [room.places[name] for name in batch]
            while not self._frames.filled(frames[:, [position for _, position in places]]):
                time.sleep(POLL_S)
            yield [(name, int(frames[place])) for name, place in zip(batch, places, strict=True)]
            names = names[len(batch) :]
