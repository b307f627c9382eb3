"""Each family against Transformers: its prompt's tokens, and its log-probabilities in float32."""

import asyncio
import json
from contextlib import nullcontext

import pytest

from headrace.core.errors import LaunchError
from headrace.core.media import FAMILIES
from headrace.core.options import ServerArgs
from headrace.engine.api.adapter_names import AdapterNames
from headrace.engine.api.peers import Peers
from tests.drafting.drafts import head_tensors, save_head, speculating
from tests.harness import Harness
from tests.media.inline import Inline
from tests.media.older import IS_OLDER
from tests.media.tiny_media import (
    CONFIGS,
    RATE,
    assert_greedy,
    film,
    noise,
    part,
    picture,
    recording,
    reference_logprobs,
    saved,
    tiny_seer,
    with_phi_adapters,
)
from tests.models.driver import edit_tensors
from tests.ranks.teams import DPA, PP, TP, placed

OPENING = {
    "type": "text",
    "text": "Once upon a time there was a small model that could count. " * 2,
}
QUESTION = {"type": "text", "text": "What is it?"}


def conversations(family):
    """Each a message's parts, and the same media as a processor takes them."""
    kinds = FAMILIES[family].kinds
    first, second = picture(1), picture(2, 32, 56)
    one, two = part("image", saved(first)), part("image", saved(second))
    yield [OPENING, one, QUESTION], {"images": [first]}
    yield [OPENING, two, QUESTION, one], {"images": [second, first]}
    yield [QUESTION], {}
    if "video" in kinds and not IS_OLDER:
        data, videos = film([picture(seed, 32, 32) for seed in range(4)], fps=1)
        if family == "smolvlm":  # Transformers takes its videos only without images
            yield [part("video", data), OPENING], videos
        else:
            yield [part("video", data), OPENING, two, QUESTION], videos | {"images": [second]}
    if "audio" in kinds:
        clip = part("audio", recording(samples := noise(3, 1.5)))
        heard = {"audio": [samples], "sampling_rate": RATE}
        yield [clip, QUESTION], heard
        yield [clip, QUESTION, two], heard | {"images": [second]}


def reference_inputs(processor, parts, media):
    content = [each | {"type": each["type"].removesuffix("_url")} for each in parts]
    messages = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=[text], return_tensors="pt", **media)


def check(model, inputs, request, answer):
    apart = sum(len(each.places) for each in request.media) * ("cross_attention_mask" in inputs)
    assert request.tokens[apart:].tolist() == inputs["input_ids"][0].tolist()
    assert_greedy(answer, reference_logprobs(model, inputs, answer.tokens))


@pytest.mark.parametrize("family", CONFIGS)
def test_a_family_matches_transformers_in_chunks_in_a_batch_and_from_the_cache(tmp_path, family):
    model, processor = tiny_seer(tmp_path, family)
    cases = list(conversations(family))
    inputs = [reference_inputs(processor, *case) for case in cases]
    with Inline(tmp_path, chunked_prefill_size=23, max_running_requests=6, depth=2) as engine:
        cold = [engine.request(parts) for parts, _ in cases]
        for each in zip(inputs, cold, engine.run(cold), strict=True):
            check(model, *each)
        runs = engine.encodings.runs
        assert runs == len({medium.digest for request in cold for medium in request.media})

        warm = [engine.request(parts) for parts, _ in cases]
        answers = engine.run(warm)
        for each in zip(inputs, warm, answers, strict=True):
            check(model, *each)
        assert answers[0].cached_tokens > warm[0].media[0].places[0]
        assert engine.encodings.runs == runs


def check_conversations(folder, family, model, processor, new_tokens=4, **options):
    cases = list(conversations(family))
    with Inline(folder, **options) as engine:
        requests = [engine.request(parts, new_tokens) for parts, _ in cases]
        answers = engine.run(requests)
    for case, request, answer in zip(cases, requests, answers, strict=True):
        check(model, reference_inputs(processor, *case), request, answer)
    return answers


def test_qwen2_vl_loads_its_published_configuration_and_survives_preemption(tmp_path):
    reference = tiny_seer(tmp_path, "qwen2_vl")
    config = json.loads((tmp_path / "config.json").read_text())
    rope = (text := config.pop("text_config")).pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    flat = text | config | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(flat))
    tight = {"max_total_tokens": 320, "schedule_conservativeness": 0.0, "depth": 2}
    answers = check_conversations(tmp_path, "qwen2_vl", *reference, 90, **tight)
    assert any(answer.finish.preemptions for answer in answers)


