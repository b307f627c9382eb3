"""Drafts change how many steps an answer takes, and nothing else."""

from functools import cache
from itertools import product

import numpy as np
import pytest
import torch

from headrace.core.errors import LaunchError
from headrace.core.request import Grammar, Scoring
from headrace.engine import rank
from headrace.engine.features import speculation
from tests.drafting.drafts import (
    altered_copy,
    blurred_copy,
    contrary_copy,
    head_tensors,
    save_head,
    speculating,
)
from tests.harness import Harness, random_prompts, request
from tests.tiny import (
    END_ID,
    VOCAB_SIZE,
    is_greedy,
    reference_greedy,
    reference_logprobs,
    tiny_checkpoint,
)

CHAIN, TREE = (3, 1, 4), (4, 3, 10)
TIGHT = {"max_total_tokens": 384, "schedule_conservativeness": 0}
PROMPTS = random_prompts([1, 15, 16, 17, 70]) + random_prompts([3, 20, 33], shared=130, seed=1)
# Forced text longer than the tiny models' window, between stretches that are free.
FORM = Grammar(
    kind="regex", source=r"([a-z]{6} is the 0123456789 QUICKEST QWERTY JUMPING FOX, ){3}[0-9]{8}"
)
RULES = {"frequency_penalty": 0.4, "repetition_penalty": 1.2, "logit_bias": ((9, 2.0),)}


@pytest.fixture(scope="module")
def drafters(tiny_model, tmp_path_factory):
    new = tmp_path_factory.mktemp
    blurred = blurred_copy(tiny_model, new("blurred"))
    eagle = save_head(new("eagle"), head_tensors("EAGLE", VOCAB_SIZE), VOCAB_SIZE)
    tensors = head_tensors("EAGLE3", VOCAB_SIZE, draft_tokens=list(range(3, 300, 2)))
    eagle3 = save_head(new("e3"), tensors, VOCAB_SIZE, eagle_aux_hidden_state_layer_ids=[0, 1, 1])
    return {
        "ngram": speculating("NGRAM"),
        "adaptive ngram": speculating("NGRAM", adaptive=True),
        "chain": speculating("STANDALONE", blurred, CHAIN),
        "tree": speculating("STANDALONE", blurred, TREE),
        "eagle": speculating("EAGLE", eagle),
        "adaptive eagle3": speculating("EAGLE3", eagle3, adaptive=True),
        "perfect": speculating("STANDALONE", tiny_model, CHAIN),
        "random": speculating("STANDALONE", tiny_checkpoint(new("random"), "qwen3", seed=1), TREE),
        "wrong": speculating("STANDALONE", contrary_copy(tiny_model, new("wrong")), CHAIN),
    }


KINDS = ["ngram", "adaptive ngram", "chain", "tree", "eagle", "adaptive eagle3"]


def answers_of(model, jobs, steps_between=0, **options):
    with Harness(model, **options) as engine:
        return engine.run(jobs, steps_between=steps_between)


@cache
def greedy(model):
    outputs = tokens_of(answers_of(model, [request(prompt, 41) for prompt in PROMPTS]))
    for prompt, tokens in zip(PROMPTS, outputs, strict=True):
        assert len(tokens) == 41 and is_greedy(model, prompt, tokens)
    return outputs


def tokens_of(answers):
    return [answer.tokens for answer in answers]


def steps_of(answers):
    return sum(answer.finish.decode_steps for answer in answers)


@pytest.mark.parametrize(("kind", "steps"), [("perfect", 10), ("wrong", 40), ("random", None)])
def test_greedy_output_does_not_depend_on_the_drafts(tiny_model, drafters, kind, steps):
    answers = answers_of(tiny_model, [request(p, 41) for p in PROMPTS], depth=1, **drafters[kind])
    assert tokens_of(answers) == greedy(tiny_model)
    assert all(answer.finish.drafted_tokens >= 30 for answer in answers)
    assert steps is None or {answer.finish.decode_steps for answer in answers} == {steps}


