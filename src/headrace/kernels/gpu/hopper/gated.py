"""Launches `gated.cu`: an MLP's first product with its activation, for many tokens."""

import struct
from functools import cache
from math import gcd

import torch
from torch import Tensor
from triton import cdiv

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.hopper import nvrtc
from headrace.kernels.gpu.products import Epilogue
from headrace.kernels.operands import Matrix

WIDTHS = (256, 224, 192)  # weight rows in a tile
_THREADS, _HEIGHT, _SHARED_BYTES = 384, 128, 226 * 1024
_ARGUMENTS = struct.Struct("128s128s128s2Q3i36x")
# cuBLAS has tiles of many sizes, so it wins where ours would leave more of the chip idle.
_LEAST_USE = 0.9


def choose_width(chip: Chip, x: Tensor, matrix: Matrix, end: Epilogue) -> int | None:
    """None where cuBLAS has to do, or is faster: `benchmarks/hopper_products.py` compares them."""
    known = matrix.gated and end.is_usual(gated=True) and end.bias is None and not end.add
    if not (known and nvrtc.is_aligned(x) and nvrtc.is_aligned(end.out)):
        return None
    pairs, heights = chip.multiprocessors // 2, cdiv(len(x), 2 * _HEIGHT)

    def rows_a_pair(width: int) -> int:
        return cdiv(heights * cdiv(matrix.outputs, width), pairs) * width

    width = min(WIDTHS, key=lambda width: rows_a_pair(width) * (1 + 16 / width))
    cells = 2 * _HEIGHT * pairs * rows_a_pair(width)
    return width if len(x) * matrix.outputs > _LEAST_USE * cells else None


def multiply(
    chip: Chip,
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    width: int,
    scales: tuple[Tensor, Tensor] | None = None,
) -> None:
    """With `scales`, by token and by row, the operands are fp8."""
    x, weight = x.view(torch.int16), weight.view(torch.int16)
    arguments = _ARGUMENTS.pack(
        nvrtc.tensor_map(x, _HEIGHT),
        nvrtc.tensor_map(weight, width // 2),
        nvrtc.tensor_map(out, _HEIGHT // 2, _panel(width)),
        *map(nvrtc.address, scales or (None, None)),
        *out.shape,
        x.shape[1],
    )
    kernel = _kernel(x.device, out.dtype, width, scales is not None)
    kernel.launch(chip.multiprocessors // 2 * 2, arguments)


def _panel(width: int) -> int:
    return gcd(width // 2, 64)


def build(dtype: torch.dtype, width: int, scaled: bool) -> bytes:
    stages = (_SHARED_BYTES - 2048 - _HEIGHT * width) // ((_HEIGHT + width) * 128)
    sizes = {"WIDTH": width, "PANEL": _panel(width), "STAGES": stages, "SCALED": scaled}
    return nvrtc.build("ring.cuh gated.cu", dtype, sizes | nvrtc.product(dtype, width, scaled))


@cache
def _kernel(device: torch.device, dtype: torch.dtype, width: int, scaled: bool) -> nvrtc.Kernel:
    return nvrtc.Kernel(build(dtype, width, scaled), "gated_product", _THREADS, _SHARED_BYTES)
