"""The pytest plugin of `make sanitize`, which runs the CPU kernels under AddressSanitizer.

That sees no edges inside mapped memory, so each weight and temporary gets an allocation of its own,
of exactly its size.
"""

from pathlib import Path

import torch

from headrace.kernels.cpu import library
from headrace.kernels.cpu.memory import Arena, Pool


def _empty(pool, *shape):
    tensor = torch.empty(shape, dtype=torch.float32)
    if tensor.numel():
        pool._blocks[tensor.data_ptr()] = tensor.view(-1).view(torch.uint8).numpy().data
    return tensor


def pytest_configure():
    library._folders = lambda: [Path("build/sanitized").absolute()]
    assert library.built_libraries(), "there is no sanitized build"
    Arena.zeros = lambda arena, count, dtype: torch.zeros(count, dtype=dtype)
    Pool.empty = _empty
