"""Products with quantized matrices. `tiling.py` says which kernel runs when."""

import torch
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu import hopper, pointwise, products
from headrace.kernels.gpu.products import Epilogue
from headrace.kernels.gpu.quantized import experts, rounding, streams, tiles, tiling, vectors
from headrace.kernels.gpu.quantized.rounding import Rounded
from headrace.kernels.operands import ExpertWeights, Norm, Routes
from headrace.kernels.reference.dense import DenseMatrix
from headrace.kernels.reference.quantized import BLOCK_INPUTS, QuantizedMatrix


class GpuQuantized:
    def __init__(self, chip: Chip, device: torch.device, exact: bool, arrivals: Tensor) -> None:
        self._chip, self._exact, self._arrivals = chip, exact, arrivals
        # The types that the tensor cores multiply. Other formats are decoded to the model's.
        self.multiplied = {"int8"} | ({"fp8"} if chip.ada else set())
        self._one = torch.ones((), device=device)
        # The last product's output, if that kernel rounded it too.
        self._activated: tuple[Tensor, Rounded] | None = None

    def embed(
        self, matrix: QuantizedMatrix, ids: Tensor, scale: float, add_to: Tensor | None
    ) -> Tensor:
        shape = len(ids), matrix.inputs
        out = ids.new_empty(shape, dtype=matrix.dtype) if add_to is None else add_to
        tiles.decode(matrix, out, ids, scale, add_to is not None)
        return out

    def product(self, x: Tensor, matrix: QuantizedMatrix, norm: Norm | None, end: Epilogue) -> None:
        chip, (activated, self._activated) = self._chip, (self._activated, None)
        plan = tiling.product(chip, len(x), matrix, self._can_round(matrix), self._exact)
        is_vector = plan.tiles is not None and plan.tiles.tokens == 1
        if norm is not None:
            plain = not norm.centered and norm.bias is None and matrix.order is None
            if not (plain and (is_vector or plan.rounds)):
                x, raw = x.new_empty(x.shape), x
                pointwise.normalize(chip, raw, norm, x, add=False)
                norm = None
        if matrix.order is not None:
            x = x.index_select(1, matrix.order)

        tuned = hopper.usable(chip, x.dtype) and not self._exact
        if plan.rounds:
            kind = matrix.coding.kind
            ready = activated[1] if activated and activated[0] is x and norm is None else None
            if ready is None or ready.codes.dtype != rounding.TYPES[kind]:
                ready = rounding.round_inputs(chip, x, norm, kind)
            self._multiply_rounded(ready, matrix, end, plan.tiles)
        elif plan.tiles is None:
            weight = x.new_empty(matrix.outputs, matrix.inputs)
            tiles.decode(matrix, weight)
            products.library_matmul(chip, x, DenseMatrix(weight, matrix.gated), end)
        elif is_vector and tuned and hopper.nibbles.handles(x, matrix, end):
            hopper.nibbles.multiply(chip, x, matrix, norm, end)
        elif is_vector:
            vectors.matvec(chip, x, matrix, norm, end, plan.tiles)
        elif tuned and hopper.nibble_tiles.handles(x, matrix, end):
            hopper.nibble_tiles.multiply(chip, x, matrix, end)
        else:
            streams.matmul(chip, x, matrix, end, plan.tiles, self._arrivals)

    def _multiply_rounded(
        self, x: Rounded, matrix: QuantizedMatrix, end: Epilogue, shape: products.Tiles | None
    ) -> None:
        chip, scales = self._chip, (x.scales, matrix.factors)
        by_rows = matrix.coding.kind == "fp8" and not matrix.coding.group
        tuned = by_rows and hopper.usable(chip, matrix.dtype)
        if tuned and (width := hopper.gated.choose_width(chip, x.codes, matrix, end)):
            hopper.gated.multiply(chip, x.codes, matrix.cells, end.out, width, scales)
        elif tuned and hopper.streamed.handles(x.codes, matrix.gated, end):
            hopper.streamed.multiply(chip, x.codes, matrix.cells, None, end, scales)
        elif shape is not None:
            streams.matmul(chip, x, matrix, end, shape, self._arrivals)
        elif rounded := rounding.library_matmul(chip, x, matrix, end, self._one):
            self._activated = end.out, rounded

    def _can_round(self, matrix: QuantizedMatrix) -> bool:
        coding = matrix.coding
        fits = coding.group % BLOCK_INPUTS == 0 and matrix.inputs <= rounding.MOST_CHANNELS
        return (
            coding.rounds_inputs and coding.kind in self.multiplied and fits and not coding.offsets
        )

    def run_experts(
        self, x: Tensor, routes: Routes, weights: ExpertWeights, add_to: Tensor | None
    ) -> Tensor:
        out = x.new_empty(x.shape) if add_to is None else add_to
        load = routes.experts.numel() / weights.count
        plan = tiling.experts(self._chip, weights.up, weights.down, load, self._exact)
        experts.run(self._chip, x, routes, weights, out, add_to is not None, plan)
        return out
