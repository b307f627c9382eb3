"""The kernels for integer codes, against products of decoded weights and rounded inputs."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from headrace.kernels.coding import Coded, Coding, encode
from headrace.kernels.operands import ExpertWeights, Routes
from tests.kernels.cpu_cases import (
    cpu_ops,
    each_instruction_set,
    filled,
    ints,
    needs_kernels,
    threads,
)

pytestmark = [needs_kernels, each_instruction_set]

CODINGS = (
    Coding("int4", 32, precision="float16"),
    Coding("int4", 16, offsets=True),
    Coding("int4", 128, offsets=True, precision="bfloat16", order=1),
    Coding("int8", 32, offsets=True, width=5),
    Coding("int8", 16, width=5),
    Coding("int8", 64, width=6),
    Coding("int8", 32, precision="float16"),
    Coding("int8", 16, offsets=True),
    Coding("int8"),
)
each_coding = pytest.mark.parametrize("coding", CODINGS, ids=range(len(CODINGS)))


@pytest.fixture(autouse=True, params=[False, True], ids=["streams", "one-stream"])
def _each_layout(request, monkeypatch):
    monkeypatch.setattr("headrace.kernels.cpu.matrix.prefers_one_stream", lambda: request.param)


def rounded(x):
    blocks = functional.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    peaks = blocks.abs().amax(2, keepdim=True).clamp(min=1e-30)
    codes = (blocks * (torch.tensor(127.0) / peaks)).round()
    return (codes * (peaks / 127)).flatten(1)[:, : x.shape[1]]


def coded_matrix(ops, coding, outputs, inputs, gated=False):
    """With a row of the lowest code and one of the highest, which make the largest sums."""
    coded = encode(torch.randn(outputs, inputs) / inputs**0.5, coding)
    limit = 2 ** (coding.used_bits - 1)
    coded.codes[0], coded.codes[1] = -limit, limit - 1
    order = torch.randperm(inputs) if coding.order else None
    factors = coded.factors if coded.scales is None else torch.rand(outputs) + 0.5
    coded = replace(coded, order=order, factors=factors)
    matrix = ops.matrix(outputs, inputs, gated, coding)
    matrix.write_codes(5, coded[5:])
    matrix.write_codes(0, coded[:5])
    return matrix, coded


def product(x, coded):
    x = x if coded.order is None else x[:, coded.order]
    return rounded(x) @ replace(coded, order=None).decode().T


@each_coding
def test_rows_come_back_exactly(isa, coding):
    ops = cpu_ops(isa, torch.bfloat16)
    matrix, coded = coded_matrix(ops, coding, 70, 150)
    assert torch.equal(ops.embed(matrix, ints(range(70))), coded.decode())
    values = torch.randn(4, 150)
    matrix.write(33, values)
    assert (matrix.read(33, 4) - values).norm() < 4 / 2**coding.used_bits * values.norm()
    with pytest.raises(ValueError, match="do not fit"):
        matrix.write_codes(69, coded[:2])


@each_coding
def test_products_are_those_of_rounded_inputs_whatever_the_batch(isa, coding):
    ops = cpu_ops(isa, torch.bfloat16)
    matrix, coded = coded_matrix(ops, coding, 70, 150)
    x = torch.randn(21, 150)
    x[0], x[1], x[2] = 1, -1, 0
    with threads(2):
        together = ops.linear(x, matrix)
    torch.testing.assert_close(together, product(x, coded), atol=1e-4, rtol=1e-5)
    for count in range(1, 9):
        assert torch.equal(ops.linear(x[:count], matrix), together[:count])


def test_a_gated_product_takes_a_bias_and_a_residual(isa):
    ops = cpu_ops(isa, torch.bfloat16)
    matrix, coded = coded_matrix(ops, CODINGS[1], 80, 96, gated=True)
    x, bias, residual = torch.randn(9, 96), torch.randn(80), torch.randn(9, 40)
    gate, values = (product(x, coded) + bias).chunk(2, 1)
    expected = residual + functional.silu(gate) * values
    actual = ops.linear(x, matrix, bias=bias, activation="silu", add_to=residual)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)


def test_an_input_that_is_no_number_spoils_its_own_token_only(isa):
    ops, x = cpu_ops(isa, torch.bfloat16), torch.randn(3, 64)
    x[0, 40], x[1, 3] = torch.nan, torch.inf
    y = ops.linear(x, coded_matrix(ops, CODINGS[0], 32, 64)[0])
    assert not y[:2].isfinite().any()
    assert y[2].isfinite().all()


@pytest.mark.parametrize("second", [CODINGS[6], None], ids=["int8", "float16"])
def test_experts_may_have_two_codings(isa, second):
    torch.manual_seed(0)
    ops, count, hidden, inner = cpu_ops(isa, torch.float16), 3, 96, 64
    up, ups = coded_matrix(ops, CODINGS[3], 2 * count * inner, hidden, gated=True)
    down, downs = coded_matrix(ops, second or CODINGS[6], count * hidden, inner)
    if second is None:
        downs = downs.decode().half().float()
        down = filled(ops, downs)
    x, routes = torch.randn(80, hidden), Routes(ints([[0, 2], [1, 0]] * 40), torch.rand(80, 2))
    actual = ops.run_experts(x, routes, ExpertWeights(count, up, down, "silu"))

    expected = torch.zeros_like(x)
    gate, values = product(x, ups).chunk(2, 1)
    for expert, y in enumerate((functional.silu(gate) * values).chunk(count, 1)):
        own = downs[expert * hidden : (expert + 1) * hidden]
        y = product(y, own) if isinstance(own, Coded) else y @ own.T
        expected += y * (routes.weights * (routes.experts == expert)).sum(1, keepdim=True)
    # A few activations fall on the other side of a rounding.
    assert (actual - expected).norm() < 1e-3 * expected.norm()
