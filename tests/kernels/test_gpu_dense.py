from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from headrace.kernels.operands import Norm
from tests.kernels.gpu_cases import (
    DEVICE,
    HALF,
    assert_near,
    both_ops,
    each_dtype,
    ints,
    needs_gpu,
    randn,
)

FORMS = {
    "plain": {},
    "normed": {"norm": "rms", "bias": True},
    "residual": {"add": True, "bias": True},
    "gated": {"norm": "rms", "gated": True, "activation": "silu"},
    "gated-gelu": {"gated": True, "activation": "gelu_tanh", "add": True},
    "layer-normed": {"norm": "layer", "bias": True, "activation": "gelu"},
}


def random_norm(channels, dtype, kind="rms", offset=1.0):
    bias = randn(channels, dtype=dtype) if kind == "layer" else None
    return Norm(randn(channels, dtype=dtype), 1e-5, bias, kind == "layer", offset=offset)


def matrices(ops, twin, outputs, inputs, gated=False):
    values = (randn(outputs, inputs, dtype=torch.float32) * inputs**-0.5).to(ops.dtype)
    pair = ops.matrix(outputs, inputs, gated), twin.matrix(outputs, inputs, gated)
    for matrix in pair:
        matrix.write(0, values)
    return pair


def check_linear(ops, twin, tokens, outputs, inputs, form):
    dtype, gated = ops.dtype, form.get("gated", False)
    ours, theirs = matrices(ops, twin, outputs * (1 + gated), inputs, gated)
    x, residual = randn(tokens, inputs, dtype=dtype), randn(tokens, outputs, dtype=dtype)
    bias = randn(ours.outputs, dtype=dtype) if form.get("bias") else None
    norm = "norm" in form and random_norm(inputs, dtype, form["norm"], form.get("offset", 1.0))
    common = {"norm": norm or None, "activation": form.get("activation")}
    expected = twin.linear(
        x.float(),
        theirs,
        bias=None if bias is None else bias.float(),
        add_to=residual.float().clone() if form.get("add") else None,
        **common,
    )
    actual = ops.linear(x, ours, bias=bias, add_to=residual if form.get("add") else None, **common)
    assert_near(actual, expected, dtype)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("tokens", "exact"), [(1, False), (5, False), (130, False), (70, True)])
def test_linear(form, tokens, exact):
    check_linear(*both_ops(HALF, exact, as_hopper=True), tokens, 75, 200, FORMS[form])


@pytest.mark.parametrize("tokens", [1, 20])
def test_linear_in_float32_with_long_rows(tokens):
    check_linear(*both_ops(torch.float32), tokens, 19, 2200, FORMS["gated"])


@pytest.mark.parametrize("form", ["residual", "gated"])
def test_products_whose_inputs_are_split_leave_their_counters_at_zero(form, monkeypatch):
    from headrace.kernels.gpu import tiling
    from headrace.kernels.gpu.products import Tiles

    monkeypatch.setattr(tiling, "fast_tiles", lambda *_: Tiles(16, 32, 64, 3, prefetched=128))
    ops, twin = both_ops(HALF)
    for tokens in (3, 21):
        check_linear(ops, twin, tokens, 75, 400, FORMS[form])


@needs_gpu
@pytest.mark.parametrize(
    ("width", "dtype"),
    [(256, torch.float16), (224, torch.bfloat16), (192, torch.bfloat16)],
    ids=str,
)
def test_gated_products_of_many_tokens(width, dtype, monkeypatch):
    monkeypatch.setattr("headrace.kernels.gpu.hopper.gated.choose_width", lambda *_: width)
    for size in (130, 72, 200), (777, 1000, 64), (2400, 3072, 1024):
        check_linear(*both_ops(dtype), *size, {"gated": True, "activation": "silu"})


@needs_gpu
@pytest.mark.parametrize(
    ("shape", "tokens", "form", "dtype"),
    [
        ((1, 32, 4, 1), 3, "normed", torch.bfloat16),
        ((1, 96, 2, 2), 77, "normed", torch.bfloat16),
        ((2, 128, 1, 2), 251, "residual", torch.float16),
        ((2, 64, 2, 1), 100, "residual", torch.bfloat16),
        ((3, 224, 1, 1), 190, "gated", torch.bfloat16),
        ((1, 64, 1, 2), 61, "gated", torch.float16),
    ],
    ids=str,
)
def test_streamed_products_on_hopper(shape, tokens, form, dtype, monkeypatch):
    from headrace.kernels.gpu.hopper import streamed

    monkeypatch.setattr("headrace.kernels.gpu.tiling.takes_streams", lambda *_: True)
    asked = []
    monkeypatch.setattr(
        streamed, "choose_shape", lambda *size: asked.append(size) or streamed.Shape(*shape)
    )
    for outputs, inputs in (72, 320), (1000, 2112), (20_000, 448):
        check_linear(*both_ops(dtype), tokens, outputs, inputs, FORMS[form] | {"offset": 0.0})
    assert len(asked) == 3


