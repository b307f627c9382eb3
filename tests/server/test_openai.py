"""OpenAI's routes, through the official client, against an engine that repeats its prompt."""

import json
import re

import openai
import pytest

from tests.parrot import CONTEXT_TOKENS, END_ID, logprob
from tests.server.running import events_of

# The client calls the completions route deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello 🦀"}]
SAID = "user\nHello 🦀"  # the rendered prompt up to its first end token


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="-") as client:
        yield client.with_options(max_retries=0)


def chat(client, **fields):
    return client.chat.completions.create(**{"model": "any", "messages": HELLO} | fields)


def test_chat_uses_the_template_and_the_models_defaults(client, server, tokenizer):
    reply = chat(client)
    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    (request,) = server.submitted()
    assert request["tokens"] == ids
    assert (request["sampling"]["temperature"], request["sampling"]["top_k"]) == (0.5, 7)
    assert request["sampling"]["max_new_tokens"] == CONTEXT_TOKENS - len(ids)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (SAID, "stop")
    assert (choice.matched_stop, reply.model, reply.usage.prompt_tokens) == (
        END_ID,
        "any",
        len(ids),
    )


def test_sampling_fields_reach_the_engine(client, server):
    shared = {"temperature": 0.25, "top_p": 0.5, "frequency_penalty": 1, "presence_penalty": -1}
    extra = {"top_k": 3, "min_p": 0.125, "repetition_penalty": 1.5}
    more = {"min_tokens": 1, "stop_token_ids": [9]}
    chat(client, max_completion_tokens=3, logit_bias={"5": 2}, extra_body=extra | more, **shared)
    sampling = server.submitted()[0]["sampling"]
    del sampling["seed"]
    limits = {"max_new_tokens": 3, "min_new_tokens": 1, "stop_token_ids": [END_ID, 9]}
    assert sampling == shared | extra | limits | {"logit_bias": [[5, 2]]}


def test_native_names_count_where_openais_are_left_out(client, server):
    native = {"max_new_tokens": 3, "min_new_tokens": 2}
    chat(client, extra_body=native)
    chat(client, max_tokens=5, extra_body=native)
    limits = [[each["sampling"][name] for name in native] for each in server.submitted(2)]
    assert limits == [[3, 2], [5, 2]]


def test_a_stream_without_tokens_has_the_prompts_ids(server):
    body = {"messages": HELLO, "max_tokens": 0, "stream": True, "return_token_ids": True}
    choices = [each["choices"][0] for each in events_of(server.call(CHAT, body).text)]
    [ids] = (choice["prompt_token_ids"] for choice in choices if "prompt_token_ids" in choice)
    assert ids == server.submitted()[0]["tokens"]


def test_a_seed_repeats_and_differs_by_choice(client, server):
    def seeds(**fields):
        chat(client, n=3, max_tokens=1, **fields)
        return {request["sampling"]["seed"] for request in server.submitted(3)}

    assert seeds(seed=0) == seeds(seed=0)
    assert len(seeds(seed=0) | seeds(seed=1) | seeds() | seeds()) == 12


def test_each_streamed_choice_has_a_role_deltas_and_one_finish(client):
    options = {"include_usage": True}
    *chunks, last = chat(client, n=2, stream=True, stream_options=options, logprobs=True)
    plain = chat(client, n=2, logprobs=True)
    for index, whole in enumerate(plain.choices):
        role, *deltas, end = [c.choices[0] for c in chunks if c.choices[0].index == index]
        assert (role.delta.role, role.delta.content) == ("assistant", "")
        assert "".join(choice.delta.content for choice in deltas) == SAID
        assert [entry for c in deltas for entry in c.logprobs.content] == whole.logprobs.content
        assert {choice.finish_reason for choice in deltas} == {None}
        assert end.finish_reason == "stop"
    assert last.choices == [] and all(chunk.usage is None for chunk in chunks)
    assert last.usage.total_tokens == plain.usage.total_tokens
    assert plain.usage.prompt_tokens == chat(client).usage.prompt_tokens


def test_a_choice_that_ends_early_is_finished_once_and_usage_waits_for_the_rest(server):
    body = {"prompt": [[50], [51] * 40], "n": 2, "max_tokens": 30, "stream": True}
    body["stream_options"] = {"include_usage": True}
    *chunks, last = events_of(server.call("/v1/completions", body).text)
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    for index, reason in enumerate(["stop", "stop", "length", "length"]):
        *earlier, end = (each["finish_reason"] for each in choices if each["index"] == index)
        assert (any(earlier), end) == (False, reason)
    assert not any("usage" in chunk for chunk in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 2 * 2 + 2 * 30)


