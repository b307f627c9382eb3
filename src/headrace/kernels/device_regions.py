"""Reserved addresses on an NVIDIA GPU, behind which memory is mapped and unmapped."""

from types import SimpleNamespace

import torch
from cuda.bindings import driver

from headrace.kernels.driver_calls import checked


class DeviceRegion:
    """It lasts as long as the process, since graphs hold its addresses."""

    def __init__(self, size: int, device: torch.device) -> None:
        torch.cuda.synchronize(device)  # which also gives this thread the device's context
        index = torch.cuda.current_device() if device.index is None else device.index
        self._kind = kind = driver.CUmemAllocationProp()
        kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = access = driver.CUmemAccessDesc()
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for place in (kind.location, access.location):
            place.type, place.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, index
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        unit = checked(driver.cuMemGetAllocationGranularity(kind, least))
        self._size = size + -size % unit
        self._address = checked(driver.cuMemAddressReserve(self._size, 0, 0, 0))
        self._mapped = False
        self._attach()
        # torch asks the driver whose the address is, so it must be mapped by now.
        layout = {"shape": (self._size,), "typestr": "|u1", "version": 2}
        layout["data"] = int(self._address), False
        self.cells = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout))
        if self.cells.data_ptr() != int(self._address):
            raise RuntimeError("torch copied a reserved region instead of viewing it")
        self.cells.zero_()

    def unmap(self) -> None:
        if self._mapped:
            checked(driver.cuMemUnmap(self._address, self._size))
            self._mapped = False

    def map(self) -> None:
        if not self._mapped:
            self._attach()
            self.cells.zero_()

    def _attach(self) -> None:
        handle = checked(driver.cuMemCreate(self._size, self._kind, 0))
        try:
            checked(driver.cuMemMap(self._address, self._size, 0, handle, 0))
        finally:
            checked(driver.cuMemRelease(handle))  # the mapping alone now keeps the memory
        self._mapped = True
        checked(driver.cuMemSetAccess(self._address, self._size, [self._access], 1))
