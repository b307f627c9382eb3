"""Host memory for pages, which every rank maps. A frame holds one page of one group.

Each rank's piece of a frame lies in a region of its own, so that its copies are long runs. A whole
page, as stores see it, is [layers, halves, KV heads, bytes] however the ranks divide it.
For CUDA IPC the frames lie in a GPU's memory instead, and only the ranks' progress is on the host.
"""

import math
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.core.arrays import Keys
from headrace.core.copies import Cells, Lane, Share
from headrace.stores.transport import Rows, Strip, Window

Bytes: TypeAlias = NDArray[np.uint8]

_ALIGNMENT = 2**16  # the largest page of common kernels: pinned ranges must not share one
PROGRESS_BYTES = _ALIGNMENT


class Piece(Struct, frozen=True):
    """What one rank holds of each page of a group."""

    stage: int
    first_head: int
    shape: tuple[int, int, int, int]  # layers, halves, heads and bytes


@dataclass(frozen=True)
class _Region:
    piece: Piece
    ranks: list[int]
    first_layer: int

    @property
    def place(self) -> tuple[slice, slice, slice]:
        """Where it lies in the whole page."""
        (layers, _, heads, _), head = self.piece.shape, self.piece.first_head
        layer = self.first_layer
        return slice(layer, layer + layers), slice(None), slice(head, head + heads)


class Layout:
    """`pieces` are by rank and group."""

    def __init__(self, pieces: Sequence[Sequence[Piece]]) -> None:
        self.ranks = len(pieces)
        self.regions = [_regions(group) for group in zip(*pieces, strict=True)]
        self.shapes = []
        for *_, last in self.regions:
            (layers, _, heads), (_, halves, _, width) = last.place, last.piece.shape
            self.shapes.append((layers.stop, halves, heads.stop, width))
        self.page_bytes = [math.prod(shape) for shape in self.shapes]

    def size_bytes(self, frames: Sequence[int]) -> int:
        groups = zip(self.regions, frames, strict=True)
        sizes = (count * math.prod(r.piece.shape) for regions, count in groups for r in regions)
        return PROGRESS_BYTES + sum(map(_aligned, sizes))


class HostMemory:
    """`buffer` begins with the progress. The frames follow it, unless `cells` are given."""

    def __init__(
        self, layout: Layout, frames: Sequence[int], buffer: mmap.mmap, cells: Cells | None = None
    ) -> None:
        self.layout, self.frames = layout, frames
        memory, offset = np.frombuffer(buffer, np.uint8), 0
        progress = memory[:PROGRESS_BYTES].view(np.int64)
        self.progress: Keys = progress.reshape(-1, len(Lane))[: layout.ranks]
        self.cells = memory[PROGRESS_BYTES:] if cells is None else cells
        self.strips: list[list[Strip]] = []  # one for each region
        for regions, count in zip(layout.regions, frames, strict=True):
            self.strips.append([])
            for region in regions:
                piece = region.piece
                strip = Strip(offset, region.first_layer, piece.first_head, piece.shape)
                self.strips[-1].append(strip)
                offset += _aligned(count * math.prod(piece.shape))

    def share_of(self, rank: int) -> list[Share | None]:
        shares: list[Share | None] = [None] * len(self.frames)
        for group, count in enumerate(self.frames):
            for region, strip in zip(self.layout.regions[group], self.strips[group], strict=True):
                if rank in region.ranks:
                    nbytes = count * math.prod(strip.shape)
                    shares[group] = Share(strip.offset, nbytes, region.ranks[0] == rank)
        return shares

    def done(self, lane: Lane) -> int:
        """The last serial that every rank has finished."""
        return int(self.progress[:, lane].min())

    def read(self, group: int, frame: int, page: Bytes) -> None:
        for part, span in self._parts(group, frame, page):
            part[:] = self.cells[span].reshape(part.shape)

    def write(self, group: int, frame: int, page: Bytes) -> None:
        for part, span in self._parts(group, frame, page):
            self.cells[span] = part.ravel()

    def copies_from(self, window: Window, source: int, group: int, frame: int) -> list[Rows]:
        """What fills a frame from one of another server, however its ranks divide a page."""
        strips = window.strips[group] if group < len(window.strips) else []
        pairs = product(self.strips[group], strips)
        copies = [rows for own, theirs in pairs if (rows := _overlap(own, frame, theirs, source))]
        wanted = sum(math.prod(own.shape) for own in self.strips[group])
        if sum(copy.rows * copy.width for copy in copies) != wanted or not all(
            0 <= copy.source <= window.nbytes - (copy.rows - 1) * copy.source_pitch - copy.width
            for copy in copies
        ):
            raise OSError("its frames do not lie as it says")
        return copies

    def _parts(self, group: int, frame: int, page: Bytes) -> Iterator[tuple[Bytes, slice]]:
        """Each region's part of a page, and where that lies in the cells."""
        whole = page.reshape(self.layout.shapes[group])
        for region, strip in zip(self.layout.regions[group], self.strips[group], strict=True):
            size = math.prod(strip.shape)
            start = strip.offset + int(frame) * size
            yield whole[region.place], slice(start, start + size)


def _overlap(own: Strip, frame: int, theirs: Strip, source: int) -> Rows | None:
    """A row for each layer and half, of the heads that both strips hold."""
    both = own, theirs
    layer, head = max(s.first_layer for s in both), max(s.first_head for s in both)
    layers = min(s.first_layer + s.shape[0] for s in both) - layer
    heads = min(s.first_head + s.shape[2] for s in both) - head
    if layers <= 0 or heads <= 0:
        return None
    _, halves, _, width = own.shape

    def end(strip: Strip, frame: int) -> tuple[int, int]:
        pitch = strip.shape[2] * width
        row = (frame * strip.shape[0] + layer - strip.first_layer) * halves
        return strip.offset + row * pitch + (head - strip.first_head) * width, pitch

    return Rows(*end(own, frame), *end(theirs, source), layers * halves, heads * width)


def _regions(pieces: Sequence[Piece]) -> list[_Region]:
    """One for each distinct piece, in the order of the ranks, which is by stage and head."""
    layers = {piece.stage: piece.shape[0] for piece in pieces if piece.shape[0]}
    return [
        _Region(
            piece,
            [rank for rank, other in enumerate(pieces) if other == piece],
            sum(count for stage, count in layers.items() if stage < piece.stage),
        )
        for piece in dict.fromkeys(pieces)
        if piece.shape[0]
    ]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
