"""Brings one request's prefix from a store into host memory. It runs in a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np

from headrace.cache.pool import MISSING
from headrace.cache.retention import Retention, needed_of
from headrace.core.arrays import Flags, Ints
from headrace.stores import entry
from headrace.stores.peer import Peer
from headrace.stores.store import Name, Source, Store
from headrace.stores.transport import Rows, Unsettled
from headrace.tiers.frames import Frames
from headrace.tiers.storage import names_at

log = logging.getLogger(__name__)

_ROOM_POLL_S = 0.01


class Fetch:
    """`pinned` is what it found and brought. Its owner unpins that once the thread is done."""

    def __init__(
        self,
        frames: Frames,
        retentions: Sequence[Retention],
        identity: bytes,
        keys: Sequence[bytes],
        on_device: Flags,
    ) -> None:
        self._frames, self._retentions, self._identity = frames, retentions, identity
        self.keys, self._on_device = keys, on_device
        self._local = on_device | (frames.find(keys) != MISSING)
        self.local_pages = needed_of(retentions, self._local).shape[1]
        self.pinned = np.full(on_device.shape, MISSING, np.int32)
        self.cancelled = threading.Event()

    def from_store(self, store: Store) -> None:
        """Each page is usable as soon as it has come."""

        def keep(name: Name, frame: int | None) -> None:
            if frame is None:
                log.warning("Dropping the damaged entry %s from the cache's store", name)
                return store.drop(name)
            one = np.full((len(self.pinned), 1), MISSING, np.int32)
            one[name.group], self._frames.stored[name.group][frame] = frame, True
            self._frames.name(one, [name.key])

        if (new := self._reserve(self._ask(store), self._frames.room())) is not None:
            self._read(store, new, keep)

    def from_peer(self, peer: Peer, deadline_s: float) -> None:
        """Pages come before the prompt is known to be sound, so none is usable before the end."""

        def check(name: Name, frame: int | None) -> None:
            if frame is None:
                raise OSError("a page is missing or damaged")

        if not (offered := self._ask(peer)).any():
            return
        # Only now that the peer has its own frames: neither side then waits for the other's.
        while (new := self._reserve(offered, self._frames.usable)) is None:
            if self.cancelled.wait(_ROOM_POLL_S) or time.monotonic() > deadline_s:
                raise OSError("there is no room in host memory; raise --hicache-size")
        if self._read(peer, new, check) if peer.link is None else self._pull(peer, new):
            self._frames.name(new, self.keys)

    def _ask(self, source: Source) -> Flags:
        asked = ~self._local & (self.local_pages < len(self.keys))
        offered = np.zeros_like(asked)
        offered.T[asked.T] = source.has(names_at(self.keys, asked)[0])
        return offered

    def _reserve(self, offered: Flags, room: Sequence[int]) -> Ints | None:
        """Frames for the longest prefix that `room` allows, if they can be had now."""
        frames = self._frames
        with frames.lock:
            found = np.where(self._on_device, MISSING, frames.find(self.keys))
            had = (found != MISSING) | (offered & ~self._on_device)
            for group, rule in enumerate(self._retentions):
                if rule.behind is None:
                    had[group] &= had[group].cumsum() <= room[group]
                elif rule.behind > room[group]:
                    had[group] = False
            needed = np.zeros_like(had)
            prefix = needed_of(self._retentions, had | self._on_device)
            needed[:, : prefix.shape[1]] = prefix
            found[~needed] = MISSING
            frames.pin(found)
            if (new := frames.take(needed & had & (found == MISSING))) is None:
                frames.unpin(found)
            else:
                self.pinned = np.maximum(found, new)
            return new

    def _pull(self, peer: Peer, new: Ints) -> bool:
        """Copy the peer's frames straight into these. False if cut short."""
        assert peer.link is not None and peer.window is not None
        names, places = names_at(self.keys, new != MISSING)
        for sources in peer.locate(names):
            if self.cancelled.is_set():
                return False
            batch, places = places[: len(sources)], places[len(sources) :]
            copies: list[Rows] = []
            for (group, position), source in zip(batch, sources, strict=True):
                frame = int(new[group, position])
                copies += self._frames.memory.copies_from(peer.window, source, group, frame)
            try:
                peer.link.read(copies)
            except Unsettled:
                with self._frames.lock:  # they stay pinned, so that a late write harms nothing
                    for group, position in batch:
                        self.pinned[group, position] = MISSING
                        self._frames.usable[group] -= 1
                raise
        return True

    def _read(self, source: Source, new: Ints, took: Callable[[Name, int | None], None]) -> bool:
        """`took` hears of each entry's frame, or None if it is damaged. False if cut short."""
        memory, (names, places) = self._frames.memory, names_at(self.keys, new != MISSING)
        for stored, name, place in zip(source.get(names), names, places, strict=True):
            if stored is None or self.cancelled.is_set():
                return False
            size, frame = memory.layout.page_bytes[name.group], int(new[place])
            if (page := entry.page_of(stored, self._identity, name, size)) is not None:
                memory.write(name.group, frame, page)
            took(name, None if page is None else frame)
        return True
