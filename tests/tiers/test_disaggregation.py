"""A decode engine takes its prompts' pages from a prefill engine, or else computes them."""

import socket
import threading

import numpy as np
import pytest
from msgspec.structs import replace

from headrace.core.errors import LaunchError
from headrace.core.request import Span
from headrace.tiers import rooms
from tests.drafting.drafts import blurred_copy
from tests.harness import random_prompts
from tests.server.running import eventually
from tests.tiers.engines import (
    PROMPTS,
    WHOLE_PAGES,
    assert_plain,
    cached,
    engine_of,
    jobs,
)
from tests.tiers.pair import Pair
from tests.tiny import tiny_checkpoint


@pytest.fixture(scope="module")
def shared_pair(tiny_model):
    secret = {"cluster_secret": "marker"}
    with Pair(tiny_model, secret | {"depth": 2}, secret) as pair:
        yield pair


@pytest.fixture
def pair(shared_pair):
    shared_pair.flush()
    return shared_pair


TP = {"tp_size": 2}


@pytest.mark.parametrize(
    ("family", "prefill", "decode"),
    [
        ("gemma3", {}, TP),
        ("gemma4_unified", TP, {}),  # with one group whose only KV head both ranks hold
        pytest.param("deepseek_v3", TP, {}, marks=pytest.mark.slow),
        pytest.param("llama", TP | {"pp_size": 2}, {}, marks=pytest.mark.slow),
        ("deepseek_v3", {}, {}),
        ("qwen3_5", {"enable_hierarchical_cache": True}, {}),
    ],
)
def test_the_answers_are_a_plain_engines(tmp_path, family, prefill, decode):
    model = tiny_checkpoint(tmp_path, family)
    with Pair(model, prefill, decode) as pair:
        for _ in range(2):  # the second time, from prefill's own cache
            answers = pair.run(jobs())
            assert cached(answers) == WHOLE_PAGES
            assert_plain(model, answers)
            assert pair.decode.scheduler.flush_cache()
        pair.assert_nothing_is_held()


def test_pages_arrive_while_the_prompt_still_runs(pair, monkeypatch):
    memory, arrived = pair.decode.assembly.tiers.host.frames.memory, []
    write = memory.write
    monkeypatch.setattr(memory, "write", lambda *page: (write(*page), arrived.append(page[1])))
    pair.add(jobs(random_prompts([300])))
    pair.step()
    eventually(lambda: len(arrived) == 4)  # one chunk of five
    assert cached(pair.run()) == [288]


def test_rooms_are_freed_when_decode_has_it_all_aborts_or_never_comes(
    pair, tiny_model, monkeypatch
):
    pair.run(jobs())
    assert_plain(tiny_model, pair.run(jobs()))
    assert cached(pair.run(jobs([[5, 6]]))) == [0]

    [aborted] = jobs(random_prompts([300], seed=5))
    pair.add([aborted])
    pair.step()
    frames = pair.decode.assembly.tiers.host.frames
    eventually(lambda: frames.room()[0] <= frames.memory.frames[0] - 18)
    pair.decode.scheduler.abort(aborted.key)
    assert_plain(tiny_model, pair.run(jobs())[1:])

    monkeypatch.setattr(rooms, "LEASE_S", 0)
    pair.run(jobs(), decode=False)
    pair.run(jobs([[5]]))
    pair.assert_nothing_is_held()


def test_nothing_is_kept_of_a_prompt_that_fails_or_is_aborted_in_prefill(pair, tiny_model, caplog):
    [job] = jobs(PROMPTS[:1])
    broken = replace(job, spans=(Span(99, np.full((1, 128), np.nan, np.float32)),))
    [answer] = pair.run([broken])
    assert (answer.cached_tokens, answer.finish.status) == (0, 500)

    pair.flush()
    pair.add(requests := jobs())
    pair.step()
    pair.prefill.scheduler.abort(requests[2].key)
    pair.prefill.scheduler.abort(requests[0].key)
    assert_plain(tiny_model, pair.run())
    assert caplog.text.count("Computing a prompt here") == 3


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("secret", "--cluster-secret is not the same"),
        ("weights", "its weights, precision"),
        ("layout", "page size or drafter differ"),
    ],
)
def test_strangers_are_refused_at_the_handshake(tiny_model, tmp_path, caplog, fault, message):
    model = blurred_copy(tiny_model, tmp_path) if fault == "weights" else tiny_model
    prefill = {"secret": {"cluster_secret": "marker"}, "layout": {"page_size": 32}}.get(fault, {})
    with Pair(tiny_model, prefill, {}, model) as pair:
        answers = pair.run(jobs())
    assert cached(answers)[:2] == [0, 0]
    assert_plain(model, answers)
    assert message in caplog.text


def test_noise_on_either_side_of_the_line_is_survived(pair, tiny_model):
    with socket.create_connection(("127.0.0.1", pair.port)) as stranger:
        stranger.sendall(b"\x80\x04" * 24)
        assert len(stranger.makefile("rb").read()) == 22, "it should hear only the greeting"
    assert cached(pair.run(jobs())) == WHOLE_PAGES

    heard = []

    def babble(server):
        with server.accept()[0] as connection:
            connection.sendall(b"220 ok")
            heard.append(connection.recv(100))

    pair.flush()
    with socket.create_server(("127.0.0.1", 0)) as server:
        (other := threading.Thread(target=babble, args=(server,))).start()
        [answer] = pair.run(jobs(PROMPTS[:1]), port=server.getsockname()[1])
        other.join()
    assert (heard, answer.cached_tokens, len(answer.tokens)) == ([b""], 0, 6)


def test_a_silent_prefill_engine_is_waited_for_only_so_long(tiny_model):
    with Pair(tiny_model, {}, {"disaggregation_timeout": 0.1}) as pair:
        pair.add(jobs())
        while not pair.decode.scheduler.idle:
            pair.step(prefill=False)
        assert_plain(tiny_model, pair.run())


def test_prompts_take_turns_in_small_host_memories(tiny_model):
    with Pair(tiny_model, {"hicache_ratio": 0.25}, {"hicache_ratio": 0.2}) as pair:
        answers = pair.run(jobs())
        pair.assert_nothing_is_held()
    assert cached(answers)[:2] == WHOLE_PAGES[:2] and min(cached(answers)[2:]) >= 96
    assert_plain(tiny_model, answers)


def test_off_loopback_there_must_be_a_secret(tiny_model):
    with pytest.raises(LaunchError, match="needs --cluster-secret"):
        engine_of(tiny_model, disaggregation_mode="prefill", host="0.0.0.0")
