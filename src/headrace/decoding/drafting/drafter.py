"""The seam through which a drafter joins a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from torch import Tensor

from headrace.core.arrays import Ints
from headrace.core.capacity import Capacity
from headrace.core.plan import Plan
from headrace.core.shape import StepShape
from headrace.kernels.operands import Accepted, RowState, Trees
from headrace.kernels.reference import Ops
from headrace.kernels.replay import Buckets
from headrace.layers.batch import Batch

# From the tokens that each tree gained to the nodes that its row would like from now on.
# Called once the step is done, in the order of launch.
Widths: TypeAlias = Callable[[Ints], Ints]


class Stage(Protocol):
    """The runner's tensors. Their addresses depend only on the padded sizes."""

    ops: Ops
    capacity: Capacity
    rows: RowState
    token_buckets: Buckets
    node_buckets: Buckets
    hidden: Tensor  # by token: the model's last state, before its final norm
    samples: Tensor  # by node, with room for every token; a drafter may overwrite it

    def batch(self, padded_tokens: int) -> Batch:
        """The step's tokens, with the model's KV groups and then the drafter's."""

    def trees(self, padded_nodes: int) -> Trees: ...

    def accepted(self, padded_nodes: int) -> Accepted: ...


class Drafter(ABC):
    """Its methods are called in their order here, and none waits for the device.

    A draft never changes the output, so a drafter's mistakes cost only time.
    """

    # The layers whose inputs the model should save, and where.
    taps: tuple[Sequence[int], Tensor] | None = None

    @abstractmethod
    def record_all(self) -> None: ...

    @abstractmethod
    def prepare(self, plan: Plan, shape: StepShape) -> None:
        """Before the forward pass: take in the arrivals, and upload what the rest will need."""

    def follow(self, plan: Plan, shape: StepShape) -> None:  # noqa: B027 (optional)
        """After sampling: write the drafter's KV of the step's tokens, in the model's slots."""

    @abstractmethod
    def propose(self, plan: Plan, shape: StepShape) -> Widths:
        """After accepted paths are compacted: write the next tree of each row that sampled."""
