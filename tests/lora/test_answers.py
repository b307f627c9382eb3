"""Whatever else is in its batch, and whatever else is on, a request gets PEFT's answer."""

from itertools import cycle

import pytest
import torch

from headrace.core.request import Grammar
from headrace.kernels.reference import Ops
from tests.drafting.drafts import head_tensors, save_head, speculating
from tests.harness import Harness, random_prompts
from tests.lora.adapters import Tuned, adapted
from tests.quantization.writers import convert, gptq
from tests.ranks.teams import PP, TP, team
from tests.tiny import END_ID, VOCAB_SIZE, tiny_checkpoint

PROMPTS = random_prompts([1, 9, 17, 40]) + random_prompts([2, 5, 20, 7], shared=33, seed=1)
FORM = {"grammar": Grammar(kind="regex", source="[a-z]{3} QUICK JUMPING FOX [0-9]{9}")}


def check_mixture(engine, tuned, steps_between=0, grammars=False):
    names = list(zip(cycle([*tuned.paths, None]), PROMPTS))
    jobs = [(name, adapted(engine, name, prompt)) for name, prompt in names]
    if grammars:
        form = FORM | {"stop_token_ids": (END_ID,)}
        jobs += [(name, adapted(engine, name, [7], 30, **form)) for name in tuned.paths]
    answers = engine.run([job for _, job in jobs], steps_between=steps_between)
    for (name, job), answer in zip(jobs, answers, strict=True):
        tuned.check(name, job, answer)
    return answers


def test_the_adapters_differ_by_far_more_than_the_tolerance(tuned):
    scores = [tuned.logprobs(name, PROMPTS[2]) for name in (None, *tuned.paths)]
    assert all((a - b).abs().max() > 0.1 for n, a in enumerate(scores) for b in scores[:n])


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
def test_three_adapters_and_the_base_in_one_batch(tuned, kernels):
    ops = Ops(torch.device("cpu"), torch.float32) if kernels == "reference" else None
    with Harness(tuned.base, ops=ops, lora_paths=tuned.paths) as engine:
        check_mixture(engine, tuned)


@pytest.mark.parametrize("slots", [1, 2])
def test_requests_wait_for_slots_and_evicted_adapters_are_read_again(tuned, slots):
    sizes = {"max_loras_per_batch": slots, "max_loaded_loras": slots}
    tight = {"chunked_prefill_size": 24, "max_total_tokens": 128, "schedule_conservativeness": 0}
    with Harness(tuned.base, depth=2, lora_paths=tuned.paths, **sizes, **tight) as engine:
        for steps_between in (0, 2):
            check_mixture(engine, tuned, steps_between)


@pytest.mark.parametrize("algorithm", ["STANDALONE", "EAGLE"])
def test_drafts_and_grammars(tuned, tmp_path, algorithm):
    head = save_head(tmp_path, head_tensors("EAGLE", VOCAB_SIZE), VOCAB_SIZE)
    options = speculating(algorithm, head if algorithm == "EAGLE" else tuned.base, (3, 2, 6))
    with Harness(tuned.base, depth=2, lora_paths=tuned.paths, **options) as engine:
        answers = check_mixture(engine, tuned, 1, grammars=True)
    assert all(answer.finish.drafted_tokens for answer in answers)


def test_tensor_and_pipeline_parallelism(tuned):
    options = {"max_loras_per_batch": 2, "max_loaded_loras": 2} | speculating("NGRAM")
    with team(tuned.base, TP | PP, lora_paths=tuned.paths, **options) as engine:
        check_mixture(engine, tuned, 1, grammars=True)


def test_a_quantized_base(tiny_model, tmp_path):
    quantized, dequantized = convert(tiny_model, tmp_path, *gptq(4, 32, desc_act=True))
    tuned = Tuned(dequantized, tmp_path, own={"r": 4})
    with Harness(quantized, lora_paths=tuned.paths) as engine:
        check_mixture(engine, tuned)


def test_a_deterministic_answer_keeps_every_bit_in_any_company(tuned):
    options = {"enable_deterministic_inference": True, "disable_radix_cache": True}
    with Harness(tuned.base, lora_paths=tuned.paths, **options) as engine:
        among_others = check_mixture(engine, tuned)[2]
        [alone] = engine.run([adapted(engine, "patterned", PROMPTS[2])])
    assert alone.scores.logprobs.tolist() == among_others.scores.logprobs.tolist()


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt2", "all-linear"),  # transposed and fused, with biases and a plain activation
        ("glm", "all-linear"),  # fused gates, and rotated pairs that move on loading
        ("gemma4_unified", "all-linear"),  # keys that are the values too
        ("qwen3_5", "all-linear"),  # interleaved rows, and recurrent layers
        ("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
    ],
)
def test_families_that_lay_out_their_projections_otherwise(tmp_path, family, targets):
    base = tiny_checkpoint(tmp_path / "base", family)
    tuned = Tuned(base, tmp_path, own={"r": 4, "lora_alpha": 4, "target_modules": targets})
    with Harness(base, lora_paths=tuned.paths) as engine:
        check_mixture(engine, tuned)
