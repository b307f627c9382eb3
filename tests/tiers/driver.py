"""NVIDIA's driver, played on the CPU within one process, so that its callers run without a GPU."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from headrace.engine.tiers import cuda_ipc
from headrace.runner import copier


def play_driver(monkeypatch):
    driver = pytest.importorskip("cuda.bindings.driver")
    fine, allocations = driver.CUresult.CUDA_SUCCESS, {}

    def allocate(nbytes):
        cells = ctypes.create_string_buffer(nbytes)
        allocations[ctypes.addressof(cells)] = cells
        return fine, driver.CUdeviceptr(ctypes.addressof(cells))

    def export(address):
        handle = driver.CUipcMemHandle()
        ctypes.c_uint64.from_address(handle.getPtr()).value = address
        return fine, handle

    def open_handle(handle, flags):
        address = ctypes.c_uint64.from_address(handle.getPtr()).value
        if address not in allocations:
            return driver.CUresult.CUDA_ERROR_INVALID_HANDLE, None
        return fine, driver.CUdeviceptr(address)

    def copy(target, source, nbytes, stream):
        ctypes.memmove(target, source, nbytes)
        return (fine,)

    def copy_2d(rows, stream):
        assert rows.WidthInBytes <= min(rows.srcPitch, rows.dstPitch)
        for row in range(rows.Height):
            target = int(rows.dstDevice) + row * rows.dstPitch
            copy(target, int(rows.srcDevice) + row * rows.srcPitch, rows.WidthInBytes, stream)
        return (fine,)

    calls = {"cuMemAlloc": allocate, "cuIpcGetMemHandle": export, "cuIpcOpenMemHandle": open_handle}
    calls |= {"cuMemcpyAsync": copy, "cuMemcpy2DAsync": copy_2d}
    idle = "cuMemFree cuIpcCloseMemHandle cuMemHostRegister cuMemHostUnregister cuCtxSetCurrent"
    calls |= dict.fromkeys([*idle.split(), "cuCtxGetCurrent"], lambda *_: (fine,))
    for name, call in calls.items():
        monkeypatch.setattr(driver, name, call)
    monkeypatch.setattr(driver, "CUstream", int)
    for module in (copier, cuda_ipc):
        monkeypatch.setattr(module, "is_nvidia", lambda _: True)
    stream = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
    monkeypatch.setattr(torch.cuda, "Stream", lambda *_, **__: stream)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
