"""What a launch does before it calls itself ready, and what it keeps for the next one."""

import logging
import re

import pytest
import torch

from headrace.runner import Runner
from tests.harness import Harness


def test_phases_are_timed_and_trial_requests_run_before_the_first(tiny_model, monkeypatch, caplog):
    def watched(runner, plan):
        arrived.extend(arrival.request for arrival in plan.arrivals)
        return launch(runner, plan)

    arrived, launch = [], Runner.launch
    monkeypatch.setattr(Runner, "launch", watched)
    caplog.set_level(logging.INFO, "headrace")
    with Harness(tiny_model, skip_server_warmup=False) as engine:
        assert engine.scheduler.idle and not engine.scheduler.load().cached_tokens
    assert {bool(request.sampling.temperature) for request in arrived} == {False, True}
    assert {bool(request.scoring) for request in arrived} == {False, True}
    assert re.search(r"weights [\d.]+ s, sizing [\d.]+ s, warm-up [\d.]+ s", caplog.text)


def test_a_gpu_without_a_c_compiler_is_told_to_install_one(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    from headrace.kernels import gpu

    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gpu.unavailable() == "Triton needs a C compiler; install gcc"


def test_a_second_start_compiles_no_cuda_kernel_again(monkeypatch, tmp_path):
    module = pytest.importorskip("headrace.kernels.gpu.hopper.nvrtc")
    if not module._compiles():
        pytest.skip("needs NVRTC")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = module.build("", torch.bfloat16, {})
    monkeypatch.setattr(module.nvrtc, "nvrtcCreateProgram", lambda *_: 1 / 0)
    assert module.build("", torch.bfloat16, {}) == first
    with pytest.raises(ZeroDivisionError):
        module.build("", torch.float16, {})
