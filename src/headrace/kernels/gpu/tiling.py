"""Which kernel computes a product, and in what tiles: what `benchmarks/tiles.py` found on an H100.

A product that fits in one wave was fastest with enough stages to fill over half of the shared
memory. The likely reason is that chained programs start wherever there is room, so that smaller
ones crowd onto the first multiprocessors to be free.
"""

from triton import cdiv, next_power_of_2

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.hopper.streamed import SMALL_MATRIX_BYTES
from headrace.kernels.gpu.products import Epilogue, Tiles
from headrace.kernels.reference.dense import DenseMatrix

_EARLY = 512  # inputs of each weight row that are asked for before the previous kernel ends


def vector_tiles(matrix: DenseMatrix) -> Tiles:
    if matrix.inputs >= 2048:
        return Tiles(1, 4, 2048, warps=8)
    return Tiles(1, 4, min(1024, next_power_of_2(matrix.inputs)))


def takes_streams(tokens: int, matrix: DenseMatrix, end: Epilogue) -> bool:
    """Whether Hopper's streamed product is the one to try. A small one before attention is not:
    its ring keeps the kernels that follow from starting early.
    """
    small = matrix.weight.nbytes < SMALL_MATRIX_BYTES and tokens <= 128
    return tokens > 1 and (matrix.gated or end.add or not small)


def fast_tiles(chip: Chip, tokens: int, matrix: DenseMatrix) -> Tiles | None:
    """Tiles where our kernel beats cuBLAS, else None."""
    if tokens > 128 or matrix.weight.itemsize > 2 or not chip.hopper:
        return None
    return _streaming_tiles(chip, tokens, matrix, most_splits=4)


def exact_tiles(chip: Chip, tokens: int, matrix: DenseMatrix) -> Tiles:
    """Tiles that all add a token's products in the same order, with the same instruction."""
    if matrix.weight.itemsize > 2 or not chip.hopper:
        return Tiles(64, 64, 32, stages=3)
    if tokens <= 128:
        return _streaming_tiles(chip, tokens, matrix, most_splits=1)
    if cdiv(tokens, 128) * cdiv(matrix.outputs, 256) < chip.multiprocessors // 2:
        return Tiles(128, 64, 64, stages=6)
    return Tiles(128, 256, 64, warps=8)


def _streaming_tiles(chip: Chip, tokens: int, matrix: DenseMatrix, most_splits: int) -> Tiles:
    """For so few tokens that reading the weights is all the time.

    Even two tokens take a tile of 64, the least that `wgmma` multiplies: tiles of 16 were slower
    than cuBLAS.
    """
    for outputs, inputs in (32, 128), (64, 128), (128, 64):
        programs = cdiv(tokens, 64) * cdiv(matrix.outputs, outputs)
        if programs <= chip.multiprocessors:
            room = min(chip.multiprocessors // programs, most_splits, cdiv(matrix.inputs, 512))
            splits = 1 << room.bit_length() - 1
            return Tiles(64, outputs, inputs, splits, stages=6, prefetched=_EARLY)
    if tokens > 64:
        return Tiles(128, 128, 64, warps=8, stages=6, prefetched=_EARLY)
    if matrix.gated:
        return Tiles(64, 64, 128, stages=3, prefetched=_EARLY)
    return Tiles(64, 128, 64, stages=6, prefetched=_EARLY)
