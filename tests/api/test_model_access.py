"""Given embeddings, hidden states, logit processors, scores and sampling on a real model.

The engine drafts trees, cuts prompts into chunks and replays recordings, and none of it may show.
"""

import asyncio
import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import headrace
from headrace.core.errors import RequestError
from headrace.decoding.processors import load_processors
from headrace.text.params import SamplingParams
from tests.api.posting import post
from tests.harness import random_prompts
from tests.server.running import events_of, strict_json
from tests.server.sweeping import ODD
from tests.tiny import reference_greedy, reference_logprobs

GREEDY = {"temperature": 0, "max_new_tokens": 10, "ignore_eos": True}
PROCESSORS = "spell=tests.api.processors:Spell, fresh=tests.api.processors:never_repeat"


@pytest.fixture(scope="module")
def engine(tiny_model):
    with headrace.Engine(
        tiny_model,
        dtype="float32",
        max_total_tokens=4096,
        chunked_prefill_size=48,
        max_running_requests=4,
        skip_server_warmup=True,
        enable_return_hidden_states=True,
        custom_logit_processors=PROCESSORS,
        speculative_algorithm="STANDALONE",
        speculative_draft_model_path=tiny_model,
        speculative_num_steps=3,
        speculative_eagle_topk=2,
        speculative_num_draft_tokens=6,
        disable_adaptive_speculation=True,
    ) as engine:
        yield engine


@pytest.fixture(scope="module")
def model(tiny_model):
    return AutoModelForCausalLM.from_pretrained(tiny_model).requires_grad_(False)


def test_answers_scored_from_the_start_share_their_question(engine, tiny_model):
    prompts = random_prompts([3, 4, 5, 20], shared=100, seed=1)
    fields = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    for cached in ([0, 96, 96, 96], [96, 96, 96, 112]):
        replies = engine.generate(input_ids=prompts, sampling_params=GREEDY, **fields)
        assert [reply["meta_info"]["cached_tokens"] for reply in replies] == cached
        for prompt, reply in zip(prompts, replies, strict=True):
            meta, exact = reply["meta_info"], reference_logprobs(tiny_model, prompt)[:-1]
            own = exact[range(len(exact)), prompt[1:]].tolist()
            assert [e[0] for e in meta["input_token_logprobs"][1:]] == pytest.approx(own, abs=1e-3)
            assert [top[0][1] for top in meta["input_top_logprobs"][1:]] == exact.argmax(1).tolist()


def test_label_scores_are_the_models_probabilities(engine, tiny_model):
    query, items, labels = [5, 6, 7], [[8], [9, 10]], [11, 200]
    exact = np.array([reference_logprobs(tiny_model, query + item)[-1, labels] for item in items])
    scores = engine.score(query, items, labels)
    assert np.allclose(np.log(scores.scores), exact, atol=1e-3) and scores[0] == scores.scores[0]
    shares = asyncio.run(engine.async_score(query, items, np.array(labels), apply_softmax=True))
    assert np.allclose(shares, torch.tensor(exact).softmax(1), atol=1e-3)


@pytest.mark.parametrize("given", [{"model.norm.weight": np.ones(3)}, [torch.ones(3)]])
def test_an_update_takes_only_named_tensors(engine, given):
    success, message = engine.update_weights_from_tensor(given)
    assert not success and "a name and a torch tensor" in message


def test_an_update_may_abort_what_would_hold_it_up(engine, tiny_model):
    engine.pause_generation("in_place")
    stream = engine.generate("a", stream=True)
    outcome = engine.update_weights_from_disk(tiny_model, flush_cache=True, abort_all_requests=True)
    engine.continue_generation()
    assert outcome[::2] == (True, 0)
    assert list(stream)[-1]["meta_info"]["finish_reason"]["type"] == "abort"


def test_a_session_answers_as_the_whole_conversation_would(engine, tiny_model):
    session = {"id": engine.open_session(1000)}
    first = engine.generate(input_ids=[5, 6], sampling_params=GREEDY, session_params=session)
    session["rid"] = first["meta_info"]["id"]
    second = engine.generate(input_ids=[7], sampling_params=GREEDY, session_params=session)
    whole = [5, 6, *first["output_ids"], 7]
    assert second["output_ids"] == reference_greedy(tiny_model, whole, 10)
    engine.close_session(session["id"])
    with pytest.raises(ValueError, match="not open"):
        engine.generate("a", session_params=session)


