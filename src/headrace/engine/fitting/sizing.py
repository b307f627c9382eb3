"""Turns options and free memory into a `Capacity`."""

from bisect import bisect_right
from dataclasses import replace

from headrace.core.capacity import MAX_WIDTH, Capacity, KVGroup
from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.engine.fitting import state_pools
from headrace.engine.fitting.devices import Defaults
from headrace.engine.fitting.memory import Memory

GIB = 2**30
# Beside measured steps: graphs, sampling's tables and temporaries, and libraries' workspaces.
GPU_SPARE_BYTES = 2 * GIB
_UNCHUNKED_STEP_TOKENS = 16384
_LEAST_POOL_TOKENS = 256


def context_tokens(args: ServerArgs, trained_tokens: int) -> int:
    if args.context_length is not None and args.context_length > trained_tokens:
        raise LaunchError(
            f"--context-length {args.context_length} is more than the model's {trained_tokens}. "
            "Lower it, or raise max_position_embeddings with --json-model-override-args"
        )
    return args.context_length or trained_tokens


def offload_bytes(args: ServerArgs) -> int:
    return int(args.cpu_offload_gb * GIB)


def check_weights_fit(weight_bytes: int, memory: Memory) -> None:
    if weight_bytes > memory.free_bytes:
        raise LaunchError(
            f"The weights take {weight_bytes / GIB:.1f} GiB, but only "
            f"{memory.free_bytes / GIB:.1f} GiB are free. Choose a smaller model or --dtype, "
            "or free the device's memory"
        )


def check_fraction(args: ServerArgs, weight_bytes: int, memory: Memory) -> None:
    if weight_bytes > (args.mem_fraction_static or 1) * memory.total_bytes:
        raise LaunchError(
            f"The weights alone take {weight_bytes / memory.total_bytes:.2g} of the device's "
            f"{memory.total_bytes / GIB:.1f} GiB. Raise --mem-fraction-static well above that"
        )


def outline(
    args: ServerArgs,
    defaults: Defaults,
    groups: tuple[KVGroup, ...],
    vocab_size: int,
    context: int,
    steps_ahead: int,
) -> Capacity:
    """Every size but that of the pools, which get just enough pages for one full step."""
    if args.chunked_prefill_size == -1:
        step_tokens = args.max_prefill_tokens or _UNCHUNKED_STEP_TOKENS
    else:
        step_tokens = args.chunked_prefill_size or min(
            defaults.step_tokens, args.max_prefill_tokens or defaults.step_tokens
        )
    rows = args.max_running_requests or min(defaults.rows, step_tokens)
    step_tokens = max(step_tokens, rows)
    mixed_step_tokens = args.mixed_step_tokens or defaults.mixed_step_tokens
    step_pages = (step_tokens + MAX_WIDTH) // args.page_size + 64
    return Capacity(
        groups=groups,
        pages=tuple(state_pools.TRIAL_STATES if g.state_size else step_pages for g in groups),
        max_drafts=1 if state_pools.state_bytes(groups) else None,
        page_size=args.page_size,
        rows=rows,
        context_tokens=context,
        vocab_size=vocab_size,
        step_tokens=step_tokens,
        mixed_step_tokens=min(mixed_step_tokens, step_tokens),
        steps_ahead=steps_ahead,
    )


def widest_tree(groups: tuple[KVGroup, ...]) -> int:
    """Attention never hides a node's ancestors, so a tree must fit in every window."""
    return min([MAX_WIDTH, *(group.window for group in groups if group.window)])


def with_trees(sizes: Capacity, width: int, extra_nodes: int, margin_tokens: int = 0) -> Capacity:
    """Make room for trees of that width, with `extra_nodes` among all rows beside their roots."""
    nodes = min(sizes.rows + extra_nodes, sizes.rows * width, sizes.step_tokens)
    return replace(
        sizes,
        max_width=max(sizes.max_width, width),
        max_nodes=max(sizes.max_nodes, nodes),
        margin_tokens=max(sizes.margin_tokens, margin_tokens),
    )


def pool_budget_bytes(args: ServerArgs, memory: Memory, weight_bytes: int, spare_bytes: int) -> int:
    """What the pages may take, once the weights are loaded and `spare_bytes` are set aside."""
    budget = memory.free_bytes - spare_bytes
    if args.mem_fraction_static is None:
        return budget
    return min(budget, int(args.mem_fraction_static * memory.total_bytes) - weight_bytes)


def with_pools(
    args: ServerArgs, sizes: Capacity, budget_bytes: int, element_bytes: int
) -> Capacity:
    """The largest pools within the budget and `--max-total-tokens`."""
    sizes, states_bytes = state_pools.with_states(sizes, budget_bytes, args.max_total_tokens)

    def pool_bytes(full_pages: int) -> int:
        pools = zip(sizes.groups, _pages(sizes, full_pages), strict=True)
        elements = sum(g.layers * g.slot_size * pages for g, pages in pools)
        return elements * sizes.page_size * element_bytes + states_bytes

    # Beyond 2**31 slots a layer, kernels' indexes would overflow.
    widest = max(group.kv_heads for group in sizes.groups)
    most_tokens = min(
        2**29 // widest, args.max_total_tokens or 16 * sizes.rows * sizes.context_tokens
    )
    most_pages = max(most_tokens // sizes.page_size, 1)
    full_pages = bisect_right(range(1, most_pages + 1), budget_bytes, key=pool_bytes)
    if full_pages < min(most_pages, -(-_LEAST_POOL_TOKENS // sizes.page_size)):
        raise LaunchError(
            f"After the weights, {max(budget_bytes, 0) / GIB:.2f} GiB are left for the KV cache, "
            "which is too little. Raise --mem-fraction-static, lower --chunked-prefill-size or "
            "--max-running-requests, or choose a smaller model"
        )
    return replace(sizes, pages=_pages(sizes, full_pages))


def _pages(sizes: Capacity, full_pages: int) -> tuple[int, ...]:
    """Beside full attention, a window group needs its rows' windows and some cached prefixes."""
    beside_full = any(not (group.window or group.state_size) for group in sizes.groups)

    def window_pages(window: int) -> int:
        in_flight = (sizes.steps_ahead + 1) * sizes.step_tokens
        in_use = (sizes.rows * (window + 3 * sizes.page_size) + in_flight) // sizes.page_size
        return min(full_pages, in_use + full_pages // 4)

    def pages(group: KVGroup, so_far: int) -> int:
        if group.state_size:
            return so_far
        return window_pages(group.window) if group.window and beside_full else full_pages

    return tuple(map(pages, sizes.groups, sizes.pages))
