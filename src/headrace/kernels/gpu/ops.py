"""Chooses the kernel for each operation."""

import os
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.kernels.accelerator import Chip, graph_type
from headrace.kernels.gpu import beams as beam_search
from headrace.kernels.gpu import (
    delta,
    drafting,
    dual_chunks,
    head_gains,
    low_rank,
    pointwise,
    rows,
)
from headrace.kernels.gpu.dense import GpuDense
from headrace.kernels.gpu.experts import GpuExperts
from headrace.kernels.gpu.graphs import Graphs, TwinGraphs
from headrace.kernels.gpu.latent import LatentAttention
from headrace.kernels.gpu.latent.forms import FormDivider
from headrace.kernels.gpu.paged import PagedAttention
from headrace.kernels.gpu.products import Epilogue
from headrace.kernels.gpu.quantized import GpuQuantized
from headrace.kernels.gpu.sampling import GpuSampling
from headrace.kernels.gpu.sparse import SparseAttention
from headrace.kernels.gpu.store_kv import store_kv
from headrace.kernels.gpu.work import LEAST_WIDE_TOKENS, Divider
from headrace.kernels.long_context import Attend, DualChunks, Sparsity
from headrace.kernels.low_rank import AdapterTiles, LowRank
from headrace.kernels.operands import (
    Accepted,
    Activation,
    Beams,
    DeltaRule,
    ExpertWeights,
    Heads,
    Latent,
    Layout,
    Matrix,
    Norm,
    Paging,
    Rope,
    Router,
    Routes,
    RowState,
    SamplingState,
    Tokens,
    Trees,
)
from headrace.kernels.reference import Ops
from headrace.kernels.reference.dense import DenseMatrix
from headrace.kernels.reference.quantized import QuantizedMatrix

_SPLIT_TILES = 4096  # more than any product that is worth splitting has
_MOST_SOLO_TOKENS = 256  # each size costs a graph, and a longer step gains a smaller share


def unavailable() -> str | None:
    """Why Triton cannot run here, if it cannot: it builds a small launcher at run time."""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install gcc"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python.h; install Python's development headers"
    return None


