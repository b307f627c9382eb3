"""Paged attention in Triton, over the work list that `work` describes."""

from dataclasses import dataclass
from math import e, log2

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu import work as layout
from headrace.kernels.gpu.chain import follow, prefetch
from headrace.kernels.gpu.pointwise import tanh
from headrace.kernels.operands import Heads, Paging, Tokens

_WIDE_COUNT, _NARROW_COUNT, _MEMBERS_START, _HEADER = map(
    tl.constexpr, (layout.WIDE_COUNT, layout.NARROW_COUNT, layout.MEMBERS_START, layout.HEADER)
)
_FIRST, _COUNT, _ROW, _LOW, _HIGH, _PART, _FIRST_PART, _PARTS, _SPLITS, _FIELDS = map(
    tl.constexpr, range(layout.FIELDS + 1)
)
# Finite, so that a token that has seen no key yet gives no NaN.
_FLOOR = tl.constexpr(-1e30)
_LN2 = tl.constexpr(0.6931471805599453)


@dataclass(frozen=True)
class Blocks:
    queries: int  # tokens times the query heads of one KV head
    keys: int
    warps: int
    stages: int
    early: bool = False  # ask for an item's first keys before the previous kernel has ended


@dataclass(frozen=True, eq=False)
class Problem:
    """One layer's attention in one step. Scores are in base 2 inside the kernels."""

    queries: Tensor
    heads: Heads
    pages: Tensor
    paging: Paging
    tokens: Tokens
    scale: float
    softcap: float | None
    out: Tensor
    lse: Tensor | None
    parts: Tensor  # float32 [parts, query heads, head dim]
    part_lse: Tensor  # float32 [parts, query heads]
    units: Tensor | None

    @property
    def scale_log2(self) -> float:
        return (self.softcap or self.scale) * log2(e)


