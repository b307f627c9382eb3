"""The buffers of a step's one upload and one download, and the wait for them."""

from collections.abc import Callable
from itertools import cycle

import numpy as np
import torch
from numpy.typing import NDArray


def aligned(count: int) -> int:
    """Sections start on 16 bytes, or Triton would compile a kernel for each alignment."""
    return -(-count // 4) * 4


def mark(device: torch.device) -> Callable[[], None]:
    """Return a function that waits until the device has done all that was asked so far."""
    if device.type == "cpu":
        return lambda: None
    event = torch.Event(device)
    event.record()
    return event.synchronize


class Staging:
    """A device buffer, and a pinned twin on the host for each step that may be in flight."""

    def __init__(self, size: int, device: torch.device, depth: int) -> None:
        self.device = torch.zeros(size, dtype=torch.int32, device=device)
        pinned = device.type != "cpu"
        twins = [torch.zeros(size, dtype=torch.int32, pin_memory=pinned) for _ in range(depth)]
        self._twins = cycle([(twin, twin.numpy()) for twin in twins])
        self._twin, self._array = twins[0], twins[0].numpy()
        # After a step has emptied a CPU's caches, torch takes far longer to copy than NumPy.
        self._on_host = None if pinned else self.device.numpy()

    def next_twin(self) -> NDArray[np.int32]:
        self._twin, self._array = next(self._twins)
        return self._array

    def upload(self, start: int, end: int) -> None:
        if self._on_host is None:
            self.device[start:end].copy_(self._twin[start:end], non_blocking=True)
        else:
            self._on_host[start:end] = self._array[start:end]

    def download(self, end: int) -> None:
        if self._on_host is None:
            self._twin[:end].copy_(self.device[:end], non_blocking=True)
        else:
            self._array[:end] = self._on_host[:end]
