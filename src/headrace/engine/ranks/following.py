"""The life of every rank but the first: it does as the orders say, and decides nothing."""

import gc
import logging
import select
from collections import deque
from contextlib import suppress

import torch

from headrace.core.errors import RequestError
from headrace.core.options import ServerArgs, node_ranks
from headrace.core.request import Request
from headrace.core.seams import Gate, Step
from headrace.core.wire import Codec
from headrace.engine.features.balancing import Balancer
from headrace.engine.live.keeper import Keeper
from headrace.engine.pipe import Pipe
from headrace.engine.rank import Rank, RankParts, open_model
from headrace.engine.ranks.lockstep import launch_own
from headrace.engine.ranks.messages import (
    Acquire,
    Answer,
    Collect,
    Done,
    DropAdapter,
    Launch,
    Move,
    Offer,
    Opened,
    Order,
    Pace,
    Probe,
    Rebalance,
    Refusal,
    Release,
    Stepped,
    StockAdapter,
    Tend,
)
from headrace.engine.ranks.pace import probe
from headrace.engine.ranks.participant import Participant
from headrace.engine.tiers.host_memory import map_host_memory
from headrace.runner import Follower
from headrace.runner.copier import Copier

log = logging.getLogger(__name__)

_GATE_POLL_MS = 1


class Member(Participant):
    """This rank's line to rank 0."""

    def __init__(self, args: ServerArgs, rank: int, pipe: Pipe) -> None:
        super().__init__(args, rank)
        self._pipe = pipe
        self._unread: deque[bytes] = deque()
        self._orders: Codec[Order] = Codec(Order)
        self._answers: Codec[Answer] = Codec(Answer)
        self._readable = select.poll()
        self._readable.register(pipe, select.POLLIN)

    def next_order(self, timeout_ms: int | None = None) -> Order | None:
        while not self._unread:
            if self._pipe.ended:
                return Done()
            if not self._readable.poll(timeout_ms):
                return None
            self._unread += self._pipe.receive()
        return self._orders.decode(self._unread.popleft())

    def answer(self, answer: Answer) -> None:
        self._pipe.send(self._answers.encode(answer))

    def _exchange(self, part: bytes) -> list[bytes]:
        self.answer(Offer([part]))
        if not isinstance(offer := self.next_order(), Offer):
            raise SystemExit  # rank 0 has given up
        return offer.parts


class _Gatekeeper:
    """Asks a gate on the scheduler's behalf."""

    def __init__(self, member: Member, gate: Gate) -> None:
        self._member, self._gate = member, gate
        self._requests: dict[int, Request] = {}
        self.waiting: set[int] = set()

    def obey(self, order: Acquire | Release) -> None:
        if isinstance(order, Acquire):
            self._requests[order.request.key] = order.request
            self.waiting.add(order.request.key)
        else:
            self.waiting.discard(order.key)
            self._gate.release(self._requests.pop(order.key))

    def ask(self) -> None:
        for key in sorted(self.waiting):
            refusal = None
            try:
                if not self._gate.acquire(self._requests[key]):
                    continue
            except RequestError as error:
                refusal = Refusal(str(error), error.field, error.status)
            except Exception:
                log.exception("a gate failed on request %d", key)
                refusal = Refusal("could not prepare the request", None, 500)
            self.waiting.remove(key)
            self._member.answer(Opened(key, refusal))


def follow(member: Member, depth: int) -> None:
    """Go through the same start as rank 0, then carry out its plans until it is done."""
    torch.set_num_threads(max(torch.get_num_threads() // node_ranks(member.args), 1))
    rank = Rank(member, open_model(member.args), depth)
    parts = rank.assemble(rank.agree_on_capacity(lambda trial: _obey(member, trial)))
    try:
        host = map_host_memory(member, parts.capacity, parts.state)
        rank.record(parts)
        gc.collect()
        gc.freeze()
        _obey(member, parts, host.copier if host else None, rank.keeper, rank.balancer)
    finally:
        parts.close()
    member.mesh.close()


def _obey(
    member: Member,
    parts: RankParts,
    copier: Copier | None = None,
    keeper: Keeper | None = None,
    balancer: Balancer | None = None,
) -> None:
    runner = parts.runner
    flight: deque[Step] = deque()
    gate = None if parts.grammars is None else _Gatekeeper(member, parts.grammars)
    while True:
        match order := member.next_order(_GATE_POLL_MS if gate and gate.waiting else None):
            case Done():
                return
            case Launch(plan=plan) if isinstance(runner, Follower):
                runner.follow(plan, order.handovers)
            case Launch(plan=plan) if member.mesh.dp_size > 1:
                flight.append(launch_own(parts, plan))
            case Launch(plan=plan) if not isinstance(runner, Follower):
                result = runner.launch(plan).wait()
                member.answer(Stepped(result, runner.hand_over(plan, result)))
            case Collect():
                member.answer(Stepped(flight.popleft().wait(), None))
            case Rebalance() if balancer:
                balancer.rebalance()
            case Move() if copier:
                if isinstance(runner, Follower):
                    runner.catch_up(order.handovers)
                copier.obey(order.copy)
            case Probe():
                member.answer(Pace(probe(member.device)))
            case Acquire() | Release() if gate:
                gate.obey(order)
            case Tend() if keeper:
                with suppress(RequestError):  # rank 0 reports it
                    keeper.obey(order.order)
            case StockAdapter() if parts.shelf:
                with suppress(RequestError):  # rank 0 reports it
                    parts.shelf.stock(order.source, order.folder, order.wanted)
            case DropAdapter() if parts.shelf:
                parts.shelf.drop(order.identity)
        if gate:
            gate.ask()
