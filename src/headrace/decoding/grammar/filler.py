"""Computes many matchers' masks: on the caller's thread while they are cheap, else on a pool.

Waking the pool can take longer than a whole step's usual masks, above all in a sandbox.
"""

import os
from collections.abc import Iterator
from functools import cached_property
from time import perf_counter

from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

from headrace.core.arrays import Ints

_MOST_THREADS = 12
_LEAST_POOLED_MASKS = 8
_PATIENCE_S = 0.003
_POOLED_STEPS = 32  # from one that takes too long, until the caller's thread tries again


def mask_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max((cores or 1) * 3 // 4, 1), _MOST_THREADS)


class Filler:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pooled_steps = 0

    def fill(self, walks: list[tuple[LLMatcher, Iterator[int]]], masks: Ints) -> None:
        """A step's masks. A walk yields the index of each that its matcher is to write."""
        deadline_s = perf_counter() + _PATIENCE_S
        while walks:
            stops = [(matcher, walk, next(walk, None)) for matcher, walk in walks]
            walks = [(matcher, walk) for matcher, walk, index in stops if index is not None]
            wanted = [(matcher, index) for matcher, _, index in stops if index is not None]
            self._fill_round(wanted, masks, deadline_s)
        self._pooled_steps = max(self._pooled_steps - 1, 0)

    def _fill_round(
        self, wanted: list[tuple[LLMatcher, int]], masks: Ints, deadline_s: float
    ) -> None:
        for done, (matcher, index) in enumerate(wanted):
            can_pool = self._threads > 1 and len(wanted) - done >= _LEAST_POOLED_MASKS
            if can_pool and (self._pooled_steps or perf_counter() > deadline_s):
                self._pooled_steps = self._pooled_steps or _POOLED_STEPS
                fill_next_token_bitmask_par(self._pool, wanted[done:], masks)
                return
            fill_next_token_bitmask(matcher, masks, index)

    @cached_property
    def _pool(self) -> LLExecutor:
        return LLExecutor(self._threads)
