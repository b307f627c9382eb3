"""Storage whose memory can be given back and taken again.

Recordings hold addresses, so they survive this where the device `keeps_addresses`.
"""

import mmap
from contextlib import suppress
from typing import Protocol

import torch
from torch import Tensor

from headrace.kernels.accelerator import is_nvidia, runtime

# Python names this flag only from 3.13. Without it, Linux refuses a pool larger than free memory.
MAP_NORESERVE = 0x4000
_SCAN_BYTES = 2**26
# A GPU maps 2 MiB at a time, which would more than double anything smaller than this.
_LEAST_DEVICE_BYTES = 2**20


class Region(Protocol):
    cells: Tensor  # uint8

    def unmap(self) -> None: ...

    def map(self) -> None:
        """The cells are zero afterwards. Mapping twice, like unmapping twice, does nothing."""


class _HostRegion:
    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
        with suppress(OSError):  # a kernel without huge pages refuses the advice
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self.cells = torch.frombuffer(self._memory, dtype=torch.uint8)

    def unmap(self) -> None:
        self._memory.madvise(mmap.MADV_DONTNEED)

    def map(self) -> None:
        """Pages come back as they are written."""


class _MovingRegion:
    """The portable twin of `DeviceRegion`. Its views follow it to its new address."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.cells = torch.zeros(size, dtype=torch.uint8, device=device)

    def unmap(self) -> None:
        self.cells.untyped_storage().resize_(0)

    def map(self) -> None:
        storage = self.cells.untyped_storage()
        if not storage.nbytes():
            storage.resize_(len(self.cells))
            self.cells.zero_()


def keeps_addresses(device: torch.device) -> bool:
    return device.type == "cpu" or is_nvidia(device)


class ReleasableArena:
    """With `backed_up`, the contents wait in host memory. Otherwise they come back as zeros."""

    def __init__(self, device: torch.device, backed_up: bool = False) -> None:
        self.released = False
        self._device, self._backed_up = device, backed_up
        self._regions: list[Region] = []
        self._constant: list[Region] = []
        self._backups: list[Tensor] = []

    def zeros(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        region: Region
        if self._device.type == "cpu":
            region = _HostRegion(size + -size % mmap.PAGESIZE or mmap.PAGESIZE)
        elif size < _LEAST_DEVICE_BYTES:
            return torch.zeros(count, dtype=dtype, device=self._device)
        elif keeps_addresses(self._device):
            from headrace.kernels.device_regions import DeviceRegion

            region = DeviceRegion(size, self._device)
        else:
            region = _MovingRegion(size, self._device)
        self._regions.append(region)
        return region.cells[:size].view(dtype)

    def keep_constants(self) -> None:
        """Never release what holds a value by now, such as a rotary table: none would refill it."""
        self._constant += [region for region in self._regions if _holds_values(region.cells)]
        self._regions = [region for region in self._regions if region not in self._constant]

    def release(self) -> None:
        if self.released:
            return
        self._wait()
        if self._backed_up:
            self._backups = [region.cells.to("cpu", copy=True) for region in self._regions]
        self.released = True
        for region in self._regions:
            region.unmap()
        self._empty_cache()

    def resume(self) -> None:
        """If the memory is not there, it raises and stays released."""
        if not self.released:
            return
        self._empty_cache()
        try:
            for region in self._regions:
                region.map()
        except RuntimeError:
            self._wait()
            for region in self._regions:
                region.unmap()
            raise
        for region, backup in zip(self._regions, self._backups, strict=False):
            region.cells.copy_(backup)
        self._wait()
        self._backups, self.released = [], False

    def _wait(self) -> None:
        if self._device.type != "cpu":
            runtime(self._device).synchronize(self._device)

    def _empty_cache(self) -> None:
        """Torch keeps what it has freed, such as an update's tensors, from every other user."""
        if self._device.type != "cpu":
            runtime(self._device).empty_cache()


def _holds_values(cells: Tensor) -> bool:
    # A pool may be most of the memory, so only the ends of a large region are looked at.
    return bool(cells[:_SCAN_BYTES].any() or cells[_SCAN_BYTES:][-_SCAN_BYTES:].any())
