"""Choosing experts from the router's logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow
from headrace.kernels.operands import Router, Routes

_WARPS = 4
_CLOSED = tl.constexpr(-(2**31))


@triton.jit
def _ordered(x):
    """Integers in the same order, of which a warp finds the largest in one instruction.

    All lie above `_CLOSED`, even that of a NaN.
    """
    bits = tl.where(x > -3.4e38, x, -3.4e38).to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _best(keys, lanes):
    top = tl.max(keys, 1, keep_dims=True)
    return tl.min(tl.where(keys == top, lanes, lanes.shape[1]), 1, keep_dims=True)


@triton.jit
def _close_groups(keys, lanes, RULE: tl.constexpr):
    groups = lanes // (RULE.experts // RULE.groups)
    merits = tl.full(keys.shape, _CLOSED, tl.int32)  # each expert holds its group's
    for group in tl.static_range(tl.constexpr(RULE.groups)):
        members = tl.where(groups == group, keys, -float("inf"))
        merit = tl.max(members, 1, keep_dims=True)
        if RULE.corrected:
            others = tl.where(lanes == _best(members, lanes), -float("inf"), members)
            merit += tl.max(others, 1, keep_dims=True)
        merits = tl.where(groups == group, _ordered(merit), merits)
    for _ in tl.static_range(tl.constexpr(RULE.kept_groups)):
        kept = _best(merits, lanes) // (RULE.experts // RULE.groups)
        merits = tl.where(groups == kept, _CLOSED, merits)
    return merits != _CLOSED


@triton.jit
def choose(
    rows, bias, correction,
    RULE: tl.constexpr, GATES_SHARED: tl.constexpr, LANES: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Experts and weights [rows, SLOTS], for pointers [rows, 1] to rows of logits.

    With a row for each warp, no reduction has to pass through shared memory.
    """
    lanes = tl.broadcast_to(tl.arange(0, LANES)[None, :], (rows.shape[0], LANES))
    real = lanes < RULE.experts
    keys = tl.load(rows + lanes, real, -float("inf"), cache_modifier=".cg")
    if bias is not None:
        keys += tl.load(bias + lanes, real, 0.0).to(tl.float32)
    if RULE.scores == "softmax":
        scores = tl.exp(keys - tl.max(keys, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    else:
        scores = tl.sigmoid(keys)
    if correction is not None:
        keys = scores + tl.load(correction + lanes, real, 0.0)
    if RULE.kept_groups < RULE.groups:
        real &= ~_close_groups(tl.where(keys > -3.4e38, keys, -3.4e38), lanes, RULE)
    remaining = tl.where(real, _ordered(keys), _CLOSED)

    slots = tl.broadcast_to(tl.arange(0, SLOTS)[None, :], (rows.shape[0], SLOTS))
    experts = slots + (RULE.experts - RULE.chosen)
    weights = tl.zeros(slots.shape, tl.float32)
    total = 1e-20
    for slot in tl.static_range(tl.constexpr(RULE.chosen)):
        expert = _best(remaining, lanes)
        remaining = tl.where(lanes == expert, _CLOSED, remaining)
        weight = tl.sum(tl.where(lanes == expert, scores, 0.0), 1, keep_dims=True)
        total += weight
        experts = tl.where(slots == slot, expert, experts)
        weights = tl.where(slots == slot, weight, weights)
    if RULE.renormalize:
        weights /= total
    shared = 1.0
    if GATES_SHARED:
        shared = tl.sigmoid(tl.load(rows + RULE.experts, cache_modifier=".cg"))
    return experts, tl.where(slots < RULE.chosen, weights * RULE.scale, shared)


def choice(router: Router) -> dict[str, object]:
    """The arguments of `choose` and the sizes around it, as the kernels name them."""
    return {
        "router_bias": router.bias,
        "correction": router.correction,
        "RULE": router.rule,
        "GATES_SHARED": router.gates_shared,
        "LANES": triton.next_power_of_2(router.rule.experts),
        "BLOCK_SLOTS": triton.next_power_of_2(router.slots),
        "SLOTS": router.slots,
        "LOGITS": router.matrix.outputs,
    }


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits, experts, weights, tokens, router_bias, correction,
    RULE: tl.constexpr, GATES_SHARED: tl.constexpr, LANES: tl.constexpr, BLOCK_SLOTS: tl.constexpr,
    SLOTS: tl.constexpr, LOGITS: tl.constexpr, WARPS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    own = tl.program_id(0) * WARPS + tl.arange(0, WARPS)[:, None]
    rows = logits + tl.minimum(own, tokens - 1) * LOGITS
    follow(CHAINED)
    found, shares = choose(rows, router_bias, correction, RULE, GATES_SHARED, LANES, BLOCK_SLOTS)
    slots = tl.arange(0, BLOCK_SLOTS)[None, :]
    inside = (own < tokens) & (slots < SLOTS)
    tl.store(experts + own * SLOTS + slots, found, inside)
    tl.store(weights + own * SLOTS + slots, shares, inside)


def route(chip: Chip, logits: Tensor, router: Router) -> Routes:
    shape = len(logits), router.slots
    routes = Routes(logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape))
    _route[(triton.cdiv(len(logits), _WARPS),)](
        logits, routes.experts, routes.weights, len(logits), **choice(router),
        WARPS=_WARPS, num_warps=_WARPS, **chip.launch,
    )  # fmt: skip
    return routes
