"""A draft model's beam search. A level takes two launches, whatever the shape of the tree.

These kernels write `Tokens`, so an unchained kernel must follow them: a pass begins with `embed`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow
from headrace.kernels.operands import Accepted, Beams, RowState
from headrace.kernels.reference.drafting import FLOOR

_FLOOR = tl.constexpr(FLOOR)
_BLOCK_LOGITS = 2048


@triton.jit
def _plant(
    computed, drafts, tree_rows, roots, counts, nodes,
    ids, rows, positions, places, visibles, ancestors, sources, scores,
    LAG: tl.constexpr, WIDTH: tl.constexpr, BRANCHES: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    tree, branch = tl.program_id(0), tl.arange(0, BLOCK)
    token, inside = tree * BRANCHES + branch, branch < BRANCHES
    follow(CHAINED)
    row = tl.load(tree_rows + tree)
    real = row >= 0
    visible = tl.load(computed + row, real, LAG) - LAG
    last = tl.load(nodes + tree * WIDTH + tl.load(counts + tree, real, 1) - 1, real, 0)
    tl.store(rows + token, row, inside)
    tl.store(ids + token, tl.load(drafts + row * WIDTH, real, 0), inside)
    tl.store(positions + token, visible, inside)
    tl.store(visibles + token, visible, inside)
    tl.store(places + token, tl.where(real, visible + branch, 0), inside)
    tl.store(ancestors + token, real.to(tl.int64) << branch.to(tl.int64), inside)
    tl.store(sources + token, tl.load(roots + tree, real, 0) + last, inside)
    tl.store(scores + token, tl.where(branch > 0, _FLOOR, 0.0), inside)


def plant(
    chip: Chip,
    state: RowState,
    rows: Tensor,
    roots: Tensor,
    accepted: Accepted,
    lag: int,
    beams: Beams,
) -> None:
    tokens = beams.tokens
    _plant[(len(rows),)](
        state.computed, state.drafts, rows, roots, accepted.counts, accepted.nodes,
        tokens.ids, tokens.rows, tokens.positions, tokens.places, tokens.visible, tokens.ancestors,
        beams.sources, beams.scores,
        lag, state.drafts.shape[1], beams.branches, next_power_of_2(beams.branches),
        num_warps=1, **chip.launch,
    )  # fmt: skip


@triton.jit
def _peak(x, lanes, AXIS: tl.constexpr):
    """The largest value, and the first lane that holds it."""
    value = tl.max(x, AXIS)
    return value, tl.min(tl.where(x == tl.expand_dims(value, AXIS), lanes, 2**30), AXIS)


@triton.jit
def _shortlist(
    logits, vocabulary, values, choices, masses,
    VOCAB: tl.constexpr, STRIDE: tl.constexpr, BRANCHES: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """A block's largest logits with their tokens, and its mass relative to the largest."""
    token, start = tl.program_id(1), tl.program_id(0) * BLOCK
    cell, lanes = token * tl.num_programs(0) + tl.program_id(0), tl.arange(0, BLOCK)
    inside = start + lanes < VOCAB
    follow(CHAINED)
    x = tl.load(logits + token.to(tl.int64) * STRIDE + start + lanes, inside, 0.0)
    x = tl.where(x > _FLOOR, tl.minimum(x, -_FLOOR), _FLOOR)
    x = tl.where(inside, x, -float("inf"))
    for rank in tl.static_range(BRANCHES):
        value, lane = _peak(x, lanes, 0)
        choice = start + lane
        if vocabulary is not None:
            choice = tl.load(vocabulary + choice)
        if rank == 0:
            tl.store(masses + cell, tl.sum(tl.exp(x - value)))
        tl.store(values + cell * BRANCHES + rank, value)
        tl.store(choices + cell * BRANCHES + rank, choice)
        x = tl.where(lanes == lane, -float("inf"), x)


@triton.jit
def _take_best(scores, lanes):
    """Which is best, and the scores without it. Ties go to the earlier, so to a parent."""
    _, lane = _peak(scores, lanes, 0)
    taken = (lanes == lane) & (scores > -float("inf"))
    return taken, tl.where(taken, -float("inf"), scores)


