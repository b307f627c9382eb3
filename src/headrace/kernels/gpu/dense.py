"""Products with unquantized matrices. `tiling.py` says which kernel runs when."""

import torch
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu import hopper, pointwise, products, tiling
from headrace.kernels.gpu.hopper import gated, streamed
from headrace.kernels.gpu.products import Epilogue
from headrace.kernels.operands import Norm
from headrace.kernels.reference.dense import DenseMatrix


class GpuDense:
    def __init__(self, chip: Chip, dtype: torch.dtype, exact: bool, arrivals: Tensor) -> None:
        self._chip, self._exact, self._arrivals = chip, exact, arrivals
        self._tuned = hopper.usable(chip, dtype) and not exact

    def product(self, x: Tensor, matrix: DenseMatrix, norm: Norm | None, end: Epilogue) -> None:
        chip, choose = self._chip, tiling.exact_tiles if self._exact else tiling.fast_tiles
        if self._tuned and (width := gated.choose_width(chip, x, matrix, end)):
            gated.multiply(chip, self._normalized(x, norm), matrix.weight, end.out, width)
        elif tiling.takes_streams(len(x), matrix, end) and self._can_stream(x, matrix, end):
            self._stream(x, matrix, norm, end)
        elif len(x) == 1 and not self._exact:
            if norm is not None and (norm.centered or norm.bias is not None):
                x, norm = self._normalized(x, norm), None
            products.matvec(chip, x, matrix, norm, end, tiling.vector_tiles(matrix))
        elif tiles := choose(chip, len(x), matrix):
            products.matmul(chip, self._normalized(x, norm), matrix, end, tiles, self._arrivals)
        else:
            products.library_matmul(chip, self._normalized(x, norm), matrix, end)

    def product_with_shrinkers(
        self, x: Tensor, matrix: DenseMatrix, norm: Norm | None, end: Epilogue, shrinkers: Tensor
    ) -> Tensor | None:
        """Every token times every shrinker, in the product's own launch; or None, and no launch."""
        fits = matrix.weight.is_cuda and streamed.takes_shrinkers(matrix.weight, shrinkers)
        if not (fits and self._can_stream(x, matrix, end)):
            return None
        return self._stream(x, matrix, norm, end, shrinkers)

    def _can_stream(self, x: Tensor, matrix: DenseMatrix, end: Epilogue) -> bool:
        return self._tuned and streamed.handles(x, matrix.gated, end)

    def _stream(
        self,
        x: Tensor,
        matrix: DenseMatrix,
        norm: Norm | None,
        end: Epilogue,
        shrinkers: Tensor | None = None,
    ) -> Tensor | None:
        if norm is not None and not streamed.takes_norm(x, norm):
            x, norm = self._normalized(x, norm), None
        return streamed.multiply(self._chip, x, matrix.weight, norm, end, shrinkers=shrinkers)

    def _normalized(self, x: Tensor, norm: Norm | None) -> Tensor:
        if norm is None:
            return x
        out = x.new_empty(x.shape)
        pointwise.normalize(self._chip, x, norm, out, add=False)
        return out
