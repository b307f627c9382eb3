"""Label scores, token routes, sessions, shared prompt scores and a server without a tokenizer."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.parrot import CONTEXT_TOKENS, END_ID, logprob
from tests.server.running import Server

QUESTION = list(range(100, 200))
ANSWERS = [[*QUESTION, 10 + n, 20 + n] for n in range(4)]


def test_labels_are_scored_after_each_item(server, tokenizer):
    body = {"query": "Is it", "items": [" one", " two"], "label_token_ids": [64, 128]}
    reply = server.call("/v1/score", body).json
    assert reply["scores"] == [pytest.approx([math.exp(-1), math.exp(-2)])] * 2
    prompts = [tokenizer.encode(text) for text in ("Is it one", "Is it two")]
    assert [request["tokens"] for request in server.submitted(2)] == prompts
    assert (reply["object"], reply["usage"]["prompt_tokens"]) == ("scoring", sum(map(len, prompts)))

    body |= {"query": [5], "items": [[6]], "item_first": True, "apply_softmax": True}
    (scores,) = server.call("/v1/score", body).json["scores"]
    assert (sum(scores), scores[0] / scores[1]) == pytest.approx((1, math.e))
    assert server.submitted()[0]["tokens"] == [6, 5]


def test_scored_prefixes_are_cached_by_salt(server):
    def cached(**fields):
        reply = server.generate(None, {"max_new_tokens": 1}, input_ids=[*query, 9], **fields)
        return reply["meta_info"]["cached_tokens"]

    query = list(range(200, 232))
    body = {"query": query, "items": [[5]], "label_token_ids": [64], "cache_salt": "a"}
    assert server.call("/v1/score", body).status == 200
    assert [cached(), cached(cache_salt="a")] == [0, 32]


@pytest.mark.parametrize("root", ["", "/v1"])
def test_text_becomes_tokens_and_back(server, tokenizer, root):
    texts = ["café 🙂<|im_end|>", ""]
    ids = [tokenizer.encode(text) for text in texts]
    one = {"tokens": ids[0], "count": len(ids[0]), "max_model_len": CONTEXT_TOKENS}
    assert server.call(f"{root}/tokenize", {"prompt": texts[0]}).json == one
    assert server.call(f"{root}/tokenize", {"prompt": texts}).json["count"] == [len(ids[0]), 0]
    assert server.call(f"{root}/detokenize", {"tokens": ids[0]}).json == {"text": "café 🙂"}
    kept = {"tokens": ids, "skip_special_tokens": False}
    assert server.call(f"{root}/detokenize", kept).json == {"text": texts}

    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    server.call("/v1/chat/completions", chat)
    assert server.call(f"{root}/tokenize", chat).json["tokens"] == server.submitted()[0]["tokens"]


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [384]}, "label_token_ids"),
        ("/v1/score", {"query": "a", "items": ["b"], "label_token_ids": []}, "label_token_ids"),
        ("/v1/score", {"query": "a", "items": [[1]], "label_token_ids": [1]}, "items"),
        ("/v1/score", {"query": [], "items": [[-1]], "label_token_ids": [1]}, "items"),
        ("/v1/score", {"query": "", "items": "", "label_token_ids": [1]}, "items"),
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a" * (2**22 + 1)}, "prompt"),
        ("/tokenize", {"messages": [{"content": "Hi"}]}, "messages"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [[2**63]]}, "tokens"),
        ("/detokenize", {"tokens": [1, [1]]}, "tokens"),
        ("/open_session", {"session_id": ""}, "session_id"),
        ("/open_session", {"streaming": True}, "streaming"),
        ("/close_session", {}, "session_id"),
        ("/generate", {"text": "a", "session_params": {"id": "unknown"}}, "session_params"),
        ("/generate", {"text": "a", "return_hidden_states": True}, "return_hidden_states"),
        ("/generate", {"text": "a", "custom_logit_processor": "gASV"}, "custom_logit_processor"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_names_its_field(server, path, body, field):
    reply = server.call(path, body)
    assert (reply.status, reply.json["param"]) == (400, field), reply.text


def test_the_routes_describe_their_requests(server):
    paths = server.call("/openapi.json").json["paths"]
    fields = {"/generate": "input_embeds", "/v1/score": "items", "/v1/tokenize": "prompt"}
    fields |= {"/detokenize": "tokens", "/open_session": "session_id"}
    for path, field in (fields | {"/close_session": "session_id"}).items():
        described = paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        assert field in described["properties"] and "$ref" not in str(described)
    assert "top_p" in str(paths["/generate"])


def test_a_session_continues_any_of_its_turns(server):
    name = server.call("/open_session", {"capacity_of_str_len": 1000}).json
    assert server.call("/open_session", {"session_id": name}).status == 400

    def turn(ids, rid=None, stream=False, **session):
        fields = {"session_params": {"id": name, "rid": rid} | session, "stream": stream}
        reply = server.generate(
            None, {"max_new_tokens": 2}, input_ids=ids, return_prompt_token_ids=True, **fields
        )
        reply = reply[-1] if stream else reply
        return reply["prompt_token_ids"], reply["meta_info"]

    def refused(rid):
        body = {"input_ids": [5], "session_params": {"id": name, "rid": rid}}
        return server.call("/generate", body).status == 400

    first = turn(QUESTION, stream=True)[1]["id"]
    prompt, second = turn([7], first)
    assert (prompt, second["cached_tokens"]) == ([*QUESTION, 100, 101, 7], 96)
    prompt, third = turn([8], second["id"])
    assert prompt == [*QUESTION, 100, 101, 7, 100, 101, 8]
    assert turn([8], first, drop_previous_output=True)[0] == [*QUESTION, 8]
    assert turn([8], first, offset=3)[0] == [100, 101, 102, 8]
    assert turn([8], first, offset=-1)[0] == [*QUESTION, 100, 8]
    prompt, fresh = turn([8])
    assert prompt == [8]

    turn([9], first, replace=True)
    assert [*map(refused, [second["id"], third["id"], fresh["id"]])] == [True, True, False]
    assert server.call("/close_session", {"session_id": name}).status == 200 and refused(first)


def native(server, prompts):
    fields = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    metas = [reply["meta_info"] for reply in server.generate(input_ids=prompts, **fields)]
    values = [[entry[0] for entry in meta["input_token_logprobs"]] for meta in metas]
    return values, sum(meta["cached_tokens"] for meta in metas)


def completions(server, prompts):
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 0}
    reply = server.call("/v1/completions", body).json
    values = [choice["logprobs"]["token_logprobs"] for choice in reply["choices"]]
    return values, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("route", [native, completions])
@pytest.mark.parametrize(("batch", "threads"), [(4, 1), (1, 4), (1, 1)])
def test_four_scored_answers_share_their_question(server, route, batch, threads):
    batches = [ANSWERS[n : n + batch] for n in range(0, 4, batch)]
    with ThreadPoolExecutor(threads) as pool:
        replies = list(pool.map(lambda prompts: route(server, prompts), batches))
    expected = [[None, *map(logprob, answer[1:])] for answer in ANSWERS]
    assert [each for values, _ in replies for each in values] == expected
    assert sum(cached for _, cached in replies) == 3 * 96


def test_a_server_without_a_tokenizer_takes_and_gives_ids(tmp_path, tiny_model):
    (tmp_path / "config.json").write_bytes((tiny_model / "config.json").read_bytes())
    with Server(tmp_path, tmp_path, "--skip-tokenizer-init") as server:
        reply = server.until_ready().generate(input_ids=[50, 51])
        assert reply["output_ids"] == [50, 51, END_ID] and "text" not in reply
        last = server.generate(input_ids=[50, 51], stream=True)[-1]
        assert last["output_ids"] == reply["output_ids"] and "text" not in last
        for path, body in [
            ("/generate", {"text": "a"}),
            ("/generate", {"input_ids": [5], "sampling_params": {"stop": "a"}}),
            ("/generate", {"input_ids": [5], "sampling_params": {"stop_regex": "a"}}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
            ("/tokenize", {"prompt": "a"}),
            ("/detokenize", {"tokens": [5]}),
        ]:
            assert "--skip-tokenizer-init" in server.call(path, body).json["message"]
