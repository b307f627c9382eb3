"""`headrace.Engine`, mostly against an engine that repeats its prompt."""

import asyncio
import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import headrace
from headrace.core.errors import RequestError
from headrace.engine.api.generation import Sequence
from headrace.text.output import Output
from tests.api.posting import post
from tests.server.running import ROOT, eventually
from tests.tiny import reference_greedy

ENDLESS = {"max_new_tokens": None, "ignore_eos": True}


class ParrotEngine(headrace.Engine):
    _module = "tests.parrot"


@pytest.fixture(scope="module")
def shared_engine(tiny_model):
    with ParrotEngine(
        tiny_model, speculative_algorithm="NGRAM", reasoning_parser="qwen3"
    ) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    eventually(shared_engine.flush_cache, timeout_s=10)
    assert shared_engine.generate("Hello")["text"] == "Hello"
    assert not shared_engine._client._live and not shared_engine._client._live_rids


def running(engine):
    return engine.get_server_info()["internal_states"][0]["running"]


def test_batches_and_arrays(engine):
    assert [reply["text"] for reply in engine.generate(["one", "two"])] == ["one", "two"]
    params = {"max_tokens": np.int64(2), "temperature": np.float32(0)}
    replies = engine.generate(input_ids=np.arange(50, 56).reshape(2, 3), sampling_params=params)
    assert [reply["output_ids"] for reply in replies] == [[50, 51], [53, 54]]
    assert engine.generate(None, params, [50, *np.array([51, 52])])["output_ids"] == [50, 51]


def test_speculation_is_described(engine):
    meta = engine.generate(input_ids=[50] * 9)["meta_info"]
    figures = [meta[f"spec_{name}"] for name in ("verify_ct", "accept_length", "accept_rate")]
    assert figures == [9, 1, 0]


def test_a_stream_is_cumulative(engine):
    text = "The quick brown 🦀 " * 3
    *chunks, last = engine.generate(text, stream=True, return_logprob=True)
    assert all(text.startswith(chunk["text"]) for chunk in chunks)
    assert last["text"] == text
    assert [entry[1] for entry in last["meta_info"]["output_token_logprobs"]] == last["output_ids"]


def test_changing_a_chunk_leaves_later_ones_whole(engine):
    for chunk in engine.generate("a" * 50, ENDLESS, stream=True, return_logprob=True):
        text, ids, meta = chunk.pop("text"), chunk["output_ids"], chunk.pop("meta_info")
        assert text.startswith("a")
        assert len(ids) == len(meta["output_token_logprobs"]) == meta["completion_tokens"]
        if len(ids) > 100:
            break
        ids.clear()
        meta["output_token_logprobs"].clear()


def test_a_fork_is_refused_and_harms_nothing(engine):
    def child():
        with pytest.raises(ValueError, match="forked process"):
            engine.generate("a")
        streams.clear()
        engine.shutdown()

    streams = [engine.generate("a", ENDLESS, stream=True)]
    process = multiprocessing.get_context("fork").Process(target=child)
    with ThreadPoolExecutor(1) as holder:  # in the fork, nobody releases the lock
        holder.submit(engine._lock.acquire).result()
        process.start()
        holder.submit(engine._lock.release)
    process.join(30)
    process.kill()
    assert process.exitcode == 0
    assert next(streams.pop())["meta_info"]["finish_reason"] is None


