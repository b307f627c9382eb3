"""Launches `nibble_tiles.cu`: a few tokens times int4 weights, with the gate and residual."""

import struct
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from headrace.kernels.accelerator import Chip
from headrace.kernels.coding import Coding
from headrace.kernels.gpu.hopper import nibbles, nvrtc
from headrace.kernels.gpu.products import Epilogue
from headrace.kernels.reference.quantized import QuantizedMatrix

_STEP_INPUTS, _BAND_ROWS, _MOST_HEIGHT, MOST_TOKENS = 256, 64, 64, 256
_THREADS, _MOST_STAGES = 544, 32
_MOST_INPUTS = 2**16  # whose scales leave room for two stages
_ARGUMENTS = struct.Struct("128s128s5Q5i4x")


class Form(NamedTuple):
    """What is compiled in."""

    dtype: torch.dtype
    coding: Coding
    tokens: int
    bands: int
    splits: int
    biased: bool
    gated: bool
    add: bool


def handles(x: Tensor, matrix: QuantizedMatrix, end: Epilogue) -> bool:
    fits = 0 < len(x) <= MOST_TOKENS and matrix.inputs in range(0, _MOST_INPUTS + 1, _STEP_INPUTS)
    return fits and nibbles.knows(matrix, end) and nvrtc.is_aligned(x) and nvrtc.is_aligned(end.out)


def choose_shape(chip: Chip, tokens: int, matrix: QuantizedMatrix) -> tuple[int, int, int]:
    """A tile's tokens and bands, and its splits. Taller tiles read the tokens less often."""
    height = min(max(next_power_of_2(tokens), 16), _MOST_HEIGHT)

    def cost(shape: tuple[int, int]) -> float:
        bands, splits = shape
        programs = cdiv(tokens, height) * cdiv(matrix.outputs, bands * _BAND_ROWS) * splits
        return cdiv(programs, chip.multiprocessors) * (bands + height / 64) / splits

    most_splits = 1 if matrix.gated or matrix.inputs < 4 * _STEP_INPUTS else 2
    shapes = [(bands, splits) for splits in range(1, most_splits + 1) for bands in (1, 2, 4)]
    roomy = [shape for shape in shapes if _room(height, *shape, matrix)[0] >= 3] or shapes[:1]
    return height, *min(roomy, key=cost)


def _room(height: int, bands: int, splits: int, matrix: QuantizedMatrix) -> tuple[int, int]:
    """The stages that fit, and the bytes of shared memory that the kernel then takes."""
    rows, blocks = bands * _BAND_ROWS, 2 * cdiv(matrix.inputs, _STEP_INPUTS * splits)
    others = (splits - 1) * 2 * height * rows + 16 + 4 * blocks * (rows + 1)
    stage_bytes = 128 * (4 * height + rows) + 16
    stages = min((nvrtc.RING_BYTES - others) // stage_bytes, _MOST_STAGES)
    return stages, others + stages * stage_bytes


def multiply(chip: Chip, x: Tensor, matrix: QuantizedMatrix, end: Epilogue) -> None:
    (tokens, outputs), halves = end.out.shape, 1 + matrix.gated
    height, bands, splits = shape = choose_shape(chip, tokens, matrix)
    stages, shared_bytes = _room(*shape, matrix)
    rows = bands * _BAND_ROWS
    arguments = _ARGUMENTS.pack(
        nvrtc.panel_map(x[None], height, 4),
        nvrtc.panel_map(matrix.cells.unflatten(0, (halves, outputs)), rows // halves, 1),
        *map(nvrtc.address, (end.out, end.bias, matrix.scales, matrix.offsets, matrix.factors)),
        *(tokens, outputs, matrix.inputs // _STEP_INPUTS, end.out.stride(0), stages),
    )
    form = Form(x.dtype, matrix.coding, *shape, end.bias is not None, matrix.gated, end.add)
    programs = cdiv(tokens, height) * cdiv(matrix.outputs, rows) * splits
    _kernel(x.device, form).launch(programs, arguments, shared_bytes)


def build(form: Form) -> bytes:
    dtype, coding, *values = form
    constants: dict[str, object] = dict(zip(map(str.upper, Form._fields[2:]), values, strict=True))
    constants |= nibbles.constants(dtype, coding) | nvrtc.product(dtype, form.tokens, False)
    return nvrtc.build("nibbles.cuh nibble_tiles.cu", dtype, constants)


@cache
def _kernel(device: torch.device, form: Form) -> nvrtc.Kernel:
    return nvrtc.Kernel(build(form), "nibble_tiles", _THREADS, nvrtc.RING_BYTES)
