"""Attention groups as one device. They meet in their experts, so all take every step."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from msgspec import structs

from headrace.core.plan import Plan, Result
from headrace.core.seams import Step
from headrace.engine.rank import RankParts
from headrace.engine.ranks.messages import Collect, Launch
from headrace.engine.ranks.team import Team
from headrace.kernels.staging import mark
from headrace.runner import Follower
from headrace.scheduler.groups import Plans

_NONE = np.empty(0, np.int32)
_NO_ROWS = Plan(rows=_NONE, counts=_NONE, starts=_NONE, samples=_NONE > 0, decoding=0)


@dataclass(frozen=True)
class _IdleStep:
    arrived: Callable[[], None]

    def wait(self) -> Result:
        self.arrived()
        return Result(counts=_NONE, tokens=_NONE[:, None])


def launch_own(parts: RankParts, plan: Plan) -> Step:
    """On a rank that samples. Without rows it still lends its experts to the other groups."""
    assert parts.idler is not None and not isinstance(parts.runner, Follower)
    if len(plan.rows):
        return parts.runner.launch(plan)
    parts.idler.follow(plan)
    return _IdleStep(mark(parts.ops.device))


class Lockstep:
    def __init__(self, team: Team, parts: RankParts) -> None:
        self._team, self._parts = team, parts
        # By group and row: whether the request brings spans, which are neither recorded nor cut.
        self._brings = np.zeros((team.mesh.dp_size, parts.capacity.rows), np.bool_)

    def launch(self, plans: Plans) -> "_Steps":
        team, agreed = self._team, self._agreed([plan or _NO_ROWS for plan in plans])
        for rank in range(1, team.mesh.size):
            team.tell(rank, Launch(agreed[rank // team.mesh.tp_size]))
        with team.blaming():
            return _Steps(team, launch_own(self._parts, agreed[0]))

    def _agreed(self, plans: list[Plan]) -> list[Plan]:
        """NCCL wants a transfer to be in a graph on every rank, or on none."""
        replayable = True
        for plan, brings in zip(plans, self._brings, strict=True):
            for arrival in plan.arrivals:
                request = arrival.request
                brings[arrival.row] = bool(request.spans or request.media or request.bidirectional)
            replayable &= not brings[plan.rows[plan.decoding :]].any()
        tokens = max(int(plan.counts.sum()) for plan in plans)
        return [structs.replace(plan, least_tokens=tokens, replayable=replayable) for plan in plans]


@dataclass(frozen=True)
class _Steps:
    """The others wait for their device only when asked, so they too keep steps in flight."""

    team: Team
    own: Step

    def wait(self) -> list[Result]:
        team, mesh = self.team, self.team.mesh
        others = range(mesh.tp_size, mesh.size, mesh.tp_size)
        for rank in others:
            team.tell(rank, Collect())
        results = [self.own.wait(), *(team.next_step(rank).result for rank in others)]
        team.check()  # after an aborted transfer, the tokens mean nothing
        return results