def test_any_thread_and_any_loop_may_call(engine):
    async def converse(text):
        plain = await engine.async_generate(text)
        chunks = [chunk async for chunk in await engine.async_generate(text, stream=True)]
        return {plain["text"], chunks[-1]["text"], engine.generate(text)["text"]}

    texts = [f"thread {n}" for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        said = list(pool.map(lambda text: asyncio.run(converse(text)), texts))
    assert said == [{text} for text in texts]


@pytest.mark.parametrize("read", [False, True])
def test_dropping_a_stream_aborts_it(engine, read):
    stream = engine.generate("a", ENDLESS, stream=True)
    if read:
        next(stream)
    eventually(lambda: running(engine) == 1)
    assert not engine.flush_cache().success
    del stream
    eventually(lambda: running(engine) == 0, timeout_s=10)


def test_a_flush_may_wait_for_requests(engine):
    stream = engine.generate("a", ENDLESS | {"max_new_tokens": 300}, stream=True)
    assert engine.flush_cache(timeout=60) and not running(engine)
    assert len(list(stream)[-1]["output_ids"]) == 300
    with pytest.raises(ValueError, match="timeout"):
        engine.flush_cache(timeout=-1)


def test_cancelling_aborts(engine):
    async def cancel():
        task = asyncio.create_task(engine.async_generate("a", ENDLESS))
        await asyncio.to_thread(eventually, lambda: running(engine) == 1)
        task.cancel()

    asyncio.run(cancel())
    eventually(lambda: running(engine) == 0, timeout_s=10)


def test_bad_requests_raise_and_submit_nothing(engine):
    with pytest.raises(ValueError, match="top_p"):
        engine.generate(["a", "b"], [ENDLESS, {"top_p": 2}])
    with pytest.raises(ValueError, match="unclosed group"):
        engine.generate(["a", "b"], [ENDLESS, {"regex": "("}])
    with pytest.raises(ValueError, match="not valid text"):
        engine.generate("a\ud800")
    with pytest.raises(TypeError, match="temperature"):
        engine.generate("a", temperature=0)


def test_an_exception_in_one_output_fails_only_its_request(engine, monkeypatch):
    def extend(output, tokens, original=Output.extend):
        return 1 / 0 if 99 in tokens else original(output, tokens)

    neighbour = engine.generate(input_ids=[50] * 100, stream=True)
    monkeypatch.setattr(Output, "extend", extend)
    with pytest.raises(RequestError) as caught:
        engine.generate(input_ids=[99], sampling_params=ENDLESS)
    assert caught.value.status == 500
    assert list(neighbour)[-1]["output_ids"][:100] == [50] * 100


def test_an_exception_in_setting_up_an_output_or_in_logging_spares_the_engine(engine, monkeypatch):
    neighbour = engine.generate(input_ids=[50] * 100, stream=True)
    with monkeypatch.context() as patch:
        patch.setattr(Output, "under", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.generate("a")
    broken = SimpleNamespace(began=lambda *_: 1 / 0, ended=lambda *_: 1 / 0)
    monkeypatch.setattr(engine._client.meter, "_witnesses", [broken])
    assert engine.generate("Hello")["text"] == "Hello"
    assert list(neighbour)[-1]["output_ids"][:100] == [50] * 100


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_an_exception_in_a_parser_fails_only_its_request(engine, monkeypatch, path, stream):
    body = {key: [{"role": "user", "content": "a"}] for key in ("messages", "input")}
    body |= {"max_tokens": 9, "stream": stream}
    neighbour = engine.generate(input_ids=[50] * 100, stream=True)
    monkeypatch.setattr(Sequence, "read_events", lambda *_: 1 / 0)
    reply = post(engine, path, body, raised=ZeroDivisionError)
    assert '"error"' in reply and " failed" in reply and ("data: " in reply) == stream
    assert ('"api_error"' in reply) == (path == "/v1/messages")
    assert list(neighbour)[-1]["output_ids"][:100] == [50] * 100


def test_ranking_by_asking_keeps_salts_apart_and_takes_ids(engine, monkeypatch):
    monkeypatch.setitem(engine._client.tokenizer.config, "model_type", "qwen3")

    def ranked(**fields):
        return json.loads(post(engine, "/v1/rerank", {"query": "a", "documents": ["b"]} | fields))

    metas = [ranked(cache_salt=salt, rid=[salt])[0]["meta_info"] for salt in "aab"]
    assert [(meta["id"], meta["cached_tokens"] > 0) for meta in metas] == [
        ("a", False),
        ("a", True),
        ("b", False),
    ]
    assert ranked(rid=["a", "b"])["param"] == "rid"
    assert ranked(documents=["a", "b"], rid=["x", "x"])["param"] == "rid"
    [only] = ranked(rid="x", return_documents=None)
    assert (only["meta_info"]["id"], only["document"]) == ("x", "b")
    with pytest.raises(ValueError, match="/v1/rerank"):
        engine.rerank([["a", "b"]])


def test_tokenize_gives_the_length_that_a_small_pool_allows(engine, monkeypatch):
    monkeypatch.setattr(engine._client.intake, "max_tokens", 99)
    assert json.loads(post(engine, "/tokenize", {"prompt": "a"}))["max_model_len"] == 99


def test_a_grammar_that_is_not_valid_text_leaves_nobody_waiting_for_its_scores(engine):
    scored = {"input_ids": [50] * 40, "return_logprob": True, "logprob_start_len": 0}
    with pytest.raises(RequestError, match="regex is not valid text"):
        engine.generate(sampling_params={"regex": "a\ud800"}, **scored)
    assert len(engine.generate(**scored)["meta_info"]["input_token_logprobs"]) == 40


def test_a_frozen_engine_is_unhealthy_long_before_the_watchdog_ends_it(engine, monkeypatch):
    process = psutil.Process(engine._link.pid)
    assert engine._client.healthy
    monkeypatch.setattr("headrace.engine.api.client.STUCK_AFTER_S", 0.3)
    process.suspend()
    try:
        stream = engine.generate("a", ENDLESS, stream=True)
        eventually(lambda: not engine._client.healthy)
    finally:
        process.resume()
    eventually(lambda: engine._client.healthy)
    assert next(stream)["text"] == "a"


def test_an_engine_outlives_its_starting_thread_and_shutdown_ends_everything(tiny_model):
    args = headrace.ServerArgs(tiny_model, log_level="error")
    with ThreadPoolExecutor(1) as pool:
        engine = pool.submit(ParrotEngine, server_args=args).result()
    assert engine.get_model_info()["architectures"] == ["LlamaForCausalLM"]
    with ThreadPoolExecutor(1) as pool:
        open_request = pool.submit(engine.generate, "a", ENDLESS)
        eventually(lambda: running(engine))
        engine.shutdown()
        assert "shut down" in str(open_request.exception())
    assert engine._link.exit_code.result() == 0 and not psutil.pid_exists(engine._link.pid)
    engine.shutdown()
    with pytest.raises(ValueError, match="shut down"):
        engine.generate("a")


@pytest.mark.parametrize(
    ("options", "words"),
    [({"device": "abacus"}, "no abacus"), ({"preferred_sampling_params": {"top_p": 2}}, "top_p")],
)
def test_a_failed_launch_raises_and_leaves_no_process(tiny_model, options, words):
    before = psutil.Process().children()
    with pytest.raises(ValueError, match=words):
        ParrotEngine(tiny_model, **options)
    assert psutil.Process().children() == before


def test_a_script_needs_neither_a_main_guard_nor_a_shutdown(tiny_model):
    script = """
import sys, headrace
assert not {"torch", "numpy", "zmq"} & set(sys.modules)
engine = headrace.Engine(model_path=sys.argv[1], device="cpu")
params = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
print(engine.generate(input_ids=[5, 6, 7], sampling_params=params)["output_ids"])
"""
    command = [sys.executable, "-c", script, tiny_model]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == f"{reference_greedy(tiny_model, [5, 6, 7], 8)}\n", done.stderr
    assert done.returncode == 0 and "Traceback" not in done.stderr
