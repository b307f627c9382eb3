"""Per-head norms, RoPE and the write to the pages, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow
from headrace.kernels.operands import Heads, Norm, Paging, Rope, Tokens

_BLOCK_HEADS = 16


@triton.jit
def _gains(query_gain, key_gain, is_query, channels, inside, offset):
    of_queries = tl.load(query_gain + channels, inside, 0.0).to(tl.float32)
    of_keys = tl.load(key_gain + channels, inside, 0.0).to(tl.float32)
    return tl.where(is_query, of_queries, of_keys) + offset


@triton.jit
def _narrowed(x, pages):
    """Float32 as those pages keep it. Eight bits saturate."""
    dtype: tl.constexpr = pages.dtype.element_ty
    if dtype.primitive_bitwidth == 8:
        wide: tl.constexpr = dtype == tl.float8e5
        most: tl.constexpr = 57344.0 if wide else 448.0
        x = tl.minimum(tl.maximum(x, -most), most)
        # Beside `large`, a float32 has no room for the bits that must go. The cast is then exact,
        # where neither the interpreter's nor Ampere's would round to the nearest.
        size = tl.maximum(tl.abs(x), 2.0**-14 if wide else 2.0**-6)
        power = (size.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        large = power * (3.0 * 2**20 if wide else 3.0 * 2**19)
        x = (x + large - large).to(dtype)
    return x


@triton.jit(do_not_specialize=["row_pages", "last_position"])
def _store_kv(
    qkv, queries, pages, table, rows, positions, places, angles, query_gain, key_gain, units,
    qkv_stride, row_pages, last_position, eps, offset,
    QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    PAGE: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (QUERY_HEADS + 2 * KV_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    token = (tl.program_id(0) // blocks).to(tl.int64)
    head = (tl.program_id(0) % blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    # Loads of one shape share one layout, and need no exchange between threads.
    channels = tl.broadcast_to(tl.arange(0, BLOCK_DIM)[None, :], (BLOCK_HEADS, BLOCK_DIM))
    is_query, is_value = head < QUERY_HEADS, head >= QUERY_HEADS + KV_HEADS
    inside = (head < QUERY_HEADS + 2 * KV_HEADS) & (channels < DIM)
    low, rotated = channels < HALF, channels < 2 * HALF
    partners = tl.where(low, channels + HALF, channels - HALF)

    row, place = tl.load(rows + token), tl.load(places + token)
    page = tl.load(table + row * row_pages + place // PAGE, row >= 0, 0).to(tl.int64)
    if angles is not None:
        position = tl.minimum(tl.load(positions + token), last_position)
        cosines = angles + position * (2 * HALF) + tl.where(low, channels, channels - HALF)
        cos, sin = tl.load(cosines, rotated, 1.0), tl.load(cosines + HALF, rotated, 0.0)
        sin = tl.where(low, -sin, sin)
    if query_gain is not None:
        gain = _gains(query_gain, key_gain, is_query, channels, channels < DIM, offset)
        partner_gain = _gains(query_gain, key_gain, is_query, partners, rotated, offset)
    if units is not None:
        unit = tl.load(units + (head - QUERY_HEADS + 0 * channels), inside & ~is_query, 1.0)
    follow(CHAINED)

    source = qkv + token * qkv_stride + head * DIM
    x = tl.load(source + channels, inside, 0.0).to(tl.float32)
    y = x
    partner = tl.load(source + partners, inside & rotated & ~is_value, 0.0).to(tl.float32)
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
        y, partner = x * scale * gain, partner * scale * partner_gain
    if angles is not None:
        y = y * cos + partner * sin
    y = tl.where(is_value, x, y)
    tl.store(queries + (token * QUERY_HEADS + head) * DIM + channels, y, inside & is_query)
    slots = (page * (2 * KV_HEADS) + head - QUERY_HEADS) * PAGE + place % PAGE
    if units is not None:
        y /= unit
    tl.store(pages + slots * DIM + channels, _narrowed(y, pages), inside & ~is_query & (row >= 0))


def store_kv(
    chip: Chip,
    qkv: Tensor,
    heads: Heads,
    pages: Tensor,
    paging: Paging,
    tokens: Tokens,
    rope: Rope | None,
    norms: tuple[Norm, Norm] | None,
    units: Tensor | None,
) -> Tensor:
    queries = qkv.new_empty(len(qkv), heads.query_heads * heads.head_dim)
    angles = rope.table if rope else None
    positions, rotated = rope.table.shape if rope else (1, 0)
    gains = (norms[0].weight, norms[1].weight) if norms else (None, None)
    eps, offset = (norms[0].eps, float(norms[0].offset)) if norms else (0.0, 0.0)
    blocks = triton.cdiv(heads.query_heads + 2 * heads.kv_heads, _BLOCK_HEADS)
    _store_kv[(len(qkv) * blocks,)](
        qkv, queries, pages, paging.table, tokens.rows, tokens.positions, tokens.places,
        angles, *gains, units, qkv.stride(0), paging.table.stride(0), positions - 1, eps, offset,
        heads.query_heads, heads.kv_heads, heads.head_dim, rotated // 2,
        paging.page_size, _BLOCK_HEADS, triton.next_power_of_2(heads.head_dim), **chip.launch,
    )  # fmt: skip
    return queries
