"""Which group of ranks holds which experts, which copy a token takes, and how to even the load.

A placement lists each group's experts in the order of their places. Shared experts are numbered
after the routed ones, and never move. No group holds an expert twice.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace.parallel.mesh import Mesh

Placement: TypeAlias = list[list[int]]
Loads: TypeAlias = NDArray[np.float64]  # the tokens that chose each expert

TURNS = 24  # a step's tokens take these in order, and their turn picks among an expert's copies
_LEAST_GAIN = 1.05  # a move reads weights, so noise should cause none


def place_table(placement: Placement, routed: int, mesh: Mesh, exact: bool) -> NDArray[np.int32]:
    """[attention group, turn, expert]: the place on this rank's peer in that group, or -1.

    The turn after the last is that of padding, which goes nowhere. Shared experts with copies
    are taken near the token, unless sums must be `exact`ly the same in every attention group.
    """
    copies = _copies(placement)
    places = np.full((len(placement), len(copies)), -1, np.int32)
    for group, held in enumerate(placement):
        places[group, held] = range(len(held))
    holders = (places < 0).argsort(0, kind="stable")
    turns, experts = np.arange(TURNS)[:, None], np.arange(len(copies))
    taken = holders[(turns + experts + mesh.dp_rank) % copies, experts]
    if mesh.dp_size > 1:
        near = mesh.expert_group(mesh.dp_rank * mesh.tp_size + turns % mesh.tp_size)
        taken[:, routed:] = 0 if exact else near
    peers = mesh.expert_group(np.arange(mesh.tp_rank, mesh.stage_size, mesh.tp_size))
    table = np.where(taken == peers[:, None, None], places[taken, experts], -1)
    return np.pad(table, ((0, 0), (0, 1), (0, 0)), constant_values=-1)


def group_loads(placement: Placement, loads: Loads) -> Loads:
    each = loads / _copies(placement)
    return np.array([each[held].sum() for held in placement])


def rebalanced(placement: Placement, routed: int, loads: Loads) -> Placement:
    """A placement a few moves away whose busiest group has clearly less to do, or the same one."""
    new = [held.copy() for held in placement]
    while _copy_a_busier_expert(new, routed, loads):
        pass
    while _relieve_the_busiest_group(new, routed, loads):
        pass
    before, after = (group_loads(each, loads).max() for each in (placement, new))
    return new if after * _LEAST_GAIN < before else placement


def _copies(placement: Placement) -> NDArray[np.intp]:
    return np.bincount(np.concatenate(placement))


def _copy_a_busier_expert(placement: Placement, routed: int, loads: Loads) -> bool:
    """In the place of the copy that would be missed least."""
    copies, loads = _copies(placement)[:routed], loads[:routed]
    needs = np.where(copies < len(placement), loads / copies, 0)
    costs = np.where(copies > 1, loads / np.maximum(copies - 1, 1), np.inf)
    busy, spare = int(needs.argmax()), int(costs.argmin())
    if costs[spare] * _LEAST_GAIN >= needs[busy]:
        return False
    taker = max((held for held in placement if busy not in held), key=lambda held: spare in held)
    leaving = spare
    if spare not in taker:  # then one of its own goes where that copy was
        giver = next(held for held in placement if spare in held)
        leaving = next(expert for expert in taker if expert < routed and expert not in giver)
        giver[giver.index(spare)] = leaving
    taker[taker.index(leaving)] = busy
    return True


def _relieve_the_busiest_group(placement: Placement, routed: int, loads: Loads) -> bool:
    """By the best exchange of one expert with another group."""
    each, totals = loads / _copies(placement), group_loads(placement, loads)
    busiest = placement[int(totals.argmax())]
    most, best = totals.max() * (1 - 1e-3), None
    for held, total in zip(placement, totals, strict=True):
        ours = [expert for expert in busiest if expert < routed and expert not in held]
        theirs = [expert for expert in held if expert < routed and expert not in busiest]
        if ours and theirs:
            shifts = each[ours][:, None] - each[theirs]
            worst = np.maximum(totals.max() - shifts, total + shifts)
            if worst.min() < most:
                given, taken = divmod(int(worst.argmin()), len(theirs))
                most, best = worst.min(), (held, ours[given], theirs[taken])
    if best is None or totals.max() <= totals.mean() * _LEAST_GAIN**0.5:
        return False
    held, given, taken = best
    busiest[busiest.index(given)], held[held.index(taken)] = taken, given
    return True
