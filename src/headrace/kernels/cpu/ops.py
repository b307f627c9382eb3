"""Each operation as one call of the kernel library. Its fields follow the struct in `csrc/`."""

import logging
from collections.abc import Callable
from functools import cache
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.kernels.coding import Coding
from headrace.kernels.cpu import experts, fields, library, low_rank, onednn, spans, twins
from headrace.kernels.cpu.launch import Eager, Recording
from headrace.kernels.cpu.matrix import FloatMatrix, IntegerMatrix, PackedMatrix
from headrace.kernels.cpu.memory import Arena, Pool, Storage, on_huge_pages
from headrace.kernels.low_rank import AdapterTiles, LowRank
from headrace.kernels.operands import (
    Accepted,
    Activation,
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

# Mostly pools of KV, where a fault for every small page would add a tenth to a prompt's time.
_LARGE_BYTES = 256 << 20


@cache
def _note_slow_weights(kind: str) -> None:
    logging.getLogger(__name__).warning(
        "These %s weights run on the far slower PyTorch kernels: a CPU has tuned ones only for "
        "integer weights, in a model of 16 bits.",
        kind,
    )


class CpuOps(Ops):
    """Everything between the weights and the pages is float32."""

    def __init__(self, device: torch.device, dtype: torch.dtype, deterministic: bool = False):
        if device.type != "cpu" or dtype not in fields.DTYPES:
            raise ValueError(f"The CPU kernels cannot run {dtype} on {device}.")
        super().__init__(device, dtype, deterministic)
        self._library = library.load()
        self.name = f"cpu-{self._library.instruction_set}"
        self.activations = torch.float32
        self._chunks = Arena()
        self._eager = Eager(self._library)
        self._launcher: Eager | Recording = self._eager
        # Apart from the eager pool, whose tensors may be alive during a replay.
        self._recorded_pool = Pool()
        # It sums in another order, so a token's result would depend on the size of its step.
        suits = self.name == "cpu-avx512bf16" and dtype == torch.bfloat16 and not deterministic
        self._onednn = onednn.functions() if suits else onednn.ABSENT

    @property
    def _weights(self) -> Storage:
        return self._arena or self._chunks

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._arena is None and prod(shape) * dtype.itemsize >= _LARGE_BYTES:
            return on_huge_pages(shape, dtype)
        return super().zeros(shape, dtype)

    def matrix(
        self, outputs: int, inputs: int, gated: bool = False, coding: Coding | None = None
    ) -> Matrix:
        storage = self.dtype, self._weights, self._eager
        if coding is None:
            return FloatMatrix(outputs, inputs, gated, *storage)
        # The integer kernels round activations, which float32 promises not to do.
        if coding.kind in ("int4", "int8") and self.dtype != torch.float32:
            return IntegerMatrix(outputs, inputs, gated, coding, *storage)
        _note_slow_weights(coding.kind)
        return super().matrix(outputs, inputs, gated, coding)

    # Recording

    def record(self, function: Callable[[], None]) -> Callable[[], None]:
        outer = self._launcher
        self._launcher = recording = Recording(self._library, self._recorded_pool)
        try:
            function()
        finally:
            self._launcher = outer
        recording.end_run()
        return recording

    def foreign(self, function: Callable[[], None]) -> None:
        self._launcher.foreign(function)

    def _output(self, count: int, width: int, add_to: Tensor | None = None) -> Tensor:
        return self._launcher.pool.empty(count, width) if add_to is None else add_to

    def _by_twin(
        self, function: Callable[..., Tensor], inputs: tuple[Tensor, ...], out: Tensor, add: bool
    ) -> None:
        twins.call(self._launcher, function, inputs, out, add, singly=self.deterministic)

    # The model

    def embed(
        self, matrix: Matrix, ids: Tensor, scale: float = 1.0, add_to: Tensor | None = None
    ) -> Tensor:
        count = ids.shape[0]
        out = self._output(count, matrix.inputs, add_to)
        if not isinstance(matrix, PackedMatrix):
            self._by_twin(twins.embed(matrix, scale), (ids,), out, add_to is not None)
            return out
        self._launcher.call(
            "embed",
            *matrix.fields,
            *fields.column(ids),
            *fields.rows(out, (count, matrix.inputs)),
            count,
            add_to is not None,
            float(scale),
        )
        return out

    def normalize(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
        count, width = x.shape
        out = self._output(count, width, add_to)
        self._launcher.call(
            "normalize",
            *fields.rows(x),
            *fields.rows(out, (count, width)),
            count,
            width,
            add_to is not None,
            *fields.norm(norm, width),
        )
        return out

    def multiply(self, x: Tensor, factors: Tensor) -> None:
        single = factors.shape == (1,)
        given = (
            (fields.vector(factors, 1), 0) if single else fields.rows(factors, (len(x), x.shape[1]))
        )
        self._launcher.call("multiply", *fields.rows(x), *given, *x.shape, single)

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
        if matrix.gated and activation is None:
            raise ValueError("A gated matrix needs an activation.")
        out = self._output(x.shape[0], matrix.outputs // (1 + matrix.gated), add_to)
        self._multiply(x, matrix, out, norm, bias, activation, add=add_to is not None)
        return out

    def logits(
        self, x: Tensor, matrix: Matrix, norm: Norm, out: Tensor, softcap: float | None = None
    ) -> None:
        self._multiply(x, matrix, out, norm, softcap=softcap)

    def _multiply(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        norm: Norm | None,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        add: bool = False,
        softcap: float | None = None,
    ) -> None:
        if not isinstance(matrix, PackedMatrix):
            self._by_twin(twins.linear(matrix, norm, bias, activation, softcap), (x,), out, add)
            return
        count = x.shape[0]
        is_large = count >= onednn.LEAST_TOKENS and isinstance(matrix, FloatMatrix)
        self._launcher.call(
            "linear",
            *matrix.fields,
            *fields.rows(x, (count, matrix.inputs)),
            *fields.rows(out, (count, matrix.channels)),
            self._launcher.pool.empty(count, matrix.padded_inputs),
            count,
            add,
            *fields.norm(norm, matrix.inputs),
            fields.vector(bias, matrix.outputs),
            fields.ACTIVATIONS[activation],
            float(softcap or 0),
            *(self._onednn if is_large else onednn.ABSENT),
        )

    def copy_rows(self, x: Tensor, out: Tensor, indexes: Tensor | None = None) -> None:
        if out.ndim == 1:
            x, out = x[:, None], out[:, None]
        count, width = out.shape
        if indexes is not None and indexes.shape != (count,):
            raise ValueError(f"Cannot copy {len(indexes)} rows into {count}.")
        fields.rows(x, (count if indexes is None else x.shape[0], width), out.dtype)
        fields.rows(out, dtype=out.dtype)
        if count and width:
            self._launcher.call(
                "copy_rows",
                x,
                x.stride(0) * x.itemsize,
                out,
                out.stride(0) * x.itemsize,
                *fields.column(indexes),
                x.shape[0],
                count,
                width * x.itemsize,
            )

    # Adapters

    def adapter_tile_height(self, tokens: int) -> int:
        return low_rank.TILE_HEIGHT

    def shrink(self, x: Tensor, bank: LowRank, tiles: AdapterTiles) -> Tensor:
        narrow = self._output(x.shape[0], bank.parts * bank.rank)
        rows = *fields.rows(x, (x.shape[0], bank.shrinkers.shape[2])), *fields.rows(narrow)
        self._launcher.call("shrink_to_ranks", *low_rank.operands(bank, tiles), *rows)
        return narrow

    def expand(
        self,
        narrow: Tensor,
        bank: LowRank,
        tiles: AdapterTiles,
        y: Tensor,
        activation: Activation | None = None,
    ) -> Tensor:
        count, outputs = narrow.shape[0], bank.bounds[-1]
        out = self._output(count, outputs // 2) if bank.gated else y
        self._launcher.call(
            "expand_ranks",
            *low_rank.operands(bank, tiles),
            *fields.rows(narrow),
            *fields.rows(y, (count, outputs)),
            *fields.rows(out),
            fields.ACTIVATIONS[activation],
            bank.gated,
        )
        return out

    # Experts

    def route(self, x: Tensor, router: Router) -> Routes:
        return experts.route(self._launcher, self.linear(x, router.matrix), router)

    def run_experts(
        self, x: Tensor, routes: Routes, weights: ExpertWeights, add_to: Tensor | None = None
    ) -> Tensor:
        out = self._output(x.shape[0], x.shape[1], add_to)
        if all(isinstance(m, PackedMatrix) and m.order is None for m in (weights.up, weights.down)):
            experts.run(self._launcher, x, routes, weights, out, add_to is not None)
        else:
            inputs = x, routes.experts, routes.weights
            self._by_twin(twins.run_experts(weights), inputs, out, add_to is not None)
        return out

    # Attention

    def work_size(self, heads: Heads, row_count: int, token_count: int) -> int:
        return spans.most_words(token_count)

    def divide_attention(self, heads: Heads, layout: Layout) -> NDArray[np.int32]:
        return spans.divide(heads, layout, torch.get_num_threads(), self.deterministic)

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
        count, dim = tokens.rows.shape[0], heads.head_dim
        query_norm, key_norm = norms or (None, None)
        self._launcher.call(
            "store_kv",
            *fields.pages(pages, heads, paging, units),
            *fields.tokens(tokens),
            *fields.rows(qkv, (count, (heads.query_heads + 2 * heads.kv_heads) * dim)),
            count,
            *fields.rows(rope.table if rope else None),
            *(rope.table.shape if rope else (0, 0)),
            *fields.norm(query_norm, dim),
            *fields.norm(key_norm, dim),
        )
        return qkv[:, : heads.query_heads * dim]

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
        count, width = tokens.rows.shape[0], heads.query_heads * heads.head_dim
        out = self._output(count, width)
        self._launcher.call(
            "attend",
            *fields.pages(pages, heads, paging, units),
            *fields.tokens(tokens),
            *fields.rows(queries, (count, width)),
            *fields.rows(out),
            *fields.rows(lse, (count, heads.query_heads)),
            fields.vector(sinks, heads.query_heads),
            fields.work(paging),
            self._output(spans.most_parts(heads, count), width + heads.query_heads),
            count,
            heads.window or 0,
            heads.chunked,
            float(scale),
            float(softcap or 0),
        )
        return out

    def temper(self, queries: Tensor, positions: Tensor, interval: int, strength: float) -> None:
        operands = *fields.rows(queries), *fields.column(positions), *queries.shape
        self._launcher.call("temper", *operands, interval, float(strength))

    def store_latent(
        self, slots: Tensor, latent: Latent, pages: Tensor, paging: Paging, tokens: Tokens
    ) -> None:
        count = tokens.rows.shape[0]
        self._launcher.call(
            "store_latent",
            *fields.latent(latent, self.dtype),
            *fields.pages(pages, latent.heads, paging),
            *fields.tokens(tokens),
            *fields.rows(slots, (count, latent.heads.head_dim)),
            count,
        )

    def attend_latent(
        self,
        queries: Tensor,
        slots: Tensor,
        latent: Latent,
        pages: Tensor,
        paging: Paging,
        tokens: Tokens,
    ) -> Tensor:
        heads, count = latent.heads, tokens.rows.shape[0]

        def by_head(kernel: str, x: Tensor, inputs: int, outputs: int) -> Tensor:
            out = self._output(count, heads.query_heads * outputs)
            self._launcher.call(
                kernel,
                *fields.latent(latent, self.dtype),
                *fields.column(tokens.positions),
                *fields.rows(x, (count, heads.query_heads * inputs)),
                *fields.rows(out),
                count,
            )
            return out

        self.store_latent(slots, latent, pages, paging, tokens)
        absorbed = by_head("absorb", queries, latent.key_dim + latent.rotated, heads.head_dim)
        mixed = self.attend(absorbed, heads, pages, paging, tokens, latent.scale)
        return by_head("expand", mixed, heads.head_dim, latent.value_dim)

    # The ends of a step

    def gather_tokens(
        self,
        state: RowState,
        ids: Tensor,
        offsets: Tensor,
        out: Tokens,
        horizons: Tensor | None = None,
    ) -> None:
        self._launcher.call(
            "gather_tokens",
            *fields.row_state(state),
            *fields.column(ids),
            *fields.column(offsets),
            *fields.column(horizons),
            *fields.tokens(out),
            out.rows.shape[0],
        )

    def sample(
        self, logits: Tensor, state: SamplingState, rows: Tensor, positions: Tensor, out: Tensor
    ) -> None:
        self._launcher.call(
            "sample",
            *fields.rows(logits),
            *fields.sampling_state(state),
            *fields.column(rows),
            *fields.column(positions),
            *fields.column(out),
            *logits.shape,
        )

    def accept(
        self, state: RowState, tokens: Tokens, trees: Trees, samples: Tensor, out: Accepted
    ) -> None:
        self._launcher.call(
            "accept",
            *fields.row_state(state),
            *fields.tokens(tokens),
            *fields.column(trees.rows),
            *fields.column(trees.firsts),
            *fields.column(trees.widths),
            *fields.column(trees.roots),
            *fields.column(samples),
            *fields.column(out.counts),
            *fields.rows(out.tokens, dtype=torch.int32),
            *fields.rows(out.nodes, dtype=torch.int32),
            trees.rows.shape[0],
        )

    def _keys_and_values(self, pools: Tensor) -> tuple[Tensor, ...]:
        """A page's keys are transposed, as `csrc/pages.h` describes."""
        if pools.shape[2] == 1:
            return pools.unbind(2)
        keys, values = pools.unbind(2)
        return keys.view(*keys.shape[:3], keys.shape[4], keys.shape[3]).mT, values
