"""Wherever an abort finds a request, all that it held is let go and nobody else is harmed."""

import pytest

from headrace.core.request import Grammar
from tests.drafting.drafts import speculating
from tests.harness import Answer, Harness, random_prompts
from tests.lora.adapters import Tuned, adapted
from tests.ranks.teams import DPA, PP, team
from tests.tiny import END_ID

PROMPTS = random_prompts([50, 33, 48], shared=32)
OPTIONS = speculating("NGRAM") | {
    "chunked_prefill_size": 32,
    "max_total_tokens": 176,
    "schedule_conservativeness": 0,
    "max_loras_per_batch": 1,
    "max_loaded_loras": 1,
}
HOST_TIER = {"enable_hierarchical_cache": True, "hicache_ratio": 4}


@pytest.fixture(scope="module")
def tuned(tiny_model, tmp_path_factory):
    return Tuned(tiny_model, tmp_path_factory.mktemp("adapters"), one={"r": 2}, two={"r": 3})


def jobs(engine):
    form = Grammar(kind="regex", source="[a-z]{200}")
    rules = {"frequency_penalty": 0.5, "grammar": form, "stop_token_ids": (END_ID,)}
    return [
        adapted(engine, None, PROMPTS[0], 30),
        adapted(engine, "one", PROMPTS[1], 4),
        adapted(engine, "two", PROMPTS[2], 30, **rules),
    ]


def state_of(engine, job, answer):
    for scheduler in getattr(engine.scheduler, "members", [engine.scheduler]):
        if (ticket := scheduler._roster.tickets.get(job.key)) is None:
            continue
        if ticket.gates_passed < len(scheduler._waiting._gates):
            gate = type(scheduler._waiting._gates[ticket.gates_passed]).__name__
            return {"AdapterGate": "without a slot"}.get(gate, "compiling")
        if ticket in scheduler._waiting.queue:
            return "preempted" if ticket.preemptions else "queued"
        return "decoding" if answer.tokens else "reading its prompt"
    return None


def abort_when(engine, state):
    requests = jobs(engine)
    if state == "without a slot":
        engine.run(jobs(engine)[-1:])  # so that it does not wait for its grammar instead
    if state == "reading its prompt":  # what is left of a cached one is read within one step
        assert engine.scheduler.flush_cache()
    answers, victim = {job.key: Answer() for job in requests}, requests[-1]
    for job in requests:
        engine.scheduler.add(job)
    while True:
        engine.step(answers)
        if state == "preempted" and answers[victim.key].tokens:
            engine.scheduler.retract()
        if state_of(engine, victim, answers[victim.key]) == state:
            break
        assert not engine.scheduler.idle, f"it was never {state}"
    engine.scheduler.abort(victim.key)
    engine.step(answers)
    while not engine.scheduler.idle:
        engine.step(answers)
    return requests, list(answers.values())


def assert_nothing_is_held(engine):
    engine.scheduler.audit()
    assert engine.scheduler.load().used_tokens == 0
    adapters = engine.loop.controls["unload_adapter"].__self__
    assert not (adapters._users or adapters._admitted or adapters._without_slot)
    assert not engine.assembly.team.opened
    assert engine.assembly.grammars is None or not engine.assembly.grammars._cursors
    if (tiers := engine.assembly.tiers) is not None:
        tiers.host.frames.audit()


def check_every_state(engine, tuned):
    states = ["compiling", "without a slot", "reading its prompt", "decoding", "preempted"]
    for state in states:
        requests, answers = abort_when(engine, state)
        assert answers[2].finish.reason == "abort", state
        for name, job, answer in zip([None, "one"], requests, answers, strict=False):
            tuned.check(name, job, answer)
        assert_nothing_is_held(engine)


def test_with_adapters_a_grammar_drafts_and_a_host_tier(tuned):
    with Harness(tuned.base, depth=2, lora_paths=tuned.paths, **OPTIONS, **HOST_TIER) as engine:
        check_every_state(engine, tuned)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [PP, DPA], ids=["stages", "attention-groups"])
def test_on_several_ranks(tuned, layout):
    with team(tuned.base, layout, lora_paths=tuned.paths, **OPTIONS) as engine:
        check_every_state(engine, tuned)
