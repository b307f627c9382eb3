import pytest
import torch

from headrace.kernels.coding import Coding, encode
from headrace.kernels.operands import Norm
from tests.kernels.expert_cases import random_experts
from tests.kernels.gpu_cases import (
    DEVICE,
    HALF,
    NATIVE,
    assert_near,
    both_ops,
    ints,
    needs_gpu,
    randn,
)

from headrace.kernels.gpu import OffloadingOps  # isort: skip (needs Triton)
from headrace.kernels.gpu.products import Tiles  # isort: skip
from headrace.kernels.gpu.quantized import rounding, tiling  # isort: skip

FP8, INT8 = Coding("fp8", rounds_inputs=True), Coding("int8", rounds_inputs=True)
FP8_BLOCKS = Coding("fp8", 128, rounds_inputs=True)
INT4 = Coding("int4", 128, offsets=True, precision="float16")
CODINGS = [
    FP8, FP8_BLOCKS, INT8, INT4, Coding("int8", 32, offsets=True), Coding("int4", 64, order=1),
    Coding("fp4", 16, precision="float16"),
]  # fmt: skip
each_coding = pytest.mark.parametrize("coding", CODINGS, ids=lambda c: f"{c.kind}-{c.group}")


def both_matrices(ops, twin, outputs, inputs, gated, coding):
    coded = encode(torch.randn(outputs, inputs, device=DEVICE) * inputs**-0.5, coding)
    matrices = [each.matrix(outputs, inputs, gated, coding) for each in (ops, twin)]
    order = torch.randperm(inputs)
    for matrix in matrices:
        matrix.write_codes(0, coded)
        if coding.order:
            matrix.order.copy_(order)
    return matrices


def both_products(ops, twin, coding, tokens, outputs, inputs, fused):
    """Either a norm, a bias and a gate, or the residual."""
    ours, theirs = both_matrices(ops, twin, outputs * (1 + fused), inputs, fused, coding)
    x, dtype = randn(tokens, inputs + 16, dtype=ops.dtype)[:, :inputs], ops.dtype
    if not fused:
        y = randn(tokens, outputs, dtype=dtype) / 8
        return ops.linear(x, ours, add_to=y.clone()), twin.linear(
            x.float(), theirs, add_to=y.float().clone()
        )
    norm, bias = (
        Norm(randn(inputs, dtype=dtype) / 4, 1e-5, offset=1.0),
        randn(2 * outputs, dtype=dtype),
    )
    options = {"norm": norm, "activation": "silu"}
    return ops.linear(x, ours, bias=bias, **options), twin.linear(
        x.float(), theirs, bias=bias.float(), **options
    )


def force(monkeypatch, tiles, rounds=False):
    monkeypatch.setattr(tiling, "product", lambda *_: tiling.Plan(tiles, rounds))
    monkeypatch.setattr("headrace.kernels.gpu.hopper.usable", lambda *_: False)


@each_coding
@pytest.mark.parametrize("fused", [False, True])
def test_one_token_matches_the_twin(coding, fused, monkeypatch):
    force(monkeypatch, Tiles(1, 16, 128, warps=1, prefetched=4096))
    ops, twin = both_ops(HALF if fused else torch.float32)
    assert_near(*both_products(ops, twin, coding, 1, 14, 200 if fused else 1100, fused), ops.dtype)


@needs_gpu
@pytest.mark.parametrize(
    ("coding", "dtype"),
    [(INT4, torch.bfloat16), (Coding("int4"), torch.float16), (Coding("int4", 256), torch.float16)],
)
@pytest.mark.parametrize("fused", [False, True])
def test_one_token_times_nibbles(coding, dtype, fused):
    for outputs, inputs in (13, 200), (9000, 4096), (2200, 9352):
        assert_near(*both_products(*both_ops(dtype), coding, 1, outputs, inputs, fused), dtype)


@needs_gpu
@pytest.mark.parametrize(
    ("coding", "dtype", "tokens"),
    [
        (INT4, torch.bfloat16, 3),
        (INT4, torch.bfloat16, 130),
        (Coding("int4"), torch.float16, 17),
        (Coding("int4", 256), torch.float16, 64),
    ],
)
@pytest.mark.parametrize("fused", [False, True])
def test_several_tokens_times_nibbles(coding, dtype, tokens, fused):
    for outputs, inputs in (24, 256), (9000, 4096), (2200, 9472):
        products = both_products(*both_ops(dtype), coding, tokens, outputs, inputs, fused)
        assert_near(*products, dtype)


