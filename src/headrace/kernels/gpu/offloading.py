"""Matrices that stay in host memory, and visit the GPU for each product."""

from copy import copy
from dataclasses import replace
from weakref import WeakSet

import torch
from torch import Tensor

from headrace.kernels.coding import Coding
from headrace.kernels.gpu.ops import GpuOps
from headrace.kernels.gpu.products import Epilogue
from headrace.kernels.operands import ExpertWeights, Matrix, Norm, Router, Routes
from headrace.kernels.reference.dense import DenseMatrix
from headrace.kernels.reference.quantized import QuantizedMatrix


class OffloadingOps(GpuOps):
    """Matrices go to the host as they are made, while they fit in `budget_bytes`.

    The first stays, since it is the embedding, of which a step reads little. A copy from pinned
    memory can be part of a graph, and the kernel after it never starts early.
    """

    def __init__(
        self, device: torch.device, dtype: torch.dtype, deterministic: bool, budget_bytes: int
    ) -> None:
        super().__init__(device, dtype, deterministic)
        self._budget_bytes = budget_bytes
        self._offloaded: WeakSet[Matrix] = WeakSet()
        self._has_embedding = False

    def matrix(
        self, outputs: int, inputs: int, gated: bool = False, coding: Coding | None = None
    ) -> Matrix:
        size = int(outputs * inputs * (coding.bytes_per_weight if coding else self.dtype.itemsize))
        is_embedding, self._has_embedding = not self._has_embedding, True
        if is_embedding or self.offloaded_bytes + size > self._budget_bytes:
            return super().matrix(outputs, inputs, gated, coding)
        matrix: Matrix
        if coding is None:
            matrix = DenseMatrix(self._pinned((outputs, inputs), self.dtype), gated)
        else:
            matrix = QuantizedMatrix(outputs, inputs, gated, coding, self._pinned, self.dtype)
        self.offloaded_bytes += size
        self._offloaded.add(matrix)
        return matrix

    def _pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, pin_memory=self.device.type != "cpu")

    def _fetched(self, matrix: Matrix) -> Matrix:
        if matrix not in self._offloaded:
            return matrix
        visitor = copy(matrix)
        for name, value in vars(matrix).items():
            if isinstance(value, Tensor):
                setattr(visitor, name, value.to(self.device, non_blocking=True, copy=True))
        return visitor

    def _with_router(self, router: Router) -> Router:
        return replace(router, matrix=self._fetched(router.matrix))

    def _with_experts(self, weights: ExpertWeights) -> ExpertWeights:
        return replace(weights, up=self._fetched(weights.up), down=self._fetched(weights.down))

    def embed(
        self, matrix: Matrix, ids: Tensor, scale: float = 1.0, add_to: Tensor | None = None
    ) -> Tensor:
        return super().embed(self._fetched(matrix), ids, scale, add_to)

    def _product(self, x: Tensor, matrix: Matrix, norm: Norm | None, end: Epilogue) -> None:
        super()._product(x, self._fetched(matrix), norm, end)

    def route(self, x: Tensor, router: Router) -> Routes:
        return super().route(x, self._with_router(router))

    def run_experts(
        self, x: Tensor, routes: Routes, weights: ExpertWeights, add_to: Tensor | None = None
    ) -> Tensor:
        return super().run_experts(x, routes, self._with_experts(weights), add_to)

    def mixture(
        self, x: Tensor, norm: Norm, router: Router, weights: ExpertWeights, add_to: Tensor | None
    ) -> Tensor:
        return super().mixture(
            x, norm, self._with_router(router), self._with_experts(weights), add_to
        )
