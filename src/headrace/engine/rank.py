"""Builds one rank: its share of the weights, the capacity that all agree on, and its runner."""

import gc
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from msgspec import Struct

from headrace.core.capacity import Capacity
from headrace.core.options import ServerArgs, node_ranks, without_secrets
from headrace.decoding import Grammars, Sampler
from headrace.decoding.processors import Processors, load_processors
from headrace.engine.features import speculation
from headrace.engine.features.adapter_shelf import AdapterShelf
from headrace.engine.features.balancing import Balancer
from headrace.engine.features.senses import Senses, media_adapters
from headrace.engine.features.sparsity import enable_sparsity
from headrace.engine.fitting import devices, memory, sizing, state_pools
from headrace.engine.fitting.memory import Memory
from headrace.engine.fitting.options import fit_options
from headrace.engine.live.keeper import Keeper, make_arenas
from headrace.engine.ranks.participant import Participant, share_device
from headrace.engine.tiers import cuda_ipc
from headrace.kernels.accelerator import runtime
from headrace.kernels.reference import Ops
from headrace.layers.pooled_head import PooledHead
from headrace.models import (
    Checkpoint,
    build_model,
    load_weights,
    open_checkpoint,
    weight_bytes,
)
from headrace.models.fallback import Fallback
from headrace.models.remote import load_from_seed
from headrace.runner import DeviceState, Follower, Passes, Pooler, Runner, StepBuffers
from headrace.runner.adapters import Adapters
from headrace.runner.halves import Halves
from headrace.runner.routes import log_routes
from headrace.runner.spans import Spans

# The machine has other uses for its memory, and the cache would in time fill all that it gets.
_CPU_POOL_SHARE = 0.5
_LEAST_HIDING_BYTES = 4 * sizing.GIB
# The most forced tokens that a row jumps in one step, and the nodes that all rows have for it.
_JUMP_WIDTH, _JUMP_NODES = 32, 256
# Beyond this many drafted nodes, a step is bound by arithmetic on any device.
_DRAFT_NODES = 512


@dataclass(frozen=True)
class RankParts:
    """Only the rank that samples has a `Runner` and grammars."""

    args: ServerArgs
    ops: Ops
    capacity: Capacity
    runner: Runner | Pooler | Follower
    spans: Spans
    state: DeviceState
    grammars: Grammars | None = None
    shelf: AdapterShelf | None = None
    idler: Follower | None = None  # takes the sampling rank through a step without rows

    def close(self) -> None:
        if self.grammars is not None:
            self.grammars.close()


class _Loaded(Struct, frozen=True):
    weight_bytes: int
    drafts: speculation.Needs | None


class _Pools(Struct, frozen=True):
    pages: tuple[int, ...]


def open_model(args: ServerArgs) -> Checkpoint:
    return open_checkpoint(
        args.model_path,
        revision=args.revision,
        download_dir=args.download_dir,
        load_format=args.load_format,
        overrides=args.json_model_override_args,
        trust_remote_code=args.trust_remote_code,
        is_embedding=args.is_embedding,
        model_impl=args.model_impl,
        quantization=args.quantization,
        torchao_config=args.torchao_config,
        kv_scales=args.kv_cache_dtype.startswith("fp8"),
    )


def _open_other(args: ServerArgs, model_path: str, load_format: str | None) -> Checkpoint:
    changes: dict[str, Any] = {"model_path": model_path}
    if model_path != args.model_path:
        changes["revision"] = None
    if load_format or args.load_format == "remote_instance":
        changes["load_format"] = load_format or "auto"
        changes["remote_instance_weight_loader_seed_instance_ip"] = None
    return open_model(ServerArgs(**without_secrets(args) | changes))


