"""Mllama, whose images lie before the prompt and are read by cross-attention."""

import numpy as np
import pytest
import torch
import transformers as hf

from headrace.core.errors import LaunchError, RequestError
from headrace.kernels.reference import Ops
from headrace.text.intake import Logprobs
from headrace.text.marks import Attachment
from tests.drafting.drafts import speculating
from tests.harness import Harness
from tests.media.inline import Inline
from tests.media.test_seers import OPENING, QUESTION, check, reference_inputs
from tests.media.tiny_media import (
    IMAGE,
    assert_greedy,
    part,
    picture,
    reference_logprobs,
    saved,
    tiny_seer,
)
from tests.ranks.teams import TP, placed

PICTURES = picture(1, 16, 16), picture(2, 32, 16), picture(3, 32, 32)
ONE, TWO, FOUR = (part("image", saved(each)) for each in PICTURES)
CASES = [
    ([OPENING, ONE, TWO, QUESTION], {"images": [*PICTURES[:2]]}),
    ([FOUR, OPENING, TWO, ONE, QUESTION], {"images": [*PICTURES[::-1]]}),
    ([OPENING], {}),
]


@pytest.fixture(scope="module")
def mllama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mllama")
    return folder, *tiny_seer(folder, "mllama")


def check_cases(mllama, new_tokens, **options):
    folder, model, processor = mllama
    with Inline(folder, **options) as engine:
        requests = [engine.request(parts, new_tokens) for parts, _ in CASES]
        answers = engine.run(requests)
    for case, request, answer in zip(CASES, requests, answers, strict=True):
        assert answer.finish.reason == "length", answer.finish
        check(model, reference_inputs(processor, *case), request, answer)
    return answers


def test_neighbouring_images_are_seen_together_through_drafts_and_preemption(mllama):
    tight = {"max_total_tokens": 384, "schedule_conservativeness": 0.0, "depth": 2}
    answers = check_cases(mllama, 100, **tight, **speculating("NGRAM"))
    assert any(answer.finish.preemptions for answer in answers)
    assert any(answer.finish.drafted_tokens for answer in answers)


def test_on_pytorch_kernels(mllama):
    check_cases(mllama, 4, ops=Ops(torch.device("cpu"), torch.float32))


@pytest.mark.slow
def test_on_triton_kernels(mllama):
    from tests.kernels.gpu_cases import DEVICE, GpuOps

    plain = {"disable_cuda_graph": DEVICE.type == "cpu", "max_running_requests": 4}
    check_cases(mllama, 3, ops=GpuOps(DEVICE, torch.float32), **plain)


@pytest.mark.slow
def test_on_two_ranks(mllama):
    check_cases(mllama, 4, **placed(TP))


def test_a_prompt_that_begins_with_its_image_matches_unaltered_transformers(mllama):
    folder, _, processor = mllama
    model = hf.MllamaForConditionalGeneration.from_pretrained(folder)
    inputs = processor(PICTURES[1], "<image><|endoftext|>Once upon", return_tensors="pt")
    ids, image = inputs["input_ids"][0].tolist(), Attachment("image", saved(PICTURES[1]), "image")
    with Inline(folder) as engine:
        scored = Logprobs(prompt_start=0)
        [answer] = engine.run([engine.request(ids, attachments=[image], logprobs=scored)])
        for wrong in (ids[1:], [IMAGE, *ids]):
            with pytest.raises(RequestError, match="1 of kind image, but"):
                engine.request(wrong, attachments=[image])
    assert_greedy(answer, reference_logprobs(model, inputs, answer.tokens))
    assert np.isfinite(answer.prompt_scores.logprobs).all()


def test_without_media_it_is_a_llama_that_cannot_be_pipelined(mllama):
    folder, model, processor = mllama
    inputs = reference_inputs(processor, [OPENING], {})
    with Inline(folder, disable_multimodal=True) as engine:
        [answer] = engine.run([request := engine.request(inputs["input_ids"][0].tolist())])
    check(model, inputs, request, answer)
    with pytest.raises(LaunchError, match="--pp-size must be 1"):
        Harness(folder, pp_size=2, device="cpu")
