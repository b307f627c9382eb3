"""What the tests of the CPU kernels share."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from headrace.kernels.cpu import CpuOps, library, unavailable
from headrace.kernels.operands import Norm
from headrace.kernels.reference import Ops

CPU = torch.device("cpu")

needs_kernels = pytest.mark.skipif(unavailable() is not None, reason=str(unavailable()))
each_instruction_set = pytest.mark.parametrize(
    "isa", [name for name, built in library.built_libraries().items() if built.supported]
)
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str
)


def cpu_ops(isa, dtype=torch.float32, deterministic=False, onednn=False):
    with patch.dict(os.environ, HEADRACE_CPU_ISA=isa, HEADRACE_CPU_ONEDNN=str(int(onednn))):
        return CpuOps(CPU, dtype, deterministic)


def twin_ops(dtype=torch.float32):
    return Ops(CPU, dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def random_norm(width, centered=False):
    bias = torch.randn(width) if centered else None
    return Norm(torch.randn(width) / 4, 1e-5, bias, centered, offset=1.0)


def filled(ops, weight, gated=False):
    matrix = ops.matrix(*weight.shape, gated)
    matrix.write(0, weight)
    return matrix


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
