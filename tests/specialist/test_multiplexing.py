"""Prompts beside decoding: on green contexts where there is a GPU, else on a late stand-in."""

from collections import deque
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from headrace.core.errors import LaunchError
from headrace.core.messages import Call
from headrace.core.request import Scoring
from headrace.engine.features import multiplexing
from tests.harness import Answer, Harness, random_prompts, request
from tests.tiny import is_greedy

NATIVE = torch.cuda.is_available()
OPTIONS = {"enable_pdmux": True, "chunked_prefill_size": 128, "max_running_requests": 4}


class LateShares:
    """Work happens only after it was asked about several times, as if the device were slow."""

    prompts = nullcontext

    def __init__(self):
        self.queue, self.confined_steps = deque(), 0

    def launch(self, work):
        polls = iter(range(3))

        def synchronize():
            while work in self.queue:
                self.queue.popleft()()

        self.queue.append(work)
        return SimpleNamespace(
            query=lambda: next(polls, None) is None and not synchronize(), synchronize=synchronize
        )

    @contextmanager
    def decoding(self):
        self.confined_steps += 1
        yield


@pytest.fixture(scope="module")
def shared(tiny_model):
    with pytest.MonkeyPatch.context() as patch:
        if not NATIVE:
            patch.setattr(multiplexing, "divide_device", lambda *_: LateShares())
            patch.setattr("headrace.engine.fitting.options._require_gpu", lambda _: None)
        engine = Harness(tiny_model, depth=2, max_total_tokens=2048, **OPTIONS)
    with engine:
        yield engine


@pytest.fixture
def engine(shared, monkeypatch):
    """`beside` lists the chunks that the lane computes."""
    assert shared.scheduler.flush_cache()
    runner, shared.beside = shared.assembly.lane.runner, []
    launch = runner.launch
    monkeypatch.setattr(runner, "launch", lambda *a: (shared.beside.append(a[1]), launch(*a))[1])
    return shared


def begin(engine, prompt):
    """A request that decodes, and a later one with this prompt, which the lane has begun."""
    requests = request([5, 6, 7], 60), request(prompt, 4)
    answers = {each.key: Answer() for each in requests}
    for each in requests:
        engine.scheduler.add(each)
        engine.step(answers)
    assert engine.assembly.lane.busy
    return requests[1], answers


def finish(engine, answers):
    while not engine.scheduler.idle:
        engine.step(answers)
    engine.scheduler.audit()
    return list(answers.values())


def test_long_prompts_are_computed_beside_decoding_and_answers_stay(engine, tiny_model):
    long, longer = random_prompts([300, 400], shared=100)
    prompts = [[5, 6, 7], long, longer, long, *random_prompts([40], seed=1)]
    requests = [request(prompt, 80 if n == 0 else 6) for n, prompt in enumerate(prompts)]
    answers = engine.run(requests, steps_between=1)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer.finish.reason == "length" and is_greedy(tiny_model, prompt, answer.tokens)
    assert [chunk.start for chunk in engine.beside] == [0, 128, 256, 96, 224, 352, 480]


@pytest.mark.skipif(NATIVE, reason="counts the stand-in's steps")
def test_decoding_goes_on_within_its_share_and_then_has_the_whole_device(engine):
    shares = engine.assembly.lane.shares
    before = shares.confined_steps
    _, answers = begin(engine, *random_prompts([500]))
    decoding, waiting = answers.values()
    while engine.assembly.lane.busy:
        engine.step(answers)
    confined = shares.confined_steps - before
    assert len(decoding.tokens) >= confined > 8 and not waiting.tokens
    finish(engine, answers)
    assert shares.confined_steps - before == confined


def test_what_the_lane_would_not_help_goes_to_the_scheduler(engine, tiny_model):
    alone, scored, huge = random_prompts([300, 300, 1020])
    engine.generate([alone], 2)
    scoring = Scoring(prompt_from=1)
    requests = [request([5] * 20, 30), request(scored, 2, scoring=scoring), request(huge, 2)]
    _, answer, last = engine.run(requests, steps_between=2)
    assert len(answer.prompt_scores.logprobs) == 299 and is_greedy(tiny_model, huge, last.tokens)
    assert not engine.beside


def test_a_crowd_that_fills_the_pool_keeps_its_answers(engine, tiny_model):
    prompts = random_prompts([20, 300, 450, 280, 600, 30, 330, 400], shared=20, seed=2)
    answers = engine.run([request(prompt, 70) for prompt in prompts], steps_between=4)
    assert engine.beside
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer.tokens) == 70 and is_greedy(tiny_model, prompt, answer.tokens)


def test_an_abort_waits_for_the_device_and_caches_nothing_unfinished(engine, tiny_model):
    [prompt] = random_prompts([500])
    aborted, answers = begin(engine, prompt)
    engine.scheduler.abort(aborted.key)
    assert NATIVE or not engine.assembly.lane.shares.queue
    first, second = finish(engine, answers)
    assert is_greedy(tiny_model, [5, 6, 7], first.tokens) and second.finish.reason == "abort"
    [again] = engine.generate([prompt], 4)
    assert again.cached_tokens == 0 and is_greedy(tiny_model, prompt, again.tokens)


def test_a_flush_during_a_pause_makes_the_prompt_begin_again(engine, tiny_model):
    [prompt] = random_prompts([500])
    _, answers = begin(engine, prompt)
    replies = []
    for name, arguments in ("pause", {"mode": "retract"}), ("flush_cache", {}), ("continue", {}):
        engine.loop._obey(Call(0, name, arguments), SimpleNamespace(send=replies.append))
    assert replies[-2].value is True and not engine.assembly.lane.busy
    assert is_greedy(tiny_model, prompt, finish(engine, answers)[1].tokens)


def test_the_lanes_work_is_not_reported_as_a_cache_hit(engine):
    [prompt] = random_prompts([500])
    engine.generate([prompt[:40]], 1)
    late, _ = begin(engine, prompt)
    sent = []
    channel = SimpleNamespace(send=sent.append, receive=None)
    channel = multiplexing.LaneChannel(engine.assembly.lane, channel)
    while not engine.scheduler.idle:
        engine.loop.step()
        engine.loop._report(channel)
    assert {s.key: s.cached_tokens for each in sent for s in each.starts} == {late.key: 32}
    assert late.key not in engine.assembly.lane.found


@pytest.mark.parametrize(
    ("options", "words"),
    [({"device": "cpu"}, "needs an NVIDIA GPU"), ({"tp_size": 2}, "combined with --tp-size")],
)
def test_what_cannot_work_is_refused(tiny_model, options, words):
    with pytest.raises(LaunchError, match=words):
        Harness(tiny_model, **OPTIONS | options)