def test_side_branches_save_steps(tiny_model, drafters):
    chain, tree = (
        answers_of(tiny_model, [request(p, 60) for p in PROMPTS], **drafters["tree"] | shape)
        for shape in ({"speculative_eagle_topk": 1, "speculative_num_draft_tokens": 5}, {})
    )
    assert tokens_of(tree) == tokens_of(chain)
    assert steps_of(tree) < 0.9 * steps_of(chain)


@pytest.mark.parametrize("depth", [1, 2])
def test_an_answer_ends_inside_a_draft(tiny_model, drafters, depth):
    prompt = PROMPTS[1]
    whole = greedy(tiny_model)[1][:12]
    with Harness(tiny_model, depth=depth, page_size=1, **drafters["perfect"]) as engine:
        for count, reason in product(range(1, 10), ["stop", "length"]):
            engine.scheduler.flush_cache()
            limit, stops = (count + 3, (whole[count - 1],)) if reason == "stop" else (count, ())
            [answer] = engine.generate([prompt], limit, stop_token_ids=stops, scoring=Scoring())
            assert (answer.tokens, answer.finish.reason) == (whole[:count], reason)
            assert len(answer.scores.logprobs) == count
            [sequel] = engine.generate([prompt + whole[:11]], 1)
            assert (sequel.cached_tokens, sequel.tokens) == (len(prompt) + count - 1, whole[11:])


@pytest.mark.parametrize("kind", KINDS)
def test_drafts_may_run_past_the_context(tiny_model, drafters, kind):
    options = drafters[kind] | {"context_length": 48, "depth": 2}
    [answer] = answers_of(tiny_model, [request(PROMPTS[2], 32)], **options)
    assert answer.tokens == greedy(tiny_model)[2][:32]


def varied_jobs(new_tokens=50):
    """Sampled, with and without rules, a grammar and scores."""
    scored = {"scoring": Scoring(prompt_from=1, top=2)}
    form = {"grammar": FORM, "stop_token_ids": (END_ID,)}
    extras = [scored, RULES | scored, form, form | RULES | scored] * 2
    return [
        request(prompt, new_tokens, temperature=0.6, top_p=0.95, seed=seed, **extra)
        for seed, (prompt, extra) in enumerate(zip(PROMPTS, extras, strict=True))
    ]


@pytest.fixture(scope="module")
def plain(tiny_model):
    return answers_of(tiny_model, varied_jobs(), disable_jump_forward=True)


@pytest.mark.parametrize("kind", KINDS)
def test_seeds_rules_grammars_and_scores_are_kept(tiny_model, drafters, plain, kind):
    with Harness(tiny_model, depth=2, **TIGHT, **drafters[kind]) as engine:
        drafted = engine.run(varied_jobs(), steps_between=1)
        # Alone, since a full pool narrows every draft.
        [jumping] = engine.run(varied_jobs()[2:3])
    assert tokens_of([*drafted, jumping]) == tokens_of([*plain, plain[2]])
    assert jumping.finish.decode_steps < 25
    for one, other in zip(plain, drafted, strict=True):
        if one.score_parts:
            np.testing.assert_allclose(other.scores.logprobs, one.scores.logprobs, atol=2e-4)
            np.testing.assert_array_equal(other.scores.top_ids[:, 0], one.scores.top_ids[:, 0])


