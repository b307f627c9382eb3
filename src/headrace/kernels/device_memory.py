"""Memory on an NVIDIA GPU's side of the bus, by address: pinning, copies, and CUDA IPC.

These go through the driver: a failure in the runtime would be reported again by the next kernel.
"""

import ctypes
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver
from numpy.typing import NDArray

from headrace.kernels.driver_calls import checked

_HANDLE_BYTES = 64
_SEAL_BYTES = 512  # which keeps what follows aligned


def pin(array: NDArray[Any]) -> None:
    checked(driver.cuMemHostRegister(array.ctypes.data, array.nbytes, 0))


def unpin(array: NDArray[Any]) -> None:
    driver.cuMemHostUnregister(array.ctypes.data)


def copy_rows(
    stream: int,
    target: int,
    target_pitch: int,
    source: int,
    source_pitch: int,
    rows: int,
    width: int,
) -> None:
    """Queue a copy between any two memories. torch would pack a host's rows on the CPU first."""
    if rows == 1 or target_pitch == source_pitch == width:
        checked(driver.cuMemcpyAsync(target, source, rows * width, driver.CUstream(stream)))
        return
    copy = driver.CUDA_MEMCPY2D()
    copy.srcMemoryType = copy.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_UNIFIED
    copy.dstDevice, copy.dstPitch = target, target_pitch
    copy.srcDevice, copy.srcPitch = source, source_pitch
    copy.Height, copy.WidthInBytes = rows, width
    checked(driver.cuMemcpy2DAsync(copy, driver.CUstream(stream)))


class Courier:
    """Copies for threads beside the loop, on a stream that no step waits for."""

    def __init__(self, device: torch.device) -> None:
        torch.cuda.synchronize(device)  # which gives this thread the device's context
        self._context = checked(driver.cuCtxGetCurrent())
        self._stream = torch.cuda.Stream(device, priority=-1)

    def call(self, function: Any, *arguments: Any) -> Any:
        checked(driver.cuCtxSetCurrent(self._context))
        return checked(function(*arguments))

    def copy(self, copies: Iterable[Sequence[int]]) -> None:
        """Each is as for `copy_rows`. None is under way afterwards, even if one failed."""
        checked(driver.cuCtxSetCurrent(self._context))
        try:
            for copy in copies:
                copy_rows(self._stream.cuda_stream, *copy)
        finally:
            self._stream.synchronize()


class SharedBuffer:
    """GPU memory that other processes of this host open by its `handle`. Slices are bytes.

    It is not torch's, since only a whole plain allocation has a handle. The driver's handles are
    unique only within a host, so ours ends in a random seal that the allocation begins with.
    Its maker keeps it until that process ends, since others may have it open.
    """

    def __init__(self, courier: Courier, nbytes: int, handle: bytes | None = None) -> None:
        self.courier, self.nbytes = courier, nbytes
        seal = slice(0, _SEAL_BYTES)
        if handle is None:
            self.address = int(courier.call(driver.cuMemAlloc, _SEAL_BYTES + nbytes))
            exported = courier.call(driver.cuIpcGetMemHandle, self.address)
            handle = ctypes.string_at(exported.getPtr(), _HANDLE_BYTES) + os.urandom(_SEAL_BYTES)
            self[seal] = np.frombuffer(handle[_HANDLE_BYTES:], np.uint8)
        else:
            imported = driver.CUipcMemHandle()
            ctypes.memmove(imported.getPtr(), handle.ljust(_HANDLE_BYTES), _HANDLE_BYTES)
            flags = int(driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
            self.address = int(courier.call(driver.cuIpcOpenMemHandle, imported, flags))
            close = weakref.finalize(self, courier.call, driver.cuIpcCloseMemHandle, self.address)
            close.atexit = False
            if self[seal].tobytes() != handle[_HANDLE_BYTES:]:
                close()
                raise OSError("its GPU is on another host")
        self.handle = handle
        self.address += _SEAL_BYTES

    def __getitem__(self, span: slice) -> NDArray[np.uint8]:
        out = np.empty(size := span.stop - span.start, np.uint8)
        self.courier.copy([(out.ctypes.data, size, self.address + span.start, size, 1, size)])
        return out

    def __setitem__(self, span: slice, values: NDArray[np.uint8]) -> None:
        size = span.stop - span.start
        assert values.flags.c_contiguous and values.nbytes == size
        self.courier.copy([(self.address + span.start, size, values.ctypes.data, size, 1, size)])