@each_coding
@pytest.mark.parametrize("fused", [False, True])
def test_streamed_products_match_the_twin(coding, fused, monkeypatch):
    force(monkeypatch, Tiles(16, 64, 128, splits=1 if fused else 2, stages=2, prefetched=256))
    ops, twin = both_ops(torch.float32 if fused else HALF)
    assert_near(*both_products(ops, twin, coding, 19, 30, 328, fused), ops.dtype)


@each_coding
def test_decoding_serves_the_library_and_embeddings(coding, monkeypatch):
    force(monkeypatch, None)
    ops, twin = both_ops(HALF)
    assert_near(*both_products(ops, twin, coding, 3, 70, 200, fused=False), HALF)
    if not coding.order:
        ours, theirs = both_matrices(ops, twin, 9, 200, False, coding)
        ids = ints([8, -1, 0, 9, 3])
        assert_near(ops.embed(ours, ids, 2.0), twin.embed(theirs, ids, 2.0), HALF)


def rounding_ops(coding, dtype=HALF):
    ops, twin = both_ops(dtype)
    if NATIVE and coding.kind not in ops.quantized.multiplied:
        pytest.skip("this GPU does not multiply fp8")
    return ops, twin


def values_of(rounded, channels):
    return rounded.codes.float()[:, :channels] * rounded.scales[:, None]


@pytest.mark.parametrize(("coding", "error"), [(FP8, 0.035), (INT8, 0.012)], ids=["fp8", "int8"])
def test_rounded_inputs_are_near_their_norm(coding, error):
    ops, twin = rounding_ops(coding)
    x, norm = randn(5, 200, dtype=HALF), Norm(randn(200, dtype=HALF) / 8, 1e-5, offset=1.0)
    x[2] = 0
    rounded, expected = (
        rounding.round_inputs(ops._chip, x, norm, coding.kind),
        twin.normalize(x.float(), norm),
    )
    assert (values_of(rounded, 200) - expected).norm() < error * expected.norm()
    assert not rounded.codes[:, 200:].float().any()


@pytest.mark.parametrize(
    ("coding", "streamed"),
    [
        (FP8, True),
        (FP8_BLOCKS, True),
        (INT8, True),
        (FP8, False),
        (INT8, False),
        pytest.param(FP8, None, marks=needs_gpu),
    ],
)
def test_an_mlp_in_8_bits_matches_the_twin_on_the_same_rounded_inputs(
    coding, streamed, monkeypatch
):
    if streamed is not None:
        force(monkeypatch, Tiles(32, 64, 128, stages=2) if streamed else None, rounds=True)
    ops, twin = rounding_ops(coding)
    ups = both_matrices(ops, twin, 288, 208, True, coding)
    downs = both_matrices(ops, twin, 208, 144, False, coding)
    used, multiply = [], ops.quantized._multiply_rounded
    monkeypatch.setattr(
        ops.quantized, "_multiply_rounded", lambda x, *rest: (used.append(x), multiply(x, *rest))
    )
    x, bias = randn(20, 208, dtype=HALF), randn(288, dtype=HALF)
    inner = ops.linear(x, ups[0], bias=bias, activation="silu")
    expected = twin.linear(values_of(used[0], 208), ups[1], bias=bias.float(), activation="silu")
    assert_near(inner, expected, HALF)
    out = ops.linear(inner, downs[0], add_to=x.clone())
    assert (values_of(used[1], 144) - inner).norm() < 0.05 * inner.float().norm()
    assert_near(out, twin.linear(values_of(used[1], 144), downs[1], add_to=x.float()), HALF)


@pytest.mark.parametrize(
    ("form", "coding"),
    [
        ("clamped", Coding("fp4", 32, precision="bfloat16")),
        ("gated-shared", INT4),
        ("weighed-inputs", FP8_BLOCKS),
    ],
)
@pytest.mark.parametrize("tokens", [1, 19])
def test_experts_match_the_twin(form, coding, tokens, monkeypatch):
    tiles = Tiles(1, 64, 128, warps=1) if tokens == 1 else Tiles(16, 64, 128, stages=2)
    monkeypatch.setattr(tiling, "experts", lambda *_: (tiles, tiles))
    both = both_ops(torch.float32)
    (ours, _), (theirs, _) = (
        random_experts(ops, form, torch.float32, 40, 24, coding) for ops in both
    )
    x = randn(tokens, 40, dtype=torch.float32)
    routes = theirs.ops.route(x, theirs.router)
    routes.experts[1::7, 0] = -1
    expected = theirs.ops.run_experts(x, routes, theirs.weights, x.clone())
    assert_near(ours.ops.run_experts(x, routes, ours.weights, x.clone()), expected, torch.float32)


