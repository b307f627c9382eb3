"""A mixture of experts in place of a block's MLP.

An MLP is a sum over its channels, so the shared one is cut into pieces of an expert's size that
every token takes, and costs no launch of its own. A tensor-parallel rank holds some channels of
every expert, or with expert parallelism of its group's experts. It runs the routes that lead to it,
and one all-reduce combines all. Only tokens of other attention groups must first be dispatched.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from headrace.kernels.coding import Coded, CodedMatrix, Coding
from headrace.kernels.operands import (
    Activation,
    ExpertWeights,
    Matrix,
    Norm,
    Router,
    Routes,
    Routing,
)
from headrace.layers.beside import beside
from headrace.layers.dispatch import Lane, Phases, interleave
from headrace.layers.sharding import Share, share_experts
from headrace.layers.weights import Scope, Weight
from headrace.parallel.placement import Placement, place_table


class Experts:
    """`names` are those of the router and of the shared MLP, which has `shared_size` channels.

    With `shared_gate`, the name of a projection to one number, that number's sigmoid weighs it.
    `bias` is for the router and the routed experts. `ExpertWeights` explains the last two.
    """

    log: Tensor | None = None  # [tokens, chosen]: if set, a pass writes its routes here
    loads: Tensor | None = None  # [experts]: if set, a pass adds the tokens that chose each

    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        inner_size: int,
        activation: Activation,
        routing: Routing,
        *,
        shared_size: int = 0,
        shared_gate: str | None = None,
        bias: bool = False,
        names: tuple[str, str] = ("gate", "shared_experts"),
        clamp: tuple[float, float] | None = None,
        weighs_inputs: bool = False,
    ) -> None:
        self.ops, self.mesh = ops, mesh = scope.ops, scope.mesh
        self.leads = mesh.tp_rank == 0  # the residual must enter the sum once
        pieces = range(0, shared_size, inner_size)
        self.router = _router(scope, hidden_size, routing, names[0], bias, len(pieces), shared_gate)

        self.placement, inner = share_experts(routing.experts, len(pieces), inner_size, mesh)
        held = self.placement[mesh.expert_group(mesh.stage_rank)]
        count, width = len(held), _padded(max(len(inner.own), 1), 32)
        owners = [(f"experts.{expert}", inner) for expert in range(routing.experts)]
        for start in pieces:
            own = range(shared_size)[start + inner.own.start : start + inner.own.stop]
            owners.append((names[1], Share(shared_size, own)))
        hidden = Share.whole(hidden_size)
        # Any routed expert may be moved here.
        here = [owner for n, owner in enumerate(owners) if n < routing.experts or n in held]
        ups = [
            (f"{name}.{half}_proj.weight", hidden) for name, _ in here for half in ("gate", "up")
        ]
        downs = [(f"{name}.down_proj.weight", share) for name, share in here]
        up_coding, down_coding = scope.codings.of_experts(scope.path, ups, downs)
        up = ops.matrix(2 * count * width, hidden_size, True, up_coding)
        down = ops.matrix(count * _padded(hidden_size, 32), width, False, down_coding)
        self.weights = ExpertWeights(
            count,
            up,
            down,
            activation,
            ops.zeros((up.outputs,), ops.activations) if bias else None,
            ops.zeros((down.outputs,), ops.activations) if bias and inner.own.start == 0 else None,
            clamp,
            weighs_inputs,
        )
        self._scope, self._owners, self._bias = scope, owners, bias
        self._first_weight = len(scope.weights)
        scope.weights.extend(self._placed_weights())
        self._places = self._place_table().to(ops.device) if mesh.scatters_experts else None

    def move(self, placement: Placement) -> list[Weight]:
        """Take up another placement. No pass may run until the returned weights are filled."""
        assert self._places is not None
        self.placement = placement
        self._places.copy_(self._place_table())
        new, listed = self._placed_weights(), self._scope.weights
        own = slice(self._first_weight, self._first_weight + len(new))
        old, listed[own] = listed[own], new
        return [
            weight
            for weight, was in zip(new, old, strict=True)
            if weight.elements and (was.target is None or was.first_row != weight.first_row)
        ]

    def _place_table(self) -> Tensor:
        routed, exact = self.router.rule.experts, self.ops.deterministic
        return torch.from_numpy(place_table(self.placement, routed, self.mesh, exact))

    def _placed_weights(self) -> list[Weight]:
        scope, rule = replace(self._scope, weights=[]), self.router.rule
        held = self.placement[self.mesh.expert_group(self.mesh.stage_rank)]
        places = {expert: place for place, expert in enumerate(held)}
        routed = replace(scope, read_chance=rule.chosen / rule.experts)
        for expert, (name, share) in enumerate(self._owners):
            is_routed = expert < rule.experts
            home = ((routed if is_routed else scope) / name).only_if(expert in places)
            self._declare(home, places.get(expert, 0), share, self._bias and is_routed)
        return scope.weights

    def _declare(self, scope: Scope, expert: int, inner: Share, bias: bool) -> None:
        stack = self.weights
        hidden, width = Share.whole(stack.up.inputs), stack.inner_size
        for half, name in enumerate(("gate_proj", "up_proj")):
            row = (half * stack.count + expert) * width
            scope.declare(Weight(f"{name}.weight", (inner, hidden), stack.up, row))
            if bias:
                row = (2 * expert + half) * width
                scope.declare(Weight(f"{name}.bias", (inner,), stack.up_bias, row))
        row = expert * stack.down_rows
        down = _Narrowed(stack.down, stack.down.outputs, len(inner.own))
        scope.declare(Weight("down_proj.weight", (hidden, inner), down, row))
        if bias:
            scope.declare(Weight("down_proj.bias", (hidden,), stack.down_bias, row))

    def __call__(self, x: Tensor, norm: Norm, add_to: Tensor | None) -> Tensor:
        ops, add_to = self.ops, add_to if self.leads else None
        if self.log is None and self._places is None:
            y = ops.mixture(x, norm, self.router, self.weights, add_to)
        else:  # a fused mixture would keep its routes to itself
            x = ops.normalize(x, norm)
            y = self._follow(x, ops.route(x, self.router), add_to)
        self.mesh.all_reduce(ops, y)
        return y

    def phases(self, x: Tensor, norm: Norm, add_to: Tensor | None, lane: Lane) -> Phases:
        """The same as a call, with a pause wherever tokens travel."""
        ops, add_to = self.ops, add_to if self.leads else None
        x = ops.normalize(x, norm)
        y = yield from self._follow_in(lane, x, ops.route(x, self.router), add_to)
        self.mesh.all_reduce(ops, y)
        return y

    def _follow(self, x: Tensor, routes: Routes, add_to: Tensor | None) -> Tensor:
        """This rank's part of the sum over these routes. `x` may be overwritten."""
        lane = None
        if self._places is not None:
            rows = torch.zeros(len(x), dtype=torch.int32, device=x.device)  # none is padding
            lane = Lane(self.ops, self.mesh, rows)
        return interleave([self._follow_in(lane, x, routes, add_to)])[0]

    def _follow_in(
        self, lane: Lane | None, x: Tensor, routes: Routes, add_to: Tensor | None
    ) -> Phases:
        ops, table, loads, chosen = self.ops, self._places, self.loads, routes.experts
        if self.log is not None:
            ops.copy_rows(chosen[:, : self.log.shape[1]], self.log[: len(x)])
        if lane is None or table is None:
            return ops.run_experts(x, routes, self.weights, add_to)
        places = lane.room("sent places", chosen, len(table), *chosen.shape)

        def look_up() -> None:
            places.copy_(table[:, lane.turns, chosen])
            if loads is not None:
                loads.index_add_(0, chosen.view(-1), lane.real.expand_as(chosen).flatten())

        beside(ops, look_up)
        if self.mesh.dp_size == 1:
            return ops.run_experts(x, Routes(places[0], routes.weights), self.weights, add_to)
        run = partial(ops.run_experts, weights=self.weights)
        return (yield from lane.visit(x, places, routes.weights, run, add_to))


