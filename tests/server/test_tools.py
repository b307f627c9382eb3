"""Tools and reasoning on chat completions, and the routes that only parse."""

import json

import openai
import pytest

from tests.server.acting import (
    CHAT_TOOLS,
    THOUGHT,
    TWO_CALLS,
    WEATHER,
    _stage,  # noqa: F401
    acting_tokenizer,
    call,
    chat_both_ways,
    cued,
    openai_client,
    saying,
)
from tests.server.running import events_of

CHAT = "/v1/chat/completions"


def tokens_in(text):
    return len(acting_tokenizer().encode(text))


def chat(stage, lines, **fields):
    return chat_both_ways(openai_client(stage), messages=saying(lines), extra_body=fields)


@pytest.mark.parametrize("interval", [1, 2, 3, 7, 1000])
def test_calls_do_not_depend_on_chunks(stage, interval):
    (choice,) = chat(stage, THOUGHT + TWO_CALLS, tools=CHAT_TOOLS, stream_interval=interval).choices
    assert [json.loads(c.function.arguments) for c in choice.message.tool_calls] == [WEATHER, {}]


def test_each_choice_has_its_own_calls(stage):
    body = {"messages": saying(TWO_CALLS), "tools": CHAT_TOOLS, "n": 2}
    choices = stage.call(CHAT, body).json["choices"]
    assert len({made["id"] for choice in choices for made in choice["message"]["tool_calls"]}) == 4


def test_a_cut_call_is_not_a_finished_one(stage):
    lines = call("weather", WEATHER)
    most = tokens_in(lines.partition("007")[0]) + 1
    for limit, reason in [({"max_tokens": most}, "length"), ({"stop": "07"}, "stop")]:
        (choice,) = chat(stage, lines, tools=CHAT_TOOLS, **limit).choices
        assert (choice.finish_reason, choice.message.content) == (reason, "")
        assert choice.message.tool_calls[0].function.arguments == '{"city": "0'


def test_held_text_is_flushed_through_the_parser(stage):
    message = chat(stage, "<think>a</think>xEN", stop="END").choices[0].message
    assert (message.reasoning_content, message.content) == ("a", "xEN")


@pytest.mark.parametrize(
    ("lines", "fields", "reasoning", "content", "counted"),
    [
        ("<think>a</think>b", {}, "a", "b", "<think>a</think>"),
        ("a</think>b", {"chat_template_kwargs": {"eager": True}}, "a", "b", "a</think>"),
        ("<think>a", {}, "a", "", "<think>a<|im_end|>"),
        ("<thing>", {}, None, "<thing>", ""),
        ("<think>a", {"reasoning_effort": "none"}, None, "<think>a", ""),
        ("<think></think>", {"separate_reasoning": False}, None, *["<think></think>"] * 2),
    ],
)
def test_reasoning_is_separated_and_counted(stage, lines, fields, reasoning, content, counted):
    reply = chat(stage, lines, **fields)
    message, usage = reply.choices[0].message, reply.usage
    assert (message.reasoning_content, message.content) == (reasoning, content)
    assert usage.completion_tokens_details.reasoning_tokens == tokens_in(counted)


@pytest.mark.parametrize("ending", ["</think>Yes.", ""])
def test_reasoning_can_come_in_one_chunk(stage, ending):
    body = {"messages": saying(f"<think>Let me see.{ending}"), "stream_reasoning": False}
    chunks = events_of(stage.call(CHAT, body | {"stream": True}).text)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert deltas[1] == {"reasoning_content": "Let me see."}


def test_a_requests_own_template_is_never_rendered(stage):
    stage.call(CHAT, {"messages": saying("a")})
    usual = stage.last_prompt()
    stage.call(CHAT, {"messages": saying("a"), "chat_template": "{{ 'own' }}"})
    assert stage.last_prompt() == usual


def test_a_raw_prompts_reasoning_is_counted_but_not_parsed(stage):
    reply = stage.call("/v1/completions", {"prompt": cued("a</think>b") + "<think>\n"}).json
    assert reply["choices"][0]["text"] == "a</think>b"
    assert reply["usage"]["reasoning_tokens"] == tokens_in("a</think>")
    meta = stage.generate(cued("a</think>b") + "<think>\n")["meta_info"]
    assert meta["reasoning_tokens"] == tokens_in("a</think>")


def test_only_a_request_that_may_call_has_a_grammar(stage):
    chat(stage, "", tools=CHAT_TOOLS)
    assert '"enum": [1, 7]' in stage.submitted()[0]["grammar"]["source"]
    assert chat(stage, "a<tool_call>b").choices[0].message.content == "ab"
    assert stage.submitted()[0].get("grammar") is None


def _tool(parameters, **fields):
    return {"tools": [{"function": {"name": "f", "parameters": parameters, **fields}}]}


UNIQUE = {"properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": CHAT_TOOLS, "tool_choice": {"function": {"name": "f"}}}, "not among"),
        ({"tools": CHAT_TOOLS, "tool_choice": "required", "regex": "a"}, "output constraint"),
        ({"tools": CHAT_TOOLS * 2}, "two tools"),
        (_tool(UNIQUE, strict=True), "uniqueItems"),
    ],
)
def test_impossible_tools_are_refused(stage, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        chat(stage, "", **fields)


def test_the_parsing_routes(stage):
    parsed = stage.call("/parse_function_call", {"text": TWO_CALLS, "tools": CHAT_TOOLS[::-1]}).json
    assert parsed["normal_text"] == "Looking."
    calls = [(c["tool_index"], c["name"], json.loads(c["parameters"])) for c in parsed["calls"]]
    assert calls == [(1, "weather", WEATHER), (0, "clock", {})]
    body = {"text": "[clock()]", "tools": CHAT_TOOLS, "tool_call_parser": "pythonic"}
    assert stage.call("/parse_function_call", body).json["calls"][0]["name"] == "clock"

    for text, parser in [("<think>a</think>b", "deepseek-v3"), ("a</think>b", "deepseek-r1")]:
        reply = stage.call("/separate_reasoning", {"text": text, "reasoning_parser": parser})
        assert reply.json == {"reasoning_text": "a", "text": "b"}
    reply = stage.call("/separate_reasoning", {"text": "", "reasoning_parser": "x"})
    assert (reply.status, reply.json["param"]) == (400, "reasoning_parser")
