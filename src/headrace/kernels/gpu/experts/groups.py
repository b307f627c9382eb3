"""Experts for many tokens: dispatch, two grouped products, and combine.

A pair is one slot of one token. Each expert's pairs are cut into blocks of one height, and the
products have a program for as many blocks as there could be. What a pair yields does not depend
on its neighbours, and a token's pairs are added in the order of its slots.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow, follow_strictly, prefetch
from headrace.kernels.gpu.experts.stack import dense, gated, gating
from headrace.kernels.gpu.experts.tiling import Plan
from headrace.kernels.gpu.hopper import grouped
from headrace.kernels.operands import ExpertWeights, Routes

_SCANNED_PAIRS = 8192
_COMBINED_CHANNELS = 1024
_BAND = tl.constexpr(8)


@triton.jit(do_not_specialize=["tokens"])
def _dispatch(
    experts, members, counts, tokens, room,
    SLOTS: tl.constexpr, HEIGHT: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """List one expert's pairs, with -1 to the end of their last block, and count the blocks."""
    expert = tl.program_id(0)
    members += expert * room
    slots = tl.arange(0, BLOCK_SLOTS)[None, :]
    follow(CHAINED)
    count = 0
    for start in range(0, tokens, BLOCK_TOKENS):
        own = start + tl.arange(0, BLOCK_TOKENS)[:, None]
        pairs = own * SLOTS + slots
        named = tl.load(experts + pairs, (own < tokens) & (slots < SLOTS), -1)
        pair = tl.max(tl.where(named == expert, pairs, -1), 1)
        hits = (pair >= 0).to(tl.int32)
        tl.store(members + count + tl.cumsum(hits, 0) - 1, pair, pair >= 0)
        count += tl.sum(hits)
    blocks = tl.cdiv(count, HEIGHT)
    rest = count + tl.arange(0, HEIGHT)
    tl.store(members + rest, -1, rest < blocks * HEIGHT)
    tl.store(counts + expert, blocks)


@triton.jit
def _place(TILES: tl.constexpr):
    """This program's block and tile. Blocks go in bands, which share a large expert in L2."""
    program = tl.program_id(0)
    return program // (_BAND * TILES) * _BAND + program % _BAND, program // _BAND % TILES


@triton.jit
def _find(counts, block, COUNT: tl.constexpr, LANES: tl.constexpr):
    """A block's expert, at least `COUNT` if it has none, and which of that one's blocks it is."""
    lanes = tl.arange(0, LANES)
    ends = tl.cumsum(tl.load(counts + lanes, lanes < COUNT, 0, cache_modifier=".cg"), 0)
    # One reduction yields both the last expert that ends before the block, and where it ends.
    found = tl.max(tl.where(ends <= block, ends * (2 * LANES) + lanes + 1, 0))
    return found % (2 * LANES), block - found // (2 * LANES)


@triton.jit
def _load(pointers, lanes, real, start, INPUTS: tl.constexpr, BLOCK_IN: tl.constexpr):
    if INPUTS % BLOCK_IN != 0:
        real &= lanes < INPUTS - start
    return tl.load(pointers + start, real, 0.0)


