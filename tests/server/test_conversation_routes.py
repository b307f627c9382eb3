"""What holds for all the routes that take conversations or parse them."""

import anthropic
import jsonschema
import openai
import pytest

from tests.server.acting import (
    CHAT_TOOLS,
    MESSAGE_TOOLS,
    RESPONSE_TOOLS,
    SCHEMAS,
    _stage,  # noqa: F401
    anthropic_client,
    cued,
    openai_client,
    saying,
    start,
)

ODD = [None, True, -1, 1.5, 2**64, "", "x", [], [None], [{}], {}, {"type": []}]
TEXT = {"type": "text", "text": "a"}
CALL = {"id": "1", "function": {"name": "clock", "arguments": "{}"}}
FORMAT = {"type": "json_schema", "schema": {}}
UNCLOSED = FORMAT | {"schema": {"pattern": "("}}
# Every value in these is replaced in turn, however deep, and so is every field that they leave out.
BODIES = {
    "/v1/chat/completions": {
        "messages": [{"role": "assistant", "tool_calls": [CALL], "reasoning_content": "a"}],
        "tools": [{"function": {"name": "clock", "parameters": SCHEMAS["clock"], "strict": True}}],
        "tool_choice": {"function": {"name": "clock"}},
        "custom_params": {"thinking_budget": 1},
        "max_tokens": 1,
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [TEXT]},
            {"type": "reasoning", "content": [TEXT]},
            {"type": "function_call", "call_id": "1", **CALL["function"]},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
        ],
        "tools": RESPONSE_TOOLS[1:],
        "text": {"format": FORMAT},
    },
    "/v1/messages": {
        "messages": [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "", "name": "", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "", "content": ""}],
            },
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, TEXT]},
        ],
        "tools": MESSAGE_TOOLS[1:],
        "tool_choice": {"type": "tool", "name": "clock"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "max_tokens": 1,
    },
    "/v1/messages/count_tokens": {"messages": [{"role": "user", "content": "a"}]},
    "/parse_function_call": {"text": "a", "tools": CHAT_TOOLS[1:]},
    "/separate_reasoning": {"text": "a"},
}


def variations(value):
    members = enumerate(value) if isinstance(value, list) else ()
    for key, member in value.items() if isinstance(value, dict) else members:
        for other in (*ODD, *variations(member)):
            changed = value.copy()
            changed[key] = other
            yield changed


@pytest.mark.parametrize("path", BODIES)
def test_a_route_is_described_and_serves_or_refuses_any_value(stage, path):
    described = stage.call("/openapi.json").json["paths"][path]["post"]
    schema = described["requestBody"]["content"]["application/json"]["schema"]
    jsonschema.validate(BODIES[path], schema)
    assert stage.call(path, BODIES[path]).status == 200
    statuses = set()
    for body in variations(dict.fromkeys(schema["properties"]) | BODIES[path]):
        reply = stage.call(path, body)
        assert reply.status in (200, 400, 404) and "failed" not in reply.text, body
        statuses.add(reply.status)
    assert statuses >= {200, 400}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/v1/chat/completions", {"response_format": UNCLOSED}, "response_format"),
        ("/v1/responses", {"text": {"format": UNCLOSED}}, "text"),
        ("/v1/messages", {"output_config": {"format": UNCLOSED}}, None),
    ],
)
def test_a_grammar_that_does_not_compile_is_a_status_in_each_dialect(stage, path, fields, param):
    body = {"messages": saying("a"), "input": "a", "max_tokens": 9, "stream": True}
    reply = stage.call(path, body | fields)
    assert (reply.status, reply.json.get("param")) == (400, param)
    assert "unclosed group" in reply.json["error"]["message"]
    assert (reply.json.get("type") == "error") == (path == "/v1/messages")


def test_streams_end_in_their_dialects_error_when_the_engine_dies(tmp_path):
    lines = "~" * 15_000
    with start(tmp_path) as server:
        responses = openai_client(server.until_ready()).responses.create(
            input=cued(lines), stream=True
        )
        messages = anthropic_client(server).messages.create(
            model="m", max_tokens=15_000, messages=saying(lines), stream=True
        )
        server.engine.kill()
        with pytest.raises(openai.APIError, match="engine process"):
            list(responses)
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
            list(messages)
