"""Every route that takes a conversation makes the prompt that Transformers would."""

import json

import pytest

from tests.server.acting import _stage, acting_tokenizer  # noqa: F401

SCHEMA = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"type": "integer"}}}
FUNCTION = {"name": "f", "description": "é <b> & 'c'", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"z": 'é "q"', "a": 1}


def parts(text, kind="text"):
    return [{"type": kind, "text": text}]


def messages(arguments, content):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        {"role": "system", "content": content("S")},
        {"role": "user", "content": content("U")},
        {"role": "assistant", "content": "" if content is str else None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": content("R")},
    ]


CHAT = {"messages": messages(json.dumps(ARGUMENTS), parts), "tools": TOOLS, "max_tokens": 1}
RESPONSES = {
    "instructions": "S",
    "input": [
        {"role": "user", "content": parts("U", "input_text")},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": json.dumps(ARGUMENTS)},
        {"type": "function_call_output", "call_id": "1", "output": "R"},
    ],
    "tools": [{"type": "function", **FUNCTION}],
}
MESSAGES = {
    "system": parts("S"),
    "messages": [
        {"role": "user", "content": parts("U")},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "f", "input": ARGUMENTS}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": parts("R")}],
        },
    ],
    "tools": [{"input_schema": SCHEMA, "description": FUNCTION["description"], "name": "f"}],
    "thinking": {"type": "adaptive"},
    "max_tokens": 1,
}


def reference(**settings):
    return acting_tokenizer().apply_chat_template(
        messages(ARGUMENTS, str), add_generation_prompt=True, **settings
    )["input_ids"]


def test_every_dialect_has_the_same_prompt(stage):
    wanted = reference(tools=TOOLS)
    bodies = {"/v1/chat/completions": CHAT, "/v1/responses": RESPONSES, "/v1/messages": MESSAGES}
    for path, body in bodies.items():
        assert stage.call(path, body).status == 200
        assert stage.submitted()[0]["tokens"] == wanted, path
    assert stage.call("/tokenize", CHAT).json["tokens"] == wanted
    assert stage.call("/v1/messages/count_tokens", MESSAGES).json["input_tokens"] == len(wanted)


def test_tokenize_follows_the_settings_of_a_chat(stage):
    body = CHAT | {"tool_choice": "none", "reasoning_effort": "none"}
    stage.call("/v1/chat/completions", body)
    tokens = stage.call("/tokenize", body).json["tokens"]
    assert tokens == stage.submitted()[0]["tokens"] == reference(enable_thinking=False)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
def test_half_a_character_inside_a_calls_arguments_is_refused(stage, path):
    reply = stage.call(path, CHAT | {"messages": messages(r'{"z": "\ud800"}', parts)})
    assert (reply.status, reply.json["param"]) == (400, "messages")
    assert "not valid text" in reply.json["message"]
