import pytest
import torch

from tests.kernels.expert_cases import FORMS, assert_valid, random_experts
from tests.kernels.gpu_cases import DEVICE, HALF, assert_near, both_ops, needs_gpu, randn

from headrace.kernels.gpu.experts import tiling  # isort: skip (needs Triton)

each_form = pytest.mark.parametrize("form", FORMS)


def both_layers(form, dtype, deterministic=False):
    ops, twin = both_ops(dtype, deterministic)
    return (random_experts(each, form, dtype, inner_size=24) for each in (ops, twin))


def use_blocks(monkeypatch, described=False, outputs=128):
    tiles = tiling.Tiles(outputs, 64, stages=2, described=described)
    monkeypatch.setattr(tiling, "grouped", lambda *_: tiling.Plan(16, tiles, tiles))


@each_form
def test_routes_and_grouped_products_match_the_twin(form, monkeypatch):
    (ours, _), (theirs, _) = both_layers(form, HALF)
    use_blocks(monkeypatch, described=list(FORMS).index(form) % 2 == 1)
    x = randn(19, 72, dtype=HALF)
    routes, wanted = ours.ops.route(x, ours.router), theirs.ops.route(x.float(), theirs.router)
    assert torch.equal(routes.experts, wanted.experts)
    assert_near(routes.weights, wanted.weights, torch.float32)
    routes.experts[1::7, 0] = -1
    expected = theirs.ops.run_experts(x.float(), routes, theirs.weights, x.float())
    assert_near(ours.ops.run_experts(x, routes, ours.weights, x.clone()), expected, HALF)


@each_form
def test_the_kernels_for_vectors_match_the_twin(form, monkeypatch):
    (ours, norm), (theirs, _) = both_layers(form, torch.float32)
    plan = tiling.Plan(1, tiling.Tiles(32, 64), tiling.Tiles(32, 64, prefetched=64))
    monkeypatch.setattr(tiling, "VECTORS", plan)
    monkeypatch.setattr(tiling, "router_tiles", lambda *_: tiling.products.Tiles(16, 16, 128))
    monkeypatch.setattr(tiling, "takes_vectors", lambda *_: True)
    x = randn(2 if form == "plain" else 1, 72, dtype=torch.float32)
    add = form != "grouped"
    expected = theirs(x, norm, x.clone() if add else None)
    assert_near(ours(x, norm, x if add else None), expected, torch.float32)


@pytest.mark.parametrize("form", ["plain", "grouped", "corrected"])
def test_nan_and_ties_yield_experts_that_exist(form):
    (ours, _), (theirs, _) = both_layers(form, HALF)
    x = torch.tensor([[torch.nan], [0.0]], device=DEVICE).repeat(1, 72)
    routes = ours.ops.route(x.to(HALF), ours.router)
    assert_valid(routes, ours)
    assert torch.equal(routes.experts, theirs.ops.route(x, theirs.router).experts)


def test_many_tokens_are_scanned_in_turns_and_cut_into_tiles(monkeypatch):
    (ours, _), (theirs, _) = both_layers("plain", HALF)
    use_blocks(monkeypatch, outputs=32)
    x = randn(260, 72, dtype=HALF)
    routes = theirs.ops.route(x.float(), theirs.router)
    routes.experts[5:250] = -1
    expected = theirs.ops.run_experts(x.float(), routes, theirs.weights)
    assert_near(ours.ops.run_experts(x, routes, ours.weights), expected, HALF)


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 2, 40, 700])
def test_a_replay_follows_its_inputs(tokens):
    (ours, norm), (theirs, _) = both_layers("gated-shared", torch.float32)
    x = torch.zeros(tokens, 72, device=DEVICE)
    replay = ours.ops.record(lambda: ours(x, norm, x))
    expected = theirs(x.normal_(), norm, x.clone())
    replay()
    assert_near(x, expected, torch.float32)


@needs_gpu
@pytest.mark.parametrize("form", ["plain", "clamped"])
@pytest.mark.parametrize("tokens", [1, 15, 100, 700])
def test_the_usual_plans_match_the_twin(form, tokens):
    sizes = {"hidden_size": 1088, "inner_size": 352}
    (ours, norm), (theirs, _) = (random_experts(o, form, HALF, **sizes) for o in both_ops(HALF))
    x = randn(tokens, 1088, dtype=HALF)
    routes = ours.ops.route(x, ours.router)
    expected = theirs.ops.run_experts(x.float(), routes, theirs.weights)
    assert_near(ours.ops.run_experts(x, routes, ours.weights), expected, HALF)
    assert_near(ours(x[:1], norm, None), theirs(x[:1].float(), norm, None), HALF)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("tokens", [9, 301, 3001])
def test_grouped_products_on_hopper(tokens, dtype, monkeypatch):
    monkeypatch.setattr(tiling, "takes_hopper", lambda _: True)
    sizes = {"hidden_size": 768, "inner_size": 384}
    (ours, _), (theirs, _) = (random_experts(o, "grouped", dtype, **sizes) for o in both_ops(dtype))
    x = randn(tokens, 768, dtype=dtype)
    routes = ours.ops.route(x, ours.router)
    routes.experts[1::7, 0] = -1
    routes.experts[routes.experts == 5] = -1
    expected = theirs.ops.run_experts(x.float(), routes, theirs.weights, x.float())
    assert_near(ours.ops.run_experts(x, routes, ours.weights, x.clone()), expected, dtype)


@needs_gpu
def test_a_deterministic_token_does_not_depend_on_its_step():
    ops, _ = both_ops(HALF, deterministic=True)
    layer, norm = random_experts(ops, "corrected", HALF, hidden_size=1024, inner_size=384)
    x = randn(1500, 1024, dtype=HALF)
    whole = layer(x, norm, x.clone())
    for count in (1, 7, 100):
        assert torch.equal(layer(x[-count:], norm, x[-count:].clone()), whole[-count:])
