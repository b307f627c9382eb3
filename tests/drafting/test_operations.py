"""The drafting operations against their definitions, in PyTorch and in Triton."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from headrace.kernels.operands import Accepted, Beams, Heads, Norm, RowState, Tokens, Trees
from headrace.kernels.reference import Ops
from tests.kernels.gpu_cases import DEVICE, GpuOps, ints


@pytest.fixture(params=[Ops, GpuOps], ids=lambda kind: kind.name)
def ops(request):
    torch.manual_seed(0)
    return request.param(DEVICE, torch.float32)


def zeros(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def row_state(computed, width):
    shape = len(computed), width
    return RowState(ints(computed), zeros(*shape), zeros(*shape, dtype=torch.int64) + 1)


@pytest.mark.parametrize(
    ("tokens", "length", "drafts"),
    [
        ([1, 2, 3, 4], 0, [4, 4, 4, 4]),
        ([5, 1, 2, 7, 8, 9, 6, 2, 3, 1, 2], 2, [7, 8, 9, 6]),  # the longest, not the latest
        ([1, 7, 1, 8, 9, 6, 5, 1], 1, [8, 9, 6, 5]),  # the latest of equals
        ([9, 1, 2, 1, 2], 2, [1, 2, 1, 2]),
        ([3] * 20, 6, [3, 3, 3, 3]),
        ([*range(10, 5000), 2057, 2058, 2059], 3, [2060, 2061, 2062, 2063]),
    ],
)
def test_look_up_continues_the_longest_match(ops, tokens, length, drafts):
    state, history, lengths = row_state([0, len(tokens) - 1], 5), zeros(2, 5001), zeros(2)
    history[1, : len(tokens) - 2] = ints(tokens[:-2])
    accepted = Accepted(ints([2, 3]), ints([[*tokens[-2:], 0, 0, 0], [1] * 5]), zeros(2, 5))
    ops.look_up(state, history, ints([1, -1]), accepted, 6, lengths)
    assert history[1, : len(tokens)].tolist() == tokens and not history[0].any()
    assert (lengths[0], state.drafts[1, 1:].tolist()) == (length, drafts)


@pytest.mark.parametrize(("page_size", "kept"), [(1, None), (4, torch.float8_e5m2), (16, None)])
def test_keep_paths_moves_the_accepted_nodes_and_nothing_else(ops, page_size, kept):
    pools = ops.pages(Heads(6, 3, 24), 2 * 64, page_size).unflatten(0, (2, 64)).normal_()
    pools = pools.to(kept or pools.dtype)
    table = torch.randperm(64, device=DEVICE).int().view(2, 32)
    tokens = replace(Tokens.zeros(9, DEVICE), places=ints([14] * 8 + [3]))
    trees = Trees(ints([1, 0, -1]), zeros(3), zeros(3), ints([0, 8, 0]))
    paths = ints([[0, 2, 3, 7], [0, 1, 3, 3], [0, 3, 4, 5]])
    expected = pools.clone()
    for old, new in [(16, 15), (17, 16), (21, 17)]:
        moved = pools[:, table[1, old // page_size], :, :, old % page_size]
        expected[:, table[1, new // page_size], :, :, new % page_size] = moved
    ops.keep_paths(pools, table, tokens, trees, Accepted(ints([4, 2, 4]), zeros(3, 4), paths))
    assert torch.equal(pools.float(), expected.float())


@pytest.mark.parametrize("normed", [False, True])
def test_join_sets_inputs_side_by_side(ops, normed):
    inputs, gains = torch.randn(2, 3, 96, device=DEVICE), torch.randn(2, 96, device=DEVICE)
    out = zeros(3, 192, dtype=torch.float32)
    ops.join(*inputs, (Norm(gains[0], 1e-5), Norm(gains[1], 1e-5)) if normed else None, out)
    if normed:
        inputs = torch.nn.functional.rms_norm(inputs, (96,), eps=1e-5) * gains[:, None]
    torch.testing.assert_close(out, torch.cat(list(inputs), 1))


def planted(ops, depth, branches, width):
    """Rows 2 and 0, whose newest tokens are 7 and 9, and a tree of padding."""
    state, count, found = row_state([20, 0, 5], width), 3 * branches, (3, depth * branches**2)
    state.drafts[:, 0] = ints([9, 0, 7])
    by_token = Tokens.zeros(count, DEVICE), zeros(count), zeros(count, dtype=torch.float32)
    kinds = torch.int32, torch.float32, torch.int64, torch.int64
    beams = Beams(branches, *by_token, *(zeros(*found, dtype=kind) for kind in kinds))
    accepted = Accepted(ints([2, 1, 0]), zeros(3, width), zeros(3, width))
    accepted.nodes[0, 1] = 3
    ops.plant_beams(state, ints([2, 0, -1]), ints([0, 8, -1]), accepted, 1, beams)
    return state, beams


def paths_of(ids, masks):
    return [tuple(each for bit, each in enumerate(ids) if mask >> bit & 1) for mask in masks]


@pytest.mark.parametrize(
    ("depth", "branches", "width", "vocab_size"),
    [(3, 1, 4, 2049), (4, 3, 10, 4100), (3, 6, 64, 50)],
)
def test_beams_find_the_likeliest_nodes(ops, depth, branches, width, vocab_size):
    def logits_after(path):
        return 4 * np.random.default_rng(path).standard_normal(vocab_size, np.float32)

    def best_paths(root):
        beam, found = [(0.0, (root,))], []
        for _ in range(depth):
            level = []
            for score, path in beam:
                top = torch.from_numpy(logits_after(path)).log_softmax(0).topk(branches)
                pairs = zip(top.values.tolist(), top.indices.tolist(), strict=True)
                level += [(score + logprob, (*path, 2 * token)) for logprob, token in pairs]
            beam, found = sorted(level, reverse=True)[:branches], found + level
        return [(root,), *(path for _, path in sorted(found, key=lambda x: -x[0])[: width - 1])]

    state, beams = planted(ops, depth, branches, width)
    tokens, slots, before = beams.tokens, {}, None
    assert beams.sources[::branches].tolist() == [3, 8, 0]
    assert tokens.rows[::branches].tolist() == [2, 0, -1]
    for level in range(depth):
        # Each token's path, as attention would find it.
        columns = tokens.rows, tokens.ids, tokens.positions, tokens.places, tokens.visible
        paths = []
        for token in range(2 * branches):
            row, own, position, place, visible = (int(column[token]) for column in columns)
            assert (visible, position) == (state.computed[row] - 1, visible + level)
            assert slots.setdefault((row, place - visible), own) == own
            seen = [slots.get((row, slot)) for slot in range(64)]
            paths += paths_of(seen, [int(tokens.ancestors[token])])
            assert not level or paths[-1][:-1] == before[beams.sources[token]]
        logits = zeros(3 * branches, vocab_size, dtype=torch.float32)
        logits[: len(paths)] = torch.from_numpy(np.stack([logits_after(path) for path in paths]))
        ops.grow_beams(state, beams, logits, 2 * ints(range(vocab_size)), width)
        before = paths
    for row, root in [(2, 7), (0, 9)]:
        tree = paths_of(state.drafts[row].tolist(), state.ancestors[row].tolist())
        assert tree == best_paths(root)
    assert not state.drafts[1].any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_a_tree_of_real_tokens(ops, value):
    state, beams = planted(ops, 2, 2, 6)
    for _ in range(2):
        ops.grow_beams(state, beams, torch.full((6, 70), value, device=DEVICE), None, 6)
    assert state.drafts.min() >= 0 and state.drafts.max() < 70
    masks = state.ancestors[2].tolist()
    assert all(mask - (1 << node) in masks[:node] for node, mask in enumerate(masks) if node)
