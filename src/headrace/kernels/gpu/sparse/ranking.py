"""Stores keys with their heavy channels first, and scores every key from those alone.

A score is kept as a rank: a 16-bit float, as an integer of the same order. A peak is the highest
rank in a band of neighbouring keys.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow
from headrace.kernels.long_context import Sparsity
from headrace.kernels.operands import Heads, Paging, Tokens

HEADER = 4  # words
TILE, BAND = 256, 16  # keys
_HEADER, _TILE, _BAND = map(tl.constexpr, (HEADER, TILE, BAND))


@dataclass(frozen=True, eq=False)
class Step:
    """One layer's sparse attention in one step."""

    queries: Tensor
    heads: Heads
    sparsity: Sparsity
    pages: Tensor
    paging: Paging
    tokens: Tokens
    scale: float
    room: int  # for entries
    ranks: Tensor  # int16 [query heads, cells]
    peaks: Tensor  # int16 [query heads, cells / BAND]


@triton.jit(do_not_specialize=["row_pages"])
def _reorder(
    queries, pages, table, rows, places, order, query_stride, row_pages,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr, BLOCK_DIM: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    nth, channels = tl.arange(0, BLOCK_GROUP)[:, None], tl.arange(0, BLOCK_DIM)
    row, place = tl.load(rows + token), tl.load(places + token)
    page = tl.load(table + row * row_pages + place // PAGE, row >= 0, 0).to(tl.int64)
    sources = tl.load(order + kv_head * DIM + channels, channels < DIM, 0)
    follow(CHAINED)
    own = queries + token * query_stride + (kv_head * GROUP + nth) * DIM
    slot = pages + ((page * (2 * KV_HEADS) + kv_head) * PAGE + place % PAGE) * DIM
    inside, stored = (nth < GROUP) & (channels < DIM)[None, :], (channels < DIM) & (row >= 0)
    q, key = tl.load(own + sources[None, :], inside), tl.load(slot + sources, stored)
    tl.debug_barrier()  # a thread overwrites what another reads
    tl.store(own + channels[None, :], q, inside)
    tl.store(slot + channels, key, stored)


def reorder(
    chip: Chip,
    queries: Tensor,
    heads: Heads,
    sparsity: Sparsity,
    pages: Tensor,
    paging: Paging,
    tokens: Tokens,
) -> None:
    group = heads.query_heads // heads.kv_heads
    _reorder[len(queries), heads.kv_heads](
        queries, pages, paging.table, tokens.rows, tokens.places, sparsity.order,
        queries.stride(0), paging.table.stride(0), group, heads.kv_heads, heads.head_dim,
        paging.page_size, triton.next_power_of_2(group), triton.next_power_of_2(heads.head_dim),
        num_warps=2, **chip.launch,
    )  # fmt: skip


@triton.jit(do_not_specialize=["row_pages"])
def _rank(
    queries, pages, table, work, places, ranks, peaks, query_stride, row_pages, scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    HEAVY: tl.constexpr, RECENT: tl.constexpr, ROOM: tl.constexpr, CELLS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr, BLOCK_HEAVY: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    kv_head, entries = tl.program_id(0), tl.arange(0, ROOM)
    firsts = tl.load(work + _HEADER + entries, entries < tl.load(work), 2**30)
    tiles = tl.load(work + 1) // _TILE
    nth, channels = tl.arange(0, BLOCK_GROUP)[:, None], tl.arange(0, BLOCK_HEAVY)[None, :]
    head = kv_head * GROUP + nth
    follow(CHAINED)
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=1):
        cell = tile * _TILE
        entry = work + _HEADER + tl.sum((firsts <= cell).to(tl.int32)) - 1
        first, row, token = tl.load(entry), tl.load(entry + ROOM), tl.load(entry + 2 * ROOM)
        keys = cell - first + tl.arange(0, _TILE)
        ages = tl.load(places + token) - keys
        page = tl.load(table + row * row_pages + keys // PAGE, ages >= 0, 0).to(tl.int64)
        slots = ((page * (2 * KV_HEADS) + kv_head) * PAGE + keys % PAGE)[:, None] * DIM
        labels = tl.load(pages + slots + channels, (ages >= 0)[:, None] & (channels < HEAVY), 0.0)
        own = queries + token.to(tl.int64) * query_stride + head * DIM + channels
        q = tl.load(own, (nth < GROUP) & (channels < HEAVY), 0.0)
        scores = tl.dot(q, tl.trans(labels), input_precision="ieee") * scale
        bits = scores.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
        rank = tl.where(bits < 0, -(bits & 0x7FFF), bits)
        rank = tl.where(ages[None, :] < RECENT, 0x7FFF, rank)
        rank = tl.where(ages[None, :] < 0, -0x8000, rank)
        tl.store(ranks + head * CELLS + cell + tl.arange(0, _TILE)[None, :], rank, nth < GROUP)
        peak = tl.max(tl.reshape(rank, (BLOCK_GROUP, _TILE // _BAND, _BAND)), 2)
        bands = tile * (_TILE // _BAND) + tl.arange(0, _TILE // _BAND)[None, :]
        tl.store(peaks + head * (CELLS // _BAND) + bands, peak, nth < GROUP)


def rank(chip: Chip, step: Step, programs: int) -> None:
    heads, paging, sparsity = step.heads, step.paging, step.sparsity
    group = heads.query_heads // heads.kv_heads
    _rank[heads.kv_heads, programs](
        step.queries, step.pages, paging.table, paging.work, step.tokens.places,
        step.ranks, step.peaks, step.queries.stride(0), paging.table.stride(0), step.scale,
        group, heads.kv_heads, heads.head_dim, paging.page_size,
        sparsity.channels, sparsity.recent, step.room, step.ranks.shape[1],
        *(max(triton.next_power_of_2(size), 16) for size in (group, sparsity.channels)),
        **chip.launch,
    )  # fmt: skip
