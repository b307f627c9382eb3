"""The kernels that write states: walking each row's tokens, and keeping an accepted draft."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow
from headrace.kernels.gpu.delta.convolution import Route
from headrace.kernels.operands import Accepted, DeltaRule, Paging, Tokens, Trees

# The columns of a state never meet, so one warp takes this many and waits for no other.
_COLUMNS = 16
_WARPS_A_MULTIPROCESSOR = 32
_COPY_BLOCK, _COPY_SHARES = 4096, 8


@triton.jit
def _store_tail(tail, own, x_stride, inside, earlier, old, CHANNELS: tl.constexpr):
    """The convolution's last inputs: a token's `own`, those of `earlier` ones, then the `old`."""
    for slot in tl.static_range(len(old)):
        behind = len(old) - 1 - slot
        value = tl.load(own - behind * x_stride, inside & (behind <= earlier), 0.0).to(tl.float32)
        for later in tl.static_range(slot + 1, len(old)):
            value = tl.where(slot + earlier + 1 == later, old[later], value)
        tl.store(tail + slot * CHANNELS, value, inside)


@triton.jit
def _advance(
    x, inputs, states, recalled, row_count, firsts, lasts, sources, targets, x_stride, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr, STATE: tl.constexpr, BLOCK_KEY: tl.constexpr, COLUMNS: tl.constexpr,
    SHARE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program also has a `SHARE` of the convolution's channels, which no one reads any more."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    SLICES: tl.constexpr = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0)
    head, columns = program // SLICES, program % SLICES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    dims, channels = tl.arange(0, BLOCK_KEY)[:, None], program * SHARE + tl.arange(0, SHARE)
    is_key, is_value, is_channel = dims < KEY_DIM, columns < VALUE_DIM, channels < CHANNELS
    cells = (TAPS - 1) * CHANNELS + (head * KEY_DIM + dims) * VALUE_DIM + columns
    queries, values = head // (HEADS // KEY_HEADS) * KEY_DIM + dims, head * VALUE_DIM + columns
    follow(CHAINED)
    for nth in tl.range(tl.program_id(1), tl.load(row_count), tl.num_programs(1), num_stages=1):
        first, source = tl.load(firsts + nth), tl.load(sources + nth)
        state, resumes, tail = states + source.to(tl.int64) * STATE, source >= 0, ()
        memory = tl.load(state + cells, resumes & is_key & is_value, 0.0)
        for slot in tl.static_range(TAPS - 1):
            tail += (tl.load(state + slot * CHANNELS + channels, resumes & is_channel, 0.0),)  # type: ignore[assignment]
        for token in tl.range(first, tl.load(lasts + nth) + 1, num_stages=4):
            wide = tl.cast(token, tl.int64)
            own = inputs + wide * (CHANNELS + 2 * HEADS)
            query = tl.load(own + queries, is_key, 0.0)
            key = tl.load(own + KEYS + queries, is_key, 0.0)
            value = tl.load(own + 2 * KEYS + values, is_value, 0.0)
            rate, decay = tl.load(own + CHANNELS + head), tl.load(own + CHANNELS + HEADS + head)
            target = tl.load(targets + token)
            memory *= decay
            memory = tl.fma(key, rate * (value - tl.sum(key * memory, 0, keep_dims=True)), memory)
            y = tl.sum(query * memory, 0, keep_dims=True) * scale
            tl.store(recalled + wide * (HEADS * VALUE_DIM) + values, y, is_value)
            if target >= 0:
                kept, raw = states + target.to(tl.int64) * STATE, x + wide * x_stride + channels
                tl.store(kept + cells, memory, is_key & is_value)
                _store_tail(
                    kept + channels, raw, x_stride, is_channel, token - first, tail, CHANNELS
                )


def advance(
    chip: Chip,
    x: Tensor,
    inputs: Tensor,
    rule: DeltaRule,
    states: Tensor,
    route: Route,
    recalled: Tensor,
) -> None:
    channels, _, taps = rule.convolution.shape
    programs = rule.value_heads * triton.cdiv(rule.value_dim, _COLUMNS)
    rows = min(len(x), triton.cdiv(_WARPS_A_MULTIPROCESSOR * chip.multiprocessors, programs))
    _advance[programs, rows](
        x, inputs, states, recalled, *route, x.stride(0), rule.key_dim**-0.5,
        rule.key_heads, rule.value_heads, rule.key_dim, rule.value_dim,
        taps, rule.state_size, triton.next_power_of_2(rule.key_dim), _COLUMNS,
        triton.next_power_of_2(triton.cdiv(channels, programs)), num_warps=1, **chip.launch,
    )  # fmt: skip


@triton.jit(do_not_specialize=["state_count", "row_pages"])
def _keep_states(
    pools, table, places, rows, firsts, roots, counts, state_count, row_pages,
    STATE: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    tree, layer = tl.program_id(0), tl.program_id(1).to(tl.int64)
    states = pools + layer * state_count * STATE
    follow(CHAINED)
    row = tl.load(rows + tree)
    if row >= 0:
        root, count = tl.load(places + tl.load(roots + tree)), tl.load(counts + tree)
        # Padding comes last, so the earlier trees have `tree` roots, and the rest are drafts.
        aside = state_count - (tl.load(firsts + tree) - tree)
        for node in tl.range(1, count, num_stages=1):
            if (node == count - 1) | ((root + node + 1) % PAGE == 0):
                page = tl.load(table + row * row_pages + (root + node) // PAGE).to(tl.int64)
                source = states + (aside - node).to(tl.int64) * STATE
                for start in range(tl.program_id(2) * BLOCK, STATE, tl.num_programs(2) * BLOCK):
                    cells = start + tl.arange(0, BLOCK)
                    inside = (cells < STATE) & (page >= 0)
                    tl.store(states + page * STATE + cells, tl.load(source + cells, inside), inside)


def keep_states(
    chip: Chip, pools: Tensor, paging: Paging, tokens: Tokens, trees: Trees, accepted: Accepted
) -> None:
    layers, state_count, size = pools.shape
    _keep_states[len(trees.rows), layers, min(triton.cdiv(size, _COPY_BLOCK), _COPY_SHARES)](
        pools, paging.table, tokens.places, trees.rows, trees.firsts, trees.roots, accepted.counts,
        state_count, paging.table.stride(0), size, paging.page_size, _COPY_BLOCK, **chip.launch,
    )  # fmt: skip
