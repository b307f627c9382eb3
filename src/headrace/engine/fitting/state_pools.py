"""Sizes the pools of recurrent groups. One state can outweigh thousands of tokens of KV."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from headrace.core.capacity import Capacity, KVGroup
from headrace.core.errors import LaunchError

log = logging.getLogger(__name__)

# Enough to measure a full step of prompts, before the memory for the pools is known.
TRIAL_STATES = 16
# A row needs a state for each page that its steps in flight could reach, so jumps are short.
JUMP_WIDTH = 8

_BUDGET_SHARE = 0.5
_DRAFT_SHARE = 0.25  # of the states
# Beyond those that rows hold: the ends of a prompt and of its reply, for as many requests again,
# and one for each stretch of this many tokens that the KV pool could cache.
_SNAPSHOTS_PER_ROW, _TOKENS_PER_SNAPSHOT = 2, 256


def state_bytes(groups: Sequence[KVGroup]) -> int:
    """What one position of one sequence takes in all recurrent groups."""
    return sum(4 * group.layers * group.state_size for group in groups)


def with_states(
    sizes: Capacity, budget_bytes: int, most_tokens: int | None
) -> tuple[Capacity, int]:
    """`sizes` with the pages of its recurrent groups and its drafts settled, and their bytes."""
    if not (each_bytes := state_bytes(sizes.groups)):
        return sizes, 0
    affordable = int(_BUDGET_SHARE * budget_bytes) // each_bytes
    drafts = min(replace(sizes, max_drafts=None).drafts, int(_DRAFT_SHARE * affordable))
    if affordable - drafts < row_states(sizes) or (sizes.max_width > 1 and drafts < 1):
        raise LaunchError(
            f"After the weights, {max(budget_bytes, 0) / 2**20:.0f} MiB are left, too little for "
            f"the KV cache and recurrent states of {each_bytes / 2**20:.1f} MiB each. Raise "
            "--mem-fraction-static or --page-size, or choose a smaller model"
        )
    tokens = most_tokens or 16 * sizes.rows * sizes.context_tokens
    useful = sizes.rows * (row_states(sizes) + _SNAPSHOTS_PER_ROW) + tokens // _TOKENS_PER_SNAPSHOT
    states = min(useful, affordable - drafts)
    pools = zip(sizes.groups, sizes.pages, strict=True)
    pages = tuple(states if group.state_size else count for group, count in pools)
    return replace(sizes, pages=pages, max_drafts=drafts), (states + drafts) * each_bytes


def announce(sizes: Capacity, kernels: str) -> None:
    pools = zip(sizes.groups, sizes.pages, strict=True)
    if states := next((count for group, count in pools if group.state_size), 0):
        log.info(
            "Recurrent layers run in %s: %d states of %.1f MiB, enough for %d rows, and %d more "
            "for drafts",
            "Triton" if kernels == "triton" else "plain PyTorch, which is slow",
            states,
            state_bytes(sizes.groups) / 2**20,
            min(states // row_states(sizes), sizes.rows),
            sizes.drafts,
        )


def row_states(sizes: Capacity) -> int:
    """The most that a decoding row holds: its last snapshot and the pages after it."""
    return 1 + sizes.pages_ahead