@cache
def one_at_a_time(model, dtype):
    exact = {"enable_deterministic_inference": True, "dtype": dtype}
    with Harness(model, disable_radix_cache=True, disable_jump_forward=True, **exact) as engine:
        return [engine.run([job])[0] for job in varied_jobs(36)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", [None, "ngram", "tree", "adaptive eagle3"])
def test_deterministic_mode_keeps_every_bit(tiny_model, drafters, kind, dtype):
    exact = {"enable_deterministic_inference": True, "dtype": dtype}
    alone = one_at_a_time(tiny_model, dtype)
    busy = {"depth": 2, "chunked_prefill_size": 40} | TIGHT | drafters.get(kind, {})
    busy["max_total_tokens"] = 256
    with Harness(tiny_model, **busy, **exact) as engine:
        cold, warm = engine.run(varied_jobs(36), steps_between=1), engine.run(varied_jobs(36)[::-1])
    assert any(answer.finish.preemptions for answer in cold + warm)
    assert any(answer.cached_tokens for answer in cold + warm)
    for one, other in zip(alone * 2, cold + warm[::-1], strict=True):
        assert one.tokens == other.tokens
        if one.score_parts:
            np.testing.assert_array_equal(other.scores.logprobs, one.scores.logprobs)
            np.testing.assert_array_equal(other.scores.top_logprobs, one.scores.top_logprobs)
        if one.prompt_score_parts:
            np.testing.assert_array_equal(other.prompt_scores.logprobs, one.prompt_scores.logprobs)


def test_deterministic_mode_keeps_every_bit_among_31_others(tiny_model):
    others = [request(prompt, 6) for prompt in random_prompts(range(1, 32))]
    with Harness(tiny_model, enable_deterministic_inference=True) as engine:
        among = engine.run([*others[:15], varied_jobs(6)[4], *others[15:]])[15]
    alone = one_at_a_time(tiny_model, "float32")[4]
    assert among.scores.logprobs.tolist() == alone.scores.logprobs[:6].tolist()
    assert among.prompt_scores.logprobs.tolist() == alone.prompt_scores.logprobs.tolist()


def give_second_chances(ops, monkeypatch):
    """Break the rule: a first draft is also accepted if it is the sample at its own node."""
    accept = ops.accept

    def broken(state, tokens, trees, samples, out):
        wide = (trees.rows >= 0) & (trees.widths > 1)
        firsts, drafts = trees.firsts[wide], tokens.ids[trees.roots[wide] + 1]
        samples[firsts] = torch.where(samples[firsts + 1] == drafts, drafts, samples[firsts])
        accept(state, tokens, trees, samples, out)

    monkeypatch.setattr(ops, "accept", broken)


@pytest.mark.parametrize("sound", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_sampled_tokens_have_the_distribution_of_the_model(tmp_path, monkeypatch, sound):
    """The second case shows that this many draws would notice a fault."""
    vocab, prompt, draws = 5, [3, 4, 1], 4000
    model = tiny_checkpoint(tmp_path / "model", vocab_size=vocab)
    draft = speculating("STANDALONE", blurred_copy(model, tmp_path / "draft"), (2, 2, 4))
    expected = np.zeros((vocab,) * 3)
    for a, b in product(range(vocab), repeat=2):
        first, second, third = reference_logprobs(model, [*prompt, a, b])[-3:]
        expected[a, b] = draws * (first[a] + second[b] + third).exp().numpy()

    def deviations(engine):
        """How far Pearson's statistic is above its mean. Rare triples are counted as one."""
        answers = engine.run([request(prompt, 5, temperature=1, seed=i) for i in range(draws)])
        assert steps_of(answers) < 3.2 * draws
        seen = np.zeros_like(expected)
        np.add.at(seen, tuple(np.array(tokens_of(answers)).T[:3]), 1)
        rare = expected < 5
        seen, wanted = (np.append(x[~rare], x[rare].sum()) for x in (seen, expected))
        freedom = len(wanted) - 1
        return (((seen - wanted) ** 2 / wanted).sum() - freedom) / (2 * freedom) ** 0.5

    with Harness(
        model, depth=1, disable_cuda_graph=not sound, max_running_requests=64, **draft
    ) as engine:
        if sound:
            assert deviations(engine) < 4
        else:
            give_second_chances(engine.assembly.runner._ops, monkeypatch)
            assert deviations(engine) > 8


@pytest.mark.parametrize("depth", [1, 2])
def test_a_wrong_drafter_is_rested_and_a_right_one_is_used(
    tiny_model, drafters, monkeypatch, depth
):
    # These drafters are as large as the model: count them as a tenth of it.
    monkeypatch.setattr(speculation, "_weights_read", lambda model: next(sizes))
    finishes = {}
    for kind in ("wrong", "perfect"):
        sizes = iter([1, 10])
        options = drafters[kind] | {"disable_adaptive_speculation": False, "depth": depth}
        with Harness(tiny_model, **options) as engine:
            finishes[kind] = [engine.generate([[5]], count)[0].finish for count in (200, 900)]
    settling, settled = (finish.drafted_tokens for finish in finishes["wrong"])
    assert 0 < settled - settling < 0.25 * 700, "it should probe now and then, and no more"
    assert finishes["perfect"][1].decode_steps < 900 / 3.8


def test_ngram_drafts_long_chains_only_where_text_repeats(tiny_model, drafters):
    with Harness(tiny_model, **drafters["adaptive ngram"]) as engine:
        _, novel = (engine.generate([[5]], 300, temperature=100, seed=i)[0] for i in range(2))
        [looping] = engine.generate([[5]], 300, logit_bias=((7, 100.0),))
    assert novel.finish.drafted_tokens < 100
    assert looping.finish.decode_steps < 300 / 7


def test_a_draft_model_that_yields_nan_costs_only_time(tiny_model, tmp_path):
    broken = altered_copy(tiny_model, tmp_path, lambda _, x: x * torch.nan)
    [answer] = answers_of(tiny_model, [request([5], 20)], **speculating("STANDALONE", broken, TREE))
    assert answer.tokens == reference_greedy(tiny_model, [5], 20)


def test_a_draft_model_takes_its_share_of_memory(tiny_model, drafters, monkeypatch):
    monkeypatch.setattr(speculation.memory, "measure", lambda _: found)
    found, budget = speculation.memory.Memory(total_bytes=2**36, free_bytes=2**36), 2**23
    weight_bytes = (tiny_model / "model.safetensors").stat().st_size
    options = {"max_total_tokens": None, "mem_fraction_static": budget / 2**36}
    with Harness(tiny_model, **options, **drafters["perfect"]) as engine:
        pages = engine.assembly.capacity.pages
    page_bytes = 2 * 2 * 2 * 32 * 16 * 4  # keys and values, layers, heads, channels, slots
    assert len(pages) == 2
    assert sum(pages) * page_bytes + 2 * weight_bytes == pytest.approx(budget, rel=0.01)


@pytest.fixture
def weights_stay_unread(monkeypatch):
    monkeypatch.setattr(rank, "load_weights", lambda *_: pytest.fail("the weights were read"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (speculating("NEXTN"), "NEXTN cannot run"),
        (speculating("EAGLE3"), "needs a --speculative-draft-model-path"),
        (speculating("NGRAM", "head"), "takes no --speculative-draft-model-path"),
        (speculating("NGRAM", shape=(None, None, 65)), "can be 2 to 64"),
        (speculating("EAGLE", "head", (9, 8, 16)), "their product"),
        (speculating("EAGLE3", "/no/such/head"), "no folder '/no/such/head'"),
        (speculating("STANDALONE", "/no/such/model"), "no folder '/no/such/model'"),
    ],
)
def test_options_that_cannot_work_are_refused(tiny_model, weights_stay_unread, options, message):
    with pytest.raises(LaunchError, match=message):
        Harness(tiny_model, **options)


def test_models_that_do_not_fit_the_draft_are_refused(tiny_model, weights_stay_unread, tmp_path):
    other = tiny_checkpoint(tmp_path / "other", "mistral", vocab_size=300)
    head = save_head(tmp_path, head_tensors("EAGLE3", VOCAB_SIZE), VOCAB_SIZE)
    with pytest.raises(LaunchError, match="made for another model"):
        Harness(other, **speculating("EAGLE3", head))
    with pytest.raises(LaunchError, match="same tokenizer"):
        Harness(other, **speculating("STANDALONE", tiny_model))
    with pytest.raises(LaunchError, match="fit in the model's window"):
        Harness(other, **speculating("NGRAM", shape=(None, None, 25)))
