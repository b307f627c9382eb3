"""Adapters as clients meet them: by name, over HTTP and through `Engine`."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace
from headrace.engine.api.link import ENGINE_MODULE
from tests.api.posting import post
from tests.harness import random_prompts
from tests.server.resting import assert_rests
from tests.server.running import Server, eventually

[PROMPT] = random_prompts([40])
GREEDY = {"temperature": 0, "max_new_tokens": 5, "ignore_eos": True}


def is_greedy(tuned, name, tokens):
    return (
        tuned.logprobs(name, PROMPT + tokens[:-1])[len(PROMPT) - 1 :].argmax(1).tolist() == tokens
    )


@pytest.fixture(scope="module")
def server(tuned, tmp_path_factory):
    flags = ["--served-model-name", "org/m", "--api-processes", "2", "--max-total-tokens", "4096"]
    flags += ["--max-lora-rank", "20", "--lora-paths", f"plain={tuned.paths['plain']}"]
    with Server(tmp_path_factory.mktemp("s"), tuned.base, *flags, engine=ENGINE_MODULE) as server:
        yield server.until_ready()
        assert "Traceback" not in server.log


def load(server, name, path):
    return server.call("/load_lora_adapter", {"lora_name": name, "lora_path": str(path)})


def unload(server, name):
    return server.call("/unload_lora_adapter", {"lora_name": name})


def test_new_weights_under_an_old_name_share_no_cache(server, tuned, tmp_path):
    def misses_then_hits(wanted, **fields):
        # Each call has a connection of its own, so both API processes answer some.
        first, *later = (
            server.generate(None, GREEDY, input_ids=PROMPT, **fields) for _ in range(4)
        )
        assert [reply["meta_info"]["cached_tokens"] for reply in (first, *later)] == [0, 32, 32, 32]
        assert all(is_greedy(tuned, wanted, reply["output_ids"]) for reply in (first, *later))

    misses_then_hits(None)
    misses_then_hits(None, cache_salt="t")
    for version in ("narrow", "patterned"):
        shutil.copytree(tuned.paths[version], tmp_path, dirs_exist_ok=True)
        listed = {"plain": tuned.paths["plain"], "t": str(tmp_path)}
        wanted = {"success": True, "error_message": "", "loaded_adapters": listed}
        assert load(server, "t", tmp_path).json == wanted
        misses_then_hits(version, lora_path="t")
        assert list(unload(server, "t").json["loaded_adapters"]) == ["plain"]


def test_every_dialect_chooses_an_adapter(server, tuned):
    def text(route, **fields):
        chat = [{"role": "user", "content": "Hello"}]
        body = (
            {"prompt": PROMPT} if route == "/v1/completions" else {"messages": chat, "input": chat}
        )
        body["temperature"] = 0
        reply = server.call(route, body | {"max_tokens": 16, "max_output_tokens": 16} | fields).json
        if "output" in reply:
            return reply["output"][0]["content"]
        return reply.get("choices") or reply["content"]

    for route in ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"):
        chosen = text(route, model="org/m:plain")
        assert text(route, model="org/m") != chosen
        assert text(route, model="plain") == text(route, model="other:plain") == chosen
        assert text(route, lora_path="plain") == chosen
    body = {"query": PROMPT, "items": [[5]], "label_token_ids": [7]}
    base, by_model, by_path = (
        server.call("/v1/score", body | own).json["scores"][0][0]
        for own in ({}, {"model": "plain"}, {"lora_path": "plain"})
    )
    assert by_path == pytest.approx(by_model, rel=1e-3) != base
    cards = server.call("/v1/models").json["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("org/m", None), ("plain", "org/m")]
    assert server.call("/v1/models/plain").json["root"] == tuned.paths["plain"]


@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_every_dialect_keeps_caches_apart(server, route, field):
    def hits(value):
        chat = [{"role": "user", "content": "Hello " * 40}]
        body = {"messages": chat, "input": chat, "max_tokens": 1, "max_output_tokens": 16}
        usage = server.call(route, body | {field: route + value}).json["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return bool(details["cached_tokens"] if details else usage["cache_read_input_tokens"])

    assert [*map(hits, "aab")] == [False, True, False]


def test_mistakes_change_nothing(server, tuned, tmp_path):
    for reply, named in [
        (load(server, "plain", tuned.paths["narrow"]), "taken"),
        (load(server, "x", tmp_path), "adapter_config.json"),
        (load(server, "x", tmp_path / "absent"), "no folder"),
        (load(server, "two\nlines", tmp_path), "lora_name"),
        (server.call("/load_lora_adapter", {"lora_name": "x"}), "lora_path"),
        (unload(server, "x"), "no adapter named 'x'"),
    ]:
        assert (reply.status, reply.json["success"]) == (400, False)
        assert named in reply.json["error_message"]
        assert list(reply.json["loaded_adapters"]) == ["plain"]
    unknown = server.call("/v1/completions", {"prompt": "Hi", "model": "org/m:x"})
    assert (unknown.status, "no adapter named 'x'" in unknown.text) == (400, True)


def test_without_requests_the_engine_and_both_api_processes_rest(server):
    assert_rests(server)


@pytest.fixture(scope="module")
def engine(tuned):
    options = {"enable_lora": True, "max_total_tokens": 4096, "max_running_requests": 4}
    with headrace.Engine(tuned.base, **options) as engine:
        yield engine


def test_unloading_waits_for_open_requests(engine, tuned):
    def refused():
        try:
            engine.generate("Hi", GREEDY, lora_path="late")
        except ValueError as error:
            return "no adapter named" in str(error)

    with ThreadPoolExecutor() as pool:
        assert engine.load_lora_adapter("late", tuned.paths["plain"]).success
        replies = engine.generate(None, GREEDY, [PROMPT] * 2, lora_path=["late", None])
        assert is_greedy(tuned, "plain", replies[0]["output_ids"])
        assert is_greedy(tuned, None, replies[1]["output_ids"])

        long = GREEDY | {"max_new_tokens": 200, "n": 2}
        stream = engine.generate(None, long, PROMPT, lora_path="late", stream=True)
        unloading = pool.submit(engine.unload_lora_adapter, "late")
        eventually(refused)
        assert unloading.result().loaded_adapters == {}
        assert not engine._client.busy
        *_, last = stream
    assert len(last["output_ids"]) == 200 and is_greedy(tuned, "plain", last["output_ids"])


def test_label_scores_take_an_adapter(engine, tuned):
    assert engine.load_lora_adapter("t", tuned.paths["plain"]).success
    [[score]] = engine.score(PROMPT, [[5]], [7], lora_path="t")
    wanted = tuned.logprobs("plain", [*PROMPT, 5])[-1, 7].exp().item()
    assert score == pytest.approx(wanted, rel=1e-3)
    assert engine.unload_lora_adapter("t").success


def test_ranking_by_asking_takes_an_adapter(engine, tuned, monkeypatch):
    def ranked(**fields):
        body = {"query": "a", "documents": ["b"], "cache_salt": str(fields)} | fields
        return json.loads(post(engine, "/v1/rerank", body))

    monkeypatch.setitem(engine._client.tokenizer.config, "model_type", "qwen3")
    assert engine.load_lora_adapter("t", tuned.paths["plain"]).success
    ways = {}, {"model": "q:t"}, {"model": "t"}, {"lora_path": "t"}
    base, *adapted = (ranked(**fields)[0]["score"] for fields in ways)
    assert len(set(adapted)) == 1 and base not in adapted
    assert "no adapter named 'x'" in ranked(model="q:x")["message"]
    assert engine.unload_lora_adapter("t").success


def test_a_session_goes_on_under_an_adapter(engine, tuned):
    assert engine.load_lora_adapter("kept", tuned.paths["plain"]).success
    turn = {"id": engine.open_session(0)}
    first = engine.generate(None, GREEDY, PROMPT, lora_path="kept", session_params=turn)
    turn["rid"] = first["meta_info"]["id"]
    second = engine.generate(None, GREEDY, [9], lora_path="kept", session_params=turn)
    assert second["meta_info"]["prompt_tokens"] == len(PROMPT) + 5 + 1
    assert engine.unload_lora_adapter("kept").success


def test_unloading_waits_for_a_request_that_is_still_tokenized(engine, tuned, monkeypatch):
    def held(*arguments):
        began.set()
        assert allowed.wait(60)
        return accept(*arguments)

    client, began, allowed = engine._client, threading.Event(), threading.Event()
    accept = client._accept
    monkeypatch.setattr(client, "_accept", held)
    assert engine.load_lora_adapter("late", tuned.paths["plain"]).success
    with ThreadPoolExecutor() as pool:
        replies = pool.submit(engine.generate, None, GREEDY, [PROMPT] * 30, lora_path="late")
        assert began.wait(60)
        unloading = pool.submit(engine.unload_lora_adapter, "late")
        eventually(lambda: "late" not in client.adapters.by_name)
        allowed.set()
        assert is_greedy(tuned, "plain", replies.result()[-1]["output_ids"])
        assert unloading.result().success
