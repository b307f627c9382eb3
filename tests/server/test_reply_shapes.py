"""`/openapi.json` tells the truth about replies, and a refused grammar names its field."""

import pytest

from tests.server.running import check_described

MESSAGES = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
SCORED = {"return_logprob": True, "logprob_start_len": 0}
BAD = {"const": "("}  # which the parrot refuses
TOOL = {"type": "function", "function": {"name": "a", "parameters": {"properties": {"b": BAD}}}}
FORMAT = {"type": "json_schema", "name": "a", "schema": BAD}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"text": "Hi there", **SCORED}),
        ("/generate", {"text": ["a", "b"], **SCORED}),
        ("/v1/chat/completions", MESSAGES),
        ("/v1/completions", {"prompt": "Hi", "logprobs": 1}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/messages", MESSAGES),
        ("/v1/messages/count_tokens", MESSAGES),
        ("/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [5]}),
        ("/tokenize", {"prompt": ["a", "b"]}),
        ("/detokenize", {"tokens": [5]}),
        ("/v1/models", None),
        ("/generate", {"text": ""}),
        ("/v1/messages", {"messages": []}),
    ],
)
def test_a_reply_fits_its_schema(server, path, body):
    reply = server.call(path, body)
    assert reply.status == (400 if body in ({"text": ""}, {"messages": []}) else 200)
    check_described(server, path, reply.json, "200" if reply.status == 200 else "4XX")


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/generate", {"text": "a", "sampling_params": {"regex": "("}}, "regex"),
        ("/v1/completions", {"prompt": "a", "ebnf": "(", "stream": True}, "ebnf"),
        ("/v1/chat/completions", MESSAGES | {"response_format": FORMAT}, "response_format"),
        ("/v1/chat/completions", MESSAGES | {"tools": [TOOL], "tool_choice": "required"}, "tools"),
        ("/v1/responses", {"input": "a", "text": {"format": FORMAT}}, "text"),
    ],
)
def test_a_grammar_that_the_engine_refuses_names_its_field(server, path, body, field):
    reply = server.call(path, body)
    assert (reply.status, reply.json["param"]) == (400, field)
    assert "unclosed group" in reply.json["message"]
