"""Computes many matchers' masks: on the caller's thread while they are cheap, else on a pool.

Waking the pool can take longer than a whole step's usual masks, above all in a sandbox.
"""

import os
from functools import cached_property
from time import perf_counter

from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

from headrace.core.arrays import Ints

_MOST_THREADS = 12
_LEAST_POOLED_MASKS = 8
_PATIENCE_S = 0.003
_POOLED_CALLS = 32  # after one that took too long, and before the caller's thread tries again


def mask_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max((cores or 1) * 3 // 4, 1), _MOST_THREADS)


class Filler:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pooled_calls = 0

    def fill(self, wanted: list[tuple[LLMatcher, int]], masks: Ints) -> None:
        """Write each matcher's mask at its index."""
        if self._pooled_calls and self._can_pool(len(wanted)):
            self._pooled_calls -= 1
            fill_next_token_bitmask_par(self._pool, wanted, masks)
            return
        deadline_s = perf_counter() + _PATIENCE_S
        for done, (matcher, index) in enumerate(wanted):
            if self._can_pool(len(wanted) - done) and perf_counter() > deadline_s:
                self._pooled_calls = _POOLED_CALLS
                fill_next_token_bitmask_par(self._pool, wanted[done:], masks)
                return
            fill_next_token_bitmask(matcher, masks, index)

    def _can_pool(self, masks: int) -> bool:
        return self._threads > 1 and masks >= _LEAST_POOLED_MASKS

    @cached_property
    def _pool(self) -> LLExecutor:
        return LLExecutor(self._threads)