@triton.jit
def _up(
    x, weight, bias, shares, members, counts, out, x_stride, room,
    COUNT: tl.constexpr, LANES: tl.constexpr, SLOTS: tl.constexpr,
    HIDDEN: tl.constexpr, INNER: tl.constexpr,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
    HEIGHT: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr, DESCRIBED: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    half: tl.constexpr = BLOCK_OUT // 2
    block, tile = _place((INNER + half - 1) // half)
    first = tile * half
    follow_strictly(CHAINED)
    expert, within = _find(counts, block, COUNT, LANES)
    if expert >= COUNT:
        return
    pairs = tl.load(members + expert * room + within * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    lanes = tl.arange(0, BLOCK_IN)[None, :]
    xs = x + (pairs // SLOTS).to(tl.int64) * x_stride + lanes
    if not DESCRIBED:
        rows = tl.arange(0, BLOCK_OUT)[:, None]
        rows = (rows // half * COUNT + expert) * INNER + tl.minimum(first + rows % half, INNER - 1)
        weights = weight + rows.to(tl.int64) * HIDDEN + lanes
    y = tl.zeros((HEIGHT, BLOCK_OUT), tl.float32)
    for start in range(0, HIDDEN, BLOCK_IN):
        v = _load(xs, lanes, (pairs >= 0) & (lanes >= 0), start, HIDDEN, BLOCK_IN)
        if DESCRIBED:
            w = weight.load([0, expert * INNER + first, start]).reshape(BLOCK_OUT, BLOCK_IN)
        else:
            w = _load(weights, lanes, lanes >= 0, start, HIDDEN, BLOCK_IN)
        y = tl.dot(v, w.T, y, input_precision="ieee")

    if shares is not None:
        y *= tl.load(shares + pairs, pairs >= 0, 0.0)
    gate, values = tl.split(tl.permute(tl.reshape(y, (HEIGHT, 2, half)), (0, 2, 1)))
    channels = first + tl.arange(0, half)[None, :]
    z = gated(gate, values, bias, expert, channels, INNER, ACTIVATION, SLOPE, LIMIT)
    places = block * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    tl.store(out + places.to(tl.int64) * INNER + channels, z, channels < INNER)


@triton.jit
def _down(
    x, weight, bias, members, counts, out, room,
    COUNT: tl.constexpr, LANES: tl.constexpr,
    HIDDEN: tl.constexpr, ROWS: tl.constexpr, INNER: tl.constexpr,
    HEIGHT: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr, DESCRIBED: tl.constexpr,
    LINES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    block, tile = _place((HIDDEN + BLOCK_OUT - 1) // BLOCK_OUT)
    first = tile * BLOCK_OUT
    expert, within = _find(counts, block, COUNT, LANES)
    if expert >= COUNT:
        follow(CHAINED)
        return
    members += expert * room + within * HEIGHT
    pairs = tl.load(members + tl.arange(0, HEIGHT), cache_modifier=".cg")[:, None]
    channels = first + tl.arange(0, BLOCK_OUT)
    rows = expert * ROWS + tl.minimum(channels, HIDDEN - 1)
    if CHAINED and LINES > 0 and not DESCRIBED:
        early = tl.minimum(tl.arange(0, LINES) * 64, INNER - 1)[None, :]
        prefetch(weight + rows.to(tl.int64)[:, None] * INNER + early)
    follow(CHAINED)

    lanes = tl.arange(0, BLOCK_IN)[None, :]
    if not DESCRIBED:
        xs = x + (block * HEIGHT + tl.arange(0, HEIGHT)[:, None]).to(tl.int64) * INNER + lanes
        weights = weight + rows.to(tl.int64)[:, None] * INNER + lanes
    y = tl.zeros((HEIGHT, BLOCK_OUT), tl.float32)
    for start in range(0, INNER, BLOCK_IN):
        if DESCRIBED:
            v, w = x.load([block * HEIGHT, start]), weight.load([expert * ROWS + first, start])
        else:
            v = _load(xs, lanes, (pairs >= 0) & (lanes >= 0), start, INNER, BLOCK_IN)
            w = _load(weights, lanes, lanes >= 0, start, INNER, BLOCK_IN)
        y = tl.dot(v, w.T, y, input_precision="ieee")

    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)[None, :]
    inside = (pairs >= 0) & (channels < HIDDEN)[None, :]
    tl.store(out + pairs.to(tl.int64) * HIDDEN + channels[None, :], y, inside)


@triton.jit
def _combine(
    yields, experts, shares, out, out_stride,
    SLOTS: tl.constexpr, HIDDEN: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < HIDDEN
    targets = out + token * out_stride + channels
    follow(CHAINED)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(SLOTS):
        pair = token * SLOTS + slot
        y = tl.load(yields + pair * HIDDEN + channels, inside).to(tl.float32)
        if shares is not None:
            y *= tl.load(shares + pair)
        total += tl.where(tl.load(experts + pair) >= 0, y, 0.0)
    if ADD:
        total += tl.load(targets, inside).to(tl.float32)
    tl.store(targets, total, inside)


def dispatch(
    chip: Chip, routes: Routes, count: int, height: int, room: int
) -> tuple[Tensor, Tensor]:
    """The pairs of each of `count` experts, `room` apart, and how many blocks they fill."""
    tokens, slots = routes.experts.shape
    members, counts = (
        routes.experts.new_empty(n, dtype=torch.int32) for n in (count * room, count)
    )
    block_slots = triton.next_power_of_2(slots)
    _dispatch[(count,)](
        routes.experts, members, counts, tokens, room,
        slots, height, min(_SCANNED_PAIRS // block_slots, 16 * height), block_slots,
        num_warps=8, **chip.launch,
    )  # fmt: skip
    return members, counts


def combine(
    chip: Chip, yields: Tensor, routes: Routes, shares: Tensor | None, out: Tensor, add: bool
) -> None:
    (tokens, slots), hidden_size = routes.experts.shape, yields.shape[1]
    _combine[tokens, triton.cdiv(hidden_size, _COMBINED_CHANNELS)](
        yields, routes.experts, shares, out, out.stride(0),
        slots, hidden_size, add, _COMBINED_CHANNELS, **chip.launch,
    )  # fmt: skip


def run(
    chip: Chip,
    x: Tensor,
    routes: Routes,
    weights: ExpertWeights,
    out: Tensor,
    add: bool,
    plan: Plan,
) -> None:
    (tokens, hidden_size), slots = x.shape, routes.experts.shape[1]
    count, height, inner_size = weights.count, plan.height, weights.inner_size
    pairs, room = tokens * slots, tokens + -tokens % height
    blocks = (pairs + min(count, pairs) * (height - 1)) // height
    banded = blocks + -blocks % _BAND.value
    inner, yields = x.new_empty(blocks * height, inner_size), x.new_empty(pairs, hidden_size)
    before, after = (routes.weights, None) if weights.weighs_inputs else (None, routes.weights)
    up, down = dense(weights)
    common = chip.launch | {"COUNT": count, "LANES": triton.next_power_of_2(count)}
    common |= {"HIDDEN": hidden_size, "INNER": inner_size, "HEIGHT": height}

    members, counts = dispatch(chip, routes, count, height, room)
    tiles = plan.up
    halves = up.view(2, -1, hidden_size)
    _up[(banded * triton.cdiv(2 * inner_size, tiles.outputs),)](
        x, _operand(halves, tiles.described, 2, tiles.outputs // 2, tiles.inputs),
        weights.up_bias, before, members, counts, inner, x.stride(0), room,
        SLOTS=slots, **gating(weights), **common, **tiles.launch,
    )  # fmt: skip
    tiles = plan.down
    _down[(banded * triton.cdiv(hidden_size, tiles.outputs),)](
        _operand(inner, tiles.described, height, tiles.inputs),
        _operand(down, tiles.described, tiles.outputs, tiles.inputs),
        weights.down_bias, members, counts, yields, room,
        ROWS=weights.down_rows, LINES=tiles.early_lines(inner_size), **common, **tiles.launch,
    )  # fmt: skip
    combine(chip, yields, routes, after, out, add)


def run_on_hopper(
    chip: Chip, x: Tensor, routes: Routes, weights: ExpertWeights, out: Tensor, add: bool
) -> None:
    (tokens, hidden_size), (up, down) = x.shape, dense(weights)
    room = tokens + -tokens % grouped.HEIGHT
    pairs = *dispatch(chip, routes, weights.count, grouped.HEIGHT, room), routes.experts.numel()
    inner = grouped.multiply(chip, x, up.view(2, -1, hidden_size), *pairs, weights.inner_size)
    yields = grouped.multiply(chip, inner, down[None], *pairs, hidden_size)
    combine(chip, yields, routes, routes.weights, out, add)


def _operand(tensor: Tensor, described: bool, *block: int) -> Tensor | TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, list(block)) if described else tensor
