"""Latent attention for one shape of heads: its blocks, its division of work, and its launches."""

from dataclasses import dataclass, replace

import torch
import triton
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.latent import absorbed, ends, expanded
from headrace.kernels.gpu.latent.forms import FormDivider
from headrace.kernels.gpu.latent.problem import Blocks, Problem
from headrace.kernels.gpu.work import Divider
from headrace.kernels.operands import Heads, Latent, Paging, Tokens


@dataclass(frozen=True)
class Tuning:
    narrow: Blocks
    wide: Blocks
    expanded: Blocks
    round_keys: int
    narrow_waves: float = 2


def choose_tuning(chip: Chip, dtype: torch.dtype, heads: Heads, exact: bool) -> Tuning:
    round_keys = max(2**19 // max(triton.next_power_of_2(heads.query_heads), 16), 8192)  # 256 MiB
    if not chip.hopper or dtype.itemsize > 2:
        small = Blocks(16, 64 // dtype.itemsize, 4, 2)
        return Tuning(small, small, Blocks(64, 32, 4, 2), round_keys)
    # Page numbers take half of the stages. Both kinds hold two blocks of keys: one wide program
    # fills a multiprocessor's shared memory, and two narrow ones share it.
    wide = Blocks(64, 64, 8, 3, ahead=True)
    narrow = wide if exact or heads.query_heads > 16 else Blocks(16, 32, 4, 5)
    return Tuning(narrow, wide, Blocks(128, 64, 8, 3), round_keys)


class LatentAttention:
    def __init__(self, chip: Chip, dtype: torch.dtype, heads: Heads, exact: bool) -> None:
        self._chip, self._heads, self._exact = chip, heads, exact
        self.tune(choose_tuning(chip, dtype, heads, exact))

    def tune(self, tuning: Tuning) -> None:
        count = self._heads.query_heads
        # Heads that are too many for one program are shared out, as KV heads would be.
        shares = triton.cdiv(count, tuning.wide.queries)
        items = Divider(
            replace(self._heads, kv_heads=shares),
            self._chip.multiprocessors,
            wide_tokens=max(tuning.wide.queries // count, 1),
            narrow_tokens=max(tuning.narrow.queries // count, 1),
            narrow_keys=tuning.narrow.keys,
            exact=self._exact,
            narrow_waves=tuning.narrow_waves,
            min_split_keys=64,
            max_splits=64,
        )
        self.tuning = tuning
        self.divider = FormDivider(items, tuning.expanded.queries, tuning.round_keys)

    def store(
        self, slots: Tensor, latent: Latent, pages: Tensor, paging: Paging, tokens: Tokens
    ) -> None:
        problem = Problem(self._chip, latent, pages, paging, tokens)
        ends.prepare(problem, slots, None, None, self._exact)

    def __call__(
        self,
        queries: Tensor,
        slots: Tensor,
        latent: Latent,
        pages: Tensor,
        paging: Paging,
        tokens: Tokens,
    ) -> Tensor:
        problem, count = Problem(self._chip, latent, pages, paging, tokens), len(queries)
        out = queries.new_empty(count, self._heads.query_heads * latent.value_dim)
        self._attend_absorbed(problem, queries, slots, out)
        if rounds := self.divider.rounds(count):
            tuning = self.tuning
            expanded.attend(problem, queries, out, tuning.expanded, rounds, tuning.round_keys)
        return out

    def _attend_absorbed(
        self, problem: Problem, queries: Tensor, slots: Tensor, out: Tensor
    ) -> None:
        heads, items, count = self._heads, self.divider.absorbed, len(queries)
        turned = queries.new_empty(count, heads.query_heads, heads.head_dim)
        ends.prepare(problem, slots, queries, turned, self._exact)
        cells = count + items.part_limit(count), heads.query_heads
        parts = queries.new_empty(*cells, heads.latent)
        part_lse = queries.new_empty(cells, dtype=torch.float32)
        listed = problem.paging.work[self.divider.header_size(count) :]
        operands, programs = (problem, turned, listed, parts, part_lse), self._chip.multiprocessors
        if items.has_wide(count):
            absorbed.attend(*operands, self.tuning.wide, True, programs)
        most = count * items.max_splits * items.heads.kv_heads
        absorbed.attend(*operands, self.tuning.narrow, False, min(most, 2 * programs))
        ends.finish(problem, parts, part_lse, out, self._exact)
