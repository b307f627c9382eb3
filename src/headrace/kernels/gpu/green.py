"""Two green contexts that divide a GPU's multiprocessors: one for prompts, one for decoding."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver

from headrace.kernels.driver_calls import checked
from headrace.kernels.gpu.ops import GpuOps

_GRANULE = 8  # multiprocessors; the driver rounds a share up to such a multiple


def split(device: torch.device, wanted: int | None) -> list[tuple[torch.cuda.Stream, int]]:
    """A stream on about that many multiprocessors and one on the rest, each with their number.

    Both come from one split, since contexts that are made separately overlap. They last as long
    as the process. Only the first is promised to run large clusters, which cuBLAS uses.
    """
    torch.cuda.synchronize(device)  # which also gives this thread the device's context
    index = torch.cuda.current_device() if device.index is None else device.index
    card = checked(driver.cuDeviceGet(index))
    kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = checked(driver.cuDeviceGetDevResource(card, kind))
    total = whole.sm.smCount
    wanted = wanted or total // (2 * _GRANULE) * _GRANULE
    if not 0 < wanted <= total - 2 * _GRANULE:
        raise RuntimeError(f"at most {total - 2 * _GRANULE} of its {total} can go to prompts")
    groups, _, rest = checked(driver.cuDevSmResourceSplitByCount(1, whole, 0, wanted))
    return [(_stream_on(share, card, index), share.sm.smCount) for share in (groups[0], rest)]


def _stream_on(share: Any, card: Any, index: int) -> torch.cuda.Stream:
    description = checked(driver.cuDevResourceGenerateDesc([share], 1))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    context = checked(driver.cuGreenCtxCreate(description, card, flags))
    apart = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
    stream = checked(driver.cuGreenCtxStreamCreate(context, apart, 0))
    return torch.cuda.ExternalStream(int(stream), torch.device("cuda", index))


class GreenShares:
    """The `Shares` of a GPU. It must be made before `ops` records anything."""

    def __init__(self, ops: GpuOps, prompt_multiprocessors: int | None) -> None:
        (self._prompts, taken), (self._decoding, left) = split(ops.device, prompt_multiprocessors)
        self.sizes = taken, left
        self._ops, self._other = ops, ops.sibling(self._prompts, taken)
        ops.record_also_on(self._decoding)

    @contextmanager
    def prompts(self) -> Iterator[None]:
        self._prompts.wait_stream(torch.cuda.current_stream())
        self._exchange()
        try:
            with torch.cuda.stream(self._prompts):
                yield
        finally:
            self._exchange()

    def launch(self, work: Callable[[], None]) -> torch.cuda.Event:
        with self.prompts():
            work()
        return self._prompts.record_event()

    @contextmanager
    def decoding(self) -> Iterator[None]:
        usual = torch.cuda.current_stream()
        self._decoding.wait_stream(usual)
        with torch.cuda.stream(self._decoding):
            yield
        usual.wait_stream(self._decoding)

    def _exchange(self) -> None:
        """Every layer holds the one `Ops`, but kernels that run at once cannot share its counters
        and its graphs' memory. So it trades all its state with a sibling.
        """
        self._ops.__dict__, self._other.__dict__ = self._other.__dict__, self._ops.__dict__
