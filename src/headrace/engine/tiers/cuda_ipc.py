"""Disaggregation on one host: frames in a GPU's memory, which a decode server copies directly."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from msgspec import Struct

from headrace.core.copies import Cells, address_of
from headrace.core.options import ServerArgs
from headrace.engine.ranks.participant import Participant
from headrace.kernels.accelerator import is_nvidia
from headrace.stores.transport import Rows, Window

if TYPE_CHECKING:
    from headrace.kernels.device_memory import SharedBuffer

log = logging.getLogger(__name__)

_STAGING_SHARE = 0.05  # of the GPU's memory


class _Opened(Struct, frozen=True):
    handle: bytes = b""
    failure: str = ""


def staging_bytes(args: ServerArgs, device: torch.device) -> int:
    """What the first rank's GPU sets aside for frames. With a host tier, they stay on the host."""
    wanted = args.disaggregation_transfer_backend == "cuda_ipc" and is_nvidia(device)
    if not wanted or args.disaggregation_mode == "null" or args.enable_hierarchical_cache:
        return 0
    if args.hicache_size:
        return int(args.hicache_size * 10**9)
    return int(_STAGING_SHARE * torch.cuda.get_device_properties(device).total_memory)


def share_staging(participant: Participant, device: torch.device, nbytes: int) -> Cells | None:
    """Every rank calls this, and all get the first one's buffer, or else none does."""
    from headrace.kernels.device_memory import Courier, SharedBuffer

    def attempt(handle: bytes | None) -> tuple[SharedBuffer | None, _Opened]:
        try:
            buffer = SharedBuffer(Courier(device), nbytes, handle)
        except OSError as error:
            return None, _Opened(failure=str(error))
        return buffer, _Opened(buffer.handle)

    leads = participant.mesh.rank == 0
    buffer, own = attempt(None) if leads else (None, _Opened())
    if (handle := participant.exchange(own)[0].handle) and not leads:
        buffer, own = attempt(handle)
    if not (failures := [each.failure for each in participant.exchange(own) if each.failure]):
        return buffer
    if leads:
        log.warning("Cannot share the GPU's memory, so pages go through the host: %s", failures[0])
    return None


class CudaIpc:
    name = "cuda_ipc"

    def __init__(self, args: ServerArgs, cells: Cells, device: torch.device) -> None:
        if not is_nvidia(device):
            raise OSError("this server is not on an NVIDIA GPU")
        from headrace.kernels.device_memory import Courier

        on_host = isinstance(cells, np.ndarray)
        if on_host and args.disaggregation_mode == "prefill":
            raise OSError("this server's pages go through host memory")
        self.handle = b"" if isinstance(cells, np.ndarray) else cells.handle
        self._cells, self._courier = cells, Courier(device)

    def link(self, window: Window) -> "_Link":
        from headrace.kernels.device_memory import SharedBuffer

        return _Link(self._cells, SharedBuffer(self._courier, window.nbytes, window.handle))


class _Link:
    def __init__(self, own: Cells, theirs: "SharedBuffer") -> None:
        self._own, self._theirs = own, theirs

    def read(self, copies: Sequence[Rows]) -> None:
        own, theirs = address_of(self._own), self._theirs.address
        self._theirs.courier.copy(
            copy._replace(target=own + copy.target, source=theirs + copy.source) for copy in copies
        )
