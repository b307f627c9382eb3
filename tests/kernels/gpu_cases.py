"""The Triton kernels run on a GPU where there is one, and else under Triton's interpreter."""

import os
from dataclasses import replace

import pytest
import torch

from headrace.kernels.reference import Ops

pytest.importorskip("triton")

from headrace.kernels.gpu import GpuOps

NATIVE = torch.cuda.is_available()
DEVICE = torch.device("cuda" if NATIVE else "cpu")
# The interpreter computes bfloat16 wrongly.
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * NATIVE]

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
needs_gpu = pytest.mark.skipif(not NATIVE, reason="needs a GPU")
HALF = DTYPES[-1]


def both_ops(dtype, deterministic=False, as_hopper=False):
    """Ours, and the twin in float32. The interpreter can take Hopper's tiles for products."""
    torch.manual_seed(0)
    ops = GpuOps(DEVICE, dtype, deterministic)
    if as_hopper and os.environ.get("TRITON_INTERPRET") == "1":
        ops.dense._chip = replace(ops._chip, hopper=True)
    return ops, Ops(DEVICE, torch.float32)


def randn(*shape, dtype):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_near(actual, expected, dtype):
    """Each row is within a few roundings of the type, or of a float32 sum."""
    error = (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
    assert error.max() < max(1.5 * torch.finfo(dtype).eps, 1e-5)