@given(st.integers(1, 384), st.integers(1, 8000), st.integers(1, 500), st.integers(8, 144))
def test_every_product_has_a_streamed_shape_that_covers_it(tokens, rows, panels, programs):
    from headrace.kernels.gpu.hopper import streamed

    for gated, *adapters in (False,), (True,), (False, 8, 48):
        size = streamed.Size(tokens, 16 * rows, 128 * panels, gated, *adapters)
        shape = streamed.choose_shape(programs, size)
        tiles = -(-tokens // (64 * shape.groups)) * size.columns(shape.width)
        assert shape.width <= 224 and shape.width % (16 << gated) == 0
        assert shape.splits == 1 or (2 * tiles <= programs and panels > shape.depth)


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 4, 24, 64, 128, 136, 208, 256, 320, 1000])
def test_linear_at_a_real_size(tokens):
    ops, twin = both_ops(HALF)
    check_linear(ops, twin, tokens, 3072, 1024, FORMS["gated"] | {"offset": tokens // 8 % 2})
    check_linear(ops, twin, tokens, 1024, 3072, {"add": True})


@needs_gpu
def test_deterministic_products_do_not_depend_on_the_batch():
    ops, twin = both_ops(HALF, deterministic=True)
    matrix, _ = matrices(ops, twin, 6144, 1024, gated=True)
    x, norm = randn(1000, 1024, dtype=HALF), random_norm(1024, HALF)
    whole = ops.linear(x, matrix, norm=norm, activation="silu")
    for count in (1, 7, 64, 100, 200, 300):
        assert torch.equal(
            ops.linear(x[:count], matrix, norm=norm, activation="silu"), whole[:count]
        )


@pytest.mark.parametrize("tokens", [1, 6, pytest.param(400, marks=needs_gpu)])
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_logits(tokens, softcap):
    ops, twin = both_ops(HALF, as_hopper=True)
    ours, theirs = matrices(ops, twin, 101, 96)
    x, norm = randn(tokens, 96, dtype=HALF), random_norm(96, HALF)
    actual, expected = torch.zeros(2, tokens, 101, device=DEVICE)
    ops.logits(x, ours, norm, actual, softcap)
    twin.logits(x.float(), theirs, norm, expected, softcap)
    assert_near(actual, expected, HALF)


@each_dtype
def test_embed_normalize_and_copy(dtype):
    ops, twin = both_ops(dtype)
    ours, theirs = matrices(ops, twin, 9, 2100)
    ids = ints([3, 0, 8, 3])
    x = ops.embed(ours, ids, 2.0, add_to=ops.embed(ours, ids.flip(0)))
    assert_near(x, twin.embed(theirs, ids, 2.0, add_to=twin.embed(theirs, ids.flip(0))), dtype)
    assert not ops.embed(ours, ints([-1, 9])).any()

    norm = replace(random_norm(2100, dtype, "layer"), offset=0.0)
    expected = twin.normalize(x.float(), norm, add_to=x.float().clone())
    assert_near(ops.normalize(x, norm, add_to=x.clone()), expected, dtype)

    wide = x.new_zeros(2, 4200)
    ops.copy_rows(x, wide[:, 2100:], ints([2, 1]))
    assert torch.equal(wide[:, 2100:], x[[2, 1]])
    assert not wide[:, :2100].any()


@needs_gpu
def test_a_recording_follows_its_inputs_and_repeats_foreign_calls():
    ops, _ = both_ops(HALF)
    x, middle, out = torch.zeros(3, 4, 64, dtype=HALF, device=DEVICE)

    def step():
        ops.copy_rows(x, middle)
        ops.foreign(lambda: middle.copy_(middle.cpu() + 1))
        ops.copy_rows(middle, out)

    replay = ops.record(step)
    for value in (2, 5):
        x.fill_(value)
        replay()
        assert (out == value + 1).all()
