"""Copies pages between this rank's pools and the frames, each lane on a stream of its own."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.core.arrays import Ints, Keys
from headrace.core.copies import Cells, Copy, CopyOrder, Fence, Lane, Share, address_of
from headrace.decoding.transfer import upload
from headrace.kernels.accelerator import is_nvidia, runtime, side_stream
from headrace.runner.incoming import Wait
from headrace.runner.state import DeviceState

log = logging.getLogger(__name__)

# A page's layers lie apart on the device. They are gathered there, so that the bus sees long runs.
# A step's own upload may have to wait for one such part.
_STAGED_BYTES = 32 * 2**20
# Bands multiply the calls. With less than this in each, the host could not keep the bus busy.
_LEAST_CALL_BYTES = 4 * 2**20


class Queue:
    """Work beside the steps, after those that were launched before. A CPU does it at once."""

    def __init__(self, device: torch.device) -> None:
        # Its kernels are short, and the bus is idle while they wait for their turn.
        self.stream = side_stream(device, urgent=True)
        self.handle = getattr(self.stream, "cuda_stream", 0)  # for NVIDIA's driver

    def run(self, works: Sequence[Callable[[], None]]) -> list[Wait]:
        """Returns a wait for the end of each."""
        if self.stream is None:
            for work in works:
                work()
            return [lambda: None] * len(works)
        self.stream.wait_stream(runtime(self.stream.device).current_stream(self.stream.device))
        waits: list[Wait] = []
        with runtime(self.stream.device).stream(self.stream):
            for work in works:
                work()
                waits.append(self.stream.record_event().wait)
        return waits


class Copier:
    """`shares` are by group, if this rank has any of its layers.

    `progress` gets the last serial that each lane has finished, in memory that rank 0 reads.
    """

    def __init__(
        self, state: DeviceState, cells: Cells, shares: Sequence[Share | None], progress: Keys
    ) -> None:
        self._device = device = state.pools[0].device
        self._cells, self._progress = cells, torch.from_numpy(progress)
        self._groups = {
            group: (_as_words(pool), share)
            for group, (pool, share) in enumerate(zip(state.pools, shares, strict=True))
            if share is not None
        }
        self._queues = [Queue(device) for _ in Lane]
        self._waits: list[list[Wait]] = [[lambda: None] for _ in Lane]  # for each one's last copy
        self._incoming = state.incoming
        self._driver: Any = None
        self._pinned: list[NDArray[Any]] = []
        if is_nvidia(device):
            from headrace.kernels import device_memory

            self._driver = device_memory
            self._pin(progress)
            if isinstance(cells, np.ndarray):
                self._incoming.possible = True
                for _, share in self._groups.values():
                    self._pin(cells[share.offset :][: share.nbytes])

    def obey(self, order: CopyOrder) -> None:
        if isinstance(order, Fence):
            waits = self._waits[order.lane]
            waits[0]()
            if order.lane is Lane.LOAD:
                self._incoming.waits = waits if len(waits) > 1 else ()
            return
        if order.lane is Lane.SAVE:
            self._incoming.finish()  # a fence holds back saves as it does steps
        bands = self._bands(order)
        works = [partial(self._copy, order, layers) for layers in bands]
        *waits, done = self._queues[order.lane].run([*works, partial(self._note, order)])
        self._waits[order.lane] = waits if len(bands) > 1 else [done]

    def close(self) -> None:
        for queue in self._queues:
            if queue.stream is not None:
                queue.stream.synchronize()
        while self._pinned:
            self._driver.unpin(self._pinned.pop())

    def _bands(self, order: Copy) -> list[slice]:
        """The layers to copy, in turn."""
        if order.group not in self._groups:
            return []
        pool, share = self._groups[order.group]
        if order.lane is Lane.SAVE:
            return [slice(0, len(pool))] if share.saves else []
        height, runs = self._incoming.height, len(list(_runs(np.sort(order.frames))))
        call_bytes = len(order.frames) * pool[:height, 0].nbytes // runs
        if order.group or not self._incoming.possible or call_bytes < _LEAST_CALL_BYTES:
            height = len(pool)
        return [slice(first, first + height) for first in range(0, len(pool), height)]

    def _copy(self, order: Copy, layers: slice) -> None:
        whole, share = self._groups[order.group]
        pool, by_frame = whole[layers], order.frames.argsort()
        frames = order.frames[by_frame]
        pages = upload(order.pages[by_frame].astype(np.int64), self._device)
        layer_bytes = pool[0, 0].nbytes
        origin, pitch = share.offset + layers.start * layer_bytes, len(whole) * layer_bytes
        step = max(_STAGED_BYTES // (len(pool) * layer_bytes), 1)
        for first in range(0, len(frames), step):
            own = pages[first : first + step]
            if order.lane is Lane.SAVE:
                staged = pool[:, own].transpose(0, 1).contiguous()
            else:
                staged = pool.new_empty((len(own), len(pool), pool.shape[2]))
            rows = staged.view(len(own), -1).view(torch.uint8)
            for here, frame in _runs(frames[first : first + step]):
                self._move(order.lane, rows[here], origin + frame * pitch, pitch)
            if order.lane is Lane.LOAD:
                pool[:, own] = staged.transpose(0, 1)

    def _move(self, lane: Lane, rows: Tensor, offset: int, pitch: int) -> None:
        """Between these bytes on the device, and rows that lie `pitch` apart in the frames."""
        if self._driver is None:
            there = torch.from_numpy(self._cells).as_strided(rows.shape, (pitch, 1), offset)
            target, source = (there, rows) if lane is Lane.SAVE else (rows, there)
            target.copy_(source, non_blocking=True)
            return
        ends = [(rows.data_ptr(), rows.shape[1]), (address_of(self._cells) + offset, pitch)]
        to, of = ends[::-1] if lane is Lane.SAVE else ends
        self._driver.copy_rows(self._queues[lane].handle, *to, *of, *rows.shape)

    def _note(self, order: Copy) -> None:
        serial = torch.full((), order.serial, dtype=torch.int64, device=self._device)
        self._progress[int(order.lane)].copy_(serial, non_blocking=True)

    def _pin(self, array: NDArray[Any]) -> None:
        try:
            self._driver.pin(array)
        except OSError as error:
            log.warning("Cannot pin host memory, so its copies will hold up steps: %s", error)
        else:
            self._pinned.append(array)


def _as_words(pool: Tensor) -> Tensor:
    """[layers, pages, words]. Indexing moves an element at a time, so the widest is the fastest."""
    rows = pool.view(*pool.shape[:2], -1)
    kinds = torch.int64, torch.int32, torch.int16, torch.uint8
    return rows.view(next(kind for kind in kinds if rows[0, 0].nbytes % kind.itemsize == 0))


def _runs(frames: Ints) -> Iterator[tuple[slice, int]]:
    """Each run of consecutive frames: where it lies in `frames`, and its first frame."""
    edges = [0, *(np.flatnonzero(np.diff(frames) != 1) + 1).tolist(), len(frames)]
    for start, end in pairwise(edges):
        yield slice(start, end), int(frames[start])
