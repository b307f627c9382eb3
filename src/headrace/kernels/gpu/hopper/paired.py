"""Launches `paired.cu`: products of many tokens, with the gate, residual and scales fused in."""

import struct
from functools import cache
from math import gcd

import torch
from torch import Tensor

from headrace.kernels.gpu.chain import Chip
from headrace.kernels.gpu.hopper import nvrtc
from headrace.kernels.gpu.products import Epilogue

_THREADS = 384
_HEIGHT = 128
_SHARED_BYTES = 226 * 1024
_ARGUMENTS = struct.Struct("128s128s128s2Q3i36x")


def handles(x: Tensor, gated: bool, end: Epilogue) -> bool:
    """Whether the kernel knows this epilogue, and the copy engine these rows."""
    aligned = not any(
        t.data_ptr() % 16 or t.stride(0) * t.itemsize % 16 or t.shape[1] % 8 for t in (x, end.out)
    )
    return aligned and end.bias is None and end.is_usual(gated)


def multiply(
    chip: Chip,
    x: Tensor,
    weight: Tensor,
    end: Epilogue,
    width: int,
    scales: tuple[Tensor, Tensor] | None = None,
) -> None:
    """In tiles of `width` weight rows. With `scales`, by token and by row, the operands are fp8."""
    out, gated = end.out, end.activation is not None
    x, weight = x.view(torch.int16), weight.view(torch.int16)
    arguments = _ARGUMENTS.pack(
        nvrtc.tensor_map(x, _HEIGHT),
        nvrtc.tensor_map(weight, width // 2),
        nvrtc.tensor_map(out, _HEIGHT // 2, _panel(width, gated)),
        *map(nvrtc.address, scales or (None, None)),
        *out.shape,
        x.shape[1],
    )
    kernel = _kernel(x.device, out.dtype, width, gated, end.add, scales is not None)
    kernel.launch(chip.multiprocessors // 2 * 2, arguments)


def _panel(width: int, gated: bool) -> int:
    return gcd(width // (1 + gated), 64)


def build(dtype: torch.dtype, width: int, gated: bool, add: bool, scaled: bool) -> bytes:
    outgoing_bytes = _HEIGHT * width // (1 + gated) * 2
    stages = (_SHARED_BYTES - 2048 - outgoing_bytes) // ((_HEIGHT + width) * 128)
    element = nvrtc.element(dtype)
    operands = "k32.f32.e4m3.e4m3" if scaled else f"k16.f32.{element}.{element}"
    sums = ",".join(f"%{index}" for index in range(width // 2))
    product = f"m64n{width}{operands} {{{sums}}}, %128, %129, add, 1, 1{'' if scaled else ', 0, 0'}"
    flags = {"GATED": gated, "ADD": add, "SCALED": scaled}
    sizes = {"WIDTH": width, "PANEL": _panel(width, gated), "STAGES": stages}
    return nvrtc.build("paired.cu", dtype, flags | sizes | {"PRODUCT": f'"{product}"'})


@cache
def _kernel(
    device: torch.device, dtype: torch.dtype, width: int, gated: bool, add: bool, scaled: bool
) -> nvrtc.Kernel:
    cubin = build(dtype, width, gated, add, scaled)
    return nvrtc.Kernel(cubin, "paired_product", _THREADS, _SHARED_BYTES)
