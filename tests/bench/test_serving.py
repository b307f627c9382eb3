"""Against the parrot, whose output is its prompt."""

import asyncio
import json
import socket
import sys

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from headrace.bench.datasets import Sample
from headrace.bench.records import read_records
from headrace.bench.traffic import Traffic
from headrace.cli.bench import bench
from headrace.core.errors import LaunchError
from tests.server.running import Server

FIXED = "--dataset-name random-ids --random-range-ratio 1 --random-input 40 --random-output 9"


@pytest.fixture(scope="module")
def parrot(tiny_model, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("bench"), tiny_model, "--context-length", "256") as server:
        yield server.until_ready()


@pytest.fixture
def run(parrot, tmp_path):
    def run(flags):
        path = str(tmp_path / "results.jsonl")
        code = bench(["serving", "--port", str(parrot.port), "--output-file", path, *flags.split()])
        return code, read_records(path)

    return run


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai", "sglang-oai-chat", "vllm"])
def test_every_backend_counts_what_the_engine_was_given(run, parrot, backend):
    code, [record] = run(f"{FIXED} --num-prompts 5 --backend {backend}")
    assert (code, record["completed"], record["total_output_tokens"]) == (0, 5, 45)
    assert record["total_input_tokens"] == sum(len(r["tokens"]) for r in parrot.submitted(5))
    for statistic in ("mean", "median", "std", "p99"):
        assert all(
            record[f"{statistic}_{x}_ms"] >= 0 for x in ("e2e_latency", "ttft", "tpot", "itl")
        )


def test_failures_are_counted_shown_and_alone(run, capsys):
    code, [record] = run(
        "--dataset-name random-ids --num-prompts 12 --random-input 400 --random-output 4"
    )
    assert code == 1
    assert 0 < record["failed"] == 12 - record["completed"] == sum(record["errors"].values()) < 12
    assert "maximum context length is 256" in capsys.readouterr().out


def test_a_sweep_starts_each_load_cold_and_is_drawn(run, tmp_path):
    plot = tmp_path / "sweep.svg"
    _, records = run(f"{FIXED} --num-prompts 6 --max-concurrency 1 3 --plot {plot}")
    assert [record["max_concurrency"] for record in records] == [1, 3]
    assert all(record["concurrency"] <= record["max_concurrency"] for record in records)
    assert [record["total_cached_tokens"] for record in records] == [0, 0]
    assert "3 in flight" in plot.read_text()


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai"])
def test_answers_are_scored(run, tmp_path, backend):
    pairs = [{"Q": "Who?", "A": "quick brown fox"}, {"Q": "Which?", "A": "brown"}]
    (path := tmp_path / "qa.jsonl").write_text(
        json.dumps({"input": "The quick brown fox" + "." * 50, "qa_pairs": repr(pairs)})
    )
    flags = f"--dataset-name loogle --dataset-path {path} --loogle-output-len 30"
    _, [record] = run(f"{flags} --backend {backend} --flush-cache --max-concurrency 1")
    assert (record["f1"], record["exact_match"]) == (0.75, 0.5)
    assert record["total_cached_tokens"] > 0


def test_an_adapter_in_the_models_name_is_asked_for(run, tiny_model):
    flags = f"--num-prompts 1 --model {tiny_model}:absent --tokenizer {tiny_model}"
    _, [record] = run(f"{FIXED} {flags}")
    assert "lora_path names an adapter" in min(record["errors"])


def test_what_would_waste_a_run_stops_it_first(run, tmp_path, monkeypatch):
    with pytest.raises(LaunchError, match="cannot write"):
        run(f"{FIXED} --output-file {tmp_path}/absent/results.jsonl")
    with socket.socket() as deaf, pytest.raises(LaunchError, match="no model is served"):
        deaf.bind(("127.0.0.1", 0))
        run(f"--port {deaf.getsockname()[1]}")
    misplaced = '{"top_p":0.5}', '{"max_tokens":5}'
    for extra in (*misplaced, '{"sampling_params":{"n":2}}', '{"sampling_params":[{}]}'):
        with pytest.raises(LaunchError, match='"sampling_params"'):
            run(f"{FIXED} --extra-request-body {extra}")
    with pytest.raises(LaunchError, match="--skip-tokenizer-init"):
        bench(["one-batch", "model", "--skip-tokenizer-init"])
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(LaunchError, match=r"headrace\[plot\]"):
        run("--plot sweep.png")


def chunk(text, ids, total, reason=None):
    meta = {"completion_tokens": total, "finish_reason": reason and {"type": reason}}
    return {"text": text, "output_ids": ids, "meta_info": meta}


@pytest.mark.parametrize(
    ("last", "error"),
    [
        (chunk("abc", [1, 2, 3], 3, "length"), None),
        (chunk("bc", [2, 3], 3, "length"), None),
        (chunk("ab", [1, 2], 2), "the stream ended before the request did"),
        (chunk("ab", [1, 2], 2, "abort"), "the server aborted the request"),
        ({"error": {"message": "on fire"}}, "on fire"),
    ],
)
def test_how_a_stream_ends(last, error):
    async def reply(_):
        events = (f"data: {json.dumps(event)}\n\n" for event in (chunk("a", [1], 1), last))
        return web.Response(text="".join(events))

    async def send():
        async with RawTestServer(reply) as server, aiohttp.ClientSession() as http:
            traffic = Traffic(http, f"http://127.0.0.1:{server.port}", "sglang", "model", {})
            return await traffic.send(Sample("prompt", 3, answer="abc"))

    outcome = asyncio.run(send())
    assert outcome.error == error
    if error is None:
        assert (outcome.text, outcome.output_tokens, len(outcome.gaps_s)) == ("abc", 3, 2)
