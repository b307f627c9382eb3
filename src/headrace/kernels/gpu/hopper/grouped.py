"""Launches `grouped.cu`: both products of a mixture's experts, for pairs in blocks of `HEIGHT`."""

import struct
from functools import cache

import torch
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.hopper import nvrtc
from headrace.kernels.operands import ExpertWeights

HEIGHT, WIDTH = 128, 256
_THREADS, _SHARED_BYTES = 384, 227 * 1024
_ARGUMENTS = struct.Struct("128s4Q7i4x")


def handles(x: Tensor, weights: ExpertWeights) -> bool:
    extras = weights.up_bias, weights.down_bias, weights.clamp
    plain = weights.activation == "silu" and not weights.weighs_inputs
    whole_tiles = x.shape[1] % WIDTH == 0 and 2 * weights.inner_size % WIDTH == 0
    return plain and whole_tiles and nvrtc.is_aligned(x) and all(e is None for e in extras)


def multiply(
    chip: Chip, x: Tensor, weight: Tensor, members: Tensor, counts: Tensor, pairs: int, outputs: int
) -> Tensor:
    """`weight` is [gates and values, or one matrix; the rows of all experts; inputs].

    `x` has a row for each token or for each pair, and the result one for each pair.
    """
    out, experts = x.new_empty(pairs, outputs), len(counts)
    halves, rows, inputs = weight.shape
    arguments = _ARGUMENTS.pack(
        nvrtc.panel_map(weight, WIDTH // halves, 1),
        *map(nvrtc.address, (x, out, members, counts)),
        *(experts, len(members) // experts, pairs // len(x), rows // experts),
        *(outputs, inputs, x.stride(0)),
    )
    _kernel(x.device, x.dtype, halves == 2).launch(chip.multiprocessors, arguments)
    return out


def build(dtype: torch.dtype, gated: bool) -> bytes:
    return nvrtc.build(
        "ring.cuh grouped.cu", dtype, {"GATED": gated} | nvrtc.product(dtype, WIDTH, False)
    )


@cache
def _kernel(device: torch.device, dtype: torch.dtype, gated: bool) -> nvrtc.Kernel:
    return nvrtc.Kernel(build(dtype, gated), "grouped_product", _THREADS, _SHARED_BYTES)