@triton.jit
def _grow(
    drafts, trees, ids, rows, positions, places, visibles, ancestors, sources, scores,
    found_ids, found_scores, found_above, found_slots, values, choices, masses,
    WIDTH: tl.constexpr, NODES: tl.constexpr, BRANCHES: tl.constexpr, FOUND: tl.constexpr,
    BLOCKS: tl.constexpr, BLOCK_BRANCHES: tl.constexpr, BLOCK_LISTED: tl.constexpr,
    BLOCK_FOUND: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    LEVEL: tl.constexpr = BRANCHES * BRANCHES
    LISTED: tl.constexpr = BLOCKS * BRANCHES
    first, kept = tl.program_id(0) * BRANCHES, tl.program_id(0) * FOUND
    follow(CHAINED)
    row = tl.load(rows + first)
    if row >= 0:
        visible = tl.load(visibles + first)
        level = (tl.load(places + first) - visible) // BRANCHES

        # This level's candidates: the best of each token's shortlists.
        branch = tl.minimum(tl.arange(0, BLOCK_BRANCHES), BRANCHES - 1)
        token, entry = first + branch, tl.arange(0, BLOCK_LISTED)[None, :]
        cells = token[:, None] * LISTED + entry
        listed = tl.load(values + cells, entry < LISTED, -float("inf"))
        mass = tl.load(masses + cells // BRANCHES, (entry < LISTED) & (entry % BRANCHES == 0), 0.0)
        peak = tl.max(listed, 1)
        log_mass = tl.maximum(tl.log(tl.sum(mass * tl.exp(listed - peak[:, None]), 1)), 0.0)
        path_score, path = tl.load(scores + token), tl.load(ancestors + token)
        for rank in tl.range(BRANCHES, num_stages=1):
            value, at = _peak(listed, entry, 1)
            listed = tl.where(entry == at[:, None], -float("inf"), listed)
            own = kept + level * LEVEL + branch * BRANCHES + rank
            tl.store(found_ids + own, tl.load(choices + token * LISTED + at))
            tl.store(found_scores + own, path_score + ((value - peak) - log_mass))
            tl.store(found_above + own, path)
        tl.debug_barrier()

        lanes = tl.arange(0, BLOCK_FOUND)
        earlier, known = lanes < level * LEVEL, lanes < (level + 1) * LEVEL
        candidates = tl.load(found_ids + kept + lanes, known, 0)
        merits = tl.load(found_scores + kept + lanes, known, -float("inf"))
        above = tl.load(found_above + kept + lanes, known, 0)
        slots = tl.load(found_slots + kept + lanes, earlier, 0)
        one = tl.full((BLOCK_FOUND,), 1, tl.int64)

        # The tree: the best candidates of all levels.
        left, nodes, lineage = merits, tl.zeros((BLOCK_FOUND,), tl.int32), one
        for node in tl.range(1, NODES, num_stages=1):
            taken, left = _take_best(left, lanes)
            below = (above & tl.sum(tl.where(taken, slots, 0))) != 0
            nodes = tl.where(taken, node, nodes)
            lineage = tl.where(taken | below, lineage | (one << node), lineage)
        tl.store(drafts + row * WIDTH + nodes, candidates, nodes > 0)
        tl.store(trees + row * WIDTH + nodes, lineage, nodes > 0)

        # The next pass: the best candidates of this level.
        if (level + 1) * LEVEL < FOUND:
            left, beams = tl.where(earlier, -float("inf"), merits), lanes * 0 - 1
            for beam in tl.range(BRANCHES, num_stages=1):
                taken, left = _take_best(left, lanes)
                beams = tl.where(taken, beam, beams)
            chosen, slot = beams >= 0, (level + 1) * BRANCHES + beams
            bit = tl.where(chosen, one << slot.to(tl.int64), 0)
            tl.store(found_slots + kept + lanes, bit, known & ~earlier)
            tl.store(ids + first + beams, candidates, chosen)
            tl.store(positions + first + beams, visible + level + 1, chosen)
            tl.store(places + first + beams, visible + slot, chosen)
            tl.store(ancestors + first + beams, above | bit, chosen)
            tl.store(sources + first + beams, first + lanes % LEVEL // BRANCHES, chosen)
            tl.store(scores + first + beams, merits, chosen)


def grow(
    chip: Chip, state: RowState, beams: Beams, logits: Tensor, vocabulary: Tensor | None, width: int
) -> None:
    (count, vocab_size), branches, tokens = logits.shape, beams.branches, beams.tokens
    blocks, found = triton.cdiv(vocab_size, _BLOCK_LOGITS), beams.found_ids.shape[1]
    values = logits.new_empty(count, blocks, branches)
    choices = logits.new_empty(count, blocks, branches, dtype=torch.int32)
    masses = logits.new_empty(count, blocks)
    _shortlist[blocks, count](
        logits, vocabulary, values, choices, masses,
        vocab_size, logits.stride(0), branches, _BLOCK_LOGITS, **chip.launch,
    )  # fmt: skip
    # Never fewer lanes than a warp has threads. In one warp, reductions need no shared memory.
    listed, lanes = (max(next_power_of_2(size), 32) for size in (blocks * branches, found))
    _grow[(count // branches,)](
        state.drafts, state.ancestors, tokens.ids, tokens.rows, tokens.positions, tokens.places,
        tokens.visible, tokens.ancestors, beams.sources, beams.scores,
        beams.found_ids, beams.found_scores, beams.found_above, beams.found_slots,
        values, choices, masses, state.drafts.shape[1], width, branches, found,
        blocks, next_power_of_2(branches), listed, lanes,
        num_warps=1 if branches * listed <= 512 and lanes <= 128 else 8, **chip.launch,
    )  # fmt: skip
