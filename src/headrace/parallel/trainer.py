"""A process group that a trainer leads, apart from the mesh."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, cast

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed import distributed_c10d

_BLOCKING = "TORCH_NCCL_BLOCKING_WAIT"


class TrainerGroup:
    """Rank 0 is the trainer, and keeps the store."""

    def __init__(
        self,
        name: str,
        address: tuple[str, int],
        rank: int,
        size: int,
        backend: str,
        timeout_s: float,
    ) -> None:
        self.backend = backend
        self._timeout = timeout = timedelta(seconds=timeout_s)
        store = TCPStore(*address, size, is_master=False, timeout=timeout)
        # Trainers make their end with this private function, since the public ones know only one
        # world. Both ends must use the same keys in the store.
        self._group: Any
        with _no_watchdog():
            self._group, _ = distributed_c10d._new_process_group_helper(
                size,
                rank,
                [],
                distributed.Backend(backend),
                PrefixStore(name, store),
                group_name=cast(Any, name),
                timeout=timeout,
            )
        distributed_c10d._world.pg_group_ranks[self._group] = {n: n for n in range(size)}

    def receive(self, tensors: list[Tensor]) -> None:
        """Fill each with one broadcast."""
        for tensor in tensors:
            self._group.broadcast(tensor, 0).wait(self._timeout)
        if self.backend == "nccl":
            torch.cuda.synchronize()

    def close(self) -> None:
        distributed.destroy_process_group(self._group)


@contextmanager
def _no_watchdog() -> Iterator[None]:
    """An NCCL group made here raises when its peer is lost. Others end the whole process."""
    before = os.environ.get(_BLOCKING)
    os.environ[_BLOCKING] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_BLOCKING]
        else:
            os.environ[_BLOCKING] = before
