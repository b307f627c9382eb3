import numpy as np
import pytest
import torch
from scipy.special import log_softmax

from headrace.core.plan import Scores
from headrace.core.request import Scoring
from headrace.decoding import score_prompt
from headrace.engine.fitting.devices import choose_ops
from tests.decoding.stepper import DEVICE, Stepper, ints, request

VOCAB = 50
PENALTIES = {"frequency_penalty": 0.3, "presence_penalty": -0.7, "repetition_penalty": 1.4}
# Two branches: the root, 7, 7, 9 and the root, 8, 7.
TREE = [(0, 7), (0, 8), (1, 7), (2, 7), (3, 9)]
PATHS = [[], [7], [8], [7, 7], [8, 7], [7, 7, 9]]


def random_logits(count, seed=0):
    return np.random.default_rng(seed).normal(0, 2, (count, VOCAB)).astype(np.float32)


def penalized(logits, output, frequency_penalty=0, presence_penalty=0, repetition_penalty=1):
    logits = logits.copy()
    for token in set(output):
        value = logits[token] - frequency_penalty * output.count(token) - presence_penalty
        logits[token] = value / repetition_penalty if value > 0 else value * repetition_penalty
    return logits


@pytest.mark.parametrize("penalties", [PENALTIES, *({k: v} for k, v in PENALTIES.items())])
def test_penalties_count_all_the_output_and_none_of_the_prompt(penalties):
    stepper, output = Stepper(VOCAB), []
    stepper.admit(2, request(**penalties))
    for seed in range(20):
        logits = random_logits(1, seed % 3)
        step = stepper.step({2: 1}, logits)
        assert step.logits[0] == pytest.approx(penalized(logits[0], output, **penalties), abs=1e-5)
        output += step.tokens[0]
    assert len(set(output)) < len(output)


def test_penalties_follow_each_path_and_keep_only_the_accepted_one():
    stepper = Stepper(VOCAB)
    stepper.admit(0, request())
    stepper.admit(1, request(temperature=0, **PENALTIES), output=[7, 5])
    stepper.draft(1, TREE)
    logits = random_logits(7)
    logits[1, 8] = logits[3, 7] = logits[5, 20] = 40
    step = stepper.step({0: 1, 1: 6}, logits)
    expected = [
        penalized(own, [7, 5, *path], **PENALTIES)
        for own, path in zip(logits[1:], PATHS, strict=True)
    ]
    assert step.logits == pytest.approx(np.array([logits[0], *expected]), abs=1e-5)
    assert step.tokens[1] == [8, 7, 20]
    after = stepper.step({1: 1}, logits[:1]).logits[0]
    assert after == pytest.approx(penalized(logits[0], [7, 5, 8, 7, 20], **PENALTIES), abs=1e-5)


def test_bias_is_added_after_the_penalties():
    stepper = Stepper(VOCAB)
    stepper.admit(0, request(logit_bias=((5, 2.5), (0, -1.0)), **PENALTIES), output=[5])
    stepper.admit(1, request(logit_bias=((49, 100.0),)))
    logits = random_logits(3)
    step = stepper.step({1: 2, 0: 1}, logits)
    logits[2] = penalized(logits[2], [5], **PENALTIES)
    logits[2, [5, 0]] += [2.5, -1]
    logits[:2, 49] += 100
    assert step.logits == pytest.approx(logits, abs=1e-5)


def test_stop_tokens_are_forbidden_by_depth_until_the_minimum_is_out():
    stepper = Stepper(VOCAB)
    stepper.admit(0, request(min_new_tokens=3, stop_token_ids=(2, 11)), output=[5])
    stepper.draft(0, TREE)
    banned = np.isinf(stepper.step({0: 6}, random_logits(6)).logits)
    expected = [[2, 11] if len(path) < 2 else [] for path in PATHS]
    assert [np.flatnonzero(row).tolist() for row in banned] == expected
    assert not stepper.sampler.is_plain(np.array([0]))
    stepper.step({0: 1}, random_logits(1))
    assert stepper.sampler.is_plain(np.array([0]))


