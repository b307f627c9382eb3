"""Copies between the host and the device that do not make the host wait."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.kernels.accelerator import runtime, side_stream


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """On a CPU the tensor shares the array's memory."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class Download:
    """Host copies of tensors, as they are at this point in the device's work."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._done = None if tensors[0].is_cpu else torch.Event(tensors[0].device)
        if self._done is not None:
            self._done.record()

    def wait(self) -> list[NDArray[Any]]:
        if self._done is not None:
            self._done.synchronize()
        return [copy.numpy() for copy in self._copies]


class EarlyUploads:
    """Large int32 uploads, on a stream of their own so that they run beside queued work."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = side_stream(device)

    def stage(self, shape: tuple[int, ...]) -> Tensor:
        """Host memory to fill and then `send`."""
        return torch.empty(shape, dtype=torch.int32, pin_memory=self._stream is not None)

    def send(self, staged: Tensor) -> Tensor:
        if self._stream is None:
            return staged.to(self._device)
        main = runtime(self._device).current_stream(self._device)
        with runtime(self._device).stream(self._stream):
            sent = staged.to(self._device, non_blocking=True)
        main.wait_stream(self._stream)
        sent.record_stream(main)
        return sent
