"""Which page each frame of host memory holds, and which frame is given up first."""

import threading
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from headrace.cache.audit import require
from headrace.cache.pool import MISSING, present
from headrace.core.arrays import Flags, Ints
from headrace.core.copies import Lane
from headrace.tiers.memory import HostMemory


class _Pool:
    """A frame is free, pinned, or idle: it has a key and no pin."""

    def __init__(self, size: int) -> None:
        self.by_key: dict[bytes, int] = {}
        self.keys: dict[int, bytes] = {}
        self.pins = [0] * size
        self.idle: OrderedDict[int, None] = OrderedDict()  # the next to go is the first
        self.free = list(range(size))[::-1]

    def pin(self, frame: int) -> None:
        self.pins[frame] += 1
        self.idle.pop(frame, None)

    def unpin(self, frame: int) -> None:
        self.pins[frame] -= 1
        if self.pins[frame]:
            return
        if frame in self.keys:
            self.idle[frame] = None
        else:
            self.free.append(frame)

    def take(self) -> int:
        if self.free:
            frame = self.free.pop()
        else:
            frame, _ = self.idle.popitem(last=False)
            del self.by_key[self.keys.pop(frame)]
        self.pins[frame] = 1
        return frame


class Frames:
    """Frames come as [groups, positions], with gaps. The loop and the stores' threads share this.

    Whoever reads or writes a frame pins it first, so no late copy can reach another page.
    """

    def __init__(self, memory: HostMemory) -> None:
        self.memory = memory
        self.usable = list(memory.frames)  # by group: all but those that stay pinned for good
        self.lock = threading.RLock()  # for a caller to make several calls as one
        self.saved_by = [np.zeros(size, np.int64) for size in memory.frames]  # a copy's serial
        self.stored = [np.zeros(size, np.bool_) for size in memory.frames]  # or on its way there
        self._pools = [_Pool(size) for size in memory.frames]
        self._copying: list[tuple[Lane, int, Ints]] = []

    def find(self, keys: Sequence[bytes]) -> Ints:
        """Unless the lock is held until they are pinned, these frames may change hands."""
        with self.lock:
            found = [[pool.by_key.get(key, MISSING) for key in keys] for pool in self._pools]
        return np.array(found, np.int32)

    def room(self) -> list[int]:
        """How many frames each group could take."""
        with self.lock:
            done = [self.memory.done(lane) for lane in Lane]
            copying, self._copying = self._copying, []
            for lane, serial, frames in copying:
                if serial <= done[lane]:
                    self.unpin(frames)
                else:
                    self._copying.append((lane, serial, frames))
            return [len(pool.free) + len(pool.idle) for pool in self._pools]

    def take(self, wanted: Flags) -> Ints | None:
        """A pinned frame without a key wherever one is wanted, or None if there are too few."""
        counts = wanted.sum(1).tolist()
        with self.lock:
            if any(count > room for count, room in zip(counts, self.room(), strict=True)):
                return None
            frames = np.full(wanted.shape, MISSING, np.int32)
            for group, pool in enumerate(self._pools):
                frames[group, wanted[group]] = taken = [pool.take() for _ in range(counts[group])]
                self.saved_by[group][taken], self.stored[group][taken] = 0, False
            return frames

    def name(self, frames: Ints, keys: Sequence[bytes]) -> None:
        """Let others find these pinned frames. A page that has one already keeps it."""
        with self.lock:
            for pool, own in zip(self._pools, frames.tolist(), strict=True):
                for frame, key in zip(own, keys, strict=True):
                    if frame != MISSING and pool.by_key.setdefault(key, frame) == frame:
                        pool.keys[frame] = key

    def pin(self, frames: Ints) -> None:
        with self.lock:
            for pool, own in zip(self._pools, frames, strict=True):
                for frame in present(own).tolist():
                    pool.pin(frame)

    def unpin(self, frames: Ints) -> None:
        """From the last position on, so that a prefix outlasts what depends on it."""
        with self.lock:
            for pool, own in zip(self._pools, frames, strict=True):
                for frame in present(own[::-1]).tolist():
                    pool.unpin(frame)

    def unpin_after(self, lane: Lane, serial: int, frames: Ints) -> None:
        with self.lock:
            self._copying.append((lane, serial, frames))
            self.room()

    def last_save(self, frames: Ints) -> int:
        serials = [by[present(own)] for by, own in zip(self.saved_by, frames, strict=True)]
        return int(np.concatenate(serials).max(initial=0))

    def filled(self, frames: Ints) -> bool:
        """Whether every rank has finished saving to these frames."""
        return self.last_save(frames) <= self.memory.done(Lane.SAVE)

    def clear(self) -> None:
        with self.lock:
            for pool in self._pools:
                pool.free += pool.idle
                pool.idle, pool.by_key, pool.keys = OrderedDict(), {}, {}

    def audit(self) -> None:
        with self.lock:
            for pool in self._pools:
                pinned = [frame for frame, pins in enumerate(pool.pins) if pins]
                whole = sorted([*pool.free, *pool.idle, *pinned]) == list(range(len(pool.pins)))
                require(whole and min(pool.pins) >= 0, "a frame is lost or counted twice")
                require(pool.keys == {f: k for k, f in pool.by_key.items()}, "a key is astray")
