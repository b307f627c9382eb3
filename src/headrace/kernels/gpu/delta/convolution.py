"""What can be done for all tokens at once: the inputs of the rule, and the route of the states."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow
from headrace.kernels.gpu.pointwise import activated
from headrace.kernels.operands import DeltaRule, Paging, Tokens

_TOKENS, _ROUTED_TOKENS = tl.constexpr(8), tl.constexpr(512)
_UNIT_EPS = tl.constexpr(1e-6)


class Route(NamedTuple):
    """Where a step's states come from and go to. -1 is no state."""

    row_count: Tensor
    firsts: Tensor  # by row of the step: its first token,
    lasts: Tensor  # its last,
    sources: Tensor  # and the state that it goes on from
    targets: Tensor  # by token: where the state after it belongs


@triton.jit
def _find_route(
    row_count, firsts, lasts, sources, targets, rows, places, visibles, table,
    count, row_pages, state_count, PAGE: tl.constexpr,
):  # fmt: skip
    rows_before, drafts_before = 0, 0
    for start in tl.range(0, count, _ROUTED_TOKENS, num_stages=1):
        token = start + tl.arange(0, _ROUTED_TOKENS)
        row = tl.load(rows + token, token < count, -1)
        real, page_ids = row >= 0, table + row * row_pages
        place = tl.load(places + token, real, 0)
        begins = real & (row != tl.load(rows + token - 1, real & (token > 0), -1))
        goes_on = real & (row == tl.load(rows + token + 1, token + 1 < count, -1))
        drafted = place > tl.load(visibles + token, real, 0)
        before_draft = place + 1 > tl.load(visibles + token + 1, goes_on, 0)

        nth = rows_before + tl.cumsum(begins.to(tl.int32)) - 1
        source = tl.load(page_ids + (place - 1) // PAGE, begins & (place > 0), -1)
        tl.store(firsts + nth, token, begins)
        tl.store(sources + nth, source, begins)
        tl.store(lasts + nth, token, real & ~goes_on)
        kept = real & ~drafted & (~goes_on | before_draft | ((place + 1) % PAGE == 0))
        page = tl.load(page_ids + place // PAGE, kept, -1)
        aside = state_count - drafts_before - tl.cumsum(drafted.to(tl.int32))
        tl.store(targets + token, tl.where(drafted, aside, page), real)
        rows_before += tl.sum(begins.to(tl.int32))
        drafts_before += tl.sum(drafted.to(tl.int32))
    tl.store(row_count, rows_before)


@triton.jit(do_not_specialize=["count", "row_pages", "state_count"])
def _convolve(
    x, inputs, states, kernel, log_decay, interval_bias, rows, places, visibles, table,
    row_count, firsts, lasts, sources, targets, count, row_pages, state_count, x_stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr, STATE: tl.constexpr, PAGE: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_DIM: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program takes one head of queries, keys or values, but the first finds the route."""
    KEYS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = KEYS + HEADS * VALUE_DIM
    program = tl.program_id(0) - 1
    if program < 0:
        follow(CHAINED)
        _find_route(
            row_count, firsts, lasts, sources, targets, rows, places, visibles, table,
            count, row_pages, state_count, PAGE,
        )  # fmt: skip
        return
    head = program % (2 * KEY_HEADS + HEADS) - 2 * KEY_HEADS
    is_value, dims = head >= 0, tl.arange(0, BLOCK_DIM)[None, :]
    width = tl.where(is_value, VALUE_DIM, KEY_DIM)
    channels, inside = KEYS + head * width + dims, dims < width
    token = program // (2 * KEY_HEADS + HEADS) * _TOKENS + tl.arange(0, _TOKENS)
    row = tl.load(rows + token, token < count, -1)
    real, earlier = row >= 0, tl.zeros_like(token)  # its row's tokens that it reaches in this step
    for back in tl.static_range(1, TAPS):
        earlier += (tl.load(rows + token - back, real & (token >= back), -2) == row).to(tl.int32)
    start = tl.load(places + token, real, 0) - earlier
    resumes = real & (earlier < TAPS - 1) & (start > 0)
    source = tl.load(table + row * row_pages + (start - 1) // PAGE, resumes, 0).to(tl.int64)
    follow(CHAINED)

    own, y = x + token.to(tl.int64) * x_stride, tl.zeros((_TOKENS, BLOCK_DIM), tl.float32)
    for tap in tl.static_range(TAPS):
        behind = TAPS - 1 - tap
        here = (behind <= earlier)[:, None]
        new = tl.load((own - behind * x_stride)[:, None] + channels, here & real[:, None] & inside)
        tail = states + source * STATE + (tap + earlier) * CHANNELS
        old = tl.load(tail[:, None] + channels, ~here & resumes[:, None] & inside, 0.0)
        value = tl.where(here & real[:, None] & inside, new.to(tl.float32), old)
        y = tl.fma(value, tl.load(kernel + channels * TAPS + tap, inside, 0.0), y)
    y = activated(y, ACTIVATION)
    out = inputs + token.to(tl.int64) * (CHANNELS + 2 * HEADS)
    if is_value:
        scalars = own + CHANNELS + HEADS * VALUE_DIM + head
        rate = tl.sigmoid(tl.load(scalars, real, 0.0).to(tl.float32))
        raw = tl.load(scalars + HEADS, real, 0.0).to(tl.float32) + tl.load(interval_bias + head)
        interval = tl.maximum(raw, 0.0) + tl.log(1 + tl.exp(-tl.abs(raw)))
        decay = tl.exp(-tl.exp(tl.load(log_decay + head)) * interval)
        tl.store(out + CHANNELS + head, rate, real)
        tl.store(out + CHANNELS + HEADS + head, decay, real)
    else:
        y *= tl.rsqrt(tl.sum(y * y, 1) + _UNIT_EPS)[:, None]
    tl.store(out[:, None] + channels, y, real[:, None] & inside)


def convolve(
    chip: Chip, x: Tensor, rule: DeltaRule, states: Tensor, paging: Paging, tokens: Tokens
) -> tuple[Tensor, Route]:
    """By token in float32: unit queries and keys, values, and each head's rate and decay."""
    (channels, _, taps), count = rule.convolution.shape, len(x)
    inputs = x.new_empty(count, channels + 2 * rule.value_heads, dtype=torch.float32)
    route = Route(*(tokens.rows.new_empty(count) for _ in Route._fields))
    programs = triton.cdiv(count, _TOKENS.value) * (2 * rule.key_heads + rule.value_heads)
    _convolve[(1 + programs,)](
        x, inputs, states, rule.convolution, rule.log_decay, rule.interval_bias,
        tokens.rows, tokens.places, tokens.visible, paging.table,
        *route, count, paging.table.stride(0), len(states), x.stride(0),
        rule.key_heads, rule.value_heads, rule.key_dim, rule.value_dim,
        taps, rule.state_size, paging.page_size, rule.activation,
        triton.next_power_of_2(max(rule.key_dim, rule.value_dim)), **chip.launch,
    )  # fmt: skip
    return inputs, route
