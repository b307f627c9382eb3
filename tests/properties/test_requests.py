"""Every route's body, damaged at any depth, is served or refused, and the server goes on."""

import base64
import functools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.engine.api.link import ENGINE_MODULE
from headrace.server.app import create_routes
from tests.media.tiny_media import picture, saved, tiny_seer
from tests.properties.drawing import json_values, mutated, walk
from tests.server import acting
from tests.server.acting import _stage  # noqa: F401
from tests.server.running import Server

PICTURE = "data:image/png;base64," + base64.b64encode(saved(picture(1))).decode()
MEDIA_KEY = re.compile(r"image|video|audio|url|source|^data$")
# Where to connect, read or write is never drawn.
PLACE_KEY = re.compile(r"(_host|_address|_port|_path|_dir)$")

SAID = acting.cued(acting.THOUGHT + acting.TWO_CALLS)
SCHEMA = acting.SCHEMAS["weather"]
TEXT = {"type": "text", "text": SAID}
CALL = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
CONVERSATION = {
    "messages": [
        {"role": "assistant", "content": None, "reasoning_content": "a", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "a", "content": "noon"},
        {"role": "user", "content": [TEXT]},
    ],
    "tools": acting.CHAT_TOOLS,
    "chat_template_kwargs": {"enable_thinking": True},
}
BLOCKS = [
    {"type": "thinking", "thinking": "a"},
    {"type": "tool_use", "id": "a", "name": "clock", "input": {}},
]
MESSAGES = {
    "system": [{"type": "text", "text": "a"}],
    "messages": [
        {"role": "assistant", "content": BLOCKS},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}, TEXT]},
    ],
    "tools": acting.MESSAGE_TOOLS,
    "tool_choice": {"type": "tool", "name": "clock"},
    "thinking": {"type": "enabled", "budget_tokens": 4},
}
ITEMS = [
    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a"}]},
    {"type": "function_call", "call_id": "a", "name": "clock", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": "noon"},
    {"role": "user", "content": [{"type": "input_text", "text": SAID}]},
]
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
SERVED = {
    "/generate": {
        "text": ["a", acting.cued("Hello")],
        "sampling_params": {"stop": ["l"], "logit_bias": {"5": 1}, "json_schema": SCHEMA, "n": 2},
        "return_logprob": True,
        "logprob_start_len": [0, -1],
        "token_ids_logprob": [[5], None],
    },
    "/v1/chat/completions": CONVERSATION | {"max_tokens": 9, "tool_choice": CALL, "logprobs": True},
    "/invocations": CONVERSATION | {"max_tokens": 9, "response_format": FORMAT},
    "/v1/completions": {"prompt": [[5, 6], [7]], "echo": True, "logprobs": 2, "stream_options": {}},
    "/v1/responses": {"input": ITEMS, "tools": acting.RESPONSE_TOOLS, "max_output_tokens": 9},
    "/v1/messages": MESSAGES | {"max_tokens": 9, "stop_sequences": ["a"]},
    "/v1/messages/count_tokens": MESSAGES,
    "/v1/score": {"query": "a", "items": ["b", "c"], "label_token_ids": [5, 6]},
    "/parse_function_call": {"text": SAID, "tools": acting.CHAT_TOOLS, "tool_call_parser": "qwen"},
    "/separate_reasoning": {"text": SAID},
    "/tokenize": CONVERSATION,
    "/v1/tokenize": {"prompt": ["a", "b"]},
    "/detokenize": {"tokens": [5, 6]},
    "/v1/detokenize": {"tokens": [[5], [6]]},
    "/open_session": {"capacity_of_str_len": 9},
    "/abort_request": {"rid": "a"},
}
POOLED = {
    "/encode": {"text": ["a", "b"]},
    "/v1/embeddings": {"input": [[5, 6], [7]], "encoding_format": "base64"},
}
RANKED = {
    "/classify": {"input_ids": [[5, 6], [7]]},
    "/v1/classify": {"input": ["a", "b"]},
    "/v1/rerank": {"query": "a", "documents": ["b", "c"], "top_n": 1},
}
PARTS = [{"type": "image_url", "image_url": {"url": PICTURE}}, {"type": "text", "text": "a"}]
SEEN = {
    "/generate": {"text": "<image>", "image_data": [{"url": PICTURE}]},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": PARTS}], "max_tokens": 2},
}


@functools.cache
def schemas():
    """Of every route that takes JSON."""
    return {
        path: content["application/json"]["schema"]
        for path, methods in create_routes(None).openapi()["paths"].items()
        if "application/json"
        in (content := methods.get("post", {}).get("requestBody", {}).get("content", {}))
    }


def harmless(value, in_media=False):
    """Whatever was drawn, a medium is a data: URL, and no field names a place."""
    if isinstance(value, dict):
        return {
            key: harmless(part, in_media or bool(MEDIA_KEY.search(key)))
            for key, part in value.items()
            if not PLACE_KEY.search(key)
        }
    if isinstance(value, list):
        return [harmless(part, in_media) for part in value]
    return PICTURE if in_media and isinstance(value, str) else value


def bodies(path, sample):
    """Names and words come from the route's own description, so new fields are drawn too."""
    parts = [part for part in walk([schemas()[path], sample]) if isinstance(part, dict)]
    names = {name for part in parts for name in part.get("properties", ())}
    names |= {name for part in walk(sample) if isinstance(part, dict) for name in part}
    words = {word for part in parts for word in part.get("enum", ()) if isinstance(word, str)}
    keys = st.sampled_from(sorted(names))
    return mutated(sample, keys, json_values(keys, ["", "a", *sorted(words)])).map(harmless)


def check_route(server, path, sample, examples=None):
    @settings(max_examples=examples or settings().max_examples)
    @given(bodies(path, sample), st.booleans())
    def served_or_refused(body, stream):
        streams = "stream" in schemas()[path]["properties"]
        reply = server.call(path, {"stream": stream} | body if streams else body, method="POST")
        assert reply.status < 500, reply.text
        if reply.status == 200:
            assert not re.search(
                r'^data: {"error"|^event: (error|response.failed)', reply.text, re.M
            )
        else:
            assert (
                reply.json.get("message") or reply.json.get("error") or reply.json["error_message"]
            )

    served_or_refused()


def check_served(server, path, sample):
    reply = server.call(path, sample)
    assert reply.status == 200, reply.text
    check_route(server, path, sample)


pytestmark = pytest.mark.hypothesis


@pytest.mark.parametrize("path", SERVED)
def test_routes_that_generate_or_parse(stage, path):
    check_served(stage, path, SERVED[path])


def test_every_other_route(stage):
    """This engine has no weights, adapters or profiler, so these reach no further than the API."""
    for path in sorted(schemas().keys() - SERVED.keys() - {"/pause_generation"}):
        sample = dict.fromkeys(schemas()[path].get("required", ()), "a")
        check_route(stage, path, sample, settings().max_examples // 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "samples"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", POOLED),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", RANKED),
    ],
    ids=["embedder", "ranker"],
)
def test_routes_that_pool(tmp_path, model, samples):
    with Server(tmp_path, model, "--device", "cpu", engine=ENGINE_MODULE) as server:
        for path, sample in samples.items():
            check_served(server.until_ready(), path, sample)
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_routes_with_media(tmp_path):
    tiny_seer(tmp_path / "model", "qwen2_vl")
    with Server(tmp_path, tmp_path / "model", env={"PARROT_VOCAB": "400"}) as server:
        for path, sample in SEEN.items():
            check_served(server.until_ready(), path, sample)
        assert "Traceback" not in server.log
