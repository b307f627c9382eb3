"""/generate against an engine that repeats its prompt."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise

import pytest

from tests.parrot import CONTEXT_TOKENS, END_ID, logprob
from tests.server.running import ENDLESS, events_of, eventually
from tests.server.scraping import Scrape

TEXT = 'The quick 🦀 jumps over "the" lazy dog.\n'


def test_reply_omits_the_end_token_from_text_but_not_from_ids(server, tokenizer):
    ids = tokenizer.encode(TEXT)
    reply = server.generate(TEXT, rid="mine", return_prompt_token_ids=True)
    meta = reply["meta_info"]
    assert (reply["text"], reply["output_ids"]) == (TEXT, [*ids, END_ID])
    assert reply["prompt_token_ids"] == ids
    assert meta["finish_reason"] == {"type": "stop", "matched": END_ID}
    assert (meta["prompt_tokens"], meta["completion_tokens"]) == (len(ids), len(ids) + 1)
    assert meta["id"] == "mine"


@pytest.mark.parametrize("params", [{}, {"stop": "lazy"}, {"max_new_tokens": 6}])
def test_chunks_are_cumulative_and_end_as_the_plain_reply(server, params):
    fields = {"rid": "a", "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    plain = server.generate(TEXT, params, **fields)
    eventually(lambda: server.call("/flush_cache").status == 200)
    *chunks, last = server.generate(TEXT, params, stream=True, **fields)
    for chunk in chunks:
        count, meta = len(chunk["output_ids"]), chunk["meta_info"]
        assert plain["text"].startswith(chunk["text"])
        assert chunk["output_ids"] == plain["output_ids"][:count]
        assert meta["completion_tokens"] == len(meta["output_token_logprobs"]) == count
        assert meta["finish_reason"] is None
    assert last["meta_info"].pop("e2e_latency") > 0 < plain["meta_info"].pop("e2e_latency")
    assert last == plain


def test_a_stop_string_cuts_ids_and_logprobs_and_ends_the_request(server, tokenizer):
    params = {"stop": "ju", "ignore_eos": True, "max_new_tokens": None}
    reply = server.generate(TEXT, params, return_logprob=True)
    meta, ids = reply["meta_info"], reply["output_ids"]
    assert reply["text"] == "The quick 🦀 "
    assert meta["finish_reason"] == {"type": "stop", "matched": "ju"}
    assert "ju" in tokenizer.decode(ids) and "ju" not in tokenizer.decode(ids[:-1])
    assert [entry[1] for entry in meta["output_token_logprobs"]] == ids
    assert meta["completion_tokens"] == len(ids)


def test_ignore_eos_also_disables_stop_ids(server):
    params = {"stop_token_ids": [51], "max_new_tokens": 5}
    assert server.generate(None, params, input_ids=[50, 51, 52])["output_ids"] == [50, 51]
    reply = server.generate(None, params | {"ignore_eos": True}, input_ids=[50, 51, 52])
    assert reply["output_ids"] == [50, 51, 52, END_ID, END_ID]
    assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": 5}


def test_a_batch_is_ordered_by_prompt_then_choice(server):
    params = [{"n": 2}, {"max_new_tokens": 0}, {}]
    replies = server.generate(["one", "two", "three"], params, rid="batch")
    assert [reply["text"] for reply in replies] == ["one", "one", "", "three"]
    assert len({reply["meta_info"]["id"] for reply in replies}) == 4
    streamed = {c["index"]: c["text"] for c in server.generate(["one", "two"], stream=True)}
    assert streamed == {0: "one", 1: "two"}


@pytest.mark.parametrize("start", [0, 3, 598, 599, 600])
def test_prompt_logprobs_begin_with_a_null(server, start):
    ids = [3 + n % 300 for n in range(600)]  # several chunks
    fields = {"logprob_start_len": start, "top_logprobs_num": 2, "token_ids_logprob": [64]}
    reply = server.generate(
        None, {"max_new_tokens": 1}, input_ids=ids, return_logprob=True, **fields
    )
    meta = reply["meta_info"]
    first, rest = ids[start : start + 1], ids[start + 1 :]
    expected = [[None, t, None] for t in first] + [[logprob(t), t, None] for t in rest]
    assert meta["input_token_logprobs"] == expected
    tops = [[[logprob(t), t, None], [None, t + 1, None]] for t in rest]
    assert meta["input_top_logprobs"] == [None] * len(first) + tops
    assert meta["input_token_ids_logprobs"] == [None] * len(first) + [[[-1, 64, None]]] * len(rest)


def test_the_whole_window_can_be_scored(server):
    fields = {"input_ids": [50] * CONTEXT_TOKENS, "logprob_start_len": CONTEXT_TOKENS - 3}
    params = {"max_tokens": 1, "max_new_tokens": None}
    reply = server.generate(None, params, return_logprob=True, **fields)
    assert len(reply["meta_info"]["input_token_logprobs"]) == 3


def test_stream_interval_spaces_chunks(server):
    chunks = server.generate(None, {"stream_interval": 10}, input_ids=[50] * 45, stream=True)
    counts = [0] + [len(chunk["output_ids"]) for chunk in chunks]
    assert all(b - a >= 10 for a, b in pairwise(counts[:-1]))
    assert counts[-1] == 46


def test_prefixes_are_cached_by_salt_until_a_flush(server):
    def cached(**fields):
        reply = server.generate(None, {"max_new_tokens": 1}, input_ids=[60] * 40, **fields)
        return reply["meta_info"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_salt="a"), cached(extra_key="a")] == [0, 32, 0, 0]
    assert server.call("/flush_cache", method="POST").status == 200
    assert cached() == 0


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_aborts_every_choice(server, stream):
    params = ENDLESS["sampling_params"] | {"n": 3}
    with closing(server.open("/generate", ENDLESS | {"sampling_params": params, "stream": stream})):
        eventually(lambda: server.running() == 3)
    eventually(lambda: server.running() == 0, timeout_s=10)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "choices"),
    [("chat/completions", 3), ("completions", 3), ("responses", 1), ("messages", 1)],
)
def test_leaving_aborts_on_the_other_routes(server, path, choices, stream):
    text = "~" * 15_000
    body = {key: [{"role": "user", "content": text}] for key in ("messages", "input")}
    body = {"prompt": text} if path == "completions" else body
    body |= {"max_tokens": 15_000, "n": choices, "stream": stream}
    aborted = Scrape(server)("num_aborted_requests_total")
    with closing(server.open(f"/v1/{path}", body)):
        eventually(lambda: server.running() == choices)
    eventually(lambda: Scrape(server)("num_aborted_requests_total") == aborted + choices)
    assert server.running() == 0


def test_the_id_of_a_running_choice_is_taken_too(server):
    params = ENDLESS["sampling_params"] | {"n": 2}
    with closing(server.open("/generate", ENDLESS | {"sampling_params": params, "rid": "a"})):
        eventually(lambda: server.running() == 2)
        second = server.call("/generate", {"text": "x", "rid": "a_1"})
        assert (second.status, second.json["param"], server.running()) == (400, "rid", 2)


def test_a_running_rid_is_refused_and_an_abort_returns_the_partial_output(server):
    with closing(server.open("/generate", ENDLESS | {"rid": "a"})) as first:
        eventually(server.running)
        second = server.call("/generate", {"text": "x", "rid": "a"})
        assert (second.status, second.json["param"]) == (400, "rid")
        assert server.call("/flush_cache").status == 400
        assert server.call("/abort_request", {"rid": "unknown"}).status == 200
        assert server.running() == 1
        server.call("/abort_request", {"rid": "a"})
        reply = first.getresponse()
        assert reply.status == 200
        partial = json.load(reply)
    assert partial["meta_info"]["finish_reason"]["type"] == "abort"
    assert partial["output_ids"][0] == 50


def test_a_client_that_does_not_read_holds_nobody_up(server):
    body = ENDLESS | {"stream": True, "return_logprob": True, "top_logprobs_num": 128}
    with closing(server.open("/generate", body)) as stalled:
        eventually(server.running)
        assert (
            len(server.generate(None, {"max_new_tokens": 300}, input_ids=[50] * 400)["text"]) == 300
        )
        server.call("/abort_request", {"abort_all": True})
        chunks = events_of(stalled.getresponse().read().decode())
    assert len(chunks) < chunks[-1]["meta_info"]["completion_tokens"] >= 300


def test_a_burst_of_connections_gets_its_own_answers(server):
    connections = [server.open("/generate", {"text": f"number {n}"}) for n in range(256)]
    for n, connection in enumerate(connections):
        with closing(connection):
            assert json.load(connection.getresponse())["text"] == f"number {n}"


def test_long_prompts_are_tokenized_side_by_side(server, tokenizer):
    texts = [f"{n} " + TEXT * 100 for n in range(6)]
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(lambda text: server.generate(text, {"max_new_tokens": 1}), texts)
    counts = [reply["meta_info"]["prompt_tokens"] for reply in replies]
    assert counts == [len(tokenizer.encode(text)) for text in texts]


def test_descriptions(server):
    model, info = server.call("/get_model_info").json, server.call("/server_info").json
    assert (model["served_model_name"], model["model_type"]) == ("org/parrot", "llama")
    assert (info["context_length"], info["port"]) == (CONTEXT_TOKENS, server.port)
    assert [server.call(path).status for path in ("/health_generate", "/ready")] == [200, 200]
    assert server.submitted()[0]["sampling"]["max_new_tokens"] == 1
