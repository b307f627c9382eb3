"""Finds each query head's best keys by their ranks, and attends to those exactly.

The best n keys lie in the n bands with the best peaks. So the bands are chosen first, and then
the keys within them: two short searches in place of one over the whole context.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow
from headrace.kernels.gpu.sparse.ranking import BAND, HEADER, Step

_HEADER, _BAND = tl.constexpr(HEADER), tl.constexpr(BAND)
_SEARCHED = tl.constexpr(4096)  # ranks at a time
_LOWEST = tl.constexpr(-0x8000)  # the rank of no key


@triton.jit
def _piece(ranks, start, count):
    indexes = start + tl.arange(0, _SEARCHED)
    # Masked in whole bands, so that the loads are wide. What follows the end is `_LOWEST`.
    inside = indexes < tl.cdiv(count, 16) * 16
    # Not as the load's `other`: Triton 3.6 packs a negative 16-bit constant wrongly.
    return tl.where(inside, tl.load(ranks + indexes, inside, 0).to(tl.int32), _LOWEST)


@triton.jit
def _choose(ranks, count, wanted, out):
    """Write the indexes of the `wanted` highest ranks, in order. Ties go to the later."""
    leading = _piece(ranks, 0, count)  # mostly all there is, so it stays in registers
    bar, reached = tl.full((), _LOWEST, tl.int32), count
    for bit in range(16):
        trial = bar + (0x8000 >> bit)
        passing = (leading >= trial).to(tl.int32)
        for start in tl.range(_SEARCHED, count, _SEARCHED, num_stages=1):
            passing += (_piece(ranks, start, count) >= trial).to(tl.int32)
        passed = tl.sum(passing)
        bar = tl.where(passed >= wanted, trial, bar)
        reached = tl.where(passed >= wanted, passed, reached)

    surplus, written = reached - wanted, 0
    for start in tl.range(0, count, _SEARCHED, num_stages=1):
        rank = _piece(ranks, start, count)
        tied = (rank == bar).to(tl.int32)
        taken = ((rank > bar) | ((tied > 0) & (tl.cumsum(tied, 0) > surplus))).to(tl.int32)
        targets = written + tl.cumsum(taken, 0) - 1
        tl.store(out + targets, start + tl.arange(0, _SEARCHED), (taken > 0) & (targets < wanted))
        surplus -= tl.sum(tied)
        written += tl.sum(taken)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["row_pages"])
def _attend(
    queries, pages, table, work, places, ranks, peaks, all_lists, all_candidates, out,
    query_stride, row_pages, scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    KEYS: tl.constexpr, ROOM: tl.constexpr, CELLS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr, BLOCK_DIM: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = GROUP * KV_HEADS
    program = tl.program_id(0)
    bands = all_lists + program * (2 * KEYS)
    picks, candidates = bands + KEYS, all_candidates + program * (KEYS * _BAND)
    channels, within = tl.arange(0, BLOCK_DIM)[None, :], tl.arange(0, _BAND)[None, :]
    jobs = tl.load(work) * HEADS
    follow(CHAINED)
    for job in tl.range(program, jobs, tl.num_programs(0), num_stages=1):
        entry, head = work + _HEADER + job // HEADS, job % HEADS
        first = tl.load(entry) // (_BAND * _BAND) * _BAND  # in bands, and visibly aligned
        page_ids = table + tl.load(entry + ROOM) * row_pages
        token = tl.load(entry + 2 * ROOM).to(tl.int64)
        length = tl.load(places + token) + 1
        band_count = tl.minimum(tl.cdiv(length, _BAND), KEYS)
        _choose(peaks + head * (CELLS // _BAND) + first, tl.cdiv(length, _BAND), band_count, bands)
        for start in tl.range(0, band_count, 256, num_stages=1):
            nth = start + tl.arange(0, 256)
            band = first + tl.load(bands + nth, nth < band_count, 0)
            rank = tl.load(ranks + head * CELLS + band[:, None] * _BAND + within)
            tl.store(candidates + nth[:, None] * _BAND + within, rank, (nth < band_count)[:, None])
        tl.debug_barrier()
        count = tl.minimum(length, KEYS)
        _choose(candidates, band_count * _BAND, count, picks)

        q = tl.load(queries + token * query_stride + head * DIM + channels, channels < DIM, 0.0)
        q = q.to(tl.float32) * scale
        mixed, mass, peak = tl.zeros((BLOCK_DIM,), tl.float32), 0.0, -1e30
        for start in tl.range(0, count, BLOCK_KEYS, num_stages=1):
            real = start + tl.arange(0, BLOCK_KEYS) < count
            pick = tl.load(picks + start + tl.arange(0, BLOCK_KEYS), real, 0)
            keys = tl.load(bands + pick // _BAND) * _BAND + pick % _BAND
            page = tl.load(page_ids + keys // PAGE).to(tl.int64)
            slot = (page * (2 * KV_HEADS) + head // GROUP) * PAGE + keys % PAGE
            slots, loaded = pages + slot[:, None] * DIM + channels, real[:, None] & (channels < DIM)
            key = tl.load(slots, loaded, 0.0)
            value = tl.load(slots + KV_HEADS * PAGE * DIM, loaded, 0.0)
            scores = tl.where(real, tl.sum(key.to(tl.float32) * q, 1), -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores))
            weights, fade = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
            mixed = mixed * fade + tl.sum(value.to(tl.float32) * weights[:, None], 0)
            mass, peak = mass * fade + tl.sum(weights), new_peak
        own = out + (token * HEADS + head) * DIM + channels
        tl.store(own, (mixed / mass)[None, :], channels < DIM)
        tl.debug_barrier()  # the next job overwrites the lists


def attend(chip: Chip, step: Step, out: Tensor, programs: int) -> None:
    """Overwrite the sparse rows of `out`."""
    heads, paging, keys = step.heads, step.paging, step.sparsity.keys
    lists = out.new_empty(programs, 2, keys, dtype=torch.int32)
    candidates = out.new_empty(programs, keys, BAND, dtype=torch.int16)
    dim = triton.next_power_of_2(heads.head_dim)
    _attend[(programs,)](
        step.queries, step.pages, paging.table, paging.work, step.tokens.places,
        step.ranks, step.peaks, lists, candidates, out,
        step.queries.stride(0), paging.table.stride(0), step.scale,
        heads.query_heads // heads.kv_heads, heads.kv_heads, heads.head_dim, paging.page_size,
        keys, step.room, step.ranks.shape[1], min(2**14 // dim, 256), dim,
        num_warps=8, **chip.launch,
    )  # fmt: skip
