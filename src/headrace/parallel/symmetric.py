"""Small sums through torch's symmetric memory: each GPU reads the others' terms by itself."""

import torch
from torch import Tensor, distributed

from headrace.core.errors import LaunchError

# Every rank reads every term, so beyond this a ring moves less.
_MOST_BYTES = 512 * 1024
_VECTOR_BYTES = 16


class SymmetricSum:
    """Every rank of the group makes one at the same time, outside any recording."""

    def __init__(self, group: "distributed.ProcessGroup", device: torch.device) -> None:
        from torch.distributed import _symmetric_memory

        self._group_name = group.group_name
        try:
            self._term = _symmetric_memory.empty(_MOST_BYTES, dtype=torch.uint8, device=device)
            self._handle = _symmetric_memory.rendezvous(self._term, self._group_name)
        except RuntimeError as error:
            raise LaunchError(
                f"These GPUs cannot share memory: remove --enable-torch-symm-mem ({error})"
            ) from error

    def takes(self, x: Tensor) -> bool:
        """The same on every rank. Torch has no kernel for float16."""
        fits = x.nbytes <= _MOST_BYTES and x.nbytes % _VECTOR_BYTES == 0
        return fits and x.dtype in (torch.bfloat16, torch.float32)

    def __call__(self, x: Tensor) -> None:
        term = self._term[: x.nbytes].view(x.dtype)
        term.copy_(x.view(-1))
        torch.ops.symm_mem.one_shot_all_reduce_out(term, "sum", self._group_name, x.view(-1))
