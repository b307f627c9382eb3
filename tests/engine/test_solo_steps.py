"""Attention hears of the steps in which each row has one token and shares no prefix."""

import pytest
import torch

from headrace.engine.fitting import devices
from tests.harness import Harness, random_prompts
from tests.tiny import is_greedy, tiny_checkpoint

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("shared", [0, 640])
def test_the_promise_is_made_exactly_where_it_holds(tmp_path, monkeypatch, shared):
    tiny_checkpoint(tmp_path, num_hidden_layers=1)
    ops, steps = devices.choose_ops(DEVICE, torch.float32, False, 0), []
    divide, attend = ops.divide_attention, ops.attend

    def dividing(heads, layout):
        steps.append([bool(layout.counts.max() > 1), bool(layout.prefixes)])
        return divide(heads, layout)

    def attending(queries, heads, pages, paging, *more, **named):
        steps[-1].append(paging.solo)
        return attend(queries, heads, pages, paging, *more, **named)

    monkeypatch.setattr(ops, "solo_sizes", range(1, 999))
    monkeypatch.setattr(ops, "divide_attention", dividing)
    monkeypatch.setattr(ops, "attend", attending)
    prompts = random_prompts(range(5, 17), shared=shared)
    with Harness(tmp_path, ops=ops, disable_cuda_graph=True) as harness:
        steps.clear()
        answers = harness.generate(prompts, 4)
    assert all(solo == (not chunked and not sharing) for chunked, sharing, solo in steps)
    assert [False, bool(shared), not shared] in steps
    assert all(is_greedy(tmp_path, p, a.tokens) for p, a in zip(prompts, answers, strict=True))
