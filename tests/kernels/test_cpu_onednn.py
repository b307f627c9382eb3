"""The path to AMX, forced on: oneDNN then runs the same calls with this CPU's instructions."""

import pytest
import torch
from torch.testing import assert_close

from headrace.kernels.cpu import library, onednn
from tests.kernels.cpu_cases import cpu_ops, filled, random_norm, threads

ISA = "avx512bf16"
_built = library.built_libraries().get(ISA)
pytestmark = pytest.mark.skipif(not (_built and _built.supported), reason="needs AVX-512 BF16")


@pytest.fixture
def ops():
    torch.manual_seed(0)
    return cpu_ops(ISA, torch.bfloat16, onednn=True)


def test_it_is_found_on_a_cpu_with_amx_unless_turned_off(monkeypatch):
    monkeypatch.delenv("HEADRACE_CPU_ONEDNN", raising=False)
    monkeypatch.setattr(onednn, "describes_cpu", lambda word: False)
    assert onednn.functions() == onednn.ABSENT
    monkeypatch.setattr(onednn, "describes_cpu", lambda word: word == "amx_bf16")
    assert all(onednn.functions())
    monkeypatch.setenv("HEADRACE_CPU_ONEDNN", "0")
    assert onednn.functions() == onednn.ABSENT


def test_a_torch_without_the_functions_leaves_our_own_kernels(monkeypatch):
    monkeypatch.setenv("HEADRACE_CPU_ONEDNN", "1")
    monkeypatch.setattr(onednn, "_SYMBOLS", ("renamed", "too"))
    assert onednn.functions() == onednn.ABSENT


@pytest.mark.parametrize("one_stream", [False, True])
@pytest.mark.parametrize(("count", "inputs"), [(16, 45), (33, 64), (150, 4100)])
def test_products_equal_our_own_with_everything_fused(ops, monkeypatch, one_stream, count, inputs):
    monkeypatch.setattr("headrace.kernels.cpu.matrix.prefers_one_stream", lambda: one_stream)
    matrix = filled(ops, torch.randn(86, inputs) / inputs**0.5, gated=True)
    x, residual = torch.randn(count, inputs), torch.randn(count, 43)
    x[3, 7] = torch.nan
    fused = {"norm": random_norm(inputs), "bias": torch.randn(86), "activation": "silu"}
    expected = cpu_ops(ISA, torch.bfloat16).linear(x, matrix, add_to=residual.clone(), **fused)
    with threads(2):
        actual = ops.linear(x, matrix, add_to=residual, **fused)
    assert_close(actual, expected, atol=1e-4, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    ("count", "deterministic", "taken"), [(16, False, True), (15, False, False), (16, True, False)]
)
def test_only_large_products_take_it_and_no_deterministic_ones(
    monkeypatch, count, deterministic, taken
):
    ops, encode, calls = cpu_ops(ISA, torch.bfloat16, deterministic, True), _built.encode, []
    matrix = filled(ops, torch.ones(32, 32))
    monkeypatch.setattr(_built, "encode", lambda *call: calls.append(call[1]) or encode(*call))
    assert (ops.linear(torch.ones(count, 32), matrix) == 32).all()
    assert all(calls[0][-2:]) == taken
