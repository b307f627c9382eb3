"""Attention for one shape of heads: its blocks, its division of work, and its two launches."""

from dataclasses import replace

import torch
import triton
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu import attention, hopper
from headrace.kernels.gpu.attention import Blocks, Problem
from headrace.kernels.gpu.work import Divider
from headrace.kernels.operands import Heads, Paging, Tokens

_NARROW_PROGRAMS = 16  # the most for each multiprocessor
_LONE_ROWS, _FEW_ROWS = 4, 96


def _blocks(chip: Chip, heads: Heads, dtype: torch.dtype, exact: bool) -> tuple[Blocks, Blocks]:
    """For wide items, then for narrow ones."""
    group = triton.next_power_of_2(heads.query_heads // heads.kv_heads)
    head_bytes = heads.head_dim * dtype.itemsize
    roomy = chip.hopper and head_bytes <= 256
    keys, stages = (64, 3) if roomy else (32, 2)
    queries = max(group, 64)
    if head_bytes > 512 and not chip.hopper:  # to fit in 64 KiB of shared memory
        queries, keys = max(group, 32), 16
    if exact:
        return (Blocks(queries, keys, 4, stages),) * 2
    warps = 8 if roomy or heads.head_dim > 256 else 4  # fewer would spill the widest heads' sums
    wide = Blocks(128 if roomy else queries, keys, warps, stages)
    return wide, Blocks(max(group, 16), keys, 4, 5 if roomy else stages)


class PagedAttention:
    def __init__(
        self, chip: Chip, device: torch.device, dtype: torch.dtype, heads: Heads, exact: bool
    ) -> None:
        self.wide, self.narrow = _blocks(chip, heads, dtype, exact)
        group = heads.query_heads // heads.kv_heads
        self.divider = Divider(
            heads,
            chip.multiprocessors,
            wide_tokens=self.wide.queries // group,
            narrow_tokens=self.narrow.queries // group,
            narrow_keys=self.narrow.keys,
            exact=exact,
        )
        self.hopper = None if exact else hopper.load_attention(chip, dtype, heads)
        self.lone = self.hopper and hopper.LoneAttention(chip, device, heads)
        self._chip = chip
        self._heads = heads
        counters = self.divider.part_limit(2**30) * heads.kv_heads
        self._arrivals = torch.zeros(counters, dtype=torch.int32, device=device)

    def __call__(
        self,
        queries: Tensor,
        pages: Tensor,
        paging: Paging,
        tokens: Tokens,
        scale: float,
        softcap: float | None,
        lse: Tensor | None,
        units: Tensor | None,
    ) -> Tensor:
        heads, divider, count = self._heads, self.divider, len(queries)
        out = queries.new_empty(queries.shape)
        cells = divider.part_limit(count), heads.query_heads
        parts = queries.new_empty((*cells, heads.head_dim), dtype=torch.float32)
        part_lse = queries.new_empty(cells, dtype=torch.float32)
        problem = Problem(
            queries, heads, pages, paging, tokens, scale, softcap, out, lse, parts, part_lse, units
        )
        tuned = self.hopper if self.hopper and self.hopper.handles(problem) else None
        if tuned and self.lone and self.lone.handles(problem):
            self.lone(problem)
        elif divider.has_wide(count):
            if not paging.solo:  # even without items, the launch takes over a microsecond
                (tuned or self._attend_wide)(problem)
            self._attend_narrow(problem, beside=tuned is not None)
        else:
            self._attend_narrow(problem, beside=False)
        return out

    def _attend_narrow(self, problem: Problem, beside: bool) -> None:
        heads, divider, count = self._heads, self.divider, len(problem.queries)
        programs = min(count * divider.max_splits, count + divider.wanted_items)
        if not divider.exact:
            most = triton.cdiv(_NARROW_PROGRAMS * self._chip.multiprocessors, heads.kv_heads)
            programs = min(programs, most)
        blocks = self._narrow(count)
        attention.attend(self._chip, problem, blocks, False, programs, self._arrivals, beside)

    def _narrow(self, tokens: int) -> Blocks:
        """With many rows, smaller programs share a multiprocessor and hide one another's start."""
        if tokens <= _FEW_ROWS or self.divider.exact:
            return replace(self.narrow, early=tokens <= _LONE_ROWS)
        return replace(self.narrow, keys=32)

    def _attend_wide(self, problem: Problem) -> None:
        programs = triton.cdiv(len(problem.queries), self.divider.wide_tokens)
        programs += triton.cdiv(self._chip.multiprocessors, self._heads.kv_heads)
        attention.attend(self._chip, problem, self.wide, True, programs, self._arrivals)
