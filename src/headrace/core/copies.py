"""Copies of pages between a rank's pools and host memory. They are ordered with its steps."""

from enum import IntEnum
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.core.arrays import Ints


class Lane(IntEnum):
    """Copies of one lane end in the order of their serials. The two lanes run side by side."""

    SAVE = 0
    LOAD = 1


class Copy(Struct, frozen=True, eq=False, tag=True):
    """It begins once the steps launched so far are done, and later steps do not wait for it."""

    lane: Lane
    serial: int
    group: int
    pages: Ints
    frames: Ints  # the place of each page in host memory


class Fence(Struct, frozen=True, tag=True):
    """Whatever is launched from now on waits for the lane's copies so far."""

    lane: Lane


CopyOrder: TypeAlias = Copy | Fence


class DeviceCells(Protocol):
    """Frames in a GPU's memory. Reading or writing a slice waits for its copy."""

    address: int
    nbytes: int
    handle: bytes

    def __getitem__(self, span: slice) -> NDArray[np.uint8]: ...

    def __setitem__(self, span: slice, values: NDArray[np.uint8]) -> None: ...


Cells: TypeAlias = NDArray[np.uint8] | DeviceCells  # the bytes of all frames


def address_of(cells: Cells) -> int:
    return cells.ctypes.data if isinstance(cells, np.ndarray) else cells.address


class Share(NamedTuple):
    """Where a rank's pieces of a group's frames lie. Of ranks with the same ones, one saves."""

    offset: int
    nbytes: int
    saves: bool
