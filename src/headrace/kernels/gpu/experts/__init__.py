"""Mixtures of experts. No launch depends on the routes, so all of them can be part of a graph."""

import torch
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu import hopper, pointwise, products
from headrace.kernels.gpu.experts import groups, routing, tiling, vectors
from headrace.kernels.gpu.tiling import exact_tiles
from headrace.kernels.operands import ExpertWeights, Norm, Router, Routes
from headrace.kernels.reference.dense import DenseMatrix


class GpuExperts:
    def __init__(self, chip: Chip, exact: bool, arrivals: Tensor) -> None:
        self._chip, self._exact, self._arrivals = chip, exact, arrivals

    def route(self, x: Tensor, router: Router) -> Routes:
        return routing.route(self._chip, self._logits(x, None, router), router)

    def run(
        self, x: Tensor, routes: Routes, weights: ExpertWeights, add_to: Tensor | None
    ) -> Tensor:
        out = x.new_empty(x.shape) if add_to is None else add_to
        load = routes.experts.numel() / weights.count
        chip, add = self._chip, add_to is not None
        wanted = not self._exact and tiling.takes_hopper(load)
        if wanted and hopper.usable(chip, x.dtype) and hopper.grouped.handles(x, weights):
            groups.run_on_hopper(chip, x, routes, weights, out, add)
        else:
            plan = tiling.grouped(chip, x.dtype, load, self._exact)
            groups.run(chip, x, routes, weights, out, add, plan)
        return out

    def takes_vectors(self, tokens: int, router: Router) -> bool:
        load = tokens * router.rule.chosen / router.rule.experts
        return not self._exact and tiling.takes_vectors(tokens, load)

    def run_vectors(
        self, x: Tensor, norm: Norm, router: Router, weights: ExpertWeights, add_to: Tensor | None
    ) -> Tensor:
        out, add = (x.new_empty(x.shape), False) if add_to is None else (add_to, True)
        fused = norm if len(x) == 1 and not norm.centered and norm.bias is None else None
        if fused is None:
            x, raw = x.new_empty(x.shape), x
            pointwise.normalize(self._chip, raw, norm, x, add=False)
        logits = self._logits(x, fused, router)
        vectors.run(self._chip, x, fused, logits, router, weights, out, add, tiling.VECTORS)
        return out

    def _logits(self, x: Tensor, norm: Norm | None, router: Router) -> Tensor:
        chip, matrix = self._chip, router.matrix
        assert isinstance(matrix, DenseMatrix)
        end = products.Epilogue(x.new_empty(len(x), matrix.outputs, dtype=torch.float32))
        tiles = tiling.router_tiles(len(x), x.dtype)
        if self._exact:
            products.matmul(chip, x, matrix, end, exact_tiles(chip, 1, matrix), self._arrivals)
        elif len(x) == 1:
            products.matvec(chip, x, matrix, norm, end, tiles)
        else:
            products.matmul(chip, x, matrix, end, tiles, self._arrivals)
        return end.out
