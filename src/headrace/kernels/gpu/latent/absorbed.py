"""Attention of absorbed queries to the slots themselves, over the items that `work` describes."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.gpu import work as layout
from headrace.kernels.gpu.chain import follow, prefetch
from headrace.kernels.gpu.latent import forms
from headrace.kernels.gpu.latent.problem import FLOOR, Blocks, Problem, block_for, weigh

_WIDE_COUNT, _NARROW_COUNT, _MEMBERS_START, _HEADER = map(
    tl.constexpr, (layout.WIDE_COUNT, layout.NARROW_COUNT, layout.MEMBERS_START, layout.HEADER)
)
_FIRST, _COUNT, _ROW, _LOW, _HIGH, _PART, _FIRST_PART, _PARTS, _SPLITS, _FIELDS = map(
    tl.constexpr, range(layout.FIELDS + 1)
)
_ENTRIES, _ENTRY_FIELDS = tl.constexpr(forms.ENTRIES), tl.constexpr(forms.ENTRY_FIELDS)


@triton.jit
def _load_panels(starts, real, LATENT: tl.constexpr, PANEL: tl.constexpr):
    """Latents in panels of channels. Whole, each thread would have an address in most rows."""
    channels, panels = tl.arange(0, PANEL)[None, :], ()
    for first in tl.static_range(0, LATENT, PANEL):
        inside = real[:, None] & (first + channels < LATENT)
        panels += (tl.load(starts + channels + first, inside, 0.0),)  # type: ignore[assignment]
    return panels


@triton.jit
def _ask_for(pages, page_ids, keys, high, SLOT: tl.constexpr, PAGE: tl.constexpr):
    """Bring slots into L2, while the previous kernel runs or shared memory has no room."""
    keys = tl.minimum(keys, high - 1)
    page = tl.load(page_ids + keys // PAGE).to(tl.int64)
    slots = pages + (page * PAGE + keys % PAGE)[:, None] * SLOT
    for first in tl.static_range(0, SLOT, 128):
        prefetch(slots + tl.minimum(first + tl.arange(0, 2) * 64, SLOT - 1)[None, :])


@triton.jit
def _scan(
    q, q_turned, pages, page_ids, low, high, all_see, visible, ancestors, scale,
    LATENT: tl.constexpr, ROTATED: tl.constexpr, PAGE: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    PANEL: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    turning = tl.arange(0, q_turned.shape[1])[None, :]
    mixed = (tl.zeros(q[0].shape, tl.float32),) * len(q)
    mass = tl.zeros(visible.shape, tl.float32)
    peak = tl.full(visible.shape, FLOOR, tl.float32)
    for block in range(low, high, BLOCK_KEYS):
        keys = block + tl.arange(0, BLOCK_KEYS)
        inside = keys < high
        page = tl.load(page_ids + keys // PAGE, inside, 0).to(tl.int64)
        slots = pages + (page * PAGE + keys % PAGE)[:, None] * (LATENT + ROTATED)
        k = _load_panels(slots, inside, LATENT, PANEL)
        k_turned = tl.load(slots + LATENT + turning, inside[:, None] & (turning < ROTATED), 0.0)
        if AHEAD:
            _ask_for(pages, page_ids, keys + BLOCK_KEYS, high, LATENT + ROTATED, PAGE)
        # Triton divides a product that feeds another by rows alone, so both warpgroups would
        # compute all 64. These do not feed each other, and the branch hides what they do feed.
        scores = tl.dot(q_turned, k_turned.T, input_precision="ieee") * scale
        for panel in tl.static_range(len(q)):
            scores = tl.fma(tl.dot(q[panel], k[panel].T, input_precision="ieee"), scale, scores)
        if block + BLOCK_KEYS > all_see:
            beyond = keys[None, :] - visible[:, None]
            bits = ancestors[:, None] >> (beyond & 63).to(tl.int64)
            seen = (beyond < 0) | ((beyond < 64) & (bits.to(tl.int32) & 1 != 0))
            scores = tl.where(seen & inside[None, :], scores, -float("inf"))
        weights, fade, peak, mass = weigh(scores, 1.0, peak, mass)
        weights, updated = weights.to(k_turned.dtype), ()
        for panel in tl.static_range(len(q)):
            faded = mixed[panel] * fade[:, None]
            updated += (tl.dot(weights, k[panel], faded, input_precision="ieee"),)  # type: ignore[assignment]
        mixed = updated
    return mixed, mass, peak


@triton.jit(do_not_specialize=["row_pages"])
def _attend(
    queries, pages, table, work, listed, places, visibles, trees, parts, part_lse, row_pages, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, LATENT: tl.constexpr, ROTATED: tl.constexpr,
    PAGE: tl.constexpr, WIDE: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    PANEL: tl.constexpr, BLOCK_ROTATED: tl.constexpr, AHEAD: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    program, programs = tl.program_id(1), tl.num_programs(1)
    items, count = listed + _HEADER, tl.load(listed + _WIDE_COUNT)
    if not WIDE:
        items, count = items + count * _FIELDS, tl.load(listed + _NARROW_COUNT)
    if (program == 0) & (count == 0):
        follow(CHAINED)
    entries = work + tl.load(work + _ENTRIES)
    nth = tl.arange(0, BLOCK_QUERIES) // GROUP
    head = tl.program_id(0) * GROUP + tl.arange(0, BLOCK_QUERIES) % GROUP
    turning = tl.arange(0, BLOCK_ROTATED)[None, :]

    index, stride = program, 2 * (programs - program) - 1
    while index < count:
        item = items + index * _FIELDS
        # Back and forth over items sorted by length, which evens out the programs.
        index, stride = index + stride, 2 * programs - stride
        entry, part = tl.load(item + _FIRST) + nth, tl.load(item + _PART)
        real = (nth < tl.load(item + _COUNT)) & (head < HEADS)
        low, high = tl.load(item + _LOW), tl.load(item + _HIGH)
        if WIDE:
            member = listed + tl.load(listed + _MEMBERS_START) + 2 * entry
            entry = tl.load(member, real & (part >= 0), entry)
            high, part = tl.where(part < 0, 2**30, high), tl.maximum(part, 0)
        token = tl.load(entries + entry * _ENTRY_FIELDS, real, 0)
        part += tl.load(entries + entry * _ENTRY_FIELDS + 1, real, 0)
        visible, ancestors = tl.load(visibles + token, real, 0), tl.load(trees + token, real, 0)
        high = tl.minimum(high, tl.max(tl.maximum(visible, tl.load(places + token, real, -1) + 1)))
        all_see = tl.min(tl.where(real, tl.minimum(visible, high), high))
        page_ids = table + tl.load(item + _ROW) * row_pages
        if CHAINED:
            _ask_for(pages, page_ids, low + tl.arange(0, 64), high, LATENT + ROTATED, PAGE)
        follow(CHAINED)

        own = queries + (entry.to(tl.int64) * HEADS + head)[:, None] * (LATENT + ROTATED)
        q = _load_panels(own, real, LATENT, PANEL)
        q_turned = tl.load(own + LATENT + turning, real[:, None] & (turning < ROTATED), 0.0)
        mixed, mass, peak = _scan(
            q, q_turned, pages, page_ids, low, high, all_see, visible, ancestors, scale,
            LATENT, ROTATED, PAGE, BLOCK_KEYS, PANEL, AHEAD,
        )  # fmt: skip
        mass = tl.where(mass == 0, 1.0, mass)  # saw no key: the peak alone says so
        cells = part.to(tl.int64) * HEADS + head
        tl.store(part_lse + cells, peak + tl.log2(mass), real)
        for panel in tl.static_range(len(q)):
            result = mixed[panel] * (1 / mass)[:, None]
            channels = panel * PANEL + tl.arange(0, PANEL)[None, :]
            inside = real[:, None] & (channels < LATENT)
            tl.store(parts + cells[:, None] * LATENT + channels, result, inside)


def attend(
    problem: Problem,
    queries: Tensor,
    listed: Tensor,
    parts: Tensor,
    part_lse: Tensor,
    blocks: Blocks,
    wide: bool,
    programs: int,
) -> None:
    """Leave a part for each entry of the wide or the narrow items in `listed`."""
    latent, paging, tokens = problem.latent, problem.paging, problem.tokens
    heads = latent.heads
    group = min(heads.query_heads, blocks.queries)
    shares = triton.cdiv(heads.query_heads, group)
    _attend[shares, max(programs // shares, 1)](
        queries, problem.pages, paging.table, paging.work, listed,
        tokens.places, tokens.visible, tokens.ancestors, parts, part_lse,
        paging.table.stride(0), problem.scale_log2,
        heads.query_heads, group, heads.latent, latent.rotated,
        paging.page_size, wide, blocks.queries, blocks.keys,
        min(block_for(heads.latent), blocks.panel), block_for(latent.rotated), blocks.ahead,
        num_warps=blocks.warps, num_stages=blocks.stages, **problem.chip.launch,
    )  # fmt: skip
