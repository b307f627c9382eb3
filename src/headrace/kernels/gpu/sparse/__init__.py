"""Double sparsity on a GPU: which rows are sparse in a step, and the launches for one layer.

    work = entries, cells | first cells | rows | tokens | the work of dense attention

Each sparse row is an entry, and has a run of cells: one for each key, in whole tiles. `ranking`
gives every query head a rough score in each cell, and `choosing` attends to the best.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu import work
from headrace.kernels.gpu.sparse import choosing, ranking
from headrace.kernels.gpu.sparse.ranking import BAND, HEADER, TILE
from headrace.kernels.gpu.work import Divider, Ints
from headrace.kernels.long_context import Sparsity
from headrace.kernels.operands import Heads, Layout, Paging, Tokens

# Rows beyond either limit attend densely. The scores take 256 MiB, and are millions of keys.
_MOST_ENTRIES = 512
_MOST_SCORES = 2**27
_RANKERS, _CHOOSERS = 3, 2  # programs for each multiprocessor: as many as its registers hold


def _room(padded_tokens: int) -> int:
    """The entries that a step has room for."""
    return min(max(next_power_of_2(padded_tokens), 16), _MOST_ENTRIES)


class SparseAttention:
    """`divider` is that of dense attention, which serves every other row."""

    def __init__(self, chip: Chip, device: torch.device, heads: Heads, divider: Divider) -> None:
        self._chip, self._heads, self._divider = chip, heads, divider
        self._cells = _MOST_SCORES // heads.query_heads // TILE * TILE
        self._ranks, self._peaks = (
            torch.empty(heads.query_heads, width, dtype=torch.int16, device=device)
            for width in (self._cells, self._cells // BAND)
        )

    def size_limit(self, rows: int, padded_tokens: int) -> int:
        return HEADER + 3 * _room(padded_tokens) + self._divider.size_limit(rows, padded_tokens)

    def divide(self, layout: Layout) -> Ints:
        room = _room(layout.padded_tokens)
        sparse = (layout.counts == 1) & (layout.lengths >= (self._heads.sparse_from or 0))
        cells = -(-layout.lengths.astype(np.int64) // TILE) * TILE * sparse
        ends = cells.cumsum()
        chosen = np.flatnonzero(sparse & (ends <= self._cells))[:room]
        own = np.zeros(HEADER + 3 * room, np.int32)
        if not len(chosen):
            return np.concatenate([own, self._divider.divide(layout)])
        own[:2] = len(chosen), ends[chosen[-1]]
        columns = ends - cells, layout.rows, layout.counts.cumsum() - 1
        own[HEADER:].reshape(3, room)[:, : len(chosen)] = [each[chosen] for each in columns]

        # With one key, a row is a single narrow item, which is then left with none.
        lengths = layout.lengths.copy()
        lengths[chosen] = 1
        dense = self._divider.divide(replace(layout, lengths=lengths, prefixes=()))
        start = work.HEADER + work.FIELDS * dense[work.WIDE_COUNT]
        narrow = dense[start : dense[work.MEMBERS_START]].reshape(-1, work.FIELDS)
        narrow[np.isin(narrow[:, work.ROW], layout.rows[chosen]), work.HIGH] = 0
        return np.concatenate([own, dense])

    def __call__(
        self,
        queries: Tensor,
        sparsity: Sparsity,
        pages: Tensor,
        paging: Paging,
        tokens: Tokens,
        scale: float,
        attend_densely: Callable[[Paging], Tensor],
    ) -> Tensor:
        chip, heads, room = self._chip, self._heads, _room(len(queries))
        ranking.reorder(chip, queries, heads, sparsity, pages, paging, tokens)
        out = attend_densely(replace(paging, work=paging.work[HEADER + 3 * room :]))
        step = ranking.Step(
            queries, heads, sparsity, pages, paging, tokens, scale, room, self._ranks, self._peaks
        )
        ranking.rank(chip, step, cdiv(_RANKERS * chip.multiprocessors, heads.kv_heads))
        choosers = min(len(queries) * heads.query_heads, _CHOOSERS * chip.multiprocessors)
        choosing.attend(chip, step, out, choosers)
        return out
