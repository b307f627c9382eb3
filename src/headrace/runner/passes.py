"""The parts of a step that touch the model's weights or KV, which every rank of a stage runs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from headrace.core.plan import Plan
from headrace.core.shape import StepShape
from headrace.decoding.scores import States
from headrace.kernels.replay import Buckets, Replays
from headrace.layers.dispatch import Lane, interleave
from headrace.models import Decoder
from headrace.runner.adapters import Adapters
from headrace.runner.buffers import StepBuffers
from headrace.runner.halves import Halves
from headrace.runner.spans import Spans
from headrace.runner.state import DeviceState


def _is_solo(plan: Plan) -> bool:
    return not plan.prefixes and bool((plan.counts == 1).all())


class Passes:
    """`taps` and `branching` are the drafter's, on whichever rank that lives.

    On the last stage only the first rank knows the rows' exact state. So it broadcasts each
    step's tokens, and the accepted paths where KV must move.
    """

    def __init__(
        self,
        model: Decoder,
        state: DeviceState,
        buffers: StepBuffers,
        spans: Spans,
        taps: tuple[Sequence[int], Tensor] | None = None,
        branching: bool = False,
        adapters: Adapters | None = None,
        halves: Halves | None = None,
    ) -> None:
        self.mesh = model.mesh
        self.sampled_states: States = partial(model.final_states, buffers.sampled_hidden)
        self._ops = model.ops
        self._model = model
        self._state = state
        self._buffers = buffers
        self._inputs = buffers.inputs
        self._spans = spans
        self._taps = taps
        self._adapters = adapters
        self._halves = halves
        self._compacts = branching and self.mesh.is_last_stage
        self._body = Replays(self._ops, buffers.token_buckets, self._run_layers)
        # For a step that overlaps a load. Waits in the usual recordings would slow every step.
        self._guarded_body = Replays(
            self._ops, buffers.token_buckets, partial(self._run_layers, guarded=True)
        )
        # For plain decoding, whose attention needs one launch fewer.
        solo_buckets = Buckets(n for n in buffers.token_buckets.sizes if n in self._ops.solo_sizes)
        self._solo_body = Replays(self._ops, solo_buckets, partial(self._run_layers, solo=True))
        self.project = Replays(self._ops, buffers.node_buckets, self._project)
        self._compaction = Replays(self._ops, buffers.node_buckets, self._keep_paths)

    def record_all(self) -> None:
        self._body.record_all()
        self._solo_body.record_all()
        if self._state.incoming.possible and self._model.blocks:
            self._guarded_body.record_all()
        if self._compacts:
            self._compaction.record_all()

    def forward(self, plan: Plan, shape: StepShape) -> None:
        """Leave this stage's output in `hidden`, and pass it on if there is a next stage."""
        mesh, layers, padded_tokens = self.mesh, self._model.own_layers, shape.padded_tokens
        if self._adapters is not None:
            self._adapters.prepare(plan, padded_tokens)
        if not mesh.is_first_stage:
            for tensor in self._crossing(layers.start):
                mesh.receive(self._ops, tensor[:padded_tokens])
        incoming, given = self._state.incoming, self._spans.given(plan, shape, self._state.arrivals)
        if given or not plan.replayable:
            incoming.finish()
            self._run_layers(padded_tokens, given, replayable=False)
        elif incoming.waits and self._model.blocks:  # Transformers' code takes all pools at once
            self._guarded_body(padded_tokens)
            incoming.finish()
        else:
            incoming.finish()
            if self._halves is not None:
                self._halves.upload(plan, padded_tokens)
            solo = padded_tokens in self._ops.solo_sizes and _is_solo(plan)
            (self._solo_body if solo else self._body)(padded_tokens)
        if not mesh.is_last_stage:
            for tensor in self._crossing(layers.stop):
                mesh.send(self._ops, tensor[:padded_tokens])

    def project_prompts(
        self, plan: Plan, shape: StepShape
    ) -> Iterator[tuple[int, int, Tensor, States]]:
        """The logits of scored prompts, with their index in the plan, first position and states.

        They come in slices through the logits buffer, so that a long prompt needs no more.
        """
        buffers, most = self._buffers, len(self._buffers.logits)
        for index in range(plan.decoding, len(plan.rows)):
            arrival = self._state.arrivals[plan.rows[index]]
            if arrival.score_from is None:
                continue
            start = int(plan.starts[index])
            end = min(start + int(plan.counts[index]), len(arrival.request.tokens) - 1)
            for low in range(max(start, arrival.score_from - 1), end, most):
                count = min(most, end - low)
                first = int(shape.firsts[index]) + low - start
                self._ops.copy_rows(buffers.hidden[first:][:count], buffers.sampled_hidden[:count])
                # Only for the recorded sizes are the kernels sure to be compiled.
                self._head(buffers.node_buckets.fit(count))
                yield index, low, buffers.logits[:count], self.sampled_states

    def keep_paths(self, shape: StepShape) -> None:
        # A path through the first two nodes is in place already.
        if self._compacts and shape.widths.max() > 2:
            self._compaction(shape.padded_nodes)

    def keep_states(self, shape: StepShape) -> None:
        """Give each row the recurrent state of its last accepted draft."""
        if not self._state.recurrent or shape.nodes == len(shape.sampled):
            return
        buffers, batch = self._buffers, self._inputs.batch(shape.padded_tokens)
        trees, accepted = buffers.trees(shape.padded_nodes), buffers.accepted(shape.padded_nodes)
        for group in self._state.recurrent:
            pools, paging = self._state.pools[group], batch.groups[group].paging
            self._ops.keep_states(pools, paging, batch.tokens, trees, accepted)

    def _project(self, padded_nodes: int) -> None:
        """Leave the nodes' logits in their buffer."""
        buffers, own = self._buffers, slice(padded_nodes)
        indexes = self._inputs.sampled(padded_nodes).indexes
        self._ops.copy_rows(self._inputs.tokens.positions, buffers.positions[own], indexes)
        self._ops.copy_rows(buffers.hidden, buffers.sampled_hidden[own], indexes)
        self._head(padded_nodes)

    def _head(self, count: int) -> None:
        hidden = self._buffers.sampled_hidden[:count]
        self._model.finish(hidden)
        self._model.logits(hidden, self._buffers.logits[:count])

    def _crossing(self, layer: int) -> list[Tensor]:
        """What goes from one stage to the next, which begins at that layer."""
        if self._taps is None or min(self._taps[0]) >= layer:
            return [self._buffers.hidden]
        return [self._buffers.hidden, self._taps[1]]

    def _run_layers(
        self,
        padded_tokens: int,
        given: tuple[Tensor, Tensor] | None = None,
        replayable: bool = True,
        guarded: bool = False,
        solo: bool = False,
    ) -> None:
        mesh, kept = self.mesh, self._buffers.hidden[:padded_tokens]
        batch = self._inputs.gather(padded_tokens, solo)
        if mesh.is_last_stage:
            mesh.broadcast(self._ops, *vars(batch.tokens).values())
        batch = self._spans.positioned(batch, given is not None)
        if guarded:
            batch = self._state.incoming.guarding(self._ops, batch)
        taps = self._taps and (self._taps[0], self._taps[1][:padded_tokens])
        recorded = replayable and padded_tokens in self._body.buckets.sizes
        if replayable and self._halves and (halves := self._halves.of(batch, recorded)):
            passes = [
                self._model.phases(half, None, taps and (taps[0], taps[1][own]))
                for own, half in halves
            ]
            for (own, _), hidden in zip(halves, interleave(passes), strict=True):
                self._ops.copy_rows(hidden, kept[own])
            return
        if mesh.scatters_experts:
            batch = replace(batch, lane=Lane(self._ops, mesh, batch.tokens.rows, 0, recorded))
        hidden = self._model.forward(batch, None if mesh.is_first_stage else kept, taps, given)
        if hidden is not kept:
            self._ops.copy_rows(hidden, kept)

    def _keep_paths(self, padded_nodes: int) -> None:
        trees, accepted = self._buffers.trees(padded_nodes), self._buffers.accepted(padded_nodes)
        self.mesh.broadcast(self._ops, accepted.counts, accepted.nodes)
        self._state.keep_paths(self._inputs.tokens, trees, accepted)
