"""Every route reaches exactly one copy of its expert, and moves even out the load."""

import numpy as np
import pytest

from headrace.core.plan import Plan, SharedPrefix
from headrace.layers.sharding import share_experts
from headrace.parallel import Mesh
from headrace.parallel.placement import TURNS, group_loads, place_table, rebalanced
from headrace.runner.halves import layout_between

ROUTED, SHARED = 12, 2


def check(placement, like):
    assert [len(set(held)) for held in placement] == [len(held) for held in like]
    assert [held[-1] for held in placement if held[-1] >= ROUTED] == [
        held[-1] for held in like if held[-1] >= ROUTED
    ]
    assert set(np.concatenate(placement)) == set(range(ROUTED + SHARED))


@pytest.mark.parametrize(
    ("tp", "dp", "ep"), [(4, 1, 4), (1, 4, 4), (2, 2, 4), (2, 3, 3), (1, 4, 2)]
)
def test_a_route_meets_each_channel_of_its_expert_once(tp, dp, ep):
    meshes = [Mesh(tp, rank=n, ep_size=ep, dp_size=dp, spare_experts=5) for n in range(tp * dp)]
    placement, _ = share_experts(ROUTED, SHARED, 6, meshes[0])
    for group in range(dp):
        channels, used = np.zeros((TURNS + 1, ROUTED + SHARED), int), set()
        for sender in meshes[group * tp :][:tp]:
            table = place_table(placement, ROUTED, sender, exact=False)
            for peer, places in zip(meshes[sender.tp_rank :: tp], table, strict=True):
                home = peer.expert_group(peer.rank)
                experts = (places >= 0).nonzero()[1]
                assert (np.array(placement[home])[places[places >= 0]] == experts).all()
                channels += (places >= 0) * len(share_experts(ROUTED, SHARED, 6, peer)[1].own)
                used |= {(home, expert) for expert in experts.tolist() if expert < ROUTED}
        assert (channels[:TURNS] == 6).all() and not channels[TURNS].any()
        assert len(used) == ROUTED + 5, "every copy should get tokens"


@pytest.mark.parametrize("spare", [0, 4, 36])
@pytest.mark.parametrize("seed", range(5))
def test_moves_keep_every_expert_never_harm_and_settle(spare, seed):
    old, _ = share_experts(ROUTED, SHARED, 1, Mesh(4, ep_size=4, spare_experts=spare))
    loads = np.random.default_rng(seed).pareto(1.5, ROUTED + SHARED)
    new = rebalanced(old, ROUTED, loads)
    check(new, old)
    assert group_loads(new, loads).max() <= group_loads(old, loads).max()
    assert rebalanced(new, ROUTED, loads) is new


def test_a_hot_expert_gets_the_spare_places():
    old, _ = share_experts(ROUTED, SHARED, 1, Mesh(1, ep_size=4, dp_size=4, spare_experts=4))
    loads = np.ones(ROUTED + SHARED)
    assert rebalanced(old, ROUTED, loads) is old
    assert rebalanced(old, ROUTED, loads * 0) is old
    loads[7] = 100
    new = rebalanced(old, ROUTED, loads)
    check(new, old)
    assert all(7 in held for held in new)
    assert group_loads(new, loads).max() < 1.05 * loads.sum() / 4


def test_a_cut_divides_a_row_and_renumbers_prefixes():
    def ints(*values):
        return np.array(values, np.int32)

    plan = Plan(
        rows=ints(7, 3, 5, 1),
        counts=ints(1, 4, 1, 6),
        starts=ints(90, 80, 70, 0),
        samples=ints(1, 1, 1, 0) > 0,
        decoding=3,
        prefixes=(SharedPrefix(0, 32, ints(0, 1, 2)), SharedPrefix(32, 64, ints(0, 1))),
    )

    def between(start, end):
        layout = layout_between(plan, start, end)
        assert layout.padded_tokens == end - start
        prefixes = {prefix.end: prefix.members.tolist() for prefix in layout.prefixes}
        return layout.rows.tolist(), layout.counts.tolist(), layout.lengths.tolist(), prefixes

    assert between(0, 3) == ([7, 3], [1, 2], [91, 82], {32: [0, 1], 64: [0, 1]})
    assert between(3, 12) == ([3, 5, 1], [2, 1, 6], [84, 71, 6], {32: [0, 1]})
    assert between(12, 16) == ([], [], [], {})