def test_a_new_arrival_replaces_all_that_its_row_held():
    stepper, logits = Stepper(VOCAB), random_logits(1)
    busy = {"logit_bias": ((5, 9.0),), "min_new_tokens": 9, "stop_token_ids": (2,), **PENALTIES}
    stepper.admit(0, request(scoring=Scoring(), **busy), output=[6, 6])
    stepper.step({0: 1}, logits)
    stepper.admit(0, request(**PENALTIES))
    step = stepper.step({0: 1}, logits)
    assert (step.logits == logits).all()
    assert not step.pending.collect().scores
    stepper.admit(0, request())
    assert stepper.sampler.is_plain(np.array([0, 1]))


@pytest.mark.parametrize("extreme", [{"temperature": 1e-30}, {"top_p": 1e-12}, {"top_k": 1}])
def test_extreme_settings_are_greedy(extreme):
    stepper, logits = Stepper(VOCAB), random_logits(8)
    for row in range(8):
        stepper.admit(row, request(seed=row, **extreme))
    assert (
        stepper.step(dict.fromkeys(range(8), 1), logits).tokens
        == logits.argmax(1)[:, None].tolist()
    )


@pytest.mark.parametrize(
    ("variable", "temperature", "scale"),
    [
        (None, 0.5, 0.5),
        (None, 0, 1),
        ("SGLANG_RETURN_ORIGINAL_LOGPROB", 0.5, 1),
        ("HEADRACE_RETURN_ORIGINAL_LOGPROB", 0.5, 1),
    ],
)
def test_scores_follow_the_accepted_path(monkeypatch, variable, temperature, scale):
    if variable:
        monkeypatch.setenv(variable, "1")
    stepper = Stepper(VOCAB)
    settings = {"temperature": temperature, "top_k": 1, "logit_bias": ((4, 1.0),)}
    stepper.admit(0, request())
    stepper.admit(1, request(scoring=Scoring(top=5, token_ids=(30,))))
    stepper.admit(2, request(scoring=Scoring(top=3, token_ids=(9, 4, 9)), **settings))
    stepper.draft(2, TREE)
    logits = random_logits(8)
    logits[2, 8] = logits[4, 7] = 9
    step = stepper.step({0: 1, 1: 1, 2: 6}, logits)
    scores = step.pending.collect().scores
    assert scores.keys() == {1, 2}
    assert scores[1].asked_logprobs[0] == pytest.approx(log_softmax(logits[1])[[30]], abs=1e-5)
    expected = log_softmax(step.logits[[2, 4, 6]] / scale, 1)
    assert scores[2].logprobs == pytest.approx(expected[range(3), step.tokens[2]], abs=1e-5)
    assert (scores[2].top_ids == np.argsort(-expected)[:, :3]).all()
    assert scores[2].top_logprobs == pytest.approx(-np.sort(-expected)[:, :3], abs=1e-5)
    assert scores[2].asked_logprobs == pytest.approx(expected[:, [9, 4, 9]], abs=1e-5)


def test_prompt_scores_do_not_depend_on_the_slices():
    logits = torch.randn(40, 5000, generator=torch.manual_seed(0)).round(decimals=1).to(DEVICE)
    targets, scoring = ints(range(40)), Scoring(top=20, token_ids=(1, 2))
    ops = choose_ops(DEVICE, torch.float32, deterministic=True)
    whole = score_prompt(ops, logits, targets, scoring).collect()
    parts = zip(logits.split([1, 32, 7]), targets.split([1, 32, 7]), strict=True)
    joined = Scores.join([score_prompt(ops, *part, scoring).collect() for part in parts])
    for name in whole.__struct_fields__:
        assert np.array_equal(getattr(whole, name), getattr(joined, name))
    expected = logits.double().log_softmax(1).cpu().numpy()
    assert whole.logprobs == pytest.approx(expected.diagonal(), abs=1e-5)
    assert (whole.top_ids == np.argsort(-expected, kind="stable")[:, :20]).all()


def test_a_row_of_nan_fails_alone():
    stepper, logits = Stepper(VOCAB), random_logits(2)
    for row in (0, 1):
        stepper.admit(row, request(scoring=Scoring(top=2), temperature=0, **PENALTIES))
    logits[1, 3] = np.nan
    step = stepper.step({0: 1, 1: 1}, logits)
    assert step.tokens == [[logits[0].argmax()], [-1]]
    assert step.pending.collect().scores[0].logprobs == pytest.approx(log_softmax(logits[0]).max())
