"""Prefill/decode multiplexing, as a gate: a long prompt waits until it is a cache hit.

While other rows decode, the lane computes the prompt's pages on its share of the GPU, and the
runner keeps to the rest. The pages enter the tree only when the device is done with them.
"""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from headrace.cache import PrefixCache
from headrace.cache.lease import Hit
from headrace.core.errors import LaunchError
from headrace.core.messages import Event, Outputs
from headrace.core.plan import PageWrites, Plan
from headrace.core.request import Request
from headrace.core.seams import Ranks, Step
from headrace.engine.loop import Channel, Loop
from headrace.engine.rank import RankParts
from headrace.kernels.accelerator import is_nvidia
from headrace.kernels.reference import Ops
from headrace.runner.prompts import CHUNKS_IN_FLIGHT, Launched, PromptRunner, Shares

log = logging.getLogger(__name__)

# Fewer tokens hardly lengthen a decoding step, which reads the weights anyway.
_LEAST_TOKENS = 256
# Behind a longer queue a prompt might be evicted before its turn, and throughput matters most.
_SHORT_QUEUE = 4


@dataclass
class _Job:
    request: Request
    planned: int  # tokens that are cached or launched
    end: int
    pages: tuple[PageWrites, ...]  # not yet sent
    flight: deque[Launched] = field(default_factory=deque)


class Lane:
    """The last gate. It takes one prompt at a time, and lets by whatever it would not help."""

    _loop: Loop

    def __init__(self, cache: PrefixCache, runner: PromptRunner, shares: Shares) -> None:
        self.runner, self.shares = runner, shares
        self.found: dict[int, int] = {}  # by key: what the cache had before the lane's work
        self._cache = cache
        self._job: _Job | None = None
        self._next: set[int] = set()  # the keys that wait for their turn

    def attach(self, loop: Loop) -> None:
        """Once the loop has all its controls."""
        self._loop, loop.ranks = loop, _Confined(loop.ranks, self)
        for name, control in loop.controls.items():
            loop.controls[name] = partial(self._make_way, name, control)

    @property
    def busy(self) -> bool:
        return self._job is not None

    def acquire(self, request: Request) -> bool:
        if self._job is None:
            self._next.discard(request.key)
            self._begin(request)
        if self._job is None:
            return True
        if request.key == self._job.request.key:
            return self._advance(self._job)
        if request.key not in self._next and self._worthwhile(request) is not None:
            self._next.add(request.key)
        return request.key not in self._next

    def release(self, request: Request) -> None:
        self._next.discard(request.key)
        if self._job is not None and request.key == self._job.request.key:
            self.stop()

    def stop(self) -> None:
        """Wait for the device, and let go of the prompt. If it is asked about, it begins again."""
        if self._job is not None:
            for chunk in self._job.flight:
                chunk.synchronize()
            self._job = None
            self._cache.release(self._cache.spare_row)

    def _make_way(self, name: str, control: Callable[..., Any], /, **arguments: Any) -> Any:
        # These may change the weights or the cache. The others are too frequent to wait.
        if self._loop.paused or name in ("tend", "audit"):
            self.stop()
        return control(**arguments)

    def _whole_pages(self, request: Request) -> int:
        """Those before the last token, which the runner must compute in order to sample."""
        return (len(request.tokens) - 1) // self._cache.tree.page_size

    def _worthwhile(self, request: Request) -> Hit | None:
        scored = request.scoring is not None and request.scoring.prompt_from is not None
        if scored or request.spans or request.bidirectional or len(request.tokens) <= _LEAST_TOKENS:
            return None
        hit = self._cache.lookup(request.tokens[:-1], request.salt)
        missing = self._whole_pages(request) - hit.length
        return hit if missing * self._cache.tree.page_size >= _LEAST_TOKENS else None

    def _begin(self, request: Request) -> None:
        cache, scheduler = self._cache, self._loop.scheduler
        running = scheduler.load().running
        if not running or scheduler.past_gates - running > _SHORT_QUEUE:
            return
        if (hit := self._worthwhile(request)) is None:
            return
        # Admission knows nothing of the lane, which therefore leaves the rows room to grow.
        pages = self._whole_pages(request)
        if 2 * (pages - hit.length + max(hit.idle)) > cache.available:
            return
        start, end = hit.length * cache.tree.page_size, pages * cache.tree.page_size
        cache.acquire(cache.spare_row, hit, request.salt, request.priority)
        cache.extend_prompt(cache.spare_row, start, end, len(request.tokens))
        # Gates are asked between plans, so none of these writes are the scheduler's.
        self._job = _Job(request, start, end, cache.take_writes())
        self.found.setdefault(request.key, start)

    def _advance(self, job: _Job) -> bool:
        while job.flight and job.flight[0].query():
            job.flight.popleft()
        while job.planned < job.end and len(job.flight) < CHUNKS_IN_FLIGHT:
            chunk = range(job.planned, job.end)[: self.runner.chunk_tokens]
            job.flight.append(self.runner.launch(job.request, chunk, job.pages))
            job.planned, job.pages = chunk.stop, ()
        if job.flight:
            return False
        if not self._cache.is_orphan(self._cache.spare_row):
            self._cache.publish(self._cache.spare_row, job.request.tokens[: job.end])
        self.stop()
        return True


@dataclass(frozen=True)
class _Confined:
    """The runner has the whole device, except while the lane works."""

    ranks: Ranks
    lane: Lane

    def launch(self, plan: Plan) -> Step:
        if not self.lane.busy:
            return self.ranks.launch(plan)
        with self.lane.shares.decoding():
            return self.ranks.launch(plan)


class LaneChannel:
    """What the lane computed for a request does not count among its cached tokens."""

    def __init__(self, lane: Lane, channel: Channel) -> None:
        self.receive = channel.receive
        self._send, self._found = channel.send, lane.found

    def send(self, event: Event) -> None:
        if isinstance(event, Outputs):
            for index, start in enumerate(event.starts):
                found = self._found.get(start.key, start.cached_tokens)
                event.starts[index] = replace(start, cached_tokens=min(found, start.cached_tokens))
            for finish in event.finishes:
                self._found.pop(finish.key, None)
        self._send(event)


def make_lane(parts: RankParts, cache: PrefixCache) -> Lane:
    args, model = parts.args, parts.spans.model
    shares = divide_device(parts.ops, args.pdmux_prefill_sms)
    recorded = not args.disable_prefill_cuda_graph
    runner = PromptRunner(model, parts.capacity, parts.state, shares, recorded)
    runner.record_all()
    return Lane(cache, runner, shares)


def divide_device(ops: Ops, prompt_multiprocessors: int | None) -> Shares:
    if not is_nvidia(ops.device) or ops.name != "triton":
        raise LaunchError("--enable-pdmux needs an NVIDIA GPU and the Triton kernels")
    try:
        from headrace.kernels.gpu import GpuOps
        from headrace.kernels.gpu.green import GreenShares

        assert isinstance(ops, GpuOps)
        shares = GreenShares(ops, prompt_multiprocessors)
    except (ImportError, RuntimeError) as error:
        raise LaunchError(
            f"--enable-pdmux cannot divide this GPU's multiprocessors: {error}. "
            "It needs the green contexts of CUDA 12.5; see also --pdmux-prefill-sms"
        ) from None
    log.info("Multiplexing: %d multiprocessors for prompts and %d for decoding", *shares.sizes)
    return shares