def test_embeddings_stand_for_tokens_and_share_only_with_their_like(engine, model, tiny_model):
    prompts = random_prompts([70, 70, 1], seed=2)
    given = [model.get_input_embeddings()(torch.tensor(prompt)) for prompt in prompts]
    engine.generate(input_ids=[0] * 70, sampling_params=GREEDY)
    for embeddings, cached in (
        (given, [0, 0, 0]),
        ([each.tolist() for each in given], [64, 64, 0]),
    ):
        replies = engine.generate(input_embeds=embeddings, sampling_params=GREEDY)
        assert [reply["meta_info"]["cached_tokens"] for reply in replies] == cached
        expected = [reference_greedy(tiny_model, prompt, 10) for prompt in prompts]
        assert [reply["output_ids"] for reply in replies] == expected
    alone = engine.generate(input_embeds=given[0], sampling_params=GREEDY, cache_salt="other")
    assert (alone["output_ids"], alone["meta_info"]["cached_tokens"]) == (expected[0], 0)


@pytest.mark.parametrize(
    "given",
    [[], [[]], [1.0], [[0.0] * 127], [[0.0] * 128, [0.0]], [["nan"] * 128], [[1e39] * 128], "a",
     [[[0.0] * 128], 3], [[None] * 128], np.zeros((1025, 128))],
    ids=lambda given: str(given)[:20],
)  # fmt: skip
def test_bad_embeddings_are_refused(engine, given):
    with pytest.raises(ValueError, match="input_embeds"):
        engine.generate(input_embeds=given)


@pytest.mark.parametrize("stream", [False, True])
def test_hidden_states_are_those_of_transformers(engine, model, tiny_model, stream):
    (prompt,) = random_prompts([70], seed=3)
    engine.generate(input_ids=prompt, sampling_params=GREEDY)  # a hit must hide nothing
    fields = {"return_logprob": True, "logprob_start_len": 60, "return_hidden_states": True}
    reply = engine.generate(input_ids=prompt, sampling_params=GREEDY, stream=stream, **fields)
    reply = list(reply)[-1] if stream else reply
    meta = reply["meta_info"]
    exact = model.model(torch.tensor([prompt + reply["output_ids"][:-1]])).last_hidden_state[0]
    first, *others = meta["hidden_states"]
    assert (len(first), len(others)) == (70, 9) and meta["spec_accept_length"] > 1
    assert torch.allclose(torch.tensor(first + others), exact, atol=1e-3)
    own = reference_logprobs(tiny_model, prompt)[range(60, 69), prompt[61:]].tolist()
    assert [entry[0] for entry in meta["input_token_logprobs"][1:]] == pytest.approx(own, abs=1e-3)


def test_every_route_gives_the_same_hidden_states(engine):
    def reply(path, **body):
        body |= {"return_hidden_states": True}
        text = post(engine, path, body)
        return events_of(text)[-1] if body.get("stream") else json.loads(text)

    messages = [{"role": "user", "content": "Hi"}]
    ids = engine.tokenizer_manager.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True
    )["input_ids"]
    native = reply("/generate", input_ids=ids, sampling_params=GREEDY, stream=True)
    assert len(states := native["meta_info"]["hidden_states"]) == 10
    settings = {"temperature": 0, "max_tokens": 10, "ignore_eos": True}
    for stream in (False, True):
        (plain,) = reply("/v1/completions", prompt=ids, stream=stream, **settings)["choices"]
        (chat,) = reply("/v1/chat/completions", messages=messages, stream=stream, **settings)[
            "choices"
        ]
        for choice in (plain, chat["delta"] if stream else chat):
            assert choice["hidden_states"] == pytest.approx(states[-1], abs=1e-3)


def native(engine, params, **fields):
    body = {"input_ids": [5, 6], "return_logprob": True, "top_logprobs_num": 5} | fields
    body["sampling_params"] = {"max_new_tokens": 2} | params
    return strict_json(post(engine, "/generate", body))


