"""Launches `nibbles.cu`: one token times int4 weights, with the norm, gate and residual."""

import struct
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from headrace.kernels.accelerator import Chip
from headrace.kernels.coding import Coding
from headrace.kernels.gpu.hopper import nvrtc
from headrace.kernels.gpu.products import Epilogue
from headrace.kernels.operands import Norm
from headrace.kernels.reference.quantized import BLOCK_INPUTS, QuantizedMatrix

_SLICE_INPUTS, _MOST_WARPS = 512, 8
_MOST_INPUTS = 8 * _MOST_WARPS * _SLICE_INPUTS  # which stay in registers
_ARGUMENTS = struct.Struct("8Qi2f4x")


class Form(NamedTuple):
    """What is compiled in."""

    dtype: torch.dtype
    coding: Coding
    inputs: int
    warps: int
    stages: int
    normed: bool
    biased: bool
    gated: bool
    add: bool


def knows(matrix: QuantizedMatrix, end: Epilogue) -> bool:
    whole_blocks = matrix.coding.kind == "int4" and matrix.coding.group % BLOCK_INPUTS == 0
    return whole_blocks and end.is_usual(matrix.gated)


def handles(x: Tensor, matrix: QuantizedMatrix, end: Epilogue) -> bool:
    fits = matrix.inputs <= _MOST_INPUTS and matrix.inputs % 8 == 0 and x.data_ptr() % 16 == 0
    return len(x) == 1 and fits and knows(matrix, end)


def choose_shape(chip: Chip, matrix: QuantizedMatrix) -> tuple[int, int, int]:
    """The programs, and the warps and stages of each."""
    tiles, slices = cdiv(matrix.outputs, 16), cdiv(matrix.inputs, _SLICE_INPUTS)
    steps, turns = cdiv(slices, _MOST_WARPS), cdiv(tiles, chip.multiprocessors)
    if steps == 1 and turns > 2:  # two programs on a multiprocessor hide one another's barriers
        turns = cdiv(turns, 2)
    return cdiv(tiles, turns), cdiv(slices, steps), min(turns * steps, 2 if steps == 1 else 3)


def multiply(
    chip: Chip, x: Tensor, matrix: QuantizedMatrix, norm: Norm | None, end: Epilogue
) -> None:
    """After an RMS `norm`."""
    gain, eps, offset = (norm.weight, norm.eps, norm.offset) if norm else (None, 0.0, 0.0)
    tensors = (
        x, gain, end.bias, matrix.cells, matrix.scales, matrix.offsets, matrix.factors, end.out,
    )  # fmt: skip
    arguments = _ARGUMENTS.pack(*map(nvrtc.address, tensors), end.out.shape[1], eps, offset)
    fused = norm is not None, end.bias is not None, matrix.gated, end.add
    programs, warps, stages = choose_shape(chip, matrix)
    form = Form(x.dtype, matrix.coding, matrix.inputs, warps, stages, *fused)
    _kernel(x.device, form).launch(programs, arguments)


def constants(dtype: torch.dtype, coding: Coding) -> dict[str, object]:
    # A number whose last place is 1, so that a code can be written into its mantissa.
    base = round(1 / torch.finfo(dtype).eps)
    base_bits, one_bits = torch.tensor([base, 1], dtype=dtype).view(torch.int16).tolist()
    return {
        "GROUP": coding.group,
        "OFFSETS": coding.offsets,
        "Scale": "float" if coding.scale_dtype == torch.float32 else "u16",
        "SCALE_ELEMENT": f'"{nvrtc.element(coding.scale_dtype)}"',
        "BASE": base,
        "BASE_BITS": base_bits,
        "ONE_BITS": one_bits,
    }


def build(form: Form) -> bytes:
    dtype, coding, *values = form
    own = dict(zip(map(str.upper, Form._fields[2:]), values, strict=True))
    own["STEPS"] = cdiv(form.inputs, form.warps * _SLICE_INPUTS)
    return nvrtc.build("nibbles.cuh nibbles.cu", dtype, own | constants(dtype, coding))


@cache
def _kernel(device: torch.device, form: Form) -> nvrtc.Kernel:
    shared_bytes = form.warps * (form.stages * 32 * 144 + 132) + 16  # the size of `Shared`
    return nvrtc.Kernel(build(form), "nibble_product", 32 * form.warps, shared_bytes)
