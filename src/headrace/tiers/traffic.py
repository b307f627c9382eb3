"""Orders copies, and makes steps wait for one only when they might overtake it."""

from collections.abc import Callable, Sequence

import numpy as np

from headrace.cache.pool import MISSING
from headrace.core.arrays import Ints
from headrace.core.copies import Copy, CopyOrder, Fence, Lane
from headrace.tiers.frames import Frames


class Traffic:
    """A copy holds no page of the device. If one is freed under it, a fence follows."""

    def __init__(
        self, frames: Frames, pool_sizes: Sequence[int], send: Callable[[CopyOrder], None]
    ) -> None:
        self._frames, self._send = frames, send
        self._ordered = [0 for _ in Lane]
        self._fenced = [0 for _ in Lane]
        self._last_copy = [np.zeros((len(Lane), size), np.int64) for size in pool_sizes]

    def copy(self, lane: Lane, pages: Ints, frames: Ints) -> None:
        """Copy wherever there is a frame, which stays pinned meanwhile."""
        # The first group goes last: it is the largest, and the one whose load a step overlaps.
        for group in reversed(range(len(pages))):
            own_pages, own_frames = pages[group], frames[group]
            if (where := own_frames != MISSING).any():
                serial = self._ordered[lane] = self._ordered[lane] + 1
                self._last_copy[group][lane, own_pages[where]] = serial
                if lane is Lane.SAVE:
                    self._frames.saved_by[group][own_frames[where]] = serial
                self._send(Copy(lane, serial, group, own_pages[where], own_frames[where]))
        self._frames.pin(frames)
        self._frames.unpin_after(lane, self._ordered[lane], frames)

    def overtakable(self, lane: Lane) -> bool:
        """Whether the next step could run before one of the lane's copies."""
        return self._ordered[lane] > self._passed(lane)

    def fence(self, lane: Lane) -> None:
        self._fenced[lane] = self._ordered[lane]
        self._send(Fence(lane))

    def guard(self, group: int, pages: Ints) -> None:
        """These pages are about to get other contents."""
        for lane, serial in zip(Lane, self._last_copy[group][:, pages].max(1), strict=True):
            if serial > self._passed(lane):
                self.fence(lane)

    def _passed(self, lane: Lane) -> int:
        return max(self._fenced[lane], self._frames.memory.done(lane))
