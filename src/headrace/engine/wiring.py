"""Builds an engine from its options: the ranks, and the scheduler and loop that drive them."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import msgspec

from headrace.cache import PrefixCache
from headrace.core.adapters import Adapter
from headrace.core.capacity import Capacity
from headrace.core.messages import Ready
from headrace.core.options import ServerArgs
from headrace.core.seams import Gate, Ranks
from headrace.decoding import Grammars
from headrace.engine import warm_up
from headrace.engine.features import speculation
from headrace.engine.features.adapter_gate import AdapterGate
from headrace.engine.features.balancing import Rebalancing
from headrace.engine.features.multiplexing import Lane, LaneChannel, make_lane
from headrace.engine.fitting import devices, state_pools
from headrace.engine.fitting.options import check_layout
from headrace.engine.heap import give_back_free_memory
from headrace.engine.live.steward import Steward
from headrace.engine.loop import Channel, Loop
from headrace.engine.rank import Rank, RankParts, open_model
from headrace.engine.ranks.leading import (
    OneStage,
    Pipeline,
    RemoteGrammars,
    WatchfulChannel,
    order_copy,
)
from headrace.engine.ranks.lockstep import Lockstep
from headrace.engine.ranks.messages import Done
from headrace.engine.ranks.team import Team
from headrace.engine.tiers.host_memory import map_host_memory
from headrace.engine.tiers.identity import identify
from headrace.engine.tiers.wiring import Outside, Tiers
from headrace.kernels.reference import Ops
from headrace.models import Checkpoint
from headrace.runner import Follower, Pooler, Runner
from headrace.runner.routes import RouteRecorder
from headrace.scheduler import Scheduler
from headrace.scheduler.groups import Schedulers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    """The runner and the grammars are those of this process, which is rank 0."""

    loop: Loop
    runner: Runner | Pooler | Follower
    capacity: Capacity
    ready: Ready
    grammars: Grammars | None
    team: Team
    tiers: Tiers | None
    lane: Lane | None

    def serve(self, channel: Channel) -> None:
        if self.team.mesh.size > 1:
            channel = WatchfulChannel(self.team, channel)
        if self.lane is not None:
            channel = LaneChannel(self.lane, channel)
        self.loop.run(channel)

    def close(self) -> None:
        """End the other ranks, and let go of whatever else would outlive this process."""
        if self.tiers is not None:
            self.tiers.close()
        self.team.close()
        if self.grammars is not None:
            self.grammars.close()


def build(args: ServerArgs, *, ops: Ops | None = None, depth: int | None = None) -> Assembly:
    """Load the model and warm it up. `ops` and `depth` replace what the device would suggest."""
    assert ops is None or args.tp_size * args.pp_size == 1, "other ranks choose their own kernels"
    timings: dict[str, float] = {}
    checkpoint = open_model(args)
    speculation.check(args, checkpoint)
    device = devices.choose_device(args) if ops is None else ops.device
    check_layout(args, checkpoint, device)
    depth = depth or devices.choose_depth(args, device)
    generates = checkpoint.pooling is None
    with Outside.opening(args) as outside, Team(args).starting(depth) as team:
        with _timed(timings, "weights"):
            rank = Rank(team, checkpoint, depth, ops)
        with _timed(timings, "sizing"):
            parts = rank.assemble(
                rank.agree_on_capacity(partial(_run_trial, team, depth, generates))
            )
        cache, ranks, tiers = _make_cache(parts), _make_ranks(team, parts), None
        if side := map_host_memory(team, parts.capacity, parts.state):
            with _timed(timings, "tiers"):
                identity = identify(checkpoint, parts, side) if outside.shares_pages else b""
            send = partial(order_copy, team, ranks, side.copier)
            tiers = Tiers(args, outside, side, identity, cache, ranks, send)
            ranks = tiers.ranks
        if rank.route_log is not None:
            ranks = RouteRecorder(ranks, rank.route_log, parts.capacity)
        if rank.balancer is not None:
            ranks = Rebalancing(ranks, team, rank.balancer)

        steward = Steward(team, rank.keeper)
        adapters = AdapterGate(team, parts.shelf) if parts.shelf else None
        lane = make_lane(parts, cache) if args.enable_pdmux else None
        # Adapters come early, so that a request without a slot holds no other memory.
        later_gates = adapters, parts.spans.encodings, lane, *(tiers.gates if tiers else ())
        scheduler = _make_scheduler(team, parts, cache, steward, later_gates, tiers)
        loop = Loop(scheduler, ranks, depth, adapters.controls if adapters else {})
        loop.controls |= _cache_controls(loop, parts, tiers)
        steward.attach(loop)
        if lane is not None:
            lane.attach(loop)

        with _timed(timings, "warm-up"):
            rank.record(parts)
            loaded = adapters.load_those_of_launch() if adapters else ()
            if generates and not args.skip_server_warmup:
                warm_up.try_features(loop, parts.capacity, args.attn_dp_size)
    ready = _describe(parts, scheduler, checkpoint, loaded)
    log.info(
        "Engine on %s with %s kernels in %s, model code of %s: KV for %s tokens, %d rows (%s)",
        f"{team.mesh.size} {device.type} ranks" if team.mesh.size > 1 else device,
        ready.kernels,
        ready.dtype,
        ready.model_impl.capitalize(),
        f"{ready.load.pool_tokens:,}",
        ready.rows,
        ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in timings.items()),
    )
    state_pools.announce(parts.capacity, ready.kernels)
    return Assembly(loop, parts.runner, parts.capacity, ready, parts.grammars, team, tiers, lane)


@contextmanager
def _timed(timings: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    timings[phase] = time.perf_counter() - start


def _run_trial(team: Team, depth: int, generates: bool, parts: RankParts) -> None:
    scheduler = _make_scheduler(team, parts, _make_cache(parts))
    loop = Loop(scheduler, _make_ranks(team, parts), depth, {})
    warm_up.try_largest_step(loop, parts.capacity, generates, team.mesh.dp_size)
    team.tell_all(Done())


def _make_cache(parts: RankParts) -> PrefixCache:
    args = parts.args
    return PrefixCache(parts.capacity, not args.disable_radix_cache, args.radix_eviction_policy)


def _make_ranks(team: Team, parts: RankParts) -> Ranks:
    if team.mesh.dp_size > 1:
        return cast(Ranks, Lockstep(team, parts))  # it takes the plans that `Schedulers` makes
    if isinstance(parts.runner, Follower):
        return Pipeline(team, parts.runner)
    return OneStage(team, parts.runner) if team.mesh.size > 1 else parts.runner


def _make_scheduler(
    team: Team,
    parts: RankParts,
    cache: PrefixCache,
    steward: Steward | None = None,
    later_gates: Sequence[Gate | None] = (),
    tiers: Tiers | None = None,
) -> Scheduler:
    """One for each attention group. The gate of its grammars follows the steward."""
    args, mesh = parts.args, team.mesh

    def make(sampling_rank: int, cache: PrefixCache) -> Scheduler:
        grammars = RemoteGrammars(team, sampling_rank) if sampling_rank else parts.grammars
        gates: list[Gate | None] = [steward, grammars, *later_gates]
        return Scheduler(
            parts.capacity,
            cache,
            gates=[gate for gate in gates if gate is not None],
            tier=tiers.host if tiers else None,
            order=args.schedule_policy,
            max_queued=args.max_queued_requests,
            conservativeness=args.schedule_conservativeness,
            share_prefixes=parts.spans.model.shares_prefixes and not parts.ops.deterministic,
        )

    first = make(mesh.sampling_rank, cache)
    if mesh.dp_size == 1:
        return first
    others = [make(group * mesh.tp_size, _make_cache(parts)) for group in range(1, mesh.dp_size)]
    return cast(Scheduler, Schedulers([first, *others], args.load_balance_method))


def _cache_controls(
    loop: Loop, parts: RankParts, tiers: Tiers | None
) -> dict[str, Callable[..., Any]]:
    scheduler, encodings = loop.scheduler, parts.spans.encodings

    def flush_cache() -> bool:
        # A request that waits may hold pages of a lower tier, or encodings.
        flushed = scheduler.flush_cache(despite_waiting=loop.paused and not tiers)
        if flushed and encodings and scheduler.idle:
            encodings.clear()
        if flushed:
            give_back_free_memory()
        return flushed

    return {
        "flush_cache": flush_cache,
        "load": lambda: msgspec.to_builtins(scheduler.load()),
        "audit": scheduler.audit,
    }


def _describe(
    parts: RankParts, scheduler: Scheduler, checkpoint: Checkpoint, adapters: tuple[Adapter, ...]
) -> Ready:
    ops, capacity = parts.ops, parts.capacity
    return Ready(
        vocab_size=capacity.vocab_size,
        context_tokens=capacity.context_tokens,
        pool_tokens=scheduler.pool_tokens,
        rows=capacity.rows * parts.args.attn_dp_size,
        step_tokens=capacity.step_tokens,
        dtype=str(ops.dtype).removeprefix("torch."),
        device=ops.device.type,
        kernels=ops.name,
        load=scheduler.load(),
        hidden_size=checkpoint.config.hidden_size,
        model_impl="transformers" if checkpoint.falls_back else "headrace",
        pooling=checkpoint.pooling,
        adapters=adapters,
    )
