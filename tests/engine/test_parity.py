"""Whatever is switched on, and beside whatever else, the answer is that of Transformers."""

from functools import cache

import numpy as np
import pytest
import regex
import torch
from tokenizers import Tokenizer

from headrace.core.request import Grammar, Scoring
from headrace.decoding import score_prompt
from headrace.engine.fitting import devices
from headrace.kernels.replay import Buckets
from tests.drafting.drafts import altered_copy, blurred_copy, head_tensors, save_head, speculating
from tests.engine.test_all_at_once import PROMPTS
from tests.harness import Harness, random_prompts, request
from tests.pairs import all_pairs
from tests.tiny import (
    END_ID,
    FAMILIES,
    HYBRIDS,
    VOCAB_SIZE,
    is_greedy,
    reference_logprobs,
    tiny_checkpoint,
)

OPTIONS = {
    "page-1": {"page_size": 1},
    "page-64": {"page_size": 64},
    "grammar": {"disable_jump_forward": True},
    "chunked": {"chunked_prefill_size": 24},
    "overlap": {"depth": 2},
    "tight": {"max_total_tokens": 256, "schedule_conservativeness": 0},
    "uncached": {"disable_radix_cache": True},
    "unrecorded": {"disable_cuda_graph": True},
    "lpm": {"schedule_policy": "lpm"},
    "deterministic": {"enable_deterministic_inference": True},
}
MODELS = {"full": "llama", "window": "gemma3", "recurrent": "qwen3_next"}
# Ranks meet these features in tests/ranks and test_all_at_once.py.
CASES = all_pairs(
    [
        list(MODELS),
        [None, "ngram", "chain", "tree", "eagle3"],
        [None, "grammar", "jumps"],
        [None, "page-1", "page-64"],
        [None, "unrecorded", "padded"],
        *[[None, name] for name in ("chunked", "overlap", "tight", "uncached", "lpm")],
        [None, "deterministic"],
    ],
    apart=[("tree", "deterministic"), ("tree", "recurrent")],  # these draft chains instead
)
NEW_TOKENS, FEW_TOKENS = 56, 36
PATTERN = r"([a-z]{6} is the QUICKEST JUMPING FOX, ){1,2}[0-9]{40}"


def jobs(with_grammar, new_tokens=NEW_TOKENS):
    form = {"grammar": Grammar(kind="regex", source=PATTERN), "stop_token_ids": (END_ID,)}
    return [
        request(prompt, new_tokens, **form if with_grammar and i % 2 else {})
        for i, prompt in enumerate(PROMPTS)
    ]


