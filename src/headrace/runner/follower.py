"""A step on a rank that does not sample: it computes its share, and is told what was drawn."""

from collections.abc import Sequence

from headrace.core.plan import Plan
from headrace.runner.buffers import StepBuffers
from headrace.runner.handover import Handover, take_over
from headrace.runner.passes import Passes
from headrace.runner.state import DeviceState


class Follower:
    """On the last stage it makes the same transfers as the `Runner` beside it, in their order."""

    def __init__(self, passes: Passes, state: DeviceState, buffers: StepBuffers) -> None:
        self._ops = buffers.ops
        self._passes = passes
        self._state = state
        self._inputs = buffers.inputs
        self._has_head = passes.mesh.is_last_stage

    def record_all(self) -> None:
        self._passes.record_all()
        if self._has_head:
            self._passes.project.record_all()

    def catch_up(self, handovers: Sequence[Handover]) -> None:
        if not self._has_head:
            for handover in handovers:
                take_over(self._ops, self._state, handover)

    def follow(self, plan: Plan, handovers: Sequence[Handover] = ()) -> None:
        # Before the plan's page writes, which may give these rows to other requests.
        self.catch_up(handovers)
        self._state.update(plan)
        shape = self._inputs.upload(plan)
        self._passes.forward(plan, shape)
        if not self._has_head:
            return
        for _ in self._passes.project_prompts(plan, shape):
            pass
        if shape.nodes:
            self._passes.project(shape.padded_nodes)
            self._passes.keep_paths(shape)