class GpuOps(Ops):
    name = "triton"

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        deterministic: bool = False,
        chip: Chip | None = None,
    ):
        super().__init__(device, dtype, deterministic)
        if not deterministic:
            self.solo_sizes = range(LEAST_WIDE_TOKENS, _MOST_SOLO_TOKENS + 1)
        self._chip = chip or Chip.of(device)
        self._graphs: Graphs | TwinGraphs | None = Graphs(device) if graph_type(device) else None
        self._sampling = GpuSampling(device)
        self._arrivals = self.zeros((_SPLIT_TILES,), torch.int32)
        self.dense = GpuDense(self._chip, dtype, deterministic, self._arrivals)
        self._experts = GpuExperts(self._chip, deterministic, self._arrivals)
        self.quantized = GpuQuantized(self._chip, device, deterministic, self._arrivals)
        self._attentions: dict[Heads, PagedAttention] = {}
        self._latents: dict[Heads, LatentAttention] = {}
        self._sparse: dict[Heads, SparseAttention] = {}

    def sibling(self, stream: torch.cuda.Stream, multiprocessors: int) -> "GpuOps":
        """Operations that may run at the same time as these, on a stream of part of the device."""
        chip = replace(self._chip, multiprocessors=multiprocessors)
        other = GpuOps(self.device, self.dtype, self.deterministic, chip)
        other._graphs = Graphs(self.device, stream)
        return other

    def record_also_on(self, stream: torch.cuda.Stream) -> None:
        assert self._graphs is not None
        self._graphs = TwinGraphs(self._graphs, stream)

    def record(self, function: Callable[[], None]) -> Callable[[], None]:
        return self._graphs.record(function) if self._graphs else function

    def foreign(self, function: Callable[[], None]) -> None:
        if self._graphs:
            self._graphs.foreign(function)
        else:
            function()

    def embed(
        self, matrix: Matrix, ids: Tensor, scale: float = 1.0, add_to: Tensor | None = None
    ) -> Tensor:
        if isinstance(matrix, QuantizedMatrix):
            return self.quantized.embed(matrix, ids, scale, add_to)
        assert isinstance(matrix, DenseMatrix)
        out = matrix.weight.new_empty(len(ids), matrix.inputs) if add_to is None else add_to
        pointwise.embed(matrix.weight, ids, scale, out, add_to is not None)
        return out

    def normalize(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
        out = x.new_empty(x.shape) if add_to is None else add_to
        pointwise.normalize(self._chip, x, norm, out, add_to is not None)
        return out

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        out = (
            x.new_empty(len(x), matrix.outputs // (1 + matrix.gated)) if add_to is None else add_to
        )
        self._product(x, matrix, norm, Epilogue(out, bias, activation, add=add_to is not None))
        return out

    def logits(
        self, x: Tensor, matrix: Matrix, norm: Norm, out: Tensor, softcap: float | None = None
    ) -> None:
        self._product(x, matrix, norm, Epilogue(out, softcap=softcap))

    def _product(self, x: Tensor, matrix: Matrix, norm: Norm | None, end: Epilogue) -> None:
        if isinstance(matrix, QuantizedMatrix):
            self.quantized.product(x, matrix, norm, end)
        else:
            assert isinstance(matrix, DenseMatrix)
            self.dense.product(x, matrix, norm, end)

    def copy_rows(self, x: Tensor, out: Tensor, indexes: Tensor | None = None) -> None:
        pointwise.copy_rows(self._chip, x, out, indexes)

    def adapter_tile_height(self, tokens: int) -> int:
        return low_rank.choose_blocks(tokens, self.deterministic).tokens

    def shrink(self, x: Tensor, bank: LowRank, tiles: AdapterTiles) -> Tensor:
        blocks = low_rank.choose_blocks(len(x), self.deterministic)
        return low_rank.shrink(self._chip, x, bank, tiles, blocks)

    def linear_and_shrink(
        self,
        x: Tensor,
        matrix: Matrix,
        bank: LowRank,
        tiles: AdapterTiles,
        norm: Norm | None,
        bias: Tensor | None,
        add_to: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        if isinstance(matrix, DenseMatrix):
            out = x.new_empty(len(x), matrix.outputs) if add_to is None else add_to
            end = Epilogue(out, bias, add=add_to is not None)
            narrow = self.dense.product_with_shrinkers(x, matrix, norm, end, bank.shrinkers)
            if narrow is not None:
                return out, narrow
        return super().linear_and_shrink(x, matrix, bank, tiles, norm, bias, add_to)

    def expand(
        self,
        narrow: Tensor,
        bank: LowRank,
        tiles: AdapterTiles,
        y: Tensor,
        activation: Activation | None = None,
    ) -> Tensor:
        blocks = low_rank.choose_blocks(len(y), self.deterministic)
        return low_rank.expand(self._chip, narrow, bank, tiles, y, activation, blocks)

    def route(self, x: Tensor, router: Router) -> Routes:
        return self._experts.route(x, router)

    def run_experts(
        self, x: Tensor, routes: Routes, weights: ExpertWeights, add_to: Tensor | None = None
    ) -> Tensor:
        if isinstance(weights.up, QuantizedMatrix):
            return self.quantized.run_experts(x, routes, weights, add_to)
        return self._experts.run(x, routes, weights, add_to)

    def mixture(
        self, x: Tensor, norm: Norm, router: Router, weights: ExpertWeights, add_to: Tensor | None
    ) -> Tensor:
        if isinstance(weights.up, DenseMatrix) and self._experts.takes_vectors(len(x), router):
            return self._experts.run_vectors(x, norm, router, weights, add_to)
        return super().mixture(x, norm, router, weights, add_to)

    def attention(self, heads: Heads) -> PagedAttention:
        if heads not in self._attentions:
            self._attentions[heads] = PagedAttention(
                self._chip, self.device, self.dtype, heads, self.deterministic
            )
        return self._attentions[heads]

    def latent_attention(self, heads: Heads) -> LatentAttention:
        if heads not in self._latents:
            self._latents[heads] = LatentAttention(
                self._chip, self.dtype, heads, self.deterministic
            )
        return self._latents[heads]

    def sparse_attention(self, heads: Heads) -> SparseAttention:
        if heads not in self._sparse:
            dense = self.attention(heads)
            self._sparse[heads] = SparseAttention(self._chip, self.device, heads, dense.divider)
        return self._sparse[heads]

    def _divider(self, heads: Heads) -> Divider | FormDivider | SparseAttention:
        if heads.sparse_from is not None:
            return self.sparse_attention(heads)
        return (self.latent_attention if heads.latent else self.attention)(heads).divider

    def work_size(self, heads: Heads, row_count: int, token_count: int) -> int:
        return self._divider(heads).size_limit(row_count, token_count)

    def divide_attention(self, heads: Heads, layout: Layout) -> NDArray[np.int32]:
        return self._divider(heads).divide(layout)

    def store_kv(
        self,
        qkv: Tensor,
        heads: Heads,
        pages: Tensor,
        paging: Paging,
        tokens: Tokens,
        rope: Rope | None = None,
        norms: tuple[Norm, Norm] | None = None,
        units: Tensor | None = None,
    ) -> Tensor:
        return store_kv(self._chip, qkv, heads, pages, paging, tokens, rope, norms, units)

    def attend(
        self,
        queries: Tensor,
        heads: Heads,
        pages: Tensor,
        paging: Paging,
        tokens: Tokens,
        scale: float,
        softcap: float | None = None,
        lse: Tensor | None = None,
        sinks: Tensor | None = None,
        units: Tensor | None = None,
    ) -> Tensor:
        if sinks is not None and lse is None:
            lse = queries.new_empty(len(queries), heads.query_heads, dtype=torch.float32)
        out = self.attention(heads)(queries, pages, paging, tokens, scale, softcap, lse, units)
        if sinks is not None and lse is not None:
            head_gains.drain(self._chip, out, lse, sinks)
        return out

    def attend_dual_chunks(
        self, queries: Tensor, heads: Heads, chunks: DualChunks, tokens: Tokens, attend: Attend
    ) -> Tensor:
        return dual_chunks.attend(self._chip, queries, heads, chunks, tokens, attend)

    def attend_sparsely(
        self,
        queries: Tensor,
        heads: Heads,
        sparsity: Sparsity,
        pages: Tensor,
        paging: Paging,
        tokens: Tokens,
        scale: float,
    ) -> Tensor:
        def densely(paging: Paging) -> Tensor:
            return self.attend(queries, heads, pages, paging, tokens, scale)

        sparse = self.sparse_attention(heads)
        return sparse(queries, sparsity, pages, paging, tokens, scale, densely)

    def temper(self, queries: Tensor, positions: Tensor, interval: int, strength: float) -> None:
        head_gains.temper(self._chip, queries, positions, interval, strength)

    def store_latent(
        self, slots: Tensor, latent: Latent, pages: Tensor, paging: Paging, tokens: Tokens
    ) -> None:
        self.latent_attention(latent.heads).store(slots, latent, pages, paging, tokens)

    def attend_latent(
        self,
        queries: Tensor,
        slots: Tensor,
        latent: Latent,
        pages: Tensor,
        paging: Paging,
        tokens: Tokens,
    ) -> Tensor:
        return self.latent_attention(latent.heads)(queries, slots, latent, pages, paging, tokens)

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return delta.gate(self._chip, x, gates)

    def delta_rule(
        self, x: Tensor, rule: DeltaRule, states: Tensor, paging: Paging, tokens: Tokens
    ) -> Tensor:
        return delta.delta_rule(self._chip, x, rule, states, paging, tokens)

    def keep_states(
        self, pools: Tensor, paging: Paging, tokens: Tokens, trees: Trees, accepted: Accepted
    ) -> None:
        delta.keep_states(self._chip, pools, paging, tokens, trees, accepted)

    def gather_tokens(
        self,
        state: RowState,
        ids: Tensor,
        offsets: Tensor,
        out: Tokens,
        horizons: Tensor | None = None,
    ) -> None:
        rows.gather_tokens(state, ids, offsets, out, horizons)

    def sample(
        self, logits: Tensor, state: SamplingState, rows: Tensor, positions: Tensor, out: Tensor
    ) -> None:
        self._sampling.sample(logits, state, rows, positions, out)

    def accept(
        self, state: RowState, tokens: Tokens, trees: Trees, samples: Tensor, out: Accepted
    ) -> None:
        rows.accept(self._chip, state, tokens, trees, samples, out)

    def penalize(
        self,
        logits: Tensor,
        indexes: Tensor,
        rows: Tensor,
        counts: Tensor,
        strengths: Tensor,
        drafts: Tensor | None = None,
    ) -> None:
        self._sampling.penalize(logits, indexes, rows, counts, strengths, drafts)

    def mask_logits(self, logits: Tensor, indexes: Tensor, masks: Tensor) -> None:
        self._sampling.mask_logits(logits, indexes, masks)

    def softmax_terms(self, logits: Tensor, indexes: Tensor, temperatures: Tensor) -> Tensor:
        return self._sampling.softmax_terms(logits, indexes, temperatures)

    def keep_paths(
        self, pools: Tensor, table: Tensor, tokens: Tokens, trees: Trees, accepted: Accepted
    ) -> None:
        drafting.keep_paths(self._chip, pools, table, tokens, trees, accepted)

    def look_up(
        self,
        state: RowState,
        history: Tensor,
        rows: Tensor,
        accepted: Accepted,
        limit: int,
        out: Tensor,
    ) -> None:
        drafting.look_up(self._chip, state, history, rows, accepted, limit, out)

    def join(
        self, left: Tensor, right: Tensor, norms: tuple[Norm, Norm] | None, out: Tensor
    ) -> None:
        drafting.join(self._chip, left, right, norms, out)

    def plant_beams(
        self,
        state: RowState,
        rows: Tensor,
        roots: Tensor,
        accepted: Accepted,
        lag: int,
        beams: Beams,
    ) -> None:
        beam_search.plant(self._chip, state, rows, roots, accepted, lag, beams)

    def grow_beams(
        self, state: RowState, beams: Beams, logits: Tensor, vocabulary: Tensor | None, width: int
    ) -> None:
        beam_search.grow(self._chip, state, beams, logits, vocabulary, width)