class Rank:
    """Loads its weights when made. Every rank must then make the same calls, in this order."""

    def __init__(
        self, participant: Participant, checkpoint: Checkpoint, depth: int, ops: Ops | None = None
    ) -> None:
        args, config = participant.args, checkpoint.config
        device = devices.choose_device(args, participant.mesh.rank) if ops is None else ops.device
        args = fit_options(args, checkpoint, devices.defaults_for(device))
        self._participant, self._args, self._depth = participant, args, depth
        self._context = sizing.context_tokens(args, config.context_tokens)
        self.route_log: torch.Tensor | None = None
        self._processors = load_processors(args.custom_logit_processors)
        if ops is None:
            dtype = devices.choose_dtype(args, config.dtype)
            ops = devices.choose_ops(
                device, dtype, args.enable_deterministic_inference, sizing.offload_bytes(args)
            )
        self._page_dtype = devices.choose_page_dtype(args, ops.dtype)
        if args.nnodes > 1:
            stored = json.dumps(checkpoint.repository.read_json("config.json"), sort_keys=True)
            participant.check_alike({"config.json": stored, "kind of device": device.type})
        self._ops, mesh = ops, participant.connect(ops.device)
        self._arenas = arenas = make_arenas(args, ops.device)
        shelf, brought = None, media_adapters(args, checkpoint)
        if args.enable_lora or brought:
            shelf = AdapterShelf(participant, checkpoint, ops, brought)
        self._shelf, slots = shelf, shelf.slots if shelf else None
        with ops.within(arenas.get("weights")):
            self._model = build_model(config, ops, mesh, self._context, slots)
        if args.enable_double_sparsity:
            enable_sparsity(args, self._model)
        devices.check_page_dtype(self._page_dtype, ops, self._model.kv_groups)
        slot_bytes = shelf.allocate() if shelf else 0  # outside the arena, to outlive a release
        self._head = PooledHead(self._model, checkpoint.pooling) if checkpoint.pooling else None
        load_drafter = None
        if mesh.samples:
            load_drafter = speculation.prepare(args, self._model, checkpoint, self._context)
        if host := args.remote_instance_weight_loader_seed_instance_ip:
            port = args.remote_instance_weight_loader_seed_instance_service_port
            load_from_seed(self._model, checkpoint, host, port)
        else:
            load_weights(self._model, checkpoint)
        self._senses = Senses(args, checkpoint, self._model)
        self.keeper = Keeper(
            participant,
            self._model,
            checkpoint,
            arenas,
            partial(_open_other, participant.args),
            self._senses.takes_media,
        )
        self.balancer = None
        if args.enable_eplb:
            self.balancer = Balancer(participant, self._model, checkpoint, self.keeper)
        if args.enable_torch_compile and isinstance(self._model, Fallback):
            self._model.compile()
        stored_bytes = weight_bytes(config, ops.dtype, mesh) + slot_bytes - ops.offloaded_bytes
        self._speculation = drafts = load_drafter() if load_drafter else None
        own = _Loaded(stored_bytes, None)
        if drafts is not None:
            own = _Loaded(stored_bytes + drafts.weight_bytes, drafts.needs)
        everyone = participant.exchange(own)
        self._drafts = everyone[mesh.sampling_rank].drafts
        if not self._needs_whole_output():
            self._model.defer_last_mlp()
        on_node = everyone[args.node_rank * node_ranks(args) :][: node_ranks(args)]
        self._on_device = on_node * args.dp_size if share_device(args, ops.device) else [own]

    def agree_on_capacity(self, run_trial: Callable[[RankParts], None]) -> Capacity:
        """Every rank holds every page, so each pool is the least that any rank can afford.

        On a GPU, `run_trial` gets parts with small pools, on which to run the largest step.
        """
        args, device, outline = self._args, self._ops.device, self._outline()
        devices.check_page_dtype(self._page_dtype, self._ops, outline.groups)  # a drafter's too
        if args.enable_return_routed_experts:
            self.route_log = log_routes(self._model, outline.step_tokens)
        find_room = self._room_on_cpu if device.type == "cpu" else self._room_on_gpu
        found, spare_bytes = find_room(outline, run_trial)
        stored_bytes = sum(loaded.weight_bytes for loaded in self._on_device)
        budget_bytes = sizing.pool_budget_bytes(args, found, stored_bytes, spare_bytes)
        own_bytes = budget_bytes // len(self._on_device)
        own = sizing.with_pools(args, outline, own_bytes, self._page_dtype.itemsize)
        offers = [pools.pages for pools in self._participant.exchange(_Pools(own.pages))]
        return replace(own, pages=tuple(map(min, zip(*offers, strict=True))))

    def assemble(self, capacity: Capacity, args: ServerArgs | None = None) -> RankParts:
        arena = None if args else self._arenas.get("kv_cache")  # a trial's pools are dropped
        args, model, ops, drafts = args or self._args, self._model, self._ops, self._drafts
        with ops.within(arena):
            state = DeviceState(ops, capacity, self._page_dtype)
        width, branching = (drafts.width, drafts.branching) if drafts else (1, False)
        buckets = devices.choose_buckets(args, ops.device, capacity.rows, width)
        buffers = StepBuffers(ops, capacity, state, model.hidden_size, buckets, self._depth)
        spans, shelf = self._senses.spans(capacity), self._shelf
        adapters = Adapters(shelf.slots, shelf.host, capacity, self._depth) if shelf else None
        halves = None
        if args.enable_two_batch_overlap:
            halves = Halves(ops, model.mesh, capacity, state, self._depth)
        make_passes = partial(
            Passes,
            model,
            state,
            buffers,
            spans,
            branching=branching,
            adapters=adapters,
            halves=halves,
        )
        if not model.mesh.samples:
            taps = None
            if drafts and drafts.taps and model.mesh.tp_rank == 0:
                shape = capacity.step_tokens, len(drafts.taps) * model.hidden_size
                taps = drafts.taps, ops.zeros(shape, ops.activations)
            follower = Follower(make_passes(taps), state, buffers)
            return RankParts(args, ops, capacity, follower, spans, state, shelf=shelf)
        if self._head is not None:
            passes = make_passes()
            pooler = Pooler(model, self._head, passes, state, buffers)
            idler = Follower(passes, state, buffers)
            return RankParts(args, ops, capacity, pooler, spans, state, idler=idler)
        grammars = Grammars(ops, capacity, state.rows, args)
        custom = (
            [Processors(len(state.rows.computed), self._processors)] if self._processors else []
        )
        sampler = Sampler(ops, capacity, state.rows, [*custom, grammars])
        drafter = self._speculation.drafter(buffers) if self._speculation else None
        passes = make_passes(drafter.taps if drafter else None)
        runner = Runner(passes, state, buffers, sampler, drafter)
        idler = Follower(passes, state, buffers)
        return RankParts(args, ops, capacity, runner, spans, state, grammars, shelf, idler)

    def record(self, parts: RankParts) -> None:
        """A GPU makes its graphs now. A CPU's recordings are cheap enough to wait for their use."""
        if self._ops.device.type != "cpu":
            parts.runner.record_all()
        self._participant.wait_for_all()

    def _needs_whole_output(self) -> bool:
        """Whether the last block's output is read, or added to, at tokens that have no logits."""
        drafted_from = self._drafts is not None and self._drafts.reads_output
        return drafted_from or self._head is not None or self._senses.levels > self._model.layers

    def _outline(self) -> Capacity:
        args, model, drafts = self._args, self._model, self._drafts
        groups = drafts.groups if drafts else ()
        if not model.mesh.samples:
            groups = tuple(replace(group, layers=0) for group in groups)
        # Earlier stages learn a row's next tokens only from its commit.
        steps_ahead = self._depth if args.pp_size == 1 else 1
        defaults = devices.defaults_for(self._ops.device)
        sizes = sizing.outline(
            args, defaults, model.kv_groups + groups, model.vocab_size, self._context, steps_ahead
        )
        # Small weights hide too little of a prompt, and with experts its tokens read more of them.
        dense = all(weight.read_chance == 1 for weight in model.weights)
        if dense and self._on_device[0].weight_bytes > _LEAST_HIDING_BYTES:
            sizes = replace(sizes, light_step_tokens=defaults.light_step_tokens)
        if args.grammar_backend != "none" and not args.disable_jump_forward:
            jump = state_pools.JUMP_WIDTH if model.is_recurrent else _JUMP_WIDTH
            width = min(jump, sizing.widest_tree(model.kv_groups))
            sizes = sizing.with_trees(sizes, width, _JUMP_NODES)
        if drafts is not None:
            sizes = sizing.with_trees(sizes, drafts.width, _DRAFT_NODES, drafts.margin_tokens)
        return sizes

    def _room_on_cpu(self, *_: object) -> tuple[Memory, int]:
        """The device's memory, and the bytes of it that the pools must leave."""
        found = memory.measure(self._ops.device)
        share = _CPU_POOL_SHARE if self._args.mem_fraction_static is None else 1
        return found, int((1 - share) * found.free_bytes)

    def _room_on_gpu(
        self, outline: Capacity, run_trial: Callable[[RankParts], None]
    ) -> tuple[Memory, int]:
        args, device = self._args, self._ops.device
        # Graphs have memory of their own, beside that of a step with media, which has no graph.
        steps = 4 if args.enable_pdmux else 2
        step_bytes = steps * self._measure_step(outline, run_trial)
        spare_bytes = (step_bytes + sizing.GPU_SPARE_BYTES) * len(self._on_device)
        spare_bytes += self._senses.spare_bytes + cuda_ipc.staging_bytes(args, device)
        return memory.measure(device), spare_bytes

    def _measure_step(self, outline: Capacity, run_trial: Callable[[RankParts], None]) -> int:
        """The memory that the largest step takes. This also compiles its kernels."""
        device = self._ops.device
        before = runtime(device).memory_allocated(device)
        runtime(device).reset_peak_memory_stats(device)
        changes: dict[str, Any] = {"disable_cuda_graph": True, "max_queued_requests": None}
        run_trial(self.assemble(outline, ServerArgs(**without_secrets(self._args) | changes)))
        step_bytes = runtime(device).max_memory_allocated(device) - before
        gc.collect()
        runtime(device).empty_cache()
        self._participant.wait_for_all()  # ranks that share the card have let go of theirs too
        return step_bytes