def _router(
    scope: Scope,
    hidden_size: int,
    rule: Routing,
    name: str,
    bias: bool,
    shared: int,
    shared_gate: str | None,
) -> Router:
    ops, experts, hidden = scope.ops, Share.whole(rule.experts), Share.whole(hidden_size)
    matrix = ops.matrix(_padded(rule.experts + bool(shared_gate), 16), hidden_size)
    scope.declare(Weight(f"{name}.weight", (experts, hidden), matrix))
    if shared_gate:
        axes = Share.whole(1), hidden
        scope.declare(Weight(f"{shared_gate}.weight", axes, matrix, rule.experts))
    correction = None
    if rule.corrected:
        # Its values differ by less than bfloat16 can tell apart.
        correction = scope.exact(f"{name}.e_score_correction_bias", rule.experts)
    logit_bias = scope.vector(f"{name}.bias", rule.experts) if bias else None
    return Router(rule, matrix, logit_bias, correction, shared, bool(shared_gate))


def _padded(size: int, unit: int) -> int:
    return size + -size % unit


@dataclass(eq=False)
class _Narrowed:
    """The first `inputs` columns of a matrix whose others stay zero."""

    matrix: Matrix
    outputs: int
    inputs: int
    gated: bool = False

    @property
    def coding(self) -> Coding | None:
        return getattr(self.matrix, "coding", None)

    def write_codes(self, first_row: int, coded: Coded) -> None:
        cast(CodedMatrix, self.matrix).write_codes(first_row, coded)

    def write(self, first_row: int, values: Tensor) -> None:
        padding = self.matrix.inputs - self.inputs
        self.matrix.write(first_row, functional.pad(values, (0, padding)) if padding else values)

    def read(self, first_row: int, count: int) -> Tensor:
        return self.matrix.read(first_row, count)[:, : self.inputs]
