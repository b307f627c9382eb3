"""Experts for a few tokens: two launches after the router's product, which only stream weights.

Every program chooses its token's experts for itself. The first kernel lets the second start only
once the logits are complete, so the second knows and fetches its weights while the first runs.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow, follow_strictly, prefetch
from headrace.kernels.gpu.experts.routing import choice, choose
from headrace.kernels.gpu.experts.stack import dense, gated, gating
from headrace.kernels.gpu.experts.tiling import Plan
from headrace.kernels.operands import ExpertWeights, Norm, Router


@triton.jit
def _span(pointers, lanes, real, START: tl.constexpr, END: tl.constexpr, POLICY: tl.constexpr):
    if START + lanes.shape[-1] > END:
        real &= lanes + START < END
    return tl.load(pointers + START, real, 0.0, eviction_policy=POLICY)


@triton.jit
def _up(
    x, logits, weight, gain, bias, out, x_stride, eps, offset, router_bias, correction,
    RULE: tl.constexpr, GATES_SHARED: tl.constexpr, LANES: tl.constexpr, BLOCK_SLOTS: tl.constexpr,
    SLOTS: tl.constexpr, LOGITS: tl.constexpr,
    COUNT: tl.constexpr, HIDDEN: tl.constexpr, INNER: tl.constexpr, WEIGHS: tl.constexpr,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
    BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr, WARPS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    token, tile, slot = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    follow_strictly(CHAINED)
    copies = logits + token * LOGITS + tl.zeros((WARPS, 1), tl.int32)
    experts, shares = choose(
        copies, router_bias, correction, RULE, GATES_SHARED, LANES, BLOCK_SLOTS
    )
    own = tl.arange(0, BLOCK_SLOTS)[None, :] == slot
    expert = tl.max(tl.max(tl.where(own, experts, 0), 1))

    # Gates and values alternate.
    rows = tile * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    rows = (rows % 2 * COUNT + expert) * INNER + rows // 2
    lanes = tl.arange(0, BLOCK_IN)[None, :]
    weights = weight + rows.to(tl.int64)[:, None] * HIDDEN + lanes
    every = lanes >= 0
    sums = tl.zeros((BLOCK_OUT, BLOCK_IN), tl.float32)
    squares = tl.zeros((1, BLOCK_IN), tl.float32)
    for start in tl.static_range(0, HIDDEN, BLOCK_IN):
        w = _span(weights, lanes, every, start, HIDDEN, "evict_first")
        v = _span(x + token * x_stride + lanes, lanes, every, start, HIDDEN, "").to(tl.float32)
        if gain is not None:
            squares += v * v
            v *= _span(gain + lanes, lanes, every, start, HIDDEN, "").to(tl.float32) + offset
        sums += w.to(tl.float32) * v
    y = tl.sum(sums, 1)
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares) / HIDDEN + eps)
    if WEIGHS:
        y *= tl.max(tl.sum(tl.where(own, shares, 0.0), 1))
    gate, values = tl.split(tl.reshape(y, (BLOCK_OUT // 2, 2)))
    channels = tile * (BLOCK_OUT // 2) + tl.arange(0, BLOCK_OUT // 2)
    z = gated(gate, values, bias, expert, channels, INNER, ACTIVATION, SLOPE, LIMIT)
    tl.store(out + (token * SLOTS + slot) * INNER + channels, z)


@triton.jit
def _down(
    x, logits, weight, bias, out, out_stride, router_bias, correction,
    RULE: tl.constexpr, GATES_SHARED: tl.constexpr, LANES: tl.constexpr, BLOCK_SLOTS: tl.constexpr,
    SLOTS: tl.constexpr, LOGITS: tl.constexpr,
    HIDDEN: tl.constexpr, ROWS: tl.constexpr, INNER: tl.constexpr, WEIGHS: tl.constexpr,
    ADD: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr, LINES: tl.constexpr,
    WARPS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    token, tile = tl.program_id(0), tl.program_id(1)
    copies = logits + token * LOGITS + tl.zeros((WARPS, 1), tl.int32)
    experts, shares = choose(
        copies, router_bias, correction, RULE, GATES_SHARED, LANES, BLOCK_SLOTS
    )
    # Tiles are [slots, outputs, inputs], so that weights and inputs fall to the same threads.
    channels = tile * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    slots = tl.arange(0, BLOCK_SLOTS)[:, None]
    rows = tl.where(slots < SLOTS, tl.max(experts, 0)[:, None], 0) * ROWS + channels[None, :]
    shares = tl.where(slots < SLOTS, tl.max(shares, 0)[:, None] if WEIGHS else 1.0, 0.0)
    lanes = tl.arange(0, BLOCK_IN)[None, None, :]
    real = (slots < SLOTS)[:, :, None] & (lanes >= 0)
    starts = weight + rows.to(tl.int64)[:, :, None] * INNER
    w = _span(starts + lanes, lanes, real, 0, INNER, "evict_first")
    if CHAINED and LINES > 0:
        prefetch(starts + tl.minimum(BLOCK_IN + tl.arange(0, LINES) * 64, INNER - 1)[None, None, :])
    follow(CHAINED)

    targets = out + token * out_stride + channels
    y = tl.load(targets, channels < HIDDEN).to(tl.float32) if ADD else 0.0
    xs = x + ((token * SLOTS + slots) * INNER)[:, :, None] + lanes
    sums = tl.zeros((BLOCK_SLOTS, BLOCK_OUT, BLOCK_IN), tl.float32)
    for start in tl.static_range(0, INNER, BLOCK_IN):
        if start > 0:
            w = _span(starts + lanes, lanes, real, start, INNER, "evict_first")
        sums += w.to(tl.float32) * _span(xs, lanes, real, start, INNER, "").to(tl.float32)
    yields = tl.sum(sums, 2)
    if bias is not None:
        yields += tl.load(bias + rows).to(tl.float32)
    tl.store(targets, y + tl.sum(yields * shares, 0), channels < HIDDEN)


def run(
    chip: Chip,
    x: Tensor,
    norm: Norm | None,
    logits: Tensor,
    router: Router,
    weights: ExpertWeights,
    out: Tensor,
    add: bool,
    plan: Plan,
) -> None:
    """The launch before this one must be the one that writes `logits`, or a later one."""
    (tokens, hidden_size), inner_size = x.shape, weights.inner_size
    up, down = dense(weights)
    gain, eps, offset = (norm.weight, norm.eps, float(norm.offset)) if norm else (None, 0.0, 0.0)
    inner = x.new_empty(tokens, router.slots, inner_size)
    common = choice(router) | chip.launch | {"HIDDEN": hidden_size, "INNER": inner_size}

    # Tokens vary fastest, so that those with an expert in common meet its weights in the cache.
    tiles = plan.up
    _up[tokens, 2 * inner_size // tiles.outputs, router.slots](
        x, logits, up, gain, weights.up_bias, inner, x.stride(0), eps, offset,
        COUNT=weights.count, WEIGHS=weights.weighs_inputs, **gating(weights), **common,
        BLOCK_OUT=tiles.outputs, BLOCK_IN=tiles.inputs, WARPS=tiles.warps, num_warps=tiles.warps,
    )  # fmt: skip
    tiles = plan.down
    span = max(tiles.inputs // triton.next_power_of_2(router.slots), 8)
    _down[tokens, triton.cdiv(hidden_size, tiles.outputs)](
        inner, logits, down, weights.down_bias, out, out.stride(0),
        ROWS=weights.down_rows, WEIGHS=not weights.weighs_inputs, ADD=add, **common,
        LINES=tiles.early_lines(inner_size - span),
        BLOCK_OUT=tiles.outputs, BLOCK_IN=span, WARPS=tiles.warps, num_warps=tiles.warps,
    )  # fmt: skip