@triton.jit
def _scan(
    mixed, mass, peak, q, keys_at, page_ids, start, stop, low, high, sight, scale, inner_scale,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    BLOCK_KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Fold the keys from `start` to `stop` into a running softmax."""
    visible, ancestors, oldest = sight
    channels = tl.arange(0, q.shape[1])[None, :]
    for block in range(start, stop, BLOCK_KEYS):
        keys = block + tl.arange(0, BLOCK_KEYS)
        inside = tl.full((BLOCK_KEYS,), True, tl.int1)
        if MASKED:
            inside = keys < high
            if WINDOW is not None:
                inside &= keys >= low
        page = tl.load(page_ids + keys // PAGE, inside, 0).to(tl.int64)
        slots = keys_at + (page * (2 * KV_HEADS * PAGE) + keys % PAGE)[:, None] * DIM + channels
        loaded = inside[:, None]
        if q.shape[1] != DIM:
            loaded = loaded & (channels < DIM)
        scores = tl.dot(
            q, tl.trans(tl.load(slots, loaded, 0.0).to(q.dtype)), input_precision="ieee"
        )
        if inner_scale is not None:
            scores = tanh(scores * inner_scale)
        if MASKED:
            beyond = keys[None, :] - visible[:, None]
            seen = beyond < 0
            if WINDOW is not None:
                seen &= keys[None, :] >= oldest[:, None]
            bits = ancestors[:, None] >> (beyond & 63).to(tl.int64)
            seen |= (beyond >= 0) & (beyond < 64) & (bits.to(tl.int32) & 1 != 0)
            scores = tl.where(seen & inside[None, :], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
        fade = tl.exp2(peak - new_peak)
        mass = tl.fma(mass, fade, tl.sum(weights, 1))
        values = tl.load(slots + KV_HEADS * PAGE * DIM, loaded, 0.0).to(q.dtype)
        mixed = mixed * fade[:, None]
        mixed = tl.dot(weights.to(values.dtype), values, mixed, input_precision="ieee")
        peak = new_peak
    return mixed, mass, peak


@triton.jit
def _prefetch_block(
    keys_at, page_ids, start, low, high,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    keys = start + tl.arange(0, BLOCK_KEYS)
    page = tl.load(page_ids + keys // PAGE, (keys >= low) & (keys < high), 0).to(tl.int64)
    slots = keys_at + page * (2 * KV_HEADS * PAGE * DIM) + keys % PAGE * DIM
    for channel in tl.static_range(0, DIM, 32):
        prefetch(slots + channel)
        prefetch(slots + (KV_HEADS * PAGE * DIM + channel))


@triton.jit
def _write(mixed, mass, peak, out, lse, cells, real, LSE_SCALE: tl.constexpr, DIM: tl.constexpr):
    channels = tl.arange(0, mixed.shape[1])[None, :]
    mass = tl.where(mass == 0, 1.0, mass)  # saw no key: the peak alone says so
    result = mixed * (1 / mass)[:, None]
    tl.store(out + cells[:, None] * DIM + channels, result, real[:, None] & (channels < DIM))
    if lse is not None:
        tl.store(lse + cells, (peak + tl.log2(mass)) * LSE_SCALE, real)


@triton.jit
def _merge(
    parts, part_lse, cells, count, real,
    QUERY_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    channels = tl.arange(0, BLOCK_DIM)[None, :]
    mixed = tl.zeros((cells.shape[0], BLOCK_DIM), tl.float32)
    mass = tl.zeros(cells.shape, tl.float32)
    peak = tl.full(cells.shape, _FLOOR, tl.float32)
    for four in tl.range(0, count, 4, num_stages=1):
        for index in tl.static_range(4):  # unrolled, so that the loads wait together
            own, wanted = cells + (four + index) * QUERY_HEADS, real & (four + index < count)
            level = tl.load(part_lse + own, wanted, -float("inf"), cache_modifier=".cg")
            loaded = wanted[:, None] & (channels < DIM)
            part = tl.load(parts + own[:, None] * DIM + channels, loaded, 0.0, cache_modifier=".cg")
            new_peak = tl.maximum(peak, level)
            fade, weight = tl.exp2(peak - new_peak), tl.exp2(level - new_peak)
            mixed = mixed * fade[:, None] + part * weight[:, None]
            mass, peak = mass * fade + weight, new_peak
    return mixed, mass, peak


@triton.jit(do_not_specialize=["row_pages"])
def _attend(
    queries, pages, units, table, work, positions, places, visibles, trees,
    out, lse, parts, part_lse, arrivals, query_stride, row_pages, scale, inner_scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, CHUNKED: tl.constexpr, WIDE: tl.constexpr, BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr, BLOCK_DIM: tl.constexpr, BESIDE: tl.constexpr, EARLY: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    QUERY_HEADS: tl.constexpr = GROUP * KV_HEADS
    kv_head, program, programs = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    items, count = work + _HEADER, tl.load(work + _WIDE_COUNT)
    must_wait = count == 0 if BESIDE else True
    if not WIDE:
        items, count = items + count * _FIELDS, tl.load(work + _NARROW_COUNT)
    nth = tl.arange(0, BLOCK_QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, BLOCK_QUERIES) % GROUP
    channels = tl.arange(0, BLOCK_DIM)[None, :]
    if units is not None:
        value_unit = tl.load(units + KV_HEADS + kv_head)
        if inner_scale is None:
            scale *= tl.load(units + kv_head)
        else:
            inner_scale *= tl.load(units + kv_head)

    index, stride = program, 2 * (programs - program) - 1
    while index < count:
        item = items + index * _FIELDS
        # Back and forth over items sorted by length, which evens out the programs.
        index, stride = index + stride, 2 * programs - stride
        first, part = tl.load(item + _FIRST), tl.load(item + _PART)
        real = nth < tl.load(item + _COUNT)
        low, high = tl.load(item + _LOW), tl.load(item + _HIGH)
        token = first + nth
        if WIDE:
            member = work + tl.load(work + _MEMBERS_START) + 2 * token
            first_part = tl.load(member + 1, real & (part >= 0), 0)
            token = tl.load(member, real & (part >= 0), token)
            whole = part < 0
            high = tl.where(whole, 2**30, high)
        else:
            part_count = tl.load(item + _PARTS)
            first_part = tl.load(item + _FIRST_PART) + nth * part_count
            whole = part_count == 0

        visible = tl.load(visibles + token, real, 0)
        high = tl.minimum(high, tl.max(tl.maximum(visible, tl.load(places + token, real, -1) + 1)))
        start, oldest, ancestors = low, visible, tl.load(trees + token, real, 0)
        if WINDOW is not None:
            oldest = tl.load(positions + token, real, 2**30) + (1 - WINDOW)
            if CHUNKED:
                oldest = (oldest + (WINDOW - 1)) // WINDOW * WINDOW
                hidden = tl.where(real, oldest - visible, 0)  # ancestors in an earlier chunk
                for depth in range(tl.max(hidden)):
                    ancestors &= ancestors - (depth < hidden).to(tl.int64)
            low = tl.maximum(low, tl.min(tl.where(real, tl.minimum(oldest, visible), 2**30)))
            start = low // BLOCK_KEYS * BLOCK_KEYS
        sight = visible, ancestors, oldest
        page_ids = table + tl.load(item + _ROW) * row_pages
        keys_at = pages + kv_head * (PAGE * DIM)
        if EARLY:
            _prefetch_block(keys_at, page_ids, start, low, high, KV_HEADS, DIM, PAGE, BLOCK_KEYS)
        follow(CHAINED, must_wait)

        own = queries + token.to(tl.int64)[:, None] * query_stride + head[:, None] * DIM + channels
        q = tl.load(own, real[:, None] & (channels < DIM), 0.0, cache_modifier=".cg")
        if pages.dtype.element_ty.primitive_bitwidth == 8 and q.dtype == tl.bfloat16:
            # One instruction widens two keys to float16, but it takes three to reach bfloat16.
            q = tl.clamp(q.to(tl.float32), -65504.0, 65504.0, tl.PropagateNan.ALL).to(tl.float16)
        mixed = tl.zeros((BLOCK_QUERIES, BLOCK_DIM), tl.float32)
        mass = tl.zeros((BLOCK_QUERIES,), tl.float32)
        peak = tl.full((BLOCK_QUERIES,), _FLOOR, tl.float32)
        if WIDE and WINDOW is None:
            all_see = tl.minimum(tl.min(tl.where(real, visible, 2**30)), high)
            stop = start + tl.maximum(all_see - start, 0) // BLOCK_KEYS * BLOCK_KEYS
            mixed, mass, peak = _scan(
                mixed, mass, peak, q, keys_at, page_ids, start, stop, low, high, sight,
                scale, inner_scale, KV_HEADS, DIM, PAGE, WINDOW, BLOCK_KEYS, False,
            )  # fmt: skip
            start = stop
        mixed, mass, peak = _scan(
            mixed, mass, peak, q, keys_at, page_ids, start, high, low, high, sight,
            scale, inner_scale, KV_HEADS, DIM, PAGE, WINDOW, BLOCK_KEYS, True,
        )  # fmt: skip
        if units is not None:
            mixed *= value_unit

        cells = token.to(tl.int64) * QUERY_HEADS + head
        part_cells = first_part * QUERY_HEADS + head
        if whole:
            _write(mixed, mass, peak, out, lse, cells, real, _LN2, DIM)
        else:
            own_cells = part_cells + part * QUERY_HEADS
            _write(mixed, mass, peak, parts, part_lse, own_cells, real, 1.0, DIM)
            if not WIDE:
                tl.debug_barrier()
                splits = tl.load(item + _SPLITS)
                counter = arrivals + tl.load(item + _FIRST_PART) * KV_HEADS + kv_head
                arrived = 0
                if splits > 1:
                    arrived = tl.atomic_add(counter, 1)
                if arrived == splits - 1:
                    tl.store(counter, 0)
                    follow(BESIDE, part_count > splits)  # the other parts are of wide items
                    merged, total, level = _merge(
                        parts, part_lse, part_cells, part_count, real, QUERY_HEADS, DIM, BLOCK_DIM
                    )
                    _write(merged, total, level, out, lse, cells, real, _LN2, DIM)
    follow(CHAINED, program == 0)


def attend(
    chip: Chip,
    problem: Problem,
    blocks: Blocks,
    wide: bool,
    programs: int,
    arrivals: torch.Tensor,
    beside: bool = False,
) -> None:
    """Run the wide or the narrow items. `arrivals` holds zeros, before and after.

    Narrow items may run `beside` the wide ones of Hopper's kernel. If that has any, it lets this
    one start only when the step's queries and keys are written.
    """
    heads, paging, tokens = problem.heads, problem.paging, problem.tokens
    inner_scale = problem.scale / problem.softcap if problem.softcap else None
    _attend[heads.kv_heads, programs](
        problem.queries, problem.pages, problem.units, paging.table, paging.work,
        tokens.positions, tokens.places, tokens.visible, tokens.ancestors,
        problem.out, problem.lse, problem.parts, problem.part_lse, arrivals,
        problem.queries.stride(0), paging.table.stride(0), problem.scale_log2, inner_scale,
        heads.query_heads // heads.kv_heads, heads.kv_heads, heads.head_dim, paging.page_size,
        heads.window, heads.chunked, wide, blocks.queries, blocks.keys,
        max(triton.next_power_of_2(heads.head_dim), 16), beside, blocks.early and chip.chained,
        num_warps=blocks.warps, num_stages=blocks.stages, **chip.launch,
    )  # fmt: skip
