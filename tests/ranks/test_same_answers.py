"""Several ranks give the answers of one. Starting them is slow, so each engine does a lot."""

import numpy as np
import pytest
from transformers import AutoTokenizer

from headrace.core.request import Grammar, Scoring
from tests.drafting.drafts import head_tensors, save_head, speculating
from tests.engine.test_speculation import (
    CHAIN,
    PROMPTS,
    TIGHT,
    TREE,
    answers_of,
    tokens_of,
    varied_jobs,
)
from tests.harness import Harness, request
from tests.quantization.writers import convert, gptq
from tests.ranks.teams import DPA, EP, PP, TP, team
from tests.tiny import END_ID, VOCAB_SIZE, tiny_checkpoint

BUSY = {"chunked_prefill_size": 48} | TIGHT


def assert_same(answers, wanted, *, atol=2e-4):
    assert tokens_of(answers) == tokens_of(wanted)
    for one, other in zip(answers, wanted, strict=True):
        kinds = ["scores"] * bool(other.score_parts)
        kinds += ["prompt_scores"] * bool(other.prompt_score_parts)
        for kind in kinds:
            ours, theirs = getattr(one, kind), getattr(other, kind)
            np.testing.assert_allclose(ours.logprobs, theirs.logprobs, rtol=0, atol=atol)
            np.testing.assert_allclose(ours.top_logprobs, theirs.top_logprobs, rtol=0, atol=atol)


# From three ranks on, the order of a sum matters.
@pytest.mark.parametrize("layout", [{"tp_size": 3}, PP], ids=["tp3", "pp"])
def test_seeds_rules_scores_grammars_and_prefixes_keep_every_bit(tmp_path, layout):
    heads = {"hidden_size": 96, "num_attention_heads": 3, "num_key_value_heads": 1}
    model = tiny_checkpoint(tmp_path, **heads)
    wanted = answers_of(model, varied_jobs(24), disable_jump_forward=True)
    options = {"enable_deterministic_inference": True, "skip_server_warmup": False} | BUSY
    broken = request([5], grammar=Grammar(kind="regex", source="("), stop_token_ids=(END_ID,))
    with team(model, layout, **options, **speculating("NGRAM")) as engine:
        refused, *together = engine.run([broken, *varied_jobs(24)], steps_between=1)
        apart = [engine.run([job])[0] for job in varied_jobs(24)[4:7]]
        [looping] = engine.generate([[5]], 40, logit_bias=((7, 100.0),))
    assert_same(together, wanted)
    assert_same(apart, together[4:7], atol=0)
    assert (refused.finish.reason, refused.finish.status) == ("error", 400)
    assert apart[2].cached_tokens >= 128
    assert apart[2].finish.decode_steps < 12, "forced text should be jumped over"
    assert (looping.tokens, looping.finish.decode_steps < 8) == ([7] * 40, True)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("deepseek_v3", EP),
        pytest.param("deepseek_v3", EP | PP, marks=pytest.mark.slow),
        pytest.param("gpt_oss", EP | {"tp_size": 4}, marks=pytest.mark.slow),
    ],
    ids=["ep", "ep-pp", "ep-tp"],
)
def test_divided_experts_keep_the_answers(tmp_path, family, layout):
    model = tiny_checkpoint(tmp_path, family)
    wanted = answers_of(model, varied_jobs(12))
    with team(model, layout, **BUSY, **speculating("NGRAM")) as engine:
        assert_same(engine.run(varied_jobs(12), steps_between=1), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
@pytest.mark.parametrize("layout", [TP, PP, TP | PP, DPA], ids=["tp", "pp", "tp-pp", "attn-dp"])
def test_each_mode_keeps_the_scores(tmp_path, family, layout):
    model = tiny_checkpoint(tmp_path, family, num_hidden_layers=3)
    wanted = answers_of(model, varied_jobs(24), disable_jump_forward=True)
    with team(model, layout, **BUSY, **speculating("NGRAM")) as engine:
        assert_same(engine.run(varied_jobs(24), steps_between=1), wanted)


@pytest.mark.slow
def test_quantized_weights_are_divided(tiny_model, tmp_path):
    model, _ = convert(tiny_model, tmp_path, *gptq(4, 32))
    with team(model, TP) as engine:
        assert_same(engine.run(varied_jobs(12)), answers_of(model, varied_jobs(12)))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [TP, {"tp_size": 4}, PP], ids=["tp", "tp4", "pp"])
def test_a_real_model_keeps_its_scores(layout):
    """On text. After a few random ids, even Transformers' float32 is 6e-4 from its float64."""

    def jobs():
        texts = "The capital of France is", "A race carries water to a wheel. " * 9, "def fib(n):"
        prompts = AutoTokenizer.from_pretrained(model)(list(texts)).input_ids
        return [request(each, 12, scoring=Scoring(prompt_from=1, top=2)) for each in prompts]

    model, options = "HuggingFaceTB/SmolLM2-135M-Instruct", {"dtype": "float32"}
    wanted = answers_of(model, jobs(), **options)
    with team(model, layout, **options, chunked_prefill_size=48) as engine:
        assert_same(engine.run(jobs(), steps_between=1), wanted)


def first_trees(engine, width):
    """Random heads are seldom accepted, so look at the trees that rank 0 is given to verify."""
    engine.scheduler.add(request(PROMPTS[4], 16))
    trees = []
    while engine.loop.step():
        tree = engine.assembly.runner._inputs.tokens.ids[:width].tolist()
        trees += [] if tree in trees else [tree]
    engine.scheduler.take_outputs()
    return trees[:5]


@pytest.mark.parametrize(
    ("layout", "algorithm", "shape"),
    [(TP, "EAGLE", CHAIN), ({"pp_size": 3}, "EAGLE3", CHAIN), (TP | PP, "EAGLE3", TREE)],
    ids=["tp", "pp3", "tp-pp"],
)
def test_a_head_drafts_what_it_would_on_one_rank(tmp_path, layout, algorithm, shape):
    model = tiny_checkpoint(tmp_path / "model", num_hidden_layers=4)
    (tmp_path / "head").mkdir()
    tensors, taps = head_tensors(algorithm, VOCAB_SIZE), [0, 2, 3]
    head = save_head(tmp_path / "head", tensors, VOCAB_SIZE, eagle_aux_hidden_state_layer_ids=taps)
    options = speculating(algorithm, head, shape) | {"disable_overlap_schedule": True}

    def outcome(engine):
        jobs = [job for job in varied_jobs(10) if job.grammar is None]
        return first_trees(engine, shape[2]), engine.run(jobs, steps_between=1)

    with Harness(model, **options) as engine:
        wanted_trees, wanted = outcome(engine)
    with team(model, layout, **options) as engine:
        trees, answers = outcome(engine)
    assert trees == wanted_trees
    assert_same(answers, wanted)
