"""Data-parallel attention: a scheduler for each group of ranks, and the loop sees only one.

A plan is then a tuple with each group's plan, or None where it has nothing to do.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from msgspec import structs

from headrace.core.messages import Load, Outputs
from headrace.core.plan import Plan, Result
from headrace.core.request import Request
from headrace.scheduler.scheduler import Scheduler

Plans: TypeAlias = tuple[Plan | None, ...]

# A step waits for the busiest group, so a cached prefix is worth only this much imbalance.
_SLACK_REQUESTS, _SLACK_SHARE = 2, 0.25


class Schedulers:
    """Has the methods of a `Scheduler`. A request stays in the group that it is given to."""

    def __init__(self, members: Sequence[Scheduler], method: str) -> None:
        self.members = members
        self.pool_tokens = members[0].pool_tokens
        self._method = method
        self._last = -1

    @property
    def idle(self) -> bool:
        return all(member.idle for member in self.members)

    @property
    def past_gates(self) -> int:
        return sum(member.past_gates for member in self.members)

    def add(self, request: Request) -> None:
        if request.media:  # the encoder lives on the first rank
            self.members[0].add(request)
        else:
            self._last = self._choose(request)
            self.members[self._last].add(request)

    def _choose(self, request: Request) -> int:
        """Among equals, the group whose turn comes next."""
        count = len(self.members)
        groups = [(self._last + 1 + ahead) % count for ahead in range(count)]
        loads = [member.load() for member in self.members]
        requests = [load.running + load.waiting for load in loads]
        match self._method:
            case "round_robin":
                return groups[0]
            case "total_requests":
                return min(groups, key=requests.__getitem__)
            case "total_tokens":  # those that wait hold none yet
                return min(groups, key=lambda n: (loads[n].waiting, loads[n].used_tokens))
        most = min(requests) * (1 + _SLACK_SHARE) + _SLACK_REQUESTS
        return min(
            (group for group in groups if requests[group] <= most),
            key=lambda group: (-self.members[group].cached_pages(request), requests[group]),
        )

    def abort(self, key: int) -> None:
        for member in self.members:
            member.abort(key)

    def end_all(self, failure: str | None = None) -> None:
        for member in self.members:
            member.end_all(failure)

    def retract(self) -> None:
        for member in self.members:
            member.retract()

    def resalt(self, salt: bytes) -> None:
        for member in self.members:
            member.resalt(salt)

    def plan(self) -> Plans | None:
        plans = tuple(member.plan() for member in self.members)
        return plans if any(plans) else None

    def commit(self, plans: Plans, results: Sequence[Result]) -> None:
        for member, plan, result in zip(self.members, plans, results, strict=True):
            if plan is not None:
                member.commit(plan, result)

    def take_outputs(self) -> Outputs | None:
        parts = [part for member in self.members if (part := member.take_outputs()) is not None]
        if not parts:
            return None
        return Outputs(
            starts=[start for part in parts for start in part.starts],
            prompt_scores={k: scores for part in parts for k, scores in part.prompt_scores.items()},
            keys=np.concatenate([part.keys for part in parts]),
            counts=np.concatenate([part.counts for part in parts]),
            tokens=np.concatenate([part.tokens for part in parts]),
            scores={key: scores for part in parts for key, scores in part.scores.items()},
            finishes=[finish for part in parts for finish in part.finishes],
            load=self.load(),
        )

    def load(self) -> Load:
        loads = [structs.asdict(member.load()) for member in self.members]
        return Load(**{name: sum(load[name] for load in loads) for name in loads[0]})

    def flush_cache(self, despite_waiting: bool = False) -> bool:
        """False if any group has work, though the others are then flushed."""
        flushed = [member.flush_cache(despite_waiting) for member in self.members]
        return all(flushed)

    def audit(self) -> None:
        for member in self.members:
            member.audit()