def test_choices_differ_and_repeat_whatever_runs_beside_them(engine):
    def choices(seed):
        params = {"n": 4, "sampling_seed": seed, "max_new_tokens": 12, "ignore_eos": True}
        return [tuple(reply["output_ids"]) for reply in engine.generate("a", params)]

    alone = choices(0)
    unseeded = engine.generate("a", {"n": 2, "max_new_tokens": 40}, stream=True)
    assert choices(0) == alone
    assert len({*alone, *choices(3)}) == 8 and list(unseeded)


def test_extreme_settings_have_their_plain_meaning(engine, tiny_model):
    def tokens(**params):
        settings = {"sampling_seed": 1, "max_new_tokens": 12, "ignore_eos": True}
        return engine.generate(None, settings | params, [5, 6])["output_ids"]

    greedy = reference_greedy(tiny_model, [5, 6], 12)
    assert tokens(temperature=1e-30) == tokens(top_p=1e-12) == tokens(min_p=1) == greedy
    assert tokens(top_k=385) == tokens() != greedy
    harshest = {"temperature": 1e-6, "repetition_penalty": 1e-6}
    assert tokens(**harshest, logit_bias={5: 1e30, 6: -1e30}) == [5] * 12


def test_tokens_that_a_grammar_rules_out_have_a_score_that_json_can_hold(engine):
    [top] = native(engine, {"regex": "~", "max_new_tokens": 1})["meta_info"]["output_top_logprobs"]
    assert [logprob for logprob, *_ in top] == [0, None, None, None, None]


def test_no_setting_that_is_accepted_fails_in_the_sampler_or_a_grammar(engine):
    outcomes = set()
    for field in SamplingParams.__struct_fields__:
        for value in (*ODD, 2, 1e30, 2**63 - 1, [383], {"383": -1e30}):
            try:
                engine.generate("a", {"max_new_tokens": 2, field: value})
                outcomes.add(200)
            except RequestError as error:
                outcomes.add(error.status)
            assert outcomes <= {200, 400}, (field, value)
    assert outcomes == {200, 400}


def test_processors_see_each_position_as_plain_decoding_would(engine, tiny_model):
    prompt, count = [5, 6, 7], 40
    expected = [*prompt]
    for _ in range(count):
        logprobs = reference_logprobs(tiny_model, expected)[-1].clone()
        expected.append(int(logprobs.index_fill(0, torch.tensor(expected), -torch.inf).argmax()))
    plain = reference_greedy(tiny_model, prompt, count)
    assert plain != expected[3:]

    params = GREEDY | {"max_new_tokens": count, "custom_params": {"tokens": [9, 8, 7, 6]}}
    replies = engine.generate(
        input_ids=[prompt] * 3,
        sampling_params=params,
        custom_logit_processor=["fresh", "spell", None],
    )
    assert [reply["output_ids"] for reply in replies] == [expected[3:], [9, 8, 7, 6] * 10, plain]
    assert replies[0]["meta_info"]["spec_accept_length"] > 1


def test_a_processor_that_raises_fails_its_request_alone(engine, tiny_model):
    params = GREEDY | {"max_new_tokens": 60}
    neighbour = engine.generate(input_ids=[5, 6], sampling_params=params, stream=True)
    for custom in ({}, {"tokens": [1, 1, 1, 1, 1, 1, 999]}):
        with pytest.raises(ValueError, match=r"'spell' failed: (Key|Index)Error"):
            engine.generate("a", GREEDY | {"custom_params": custom}, custom_logit_processor="spell")
    assert list(neighbour)[-1]["output_ids"] == reference_greedy(tiny_model, [5, 6], 60)
    with pytest.raises(ValueError, match=r"takes no code.*spell, fresh"):
        engine.generate("a", custom_logit_processor="os:system")


def test_a_profile_is_written(engine, tmp_path):
    engine.start_profile(output_dir=str(tmp_path))
    engine.generate("a", {"max_new_tokens": 1})
    assert [engine.stop_profile()] == [str(path) for path in tmp_path.iterdir()]


@pytest.mark.parametrize(
    "listed", ["a", "=os:getpid", "a=no.such:f", "a=os:sep", "a=os:stat,a=os:stat"]
)
def test_a_bad_processor_stops_the_launch(listed):
    with pytest.raises(ValueError, match="--custom-logit-processors"):
        load_processors(listed)
