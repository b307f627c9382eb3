"""The team as the loop and the scheduler see it: one device, and one gate."""

from dataclasses import dataclass

from headrace.core.copies import CopyOrder
from headrace.core.errors import RequestError
from headrace.core.messages import Command, Event
from headrace.core.plan import Plan, Result
from headrace.core.request import Request
from headrace.core.seams import Ranks, Step
from headrace.engine.loop import Channel
from headrace.engine.ranks.messages import Acquire, Launch, Move, Release
from headrace.engine.ranks.team import Team
from headrace.runner import Follower, Pooler, Runner
from headrace.runner.copier import Copier
from headrace.runner.handover import Handover

# How soon an idle engine notices that a rank has died.
_IDLE_CHECK_S = 1.0


@dataclass(frozen=True)
class OneStage:
    """Tensor parallelism alone. This rank samples, so no other has anything to answer."""

    team: Team
    runner: Runner | Pooler

    def launch(self, plan: Plan) -> Step:
        self.team.tell_all(Launch(plan))
        with self.team.blaming():
            return _CheckedStep(self.team, self.runner.launch(plan))


@dataclass(frozen=True)
class _CheckedStep:
    team: Team
    step: Step

    def wait(self) -> Result:
        result = self.step.wait()
        self.team.check()  # after an aborted transfer, the tokens mean nothing
        return result


class Pipeline:
    """This rank runs the first stage. What the last one drew goes out again with the next plan.

    Steps end in order, so it also stands for each of its own steps.
    """

    def __init__(self, team: Team, runner: Follower) -> None:
        self._team = team
        self._runner = runner
        self._handovers: list[Handover] = []

    def launch(self, plan: Plan) -> Step:
        handovers, self._handovers = self._handovers, []
        self._team.tell_all(Launch(plan, handovers))
        with self._team.blaming():
            self._runner.follow(plan, handovers)
        return self

    def catch_up(self) -> list[Handover]:
        """Apply now what would go out with the next plan, and return it for the other ranks."""
        handovers, self._handovers = self._handovers, []
        self._runner.catch_up(handovers)
        return handovers

    def wait(self) -> Result:
        stepped = self._team.next_step(self._team.mesh.sampling_rank)
        self._team.check()
        if stepped.handover is not None:
            self._handovers.append(stepped.handover)
        return stepped.result


def order_copy(team: Team, ranks: Ranks, copier: Copier, copy: CopyOrder) -> None:
    if team.mesh.size > 1:
        team.tell_all(Move(copy, ranks.catch_up() if isinstance(ranks, Pipeline) else []))
    copier.obey(copy)


@dataclass(frozen=True)
class RemoteGrammars:
    """The gate of the grammars, when they live on another rank."""

    team: Team
    rank: int

    def acquire(self, request: Request) -> bool:
        team = self.team
        if request.grammar is None:
            return True
        if request.key not in team.opened:
            team.opened[request.key] = None
            team.tell(self.rank, Acquire(request))
        team.listen()
        if (opened := team.opened[request.key]) is None:
            return False
        if (refusal := opened.refusal) is not None:
            raise RequestError(refusal.message, field=refusal.field, status=refusal.status)
        return True

    def release(self, request: Request) -> None:
        if request.key in self.team.opened:
            del self.team.opened[request.key]
            self.team.tell(self.rank, Release(request.key))


@dataclass(frozen=True)
class WatchfulChannel:
    """Keeps the loop from sleeping through the death of a rank."""

    team: Team
    channel: Channel

    def receive(self, timeout_s: float | None) -> list[Command]:
        commands = self.channel.receive(_IDLE_CHECK_S if timeout_s is None else timeout_s)
        self.team.check()
        if timeout_s == 0:  # steps are running
            self.team.compare_paces()
        return commands

    def send(self, event: Event) -> None:
        self.channel.send(event)
