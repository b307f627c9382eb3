"""Moves experts among ranks, so that the load that was measured would have fallen evenly.

A rank reads its new experts from the checkpoint, which works for every format and needs no room.
"""

import logging
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from msgspec import Struct

from headrace.core.plan import Plan
from headrace.core.seams import Ranks, Step
from headrace.engine.live.keeper import Keeper
from headrace.engine.ranks.messages import Rebalance
from headrace.engine.ranks.participant import Participant
from headrace.engine.ranks.team import Team
from headrace.models import Checkpoint, Decoder, updating
from headrace.models.stored import Stored, model_tensors
from headrace.parallel.placement import Placement, group_loads, rebalanced

log = logging.getLogger(__name__)


class _Measured(Struct, frozen=True):
    loads: dict[int, list[int]]  # by layer
    is_as_stored: bool


class _Decided(Struct, frozen=True):
    placements: dict[int, Placement]  # of the layers that change


class Balancer:
    """Make it before any recording, since passes then count their routes."""

    def __init__(
        self, participant: Participant, model: Decoder, checkpoint: Checkpoint, keeper: Keeper
    ) -> None:
        self._participant, self._keeper = participant, keeper
        self._model, self._checkpoint = model, checkpoint
        self._layers = {n: block.experts for n, block in enumerate(model.blocks) if block.experts}
        self._loads = {}
        for layer, experts in self._layers.items():
            if layer in model.own_layers:
                count = experts.router.rule.experts + experts.router.shared
                loads = torch.zeros(count, dtype=torch.int64, device=model.ops.device)
                experts.loads = self._loads[layer] = loads
        self._files = [] if checkpoint.load_format == "dummy" else checkpoint.weight_files()
        self._stamps = self._stamp_files()

    def rebalance(self) -> bool:
        """Every rank calls this after the same step. False if experts can no longer be moved."""
        participant = self._participant
        own = {layer: loads.tolist() for layer, loads in self._loads.items()}
        for loads in self._loads.values():
            loads.zero_()
        is_as_stored = not self._keeper.writes and self._stamp_files() == self._stamps
        everyone = participant.exchange(_Measured(own, is_as_stored))
        if not all(measured.is_as_stored for measured in everyone):
            return False
        decided = _Decided(self._decide(everyone) if participant.mesh.rank == 0 else {})
        placements = participant.exchange(decided)[0].placements
        moved = [each for n, new in placements.items() for each in self._layers[n].move(new)]
        if moved:
            updating.write_some(self._model, moved, self._tensors)
        return True

    def _decide(self, everyone: list[_Measured]) -> dict[int, Placement]:
        placements, before, after, mean = {}, 0.0, 0.0, 0.0
        for layer, experts in self._layers.items():
            counted = [each.loads[layer] for each in everyone if layer in each.loads]
            loads, old = np.array(counted, np.float64).sum(0), experts.placement
            if (new := rebalanced(old, experts.router.rule.experts, loads)) is not old:
                placements[layer] = new
            before += group_loads(old, loads).max()
            after += group_loads(new, loads).max()
            mean += loads.sum() / len(old)
        if placements:
            log.info(
                "Moving experts in %d layers: the busiest groups had %.2f times the mean load, "
                "and would have had %.2f",
                len(placements),
                before / mean,
                after / mean,
            )
        return placements

    @cached_property
    def _tensors(self) -> dict[str, Stored] | None:
        return model_tensors(self._model, self._checkpoint)

    def _stamp_files(self) -> list[tuple[int, int]] | None:
        with suppress(OSError):
            return [(found.st_size, found.st_mtime_ns) for found in map(Path.stat, self._files)]
        return None


class Rebalancing:
    """Stands in for `ranks`. Steps in flight are done before any weight is written."""

    def __init__(self, ranks: Ranks, team: Team, balancer: Balancer) -> None:
        self._ranks, self._team, self._balancer = ranks, team, balancer
        self._steps = 0
        self._can_move = True

    def launch(self, plan: Plan) -> Step:
        if self._steps == self._team.args.eplb_rebalance_num_iterations and self._can_move:
            self._steps = 0
            self._team.tell_all(Rebalance())
            self._can_move = self._balancer.rebalance()
            if not self._can_move:
                log.warning("Experts stay where they are: the weights or their files have changed")
        self._steps += 1
        return self._ranks.launch(plan)
