"""A model with recurrent layers answers as Transformers does, however its states travel."""

import logging

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3_5ForConditionalGeneration

from headrace.core.errors import LaunchError
from headrace.core.request import Grammar, Scoring
from headrace.engine.fitting import memory
from headrace.kernels.reference import Ops
from headrace.models import open_checkpoint, weight_bytes
from headrace.parallel import Mesh
from tests.drafting.drafts import speculating
from tests.harness import Harness, random_prompts, request
from tests.tiny import END_ID, HYBRIDS, reference_logprobs, tiny_checkpoint

PROMPTS = random_prompts([1, 15, 16, 17]) + random_prompts([3, 20, 33], shared=50, seed=1)
SCORED = {"scoring": Scoring()}
FORM = {
    "grammar": Grammar(
        kind="regex", source=r"([a-z]{4} is the 0123456789 QWERTY JUMPING FOX, ){2}"
    ),
    "stop_token_ids": (END_ID,),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3_next")


def assert_like_transformers(model, prompts, answers):
    """Every log-probability that was reported, which are the last ones of each sequence."""
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = prompt + answer.tokens
        wanted = reference_logprobs(model, tokens)[np.arange(len(tokens) - 1), tokens[1:]].numpy()
        parts = answer.prompt_score_parts + answer.score_parts
        scores = np.concatenate([part.logprobs for part in parts])
        assert len(scores) >= len(answer.tokens) > 0
        np.testing.assert_allclose(scores, wanted[-len(scores) :], atol=2e-4)


@pytest.mark.parametrize("family", HYBRIDS)
def test_chunked_prompts_and_batched_decoding(tmp_path, family):
    model = tiny_checkpoint(tmp_path, family, attention_bias=True)
    with Harness(model, depth=2, chunked_prefill_size=24, skip_server_warmup=False) as engine:
        answers = engine.generate(PROMPTS, 20, scoring=Scoring(prompt_from=1))
    assert_like_transformers(model, PROMPTS, answers)


@pytest.mark.parametrize(
    "options",
    [
        {"page_size": 1},
        {"disable_radix_cache": True},
        {"ops": Ops(torch.device("cpu"), torch.float32), "page_size": 64},
    ],
    ids=["page-1", "uncached", "pytorch"],
)
def test_other_settings(model, options):
    with Harness(model, depth=2, **options) as engine:
        answers = engine.generate(PROMPTS, 12, **SCORED)
    assert_like_transformers(model, PROMPTS, answers)


@pytest.mark.parametrize("depth", [1, 2])
def test_hits_resume_from_snapshots(model, depth):
    with Harness(model, depth=depth) as engine:

        def ask(prompt, cached):
            [answer] = engine.generate([prompt], 20, **SCORED)
            assert answer.cached_tokens == cached
            assert_like_transformers(model, [prompt], [answer])
            return prompt + answer.tokens

        [prompt], [a, b] = random_prompts([65]), random_prompts([9, 9], seed=1)
        first_turn = ask(prompt, cached=0)
        ask(prompt, cached=64)
        ask(first_turn + a, cached=80)
        # The tree has keys for 32 of these tokens, but no state until a request branches there.
        ask(prompt[:33] + a, cached=0)
        ask(prompt[:33] + b, cached=32)
        ask(prompt[:64], cached=32)


def test_preempted_rows_go_on_where_they_were(model):
    tight = {"max_total_tokens": 256, "schedule_conservativeness": 0}
    with Harness(model, depth=2, chunked_prefill_size=32, **tight) as engine:
        answers = engine.generate(PROMPTS, 50, **SCORED)
    assert any(answer.finish.preemptions for answer in answers)
    assert_like_transformers(model, PROMPTS, answers)


@pytest.fixture(scope="module")
def guessable(tmp_path_factory):
    """A model and a draft model with so few tokens that any draft is often right."""
    return [
        tiny_checkpoint(tmp_path_factory.mktemp(family), family, vocab_size=3)
        for family in ("qwen3_next", "llama")
    ]


@pytest.mark.parametrize("page_size", [2, 16])
@pytest.mark.parametrize("kind", ["NGRAM", "STANDALONE"])
def test_chains_keep_the_accepted_state(guessable, kind, page_size, caplog):
    model, draft = guessable
    options = speculating(kind, draft if kind == "STANDALONE" else None, (3, 2, 4))
    prompts = [[token % 3 for token in prompt] for prompt in PROMPTS[:4]]
    with Harness(model, depth=2, page_size=page_size, **options) as engine:
        jobs = [request(p, 40, temperature=1, seed=i, **SCORED) for i, p in enumerate(prompts)]
        answers = engine.run(jobs, steps_between=1)
        turns = [prompt + answer.tokens for prompt, answer in zip(prompts, answers, strict=True)]
        sequels = engine.generate(turns, 4, **SCORED)
    assert_like_transformers(model, prompts + turns, answers + sequels)
    assert [a.cached_tokens for a in sequels] == [
        (len(t) - 1) // page_size * page_size for t in turns
    ]
    accepted = sum(39 - answer.finish.decode_steps for answer in answers)
    assert 20 < accepted < sum(answer.finish.drafted_tokens for answer in answers) - 20
    assert ("drafts chains" in caplog.text) == (kind == "STANDALONE")


def test_a_grammar_jumps_forward(model):
    prompts = PROMPTS[1:4]
    with Harness(model, depth=2) as engine:
        answers = engine.generate(prompts, 100, **FORM)
        turns = [prompt + answer.tokens for prompt, answer in zip(prompts, answers, strict=True)]
        sequels = engine.generate(turns, 4, **SCORED)
    with Harness(model, disable_jump_forward=True) as engine:
        plain = engine.generate(prompts, 100, **FORM)
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in plain]
    assert all(answer.finish.decode_steps < len(answer.tokens) / 2 for answer in answers)
    assert [answer.cached_tokens for answer in sequels] == [(len(t) - 1) // 16 * 16 for t in turns]
    assert_like_transformers(model, turns, sequels)


def test_deterministic_mode_keeps_every_bit(model):
    with Harness(model, enable_deterministic_inference=True) as engine:
        alone = [engine.generate([prompt], 8, **SCORED)[0] for prompt in PROMPTS[3:]]
    busy = speculating("NGRAM") | {"depth": 2, "chunked_prefill_size": 23}
    with Harness(model, enable_deterministic_inference=True, **busy) as engine:
        together = engine.generate(PROMPTS[3:], 8, **SCORED)
    for one, other in zip(alone, together, strict=True):
        np.testing.assert_array_equal(one.scores.logprobs, other.scores.logprobs)


def test_states_share_a_small_budget_with_keys(model, monkeypatch, caplog):
    monkeypatch.setattr(memory, "measure", lambda _: memory.Memory(2**36, 2**36))
    weights = weight_bytes(open_checkpoint(model).config, torch.float32, Mesh())

    def within(budget):
        return Harness(model, max_total_tokens=None, mem_fraction_static=(weights + budget) / 2**36)

    with caplog.at_level(logging.INFO, "headrace"), within(2**18) as engine:
        answers = engine.generate(PROMPTS, 20, **SCORED)
    assert_like_transformers(model, PROMPTS, answers)
    kernels = "Triton" if engine.assembly.runner._ops.name == "triton" else "plain PyTorch"
    assert f"Recurrent layers run in {kernels}" in caplog.text
    capacity = engine.assembly.capacity
    key_bytes = capacity.pages[0] * 16 * 2 * 2 * 32 * 4
    state_bytes = (capacity.pages[1] + capacity.drafts) * 2 * (3 * 160 + 4 * 16 * 24) * 4
    assert 0.95 * 2**18 < key_bytes + state_bytes <= 2**18
    assert 0.9 * 2**17 < state_bytes <= 2**17
    with pytest.raises(LaunchError, match="recurrent states"):
        within(2**16)


def test_qwen3_5_serves_the_text_model_of_a_vision_checkpoint(tmp_path):
    folder = tiny_checkpoint(tmp_path / "text", "qwen3_5")
    text = AutoModelForCausalLM.from_pretrained(folder)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "depth": 1}
    config = AutoConfig.for_model(
        "qwen3_5", text_config=text.config.to_dict(), vision_config=vision
    )
    whole = Qwen3_5ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    with Harness(tmp_path / "whole", tokenizer_path=str(folder)) as engine:
        answers = engine.generate(PROMPTS[3:5], 4, **SCORED)
    assert_like_transformers(folder, PROMPTS[3:5], answers)


def test_random_weights_run_in_half_precision(model):
    with Harness(model, load_format="dummy", dtype="bfloat16") as engine:
        [answer] = engine.generate(PROMPTS[3:4], 4, **SCORED)
    assert answer.finish.reason == "length" and np.isfinite(answer.scores.logprobs).all()


def test_what_cannot_run_is_refused_by_name(model):
    with pytest.raises(LaunchError, match="draft model cannot have recurrent layers"):
        Harness(model, **speculating("STANDALONE", model))
    for option in ("tp_size", "pp_size"):
        with pytest.raises(LaunchError, match="parallelism are not supported for gated delta"):
            Harness(model, **{option: 2})