@needs_gpu
@pytest.mark.parametrize("width", [224, 256])
def test_gated_products_of_many_tokens_in_8_bits(width, monkeypatch):
    monkeypatch.setattr("headrace.kernels.gpu.hopper.gated.choose_width", lambda *_: width)
    ops, twin = rounding_ops(FP8)
    ours, theirs = both_matrices(ops, twin, 2016, 600, True, FP8)
    x = randn(777, 600, dtype=HALF)
    rounded = values_of(rounding.round_inputs(ops._chip, x, None, "fp8"), 600)
    expected = twin.linear(rounded, theirs, activation="silu")
    assert_near(ops.linear(x, ours, activation="silu"), expected, HALF)


@needs_gpu
@each_coding
@pytest.mark.parametrize("tokens", [1, 2, 16, 40, 128, 300, 700])
def test_the_chosen_tiles_match_the_twin_at_full_size(coding, tokens):
    ops, twin = both_ops(HALF)
    ops.quantized.multiplied = set()
    assert_near(*both_products(ops, twin, coding, tokens, 4096, 14336, fused=False), HALF)


@needs_gpu
@pytest.mark.parametrize("coding", [FP8, FP8_BLOCKS, INT8], ids=str)
@pytest.mark.parametrize("tokens", [2, 17, 64, 128, 300, 2048])
def test_rounding_at_full_size_costs_no_more_than_its_inputs_lose(coding, tokens):
    actual, expected = both_products(*rounding_ops(coding), coding, tokens, 14336, 4096, fused=True)
    assert (actual - expected).norm() < 0.05 * expected.norm()


@needs_gpu
@pytest.mark.parametrize("coding", [FP8, INT4], ids=str)
def test_deterministic_products_do_not_depend_on_the_batch(coding):
    ops, twin = both_ops(HALF, deterministic=True)
    (matrix, _), x = (
        both_matrices(ops, twin, 4096, 4096, False, coding),
        randn(700, 4096, dtype=HALF),
    )
    whole = ops.linear(x, matrix)
    assert all(torch.equal(ops.linear(x[:count], matrix), whole[:count]) for count in (1, 17, 100))


@needs_gpu
@pytest.mark.parametrize("coding", [FP8_BLOCKS, INT4], ids=str)
@pytest.mark.parametrize("tokens", [1, 16, 100, 600])
def test_experts_with_the_chosen_tiles_match_the_twin(coding, tokens):
    (ours, _), (theirs, _) = (
        random_experts(ops, "plain", HALF, 2048, 768, coding) for ops in both_ops(HALF)
    )
    x = randn(tokens, 2048, dtype=HALF)
    routes = theirs.ops.route(x.float(), theirs.router)
    expected = theirs.ops.run_experts(x.float(), routes, theirs.weights, x.float())
    assert_near(ours.ops.run_experts(x, routes, ours.weights, x.clone()), expected, HALF)


@pytest.mark.parametrize("coding", [None, INT4], ids=["unquantized", "int4"])
def test_offloaded_matrices_give_the_same_results_in_a_recording(coding):
    ops, (resident, _) = OffloadingOps(DEVICE, HALF, False, budget_bytes=10**6), both_ops(HALF)
    ops.matrix(16, 16)  # stands for the embedding
    (ours, norm), (theirs, _) = (
        random_experts(each, "plain", HALF, 40, 24, coding) for each in (ops, resident)
    )
    too_large, values = ops.matrix(1024, 1024), randn(32, 40, dtype=HALF)
    near, far = resident.matrix(32, 40, coding=coding), ops.matrix(32, 40, coding=coding)
    for matrix in (near, far):
        matrix.write(0, values)
    assert 0 < ops.offloaded_bytes < too_large.weight.nbytes
    assert not far.read(0, 1).is_cuda
    x, out = randn(3, 40, dtype=HALF), randn(3, 32, dtype=HALF)
    ops.record(lambda: ops.copy_rows(ops.linear(ours(x, norm, None), far), out))()
    assert_near(out, resident.linear(theirs(x, norm, None), near).float(), HALF)