def test_qwen3_vl_moe_loads_experts_in_either_order_and_verifies_drafts(tmp_path):
    def transpose(tensors):
        for name in filter(lambda name: ".experts." in name, tensors):
            tensors[name] = tensors[name].mT.contiguous()

    reference = tiny_seer(tmp_path, "qwen3_vl_moe")
    edit_tensors(tmp_path, transpose)
    answers = check_conversations(tmp_path, "qwen3_vl_moe", *reference, 24, **speculating("NGRAM"))
    assert any(answer.finish.drafted_tokens for answer in answers)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["STANDALONE", "EAGLE3"])
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_drafters_that_cannot_see_change_no_answer(tmp_path, family, algorithm):
    reference = tiny_seer(draft := (folder := tmp_path / "model"), family)
    if algorithm == "EAGLE3":
        taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 1]}
        vocab_size = reference[0].config.get_text_config().vocab_size
        draft = save_head(tmp_path, head_tensors(algorithm, vocab_size), vocab_size, **taps)
    options = speculating(algorithm, draft, (3, 2, 5)) | {"chunked_prefill_size": 40, "depth": 2}
    answers = check_conversations(folder, family, *reference, 16, **options)
    assert all(answer.finish.drafted_tokens for answer in answers)


def test_phi_takes_the_adapter_of_its_media_and_shares_no_pages_with_another(tmp_path):
    _, processor = tiny_seer(tmp_path, "phi4_multimodal")
    peft = with_phi_adapters(tmp_path)
    cases = list(conversations("phi4_multimodal"))
    names = ["vision-lora", "vision-lora", None, "speech-lora", "vision-lora"]
    with Inline(tmp_path, chunked_prefill_size=48, depth=2) as engine:
        engine.run([engine.request([OPENING])])
        requests = [engine.request(parts) for parts, _ in cases]
        answers = engine.run(requests)
    assert answers[0].cached_tokens == 0
    for name, case, request, answer in zip(names, cases, requests, answers, strict=True):
        peft.set_adapter(name or "vision-lora")
        with nullcontext() if name else peft.disable_adapter():
            check(peft, reference_inputs(processor, *case), request, answer)
    with Harness(tmp_path, disable_multimodal=True) as engine:
        assert not engine.assembly.ready.adapters


def test_phis_adapters_are_replaced_at_launch_and_not_unloaded(tmp_path):
    tiny_seer(tmp_path, "phi4_multimodal")
    with_phi_adapters(tmp_path)
    other = str(tmp_path / "speech-lora")
    options = {"lora_paths": [f"vision-lora={other}"]}
    with Inline(tmp_path, **options) as engine:
        loaded = {each.source.lora_name: each for each in engine.assembly.ready.adapters}
        request = engine.request([part("image", saved(picture(1))), QUESTION])
    assert loaded["vision-lora"].source.lora_path == other
    assert request.adapter == loaded["vision-lora"].identity

    names = AdapterNames(ServerArgs(tmp_path, **options), Peers(), call=None, in_use=list)
    names.learn(*loaded.values())
    names.keep_for_media(FAMILIES["phi4_multimodal"])
    outcome = asyncio.run(names.unload({"lora_name": "vision-lora"}))
    assert "media need vision-lora" in outcome.error_message
    assert outcome.loaded_adapters.keys() == loaded.keys()


def test_a_missing_tensor_of_an_encoder_stops_the_launch(tmp_path):
    tiny_seer(tmp_path, "idefics3")
    edit_tensors(tmp_path, lambda tensors: tensors.pop("model.vision_model.post_layernorm.bias"))
    with pytest.raises(LaunchError, match=r"post_layernorm\.bias"):
        Inline(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"), [("qwen3_vl", TP), ("qwen2_5_vl", PP), ("gemma3", PP), ("qwen3_vl", DPA)]
)
def test_several_ranks_match_transformers(tmp_path, family, layout):
    options = placed(layout) | {"chunked_prefill_size": 23, "max_running_requests": 6}
    check_conversations(tmp_path, family, *tiny_seer(tmp_path, family), **options)