@cache
def expected(model, with_grammar=False):
    """With every feature off. Free text is that of Transformers, and the rest fits its grammar."""
    with Harness(model, depth=1, disable_radix_cache=True, disable_jump_forward=True) as engine:
        outputs = [answer.tokens for answer in engine.run(jobs(with_grammar))]
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    for job, tokens in zip(jobs(with_grammar), outputs, strict=True):
        if job.grammar is None:
            assert len(tokens) == NEW_TOKENS and is_greedy(model, job.tokens, tokens)
        else:
            assert regex.fullmatch(PATTERN, tokenizer.decode(tokens), partial=True)
    return outputs


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By kind, a model and the options of its drafters."""
    new = tmp_path_factory.mktemp
    tensors = head_tensors("EAGLE3", VOCAB_SIZE)
    head = save_head(new("head"), tensors, VOCAB_SIZE, eagle_aux_hidden_state_layer_ids=[0, 1, 1])
    made = {kind: tiny_checkpoint(new(kind), family) for kind, family in MODELS.items()}

    def drafters(kind):
        blurred = blurred_copy(made["full" if kind == "recurrent" else kind], new("blurred"))
        return {
            "ngram": speculating("NGRAM"),
            "chain": speculating("STANDALONE", blurred, (3, 1, 4)),
            "tree": speculating("STANDALONE", blurred, (4, 3, 10)),
            "eagle3": speculating("EAGLE3", head, adaptive=True),
        }

    return {kind: (model, drafters(kind)) for kind, model in made.items()}


@pytest.mark.parametrize("names", CASES, ids="+".join)
def test_every_pair_of_features_keeps_greedy_output(models, names, monkeypatch):
    model, drafters = models[names[0]]
    with_grammar = bool({"grammar", "jumps"} & set(names))
    outgrows_large_pages = {"tight", "page-64"} <= set(names)
    new_tokens = NEW_TOKENS if outgrows_large_pages else FEW_TOKENS
    wanted = [tokens[:new_tokens] for tokens in expected(model, with_grammar)]
    options = {"depth": 1}
    for name in names:
        options |= (OPTIONS | drafters).get(name, {})
    if outgrows_large_pages:
        options["max_total_tokens"] = 320
    if "padded" in names:
        monkeypatch.setattr(devices, "choose_buckets", lambda *_: Buckets([3, 13, 50]))
    with Harness(model, **options) as engine:
        # Compile the grammar first, or the order of admission would depend on its worker.
        engine.run(jobs(with_grammar, new_tokens)[1:2] * with_grammar)
        answers = engine.run(jobs(with_grammar, new_tokens), steps_between=1)
    assert [answer.tokens for answer in answers] == wanted
    assert any(answer.finish.preemptions for answer in answers) == ("tight" in names)
    assert engine.most_in_flight == options["depth"]
    if {"jumps", "ngram", "chain", "tree"} & set(names):
        assert any(answer.finish.drafted_tokens for answer in answers)


@pytest.mark.parametrize("drafter", ["ngram", "tree"])
def test_missing_kernels_cost_one_warning_and_change_no_output(
    models, drafter, monkeypatch, caplog
):
    model, drafters = models["full"]
    wanted = [tokens[:24] for tokens in expected(model)[3:7]]
    kind = "gpu" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(f"headrace.kernels.{kind}.unavailable", lambda: "there is no compiler")
    with Harness(model, depth=2, chunked_prefill_size=48, **drafters[drafter]) as engine:
        answers = engine.generate(PROMPTS[3:7], 24)
    assert [answer.tokens for answer in answers] == wanted
    assert caplog.messages == ["Running on the slower PyTorch kernels: there is no compiler."]


@pytest.mark.parametrize("family", [*MODELS.values(), "deepseek_v3"])
def test_a_request_that_yields_nan_fails_alone_and_its_pages_harm_nobody(family, tmp_path):
    def spoil(name, tensor):
        return tensor.index_fill(0, torch.tensor([0]), torch.nan) if "embed" in name else tensor

    model = tiny_checkpoint(tmp_path / "model", family, tie_word_embeddings=False)
    spoilt = altered_copy(model, tmp_path / "spoilt", spoil)
    # Its pages are then the first to be reused, by the others.
    with Harness(spoilt, depth=2, **speculating("NGRAM")) as engine:
        for pool in engine.assembly.runner._state.pools:
            pool.fill_(torch.nan)
        prompts = [[0, *PROMPTS[4]], *PROMPTS[1:4]]
        first, second = (engine.generate(prompts, 24) for _ in range(2))
    for failed, *others in (first, second):
        assert (failed.finish.status, failed.tokens, failed.cached_tokens) == (500, [], 0)
        assert all(map(is_greedy, [model] * 3, PROMPTS[1:4], [a.tokens for a in others]))


@pytest.mark.parametrize("family", FAMILIES + HYBRIDS)
def test_every_family_scores_like_transformers_cold_and_cached(tmp_path, family):
    model = tiny_checkpoint(tmp_path, family)
    prompts = random_prompts([5, 40, 61], shared=64)
    with Harness(model, depth=2, chunked_prefill_size=48) as engine:
        cold = engine.generate(prompts, 12, scoring=Scoring(prompt_from=1))
        cached = engine.generate(prompts, 12, scoring=Scoring(prompt_from=66))
    for prompt, first, second in zip(prompts, cold, cached, strict=True):
        tokens = prompt + first.tokens
        wanted = reference_logprobs(model, tokens)[np.arange(len(tokens) - 1), tokens[1:]].numpy()
        assert second.tokens == first.tokens and is_greedy(model, prompt, first.tokens)
        assert (first.cached_tokens, second.cached_tokens) == (0, 64)
        for answer, start in ((first, 0), (second, 65)):
            scores = np.concatenate([answer.prompt_scores.logprobs, answer.scores.logprobs])
            np.testing.assert_allclose(scores, wanted[start:], atol=2e-4)


def test_whole_windows_are_scored_through_the_logits_buffer(tiny_model, monkeypatch):
    def noting(ops, logits, *rest):
        slices.append((len(logits), logits.untyped_storage().data_ptr()))
        return score_prompt(ops, logits, *rest)

    slices, prompts = [], random_prompts([400] * 8)
    monkeypatch.setattr("headrace.runner.runner.score_prompt", noting)
    sizes = {"context_length": 400, "chunked_prefill_size": 1024, "max_running_requests": 8}
    with Harness(tiny_model, **sizes) as engine:
        answers = engine.generate(prompts, 0, scoring=Scoring(prompt_from=1))
    buffer = engine.assembly.runner._buffers.logits
    assert {address for _, address in slices} == {buffer.untyped_storage().data_ptr()}
    assert max(rows for rows, _ in slices) == len(buffer) < 399
    for prompt, answer in zip(prompts, answers, strict=True):
        wanted = reference_logprobs(tiny_model, prompt)[range(399), prompt[1:]]
        np.testing.assert_allclose(answer.prompt_scores.logprobs, wanted, atol=2e-4)


def test_preemption_keeps_seeds_penalties_and_scores(tiny_model):
    settings = {"temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.5}
    scoring = Scoring(prompt_from=1, top=2)

    def answers(**options):
        jobs = [request(p, 40, seed=i, scoring=scoring, **settings) for i, p in enumerate(PROMPTS)]
        with Harness(tiny_model, **options) as engine:
            return engine.run(jobs)

    roomy, tight = answers(), answers(depth=2, chunked_prefill_size=32, **OPTIONS["tight"])
    assert any(answer.finish.preemptions for answer in tight)
    for one, other in zip(roomy, tight, strict=True):
        assert one.tokens == other.tokens
        np.testing.assert_allclose(one.scores.logprobs, other.scores.logprobs, atol=2e-4)
        scored = [sum(len(p.logprobs) for p in a.prompt_score_parts) for a in (one, other)]
        assert scored[0] == scored[1]


def test_a_window_lets_a_request_outgrow_the_pool_and_the_api_is_told(tmp_path):
    model, [prompt] = tiny_checkpoint(tmp_path, "mistral"), random_prompts([300])
    with Harness(model, max_total_tokens=128) as engine:
        [answer] = engine.generate([prompt], 8)
    assert is_greedy(model, prompt, answer.tokens)
    ready = engine.assembly.ready
    assert (ready.pool_tokens, ready.load.pool_tokens) == (ready.context_tokens, 128)


def test_a_pool_that_is_smaller_than_the_window_serves_what_fits_in_it(tmp_path):
    model, [prompt] = tiny_checkpoint(tmp_path, "mistral", sliding_window=512), random_prompts([90])
    with Harness(model, max_total_tokens=128) as engine:
        [answer] = engine.generate([prompt], 8)
    assert len(answer.tokens) == 8 and is_greedy(model, prompt, answer.tokens)
