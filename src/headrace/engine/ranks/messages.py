"""What rank 0 and the other ranks say to each other. Tensors travel on the mesh instead."""

from typing import TypeAlias

from msgspec import Struct

from headrace.core.adapters import AdapterSource
from headrace.core.copies import CopyOrder
from headrace.core.plan import Plan, Result
from headrace.core.request import Request
from headrace.core.updates import WeightOrder
from headrace.runner.handover import Handover


class Offer(Struct, frozen=True, tag=True):
    """One rank's encoded part of something that all must know, and in reply every rank's."""

    parts: list[bytes]


class Launch(Struct, frozen=True, tag=True):
    plan: Plan
    handovers: list[Handover] = []  # of the steps committed since the last launch


class Collect(Struct, frozen=True, tag=True):
    """For an attention group's sampling rank: wait for the oldest step. `Stepped` answers."""


class Rebalance(Struct, frozen=True, tag=True):
    """For every rank's `Balancer`."""


class Move(Struct, frozen=True, tag=True):
    """A copy must find pages as the steps that are committed left them."""

    copy: CopyOrder
    handovers: list[Handover] = []


class Acquire(Struct, frozen=True, tag=True):
    """Ask the sampling rank's gate about a request until it opens. `Opened` answers."""

    request: Request


class Release(Struct, frozen=True, tag=True):
    key: int


class Tend(Struct, frozen=True, tag=True):
    """For every rank's `Keeper`."""

    order: WeightOrder


class StockAdapter(Struct, frozen=True, tag=True):
    """The arguments of `AdapterShelf.stock`."""

    source: AdapterSource
    folder: str
    wanted: str | None


class DropAdapter(Struct, frozen=True, tag=True):
    identity: str


class Probe(Struct, frozen=True, tag=True):
    """Time some work alone. `Pace` answers."""


class Done(Struct, frozen=True, tag=True):
    """There will be no more plans for this runner."""


Order: TypeAlias = (
    Offer | Launch | Collect | Rebalance | Move | Acquire | Release | StockAdapter | DropAdapter
    | Tend | Probe | Done
)  # fmt: skip


class Stepped(Struct, frozen=True, tag=True):
    """The oldest step in flight has left the last stage."""

    result: Result
    handover: Handover | None


class Refusal(Struct, frozen=True):
    message: str
    field: str | None
    status: int


class Opened(Struct, frozen=True, tag=True):
    key: int
    refusal: Refusal | None = None


class Pace(Struct, frozen=True, tag=True):
    seconds: float


class Broke(Struct, frozen=True, tag=True):
    """A rank's last words."""

    message: str
    at_launch: bool  # a `LaunchError`, whose message is meant for the user


Answer: TypeAlias = Offer | Stepped | Opened | Pace | Broke
