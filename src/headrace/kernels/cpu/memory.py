"""Where weights and temporaries live."""

import mmap
import weakref
from collections import defaultdict
from contextlib import suppress
from math import prod
from typing import Protocol

import torch
from torch import Tensor

from headrace.kernels.arenas import MAP_NORESERVE

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
# Matrices share chunks, since each alone would round up to a huge page.
_CHUNK_BYTES = 256 << 20


def _reserve(size: int) -> memoryview:
    """Zeroed bytes that take memory only where written, on huge pages if they fill one."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    if size < _HUGE_PAGE:
        return memoryview(mmap.mmap(-1, size, flags))
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags)
    with suppress(OSError):  # a kernel without huge pages refuses the advice
        memory.madvise(mmap.MADV_HUGEPAGE)
    start = -_address(memoryview(memory)) % _HUGE_PAGE
    return memoryview(memory)[start : start + size]


def _address(memory: memoryview) -> int:
    return torch.frombuffer(memory, dtype=torch.uint8).data_ptr()


def on_huge_pages(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(_reserve(prod(shape) * dtype.itemsize), dtype=dtype).view(shape)


class Storage(Protocol):
    def zeros(self, count: int, dtype: torch.dtype) -> Tensor: ...


class Arena:
    """Long-lived storage, handed out in order. A chunk is unmapped with its last tensor."""

    def __init__(self) -> None:
        self._rest = memoryview(b"")

    def zeros(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        size += -size % _CACHE_LINE
        if size > len(self._rest):
            self._rest = _reserve(max(size, _CHUNK_BYTES))
        memory, self._rest = self._rest[:size], self._rest[size:]
        return torch.frombuffer(memory, dtype=dtype, count=count)


class Pool:
    """Float32 temporaries, in blocks whose sizes are powers of two.

    A block is free again once the last view of its tensor is gone, and stays mapped as long as the
    pool, so a recorded call may keep its address. The block freed last is taken first, while it is
    still in the cache.
    """

    def __init__(self) -> None:
        self.reserved_bytes = 0
        self._free: defaultdict[int, list[memoryview]] = defaultdict(list)
        self._blocks: dict[int, memoryview] = {}  # by address

    def empty(self, *shape: int) -> Tensor:
        count = prod(shape)
        if count == 0:
            return torch.empty(shape, dtype=torch.float32)
        size = max(mmap.PAGESIZE, 1 << (4 * count - 1).bit_length())
        free = self._free[size]
        block = free.pop() if free else self._new_block(size)
        lease = memoryview(block)  # which the tensor's storage holds for as long as it lives
        weakref.finalize(lease, free.append, block)
        return torch.frombuffer(lease, dtype=torch.float32, count=count).view(shape)

    def owns(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._blocks

    def unleased(self, tensor: Tensor) -> Tensor:
        """The same cells, for recorded code that must not keep their block from being reused."""
        if not self.owns(tensor):
            return tensor
        cells = torch.frombuffer(
            self._blocks[tensor.untyped_storage().data_ptr()], dtype=tensor.dtype
        )
        return cells.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _new_block(self, size: int) -> memoryview:
        block = _reserve(size)
        self.reserved_bytes += size
        self._blocks[_address(block)] = block
        return block
