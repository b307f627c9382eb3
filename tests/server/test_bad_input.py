"""A bad request gets a 4xx that names its field, and harms nothing."""

import json
import re
from contextlib import closing

import pytest

from headrace.engine.api.native import GenerateBody
from headrace.server.bodies import MAX_BODY_BYTES, MAX_NESTING, MAX_PROMPTS
from headrace.server.openai.chat import ChatBody
from headrace.server.openai.completions import CompletionBody
from headrace.text.params import MAX_GRAMMAR_CHARS, SamplingParams
from tests.parrot import CONTEXT_TOKENS, END_ID, VOCAB_SIZE
from tests.server.running import ENDLESS, eventually
from tests.server.sweeping import ODD, sweep

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
PLAIN = {
    "/generate": {"text": "a"},
    CHAT: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
    COMPLETIONS: {"prompt": "a", "max_tokens": 1},
    RESPONSES: {"input": "a", "max_output_tokens": 1},
    MESSAGES: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
}
SCORED = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 128}


def params(**fields):
    return {"sampling_params": fields}


def ids(value):
    return {"text": None, "input_ids": value}


@pytest.mark.parametrize(
    ("path", "change", "field"),
    [
        ("/generate", ids([VOCAB_SIZE]), "input_ids"),
        ("/generate", ids([5, -1]), "input_ids"),
        ("/generate", ids([2**32 + 5]), "input_ids"),
        ("/generate", ids([]), "input_ids"),
        ("/generate", ids([[5], []]), "input_ids"),
        ("/generate", ids([[5], 5]), "input_ids"),
        ("/generate", ids([5, [5]]), "input_ids"),
        ("/generate", {"text": ""}, "text"),
        ("/generate", {"text": "a" * 64 * (CONTEXT_TOKENS + 1)}, "text"),
        ("/generate", {"input_ids": [5]}, "text"),
        ("/generate", {"image_data": "a.png"}, "image_data"),
        ("/generate", {"sampling_params": [{}, {}]}, "sampling_params"),
        ("/generate", params(logit_bias={str(VOCAB_SIZE): 1}), "logit_bias"),
        ("/generate", params(logit_bias={"x": 1}), "logit_bias"),
        ("/generate", params(stop_token_ids=[-1]), "stop_token_ids"),
        ("/generate", params(stop_token_ids=[VOCAB_SIZE]), "stop_token_ids"),
        ("/generate", params(logit_bias={"-1": 1}), "logit_bias"),
        ("/generate", params(n=10**6), "n"),
        ("/generate", ids([[5] * 30_000] * 36) | params(n=128), "n"),
        ("/generate", ids([5] * 2000) | params(n=128) | SCORED, "input_ids"),
        ("/generate", SCORED | {"token_ids_logprob": [VOCAB_SIZE]}, "token_ids_logprob"),
        ("/generate", params(top_k=1.5), "top_k"),
        ("/generate", params(repetition_penalty=0), "repetition_penalty"),
        ("/generate", params(min_new_tokens=3, max_new_tokens=2), "min_new_tokens"),
        ("/generate", params(temprature=1), "temprature"),
        ("/generate", params(stop=["a"] * 33), "stop"),
        ("/generate", params(stop_regex="(a"), "stop_regex"),
        ("/generate", params(regex="a" * (MAX_GRAMMAR_CHARS + 1)), "regex"),
        ("/generate", {"text": ["a"] * 3} | params(regex="a" * MAX_GRAMMAR_CHARS, n=128), "regex"),
        ("/generate", params(regex="a", ebnf="b"), "ebnf"),
        ("/generate", {"return_logprob": True, "token_ids_logprob": [-1]}, "token_ids_logprob"),
        ("/generate", {"return_logprob": True, "logprob_start_len": 2}, "logprob_start_len"),
        ("/generate", {"top_logprobs_num": VOCAB_SIZE + 1}, "top_logprobs_num"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        (CHAT, {"messages": [{"role": "usr", "content": "a"}]}, "messages"),
        (CHAT, {"model": "org/parrot:adapter"}, "lora_path"),
        (CHAT, {"seed": 2**64}, "seed"),
        (CHAT, {"seed": "x"}, "seed"),
        (CHAT, {"logprobs": True, "top_logprobs": VOCAB_SIZE + 1}, "top_logprobs"),
        (CHAT, {"input_ids": [VOCAB_SIZE]}, "input_ids"),
        (CHAT, {"temperature": "nan"}, "temperature"),
        (CHAT, {"return_routed_experts": True}, "return_routed_experts"),
        (CHAT, {"max_tokens": -1}, "max_tokens"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        (COMPLETIONS, {"prompt": ["a"] * (MAX_PROMPTS + 1)}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 200, "n": 128}, "n"),
        (COMPLETIONS, {"prompt": [VOCAB_SIZE]}, "prompt"),
        (COMPLETIONS, {"suffix": "a"}, "suffix"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"logprobs": VOCAB_SIZE + 1}, "logprobs"),
        (COMPLETIONS, {"logit_bias": {str(VOCAB_SIZE): 1}}, "logit_bias"),
        (RESPONSES, {"temperature": "nan"}, "temperature"),
        (RESPONSES, {"repetition_penalty": 0}, "repetition_penalty"),
        (RESPONSES, {"seed": 2**64}, "seed"),
        (RESPONSES, {"top_k": 1.5}, "top_k"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_error_names_the_field_before_any_stream(server, path, change, field):
    reply = server.call(path, PLAIN[path] | {"stream": True} | change)
    assert (reply.status, reply.json["param"]) == (400, field)
    assert field in reply.json["message"] == reply.json["error"]["message"]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
def test_every_dialect_refuses_the_native_fields_that_it_lacks(server, path):
    lacked = {"session_params": {"id": "a"}, "routed_dp_rank": 1, "return_routed_experts": True}
    for field, value in lacked.items():
        reply = server.call(path, PLAIN[path] | {field: value})
        assert reply.status == 400 and field in reply.json["error"]["message"]


def test_null_is_a_field_left_out(server):
    reply = server.call("/detokenize", {"tokens": [END_ID], "skip_special_tokens": None})
    assert reply.json == {"text": ""}
    reply = server.call("/detokenize", {"tokens": None, "skip_special_tokens": None})
    assert (reply.status, reply.json["param"]) == (400, "tokens")
    plain = server.call("/tokenize", {"prompt": "a"}).json
    nulls = {"add_special_tokens": None, "continue_final_message": None}
    assert server.call("/tokenize", {"prompt": "a"} | nulls).json == plain
    body = {"text": "a", "tools": None, "tool_call_parser": "qwen25"}
    assert server.call("/parse_function_call", body).json == {"normal_text": "a", "calls": []}


def test_numbers_and_switches_may_be_spelt_loosely(server):
    loose = {"max_tokens": 2.0, "top_k": "4", "temperature": "0.25", "stream": "false"}
    (choice,) = server.call("/invocations", PLAIN[CHAT] | loose | {"logprobs": 1}).json["choices"]
    sampling = server.submitted()[0]["sampling"]
    assert [sampling[name] for name in ("max_new_tokens", "top_k", "temperature")] == [2, 4, 0.25]
    assert len(choice["logprobs"]["content"]) == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/generate", CHAT, COMPLETIONS])
def test_too_long_gives_both_counts(server, path, stream):
    window = [5] * CONTEXT_TOKENS
    body = ids(window) | params(max_new_tokens=1) | {"prompt": window, "stream": stream}
    reply = server.call(path, PLAIN[path] | body)
    assert reply.status == 400
    assert f"maximum context length is {CONTEXT_TOKENS} tokens" in reply.text
    assert str(CONTEXT_TOKENS + 1) in reply.text


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_too_long_is_a_status_on_the_routes_with_named_events(server, path):
    limits = dict.fromkeys(("max_tokens", "max_output_tokens"), CONTEXT_TOKENS)
    reply = server.call(path, PLAIN[path] | limits | {"stream": True})
    needed = re.search(rf"length is {CONTEXT_TOKENS} tokens, but .* needs (\d+)", reply.text)
    assert reply.status == 400 and int(needed[1]) > CONTEXT_TOKENS


@pytest.mark.parametrize("path", PLAIN)
def test_broken_bodies(server, path):
    for body in [b"{", b"[]", b"\xff", b"[" * 10**5]:
        assert server.call(path, body).status == 400, body[:30]


@pytest.mark.parametrize("path", PLAIN)
def test_one_bad_value_spoils_a_body_that_is_otherwise_served(server, path):
    warm = {"temperature": 0.5}
    body = json.dumps(PLAIN[path] | warm | params(**warm)).encode()
    assert server.call(path, body).status == 200
    for number in (b"NaN", b"1e999", b'"nan"', b'"inf"'):
        assert server.call(path, body.replace(b"0.5", number)).status == 400, number
    reply = server.call(path, body.replace(b'"a"', rb'"a\ud800"'))
    assert reply.status == 400 and "lone" in reply.text


@pytest.mark.parametrize("depth", [MAX_NESTING, MAX_NESTING + 1, 950, 10**5])
def test_nesting_has_one_limit(server, depth):
    body = b'{"messages": [{"role": "user", "content": "[[[", "extra": %b}], "max_tokens": 1}'
    reply = server.call(CHAT, body % (b"[" * (depth - 3) + b"]" * (depth - 3)))
    assert reply.status == 200 if depth == MAX_NESTING else "nest at most" in reply.json["message"]


def test_an_oversized_body_is_refused_unread(server):
    headers = {"content-length": str(MAX_BODY_BYTES + 1)}
    assert server.call("/generate", b"{", headers=headers).status == 413
    parts = (b" " * 2**20 for _ in range(MAX_BODY_BYTES // 2**20 + 1))
    with closing(server.open("/health")) as connection:
        connection.getresponse().read()
        connection.request("POST", "/generate", parts)
        assert connection.getresponse().status == 413


def test_a_huge_prompt_is_refused_and_a_stream_goes_on(server):
    with closing(server.open("/generate", ENDLESS | {"stream": True})) as connection:
        stream = connection.getresponse()
        for path, change in [
            ("/generate", {"text": "a " * 10**7}),
            (CHAT, {"messages": [{"role": "user", "content": "a " * 10**7}]}),
        ]:
            reply = server.call(path, change)
            assert reply.status == 400 and "characters" in reply.json["message"]
        assert server.running() == 1 and stream.readline().startswith(b'data: {"text"')


def test_wrong_content_type_route_and_method(server):
    assert server.call(CHAT, PLAIN[CHAT], headers={"content-type": "text/plain"}).status == 400
    assert [server.call(path).json["code"] for path in ("/nothing", "/generate")] == [404, 405]


SAMPLING = SamplingParams.__struct_fields__
SWEEPS = [
    ("/generate", GenerateBody.__struct_fields__, lambda change: {"return_logprob": True} | change),
    ("/generate", SAMPLING, lambda change: params(**change)),
    (CHAT, ChatBody.__struct_fields__, lambda change: change),
    (COMPLETIONS, CompletionBody.__struct_fields__ + SAMPLING, lambda change: change),
    (
        CHAT,
        ("role", "content", "tool_calls", "name"),
        lambda change: {"messages": [{"role": "user", "content": "a"} | change]},
    ),
]


@pytest.mark.parametrize(("path", "fields", "place"), SWEEPS)
def test_any_value_in_any_field_is_served_or_refused(server, path, fields, place):
    statuses = set()
    for field in fields:
        for value in ODD:
            reply = server.call(path, PLAIN[path] | place({field: value}))
            assert reply.status in (200, 400) and '{"error"' not in reply.text, (field, value)
            statuses.add(reply.status)
    assert statuses == {200, 400}


@pytest.mark.parametrize(
    ("path", "plain"),
    [
        ("/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [5]}),
        ("/tokenize", {"prompt": "a"}),
        ("/tokenize", {"messages": PLAIN[CHAT]["messages"]}),
        ("/detokenize", {"tokens": [5]}),
        ("/open_session", {}),
        ("/close_session", {"session_id": "x"}),
        ("/abort_request", {"rid": "a"}),
    ],
)
def test_the_smaller_routes_serve_or_refuse_any_value(server, path, plain):
    sweep(server, path, plain)


def test_a_pattern_that_takes_too_long_fails_alone(server):
    with closing(server.open("/generate", ENDLESS)):
        eventually(server.running)
        body = {"text": "a" * 100} | params(stop_regex=r"(a|aa)+\1+(?!a)b")
        reply = server.call("/generate", body)
        assert (reply.status, reply.json["param"]) == (400, "stop_regex")
        eventually(lambda: server.running() == 1)
