"""Which kernel computes a quantized product, and in what tiles.

`benchmarks/quantized_tiles.py` times the alternatives. On an H100 it was run for fp8 alone.
"""

from dataclasses import dataclass

from triton import cdiv, next_power_of_2

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.products import Tiles
from headrace.kernels.operands import Matrix
from headrace.kernels.reference.quantized import BLOCK_INPUTS, QuantizedMatrix

_MOST_STREAMED = 128
# Beyond this, it pays to decode a matrix into memory for the library.
_MOST_DECODED_IN_PLACE = 512
_EARLY_BYTES = 1024
_SHARED_BYTES = 200_000


@dataclass(frozen=True)
class Plan:
    tiles: Tiles | None  # None for the library; `tokens` of 1 for the kernel for vectors
    rounds: bool = False  # the inputs, to the weights' type


def product(chip: Chip, tokens: int, matrix: QuantizedMatrix, can_round: bool, exact: bool) -> Plan:
    """If `exact`, every plan adds a token's products in one order, with one instruction."""
    if exact:
        return Plan(_streaming(chip, max(tokens, 64), matrix, False, most_splits=1))
    if tokens == 1:
        return Plan(_vector(matrix))
    if can_round:  # the library takes no scales by group, and only widths of whole vectors
        library = tokens > _MOST_STREAMED and not matrix.coding.group and matrix.outputs % 16 == 0
    else:
        library = tokens > _MOST_DECODED_IN_PLACE
    return Plan(None if library else _streaming(chip, tokens, matrix, can_round, 4), can_round)


def experts(chip: Chip, up: Matrix, down: Matrix, load: float, exact: bool) -> tuple[Tiles, Tiles]:
    """`load` is the tokens of the average expert."""
    assert isinstance(up, QuantizedMatrix) and isinstance(down, QuantizedMatrix)
    if load <= 0.5 and not exact:
        return _vector(up), _vector(down)
    height = 64 if exact else min(max(next_power_of_2(int(2 * load)), 16), 128)
    tiles = _fitted(chip, up, height, 64 if height < 64 else 128, most_stages=4)
    return tiles, tiles


def _vector(matrix: QuantizedMatrix) -> Tiles:
    """A thread takes 16 bytes of a row at a time. More rows share the work on the inputs."""
    warps = min(next_power_of_2(cdiv(matrix.cells.shape[1], 512)), 4)
    rows = 4 if matrix.coding.bits == 8 else 16 if matrix.outputs >= 16384 else 8
    return Tiles(1, rows, BLOCK_INPUTS, warps=warps, prefetched=4096)


def _streaming(
    chip: Chip, tokens: int, matrix: QuantizedMatrix, rounds: bool, most_splits: int
) -> Tiles:
    """Decoding leaves the tensor cores waiting, so then a multiprocessor takes two programs."""
    height = min(max(next_power_of_2(tokens), 16), 128)
    bands, wave = cdiv(tokens, height), chip.multiprocessors * (1 if rounds or height > 64 else 2)
    outputs = 64 if bands * cdiv(matrix.outputs, 64) <= wave else 128
    programs = bands * cdiv(matrix.outputs, outputs)
    room = min(wave // programs, most_splits, cdiv(matrix.inputs, 512))
    splits = 1 << max(room, 1).bit_length() - 1
    stages = 8 if programs * splits <= chip.multiprocessors else 4
    return _fitted(chip, matrix, height, outputs, stages, rounds, splits)


def _fitted(
    chip: Chip, matrix: QuantizedMatrix, height: int, outputs: int, most_stages: int,
    rounds: bool = False, splits: int = 1,
) -> Tiles:  # fmt: skip
    if matrix.dtype.itemsize > 2 or not chip.hopper:
        return Tiles(min(height, 64), 64, BLOCK_INPUTS, splits, stages=2)
    stage_bytes = BLOCK_INPUTS * (height * (2 - rounds) + outputs * matrix.coding.bytes_per_weight)
    stages = min(int(_SHARED_BYTES / stage_bytes), most_stages)
    return Tiles(height, outputs, BLOCK_INPUTS, splits, outputs // 16, stages, _EARLY_BYTES)
