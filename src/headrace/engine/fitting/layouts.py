"""Estimates, from a model's config alone, what each way of dividing it among GPUs would give.

The model is outlined and its pools are sized by the code that a launch uses.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from headrace.core.capacity import Capacity, KVGroup
from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.engine.fitting import devices, sizing, state_pools
from headrace.engine.fitting.memory import Memory
from headrace.models import Decoder, DecoderConfig, outline_model
from headrace.parallel import Mesh

# The second part is a guess at what a launch measures: CUDA's context and the largest step.
RESERVED_BYTES = sizing.GPU_SPARE_BYTES + 2 * sizing.GIB


@dataclass(frozen=True)
class Gpu:
    memory_bytes: int
    bytes_per_s: float


@dataclass(frozen=True)
class Estimate:
    weight_bytes: int  # on the fullest GPU
    pool_tokens: int  # of one replica or attention group
    requests: int  # that run at once, in all replicas
    stream_tokens_per_s: float  # of a request that runs alone
    total_tokens_per_s: float  # of all `requests`


def layouts(args: ServerArgs, config: DecoderConfig, gpus: int) -> Iterator[ServerArgs]:
    """The ways to use all the GPUs. With experts, one has an attention group on each."""
    for ranks in _divisors(gpus):
        for stages in _divisors(ranks):
            yield replace(args, tp_size=ranks // stages, pp_size=stages, dp_size=gpus // ranks)
    if gpus > 1 and outline_model(config, torch.float32, Mesh(), context_tokens=1).has_experts:
        yield replace(args, tp_size=gpus, attn_dp_size=gpus, ep_size=gpus)


def estimate(args: ServerArgs, config: DecoderConfig, gpu: Gpu, request_tokens: int) -> Estimate:
    """For requests of that length. Raises `LaunchError` if the layout cannot serve one."""
    dtype = devices.choose_dtype(args, config.dtype)
    context = sizing.context_tokens(args, config.context_tokens)
    # No rank of a stage holds more than its first.
    meshes = (Mesh.of(args, n * args.tp_size) for n in range(args.pp_size))
    stages = [_Stage(outline_model(config, dtype, m, context), args, context, gpu) for m in meshes]
    # Every rank holds every page.
    pages = tuple(map(min, zip(*(stage.capacity.pages for stage in stages), strict=True)))
    sizes = replace(stages[0].capacity, pages=pages)
    pools = list(zip(sizes.groups, pages, strict=True))
    rows = min(sizes.rows, *(n // _request_pages(g, sizes, request_tokens) for g, n in pools))
    if rows == 0:
        raise LaunchError(f"The KV cache cannot hold one request of {request_tokens:,} tokens")

    def tokens_per_s(rows: int, groups: int) -> float:
        """A decoding row is in one stage at a time, so the stages' times add up."""
        step_bytes = sum(stage.step_bytes(rows, groups, request_tokens) for stage in stages)
        return groups * rows * gpu.bytes_per_s / step_bytes

    return Estimate(
        weight_bytes=max(stage.weight_bytes for stage in stages),
        pool_tokens=max(n for group, n in pools if not group.state_size) * sizes.page_size,
        requests=rows * args.attn_dp_size * args.dp_size,
        stream_tokens_per_s=tokens_per_s(1, 1),
        total_tokens_per_s=tokens_per_s(rows, args.attn_dp_size) * args.dp_size,
    )


class _Stage:
    """One rank of a pipeline stage."""

    def __init__(self, model: Decoder, args: ServerArgs, context: int, gpu: Gpu) -> None:
        page_dtype = devices.choose_page_dtype(args, model.ops.dtype)
        devices.check_page_dtype(page_dtype, model.ops, model.kv_groups)
        self._element_bytes = size = page_dtype.itemsize
        self.weight_bytes = round(sum(w.held_bytes(model.ops.dtype) for w in model.weights))
        if self.weight_bytes + RESERVED_BYTES > gpu.memory_bytes:
            raise LaunchError(f"The weights take {self.weight_bytes / sizing.GIB:.1f} GiB of a GPU")
        # A token reads one row of the embedding, unless that is this stage's head too.
        unread = None if model.tied and model.mesh.is_last_stage else model.embedding.name
        self._reads = [
            (w.held_bytes(model.ops.dtype), w.read_chance)
            for w in model.weights
            if w.elements and w.name != unread
        ]

        device = torch.device("cuda")
        ahead = devices.choose_depth(args, device) if args.pp_size == 1 else 1
        defaults = devices.defaults_for(device)
        sizes = sizing.outline(args, defaults, model.kv_groups, model.vocab_size, context, ahead)
        left = Memory(gpu.memory_bytes - self.weight_bytes, gpu.memory_bytes)
        budget_bytes = sizing.pool_budget_bytes(args, left, self.weight_bytes, RESERVED_BYTES)
        self.capacity = sizing.with_pools(args, sizes, budget_bytes, size)

    def step_bytes(self, rows: int, attention_groups: int, tokens: int) -> float:
        """What a decoding step moves, if its rows share no prefix and choose experts at random."""
        groups, routed = self.capacity.groups, rows * attention_groups
        weights = sum(size * (1 - (1 - chance) ** routed) for size, chance in self._reads)
        kv = sum(g.layers * g.slot_size * min(tokens, g.window or tokens) for g in groups)
        states_bytes = 2 * state_pools.state_bytes(groups)  # read, and written
        return weights + rows * (kv * self._element_bytes + states_bytes)


def _request_pages(group: KVGroup, sizes: Capacity, tokens: int) -> int:
    if group.state_size:
        return state_pools.row_states(sizes)
    held_tokens = min(tokens, group.window + sizes.page_size) if group.window else tokens
    return -(-held_tokens // sizes.page_size)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
