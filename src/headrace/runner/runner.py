"""One step on one device: forward, sample, accept, draft. Nothing here waits for the device."""

from dataclasses import replace
from typing import TypeVar

from headrace.core.plan import Plan, Result
from headrace.core.shape import StepShape
from headrace.decoding import Nodes, Pending, PendingScores, Sampler, score_prompt
from headrace.decoding.drafting import Drafter, Widths
from headrace.decoding.transfer import upload
from headrace.kernels.operands import Accepted, Trees
from headrace.kernels.replay import Replays
from headrace.kernels.staging import mark
from headrace.runner.buffers import StepBuffers
from headrace.runner.handover import Handover, make_handover
from headrace.runner.passes import Passes
from headrace.runner.state import DeviceState
from headrace.runner.step import StepInFlight

Columns = TypeVar("Columns", Trees, Accepted)


def _first(columns: Columns, count: int) -> Columns:
    return replace(columns, **{name: column[:count] for name, column in vars(columns).items()})


class Runner:
    """A step is three recordings: the model's body by token count; its head and the draw by nodes.

    Rules and scores run between them, for the rows that need any. A drafter adds recordings of
    its own.
    """

    def __init__(
        self,
        passes: Passes,
        state: DeviceState,
        buffers: StepBuffers,
        sampler: Sampler,
        drafter: Drafter | None = None,
    ) -> None:
        self._ops = ops = buffers.ops
        self._passes = passes
        self._state = state
        self._buffers = buffers
        self._inputs = buffers.inputs
        self._sampler = sampler
        self._drafter = drafter
        self._draw = Replays(ops, buffers.node_buckets, self._draw_and_accept)

    def record_all(self) -> None:
        """Make every recording now, rather than when its size first comes up."""
        self._passes.record_all()
        self._passes.project.record_all()
        self._draw.record_all()
        if self._drafter is not None:
            self._drafter.record_all()

    def launch(self, plan: Plan) -> StepInFlight:
        self._state.update(plan)
        if plan.arrivals:
            self._sampler.admit(plan.arrivals)
        shape = self._inputs.upload(plan)
        if self._drafter is not None:
            self._drafter.prepare(plan, shape)
        plain = self._sampler.is_plain(plan.rows)
        if not plain:
            self._sampler.prepare(plan.rows[: plan.decoding])
        self._passes.forward(plan, shape)
        prompt_scores = self._score_prompts(plan, shape)
        decoding = None
        if shape.nodes:
            self._passes.project(shape.padded_nodes)
            if plain:
                self._draw(shape.padded_nodes)
            else:
                decoding = self._draw_with_rules(plan, shape)
        self._passes.keep_states(shape)
        drafted = None if self._drafter is None else self._draft(self._drafter, plan, shape)
        counts, tokens = self._buffers.download_gains(shape)
        return StepInFlight(
            rows=len(plan.rows),
            sampled=shape.sampled,
            counts=counts,
            tokens=tokens,
            decoding=decoding,
            drafted=drafted,
            prompt_scores=prompt_scores,
            arrived=mark(self._ops.device),
        )

    def hand_over(self, plan: Plan, result: Result) -> Handover | None:
        """For earlier stages, when a step is done and before the next is launched."""
        if not len(rows := plan.rows[plan.samples]):
            return None
        # Rules may rewrite a tree. They will do the same again when these rows are next planned.
        if not self._sampler.is_plain(rows):
            self._sampler.prepare(rows)
        paths = self._buffers.accepted(len(rows)).nodes
        return make_handover(self._state.rows, paths, plan, result)

    def _draw_and_accept(self, padded_nodes: int) -> None:
        buffers, own = self._buffers, slice(padded_nodes)
        sampled, samples = self._inputs.sampled(padded_nodes), buffers.samples[own]
        self._sampler.draw(buffers.logits[own], sampled.rows, buffers.positions[own], samples)
        accepted = buffers.accepted(padded_nodes)
        self._ops.accept(self._state.rows, self._inputs.tokens, sampled.trees, samples, accepted)

    def _draw_with_rules(self, plan: Plan, shape: StepShape) -> Pending:
        buffers, sampled = self._buffers, self._inputs.sampled(shape.padded_nodes)
        count, trees = shape.nodes, len(shape.sampled)
        indexes = sampled.indexes[:count]
        nodes = Nodes(
            rows=sampled.rows[:count],
            positions=buffers.positions[:count],
            ids=self._inputs.tokens.ids.index_select(0, indexes),
            ancestors=self._inputs.tokens.ancestors.index_select(0, indexes),
            trees=_first(sampled.trees, trees),
            tree_rows=plan.rows[shape.sampled],
            tree_widths=shape.widths,
            states=self._passes.sampled_states,
        )
        logits = buffers.logits[:count]
        self._sampler.adjust(logits, nodes)
        self._draw(shape.padded_nodes)
        accepted = _first(buffers.accepted(shape.padded_nodes), trees)
        return self._sampler.observe(logits, nodes, buffers.samples[:count], accepted)

    def _draft(self, drafter: Drafter, plan: Plan, shape: StepShape) -> Widths | None:
        drafter.follow(plan, shape)
        if not shape.nodes:
            return None
        self._passes.keep_paths(shape)
        return drafter.propose(plan, shape)

    def _score_prompts(self, plan: Plan, shape: StepShape) -> dict[int, list[PendingScores]]:
        scores: dict[int, list[PendingScores]] = {}
        for index, first, logits, states in self._passes.project_prompts(plan, shape):
            request = self._state.arrivals[plan.rows[index]].request
            assert request.scoring is not None
            targets = upload(request.tokens[first + 1 :][: len(logits)].copy(), logits.device)
            part = score_prompt(self._ops, logits, targets, request.scoring, states)
            scores.setdefault(index, []).append(part)
        return scores