def test_chat_logprobs_hold_bytes_and_no_infinity(client):
    content = chat(client, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert SAID.encode() in bytes(byte for entry in content for byte in entry.bytes)
    assert content[-1].logprob == logprob(END_ID)
    assert {entry.top_logprobs[1].logprob for entry in content} == {-9999}


@pytest.mark.parametrize("stream", [False, True])
def test_completion_logprobs_hold_no_infinity(server, stream):
    body = {"prompt": [50], "max_tokens": 1, "logprobs": 2, "echo": True, "stream": stream}
    reply = server.call("/v1/completions", body)
    tops = [
        top
        for part in (events_of(reply.text) if stream else [reply.json])
        for top in part["choices"][0]["logprobs"]["top_logprobs"]
    ]
    assert tops[0] is None and [*tops[1].values()] == [logprob(50), -9999]


def test_a_second_turn_reports_cached_tokens(client):
    first = [{"role": "user", "content": "What is the capital of France? " * 4}]
    assert chat(client, messages=first).usage.prompt_tokens_details.cached_tokens == 0
    second = [*first, {"role": "assistant", "content": "Paris"}, *HELLO]
    assert chat(client, messages=second).usage.prompt_tokens_details.cached_tokens >= 16


SCHEMA = {"type": "object", "properties": {"b": {}, "a": {}}}
TAG = {"type": "structural_tag", "structures": [], "triggers": []}


@pytest.mark.parametrize(
    ("wanted", "kind", "source"),
    [
        ({"type": "json_object"}, "json_schema", {"type": "object"}),
        ({"type": "json_schema", "json_schema": {"schema": SCHEMA}}, "json_schema", SCHEMA),
        (TAG, "structural_tag", TAG),
    ],
)
def test_response_format_becomes_a_grammar(client, server, wanted, kind, source):
    chat(client, response_format=wanted)
    assert server.submitted()[0]["grammar"] == {"kind": kind, "source": json.dumps(source)}


def test_the_engines_refusal_is_a_status_even_for_a_stream(client):
    with pytest.raises(openai.BadRequestError, match="unclosed group"):
        chat(client, stream=True, extra_body={"regex": "("})


def test_completions_default_to_sixteen_tokens_and_take_batches(client, server):
    reply = client.completions.create(model="m", prompt=[[50] * 30, [51]], n=2)
    assert [(len(c.text), c.finish_reason) for c in reply.choices] == [
        *[(16, "length")] * 2,
        *[(1, "stop")] * 2,
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (31, 36)
    assert server.submitted()[0]["sampling"].get("temperature", 1) == 1
    limited = server.call("/v1/completions", {"prompt": [50] * 30, "max_completion_tokens": 3})
    assert limited.json["usage"]["completion_tokens"] == 3


def test_a_full_window_is_scored_only_where_no_token_is_expected_after_it(server):
    body = {"prompt": [50] * CONTEXT_TOKENS, "echo": True, "logprobs": 0}
    assert server.call("/v1/completions", body | {"max_tokens": 1}).status == 400
    [choice] = server.call("/v1/completions", body | {"max_tokens": 0}).json["choices"]
    assert len(choice["logprobs"]["token_logprobs"]) == CONTEXT_TOKENS


@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_scores_the_prompt_with_real_offsets(client, tokenizer, as_ids):
    text = "Hello 🦀 lazy dog"
    ids = tokenizer.encode(text)
    fields = {"model": "m", "prompt": ids if as_ids else text, "max_tokens": len(ids)}
    (choice,) = client.completions.create(echo=True, logprobs=1, **fields).choices
    scores = choice.logprobs
    assert choice.text == text * 2
    assert scores.token_logprobs == [None, *map(logprob, ids[1:] + ids)]
    assert scores.top_logprobs[:2] == [None, {scores.tokens[1]: logprob(ids[1])}]
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert choice.text.startswith(re.sub("\ufffd+", "🦀", token), offset)
    parts = [
        c.choices[0]
        for c in client.completions.create(echo=True, logprobs=1, stream=True, **fields)
    ]
    assert "".join(part.text for part in parts) == choice.text
    assert [at for part in parts for at in part.logprobs.text_offset] == scores.text_offset


def test_continuous_usage_and_token_ids(server):
    body = {"prompt": [50, 51], "stream": True, "return_token_ids": True}
    body["stream_options"] = {"continuous_usage_stats": True}
    ids = []
    for chunk in events_of(server.call("/v1/completions", body).text):
        ids += chunk["choices"][0]["token_ids"]
        assert chunk["usage"]["completion_tokens"] == len(ids)
    assert ids == [50, 51, END_ID]


def test_models(client):
    (card,) = client.models.list().data
    assert (card.id, card.max_model_len) == ("org/parrot", CONTEXT_TOKENS)
    assert client.models.retrieve("org/parrot").id == card.id
    with pytest.raises(openai.NotFoundError) as caught:
        client.models.retrieve("other")
    assert caught.value.code == "model_not_found"
