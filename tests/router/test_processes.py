"""The router and `--dp` from their command lines, with real servers behind them."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from subprocess import PIPE

import psutil
import pytest
import safetensors.torch

from headrace import Engine, Runtime
from headrace.core.errors import LaunchError
from headrace.server.bodies import MAX_BODY_BYTES
from tests.live.tending import tensors_of
from tests.server.resting import assert_rests
from tests.server.running import ENDLESS, Server, events_of, eventually, gone
from tests.tiny import is_greedy, reference_greedy, reference_logprobs, tiny_checkpoint

REAL = ("-m", "headrace", "serve")
PARROTS = """
import functools, headrace.cli, headrace.router.replicas as replicas
replicas.serve_replicas = functools.partial(replicas.serve_replicas, engine_module="tests.parrot")
headrace.cli.main()
"""
OWNER = """
import os, sys, headrace
runtime = headrace.Runtime(sys.argv[1])
if os.fork() == 0:
    sys.exit()
os.wait()
print("dp_size" in runtime.get_server_info(), flush=True)
input()
"""


def replicas(folder, model, *flags, **keywords):
    return Server(folder, model, "--dp", "2", *flags, command=("-c", PARROTS, "serve"), **keywords)


def running(server):
    return [load["num_running_reqs"] for load in server.call("/v1/loads").json["loads"]]


def test_replicas_pass_for_one_server_and_end_together(tmp_path, tiny_model):
    flags = ("--api-key", "marker", "--random-seed", "7")
    with replicas(tmp_path, tiny_model, *flags, key="marker") as server, ExitStack() as stack:
        family = server.until_ready().process.children(recursive=True)
        assert not any("torch" in each.path for each in server.process.memory_maps())
        assert server.call("/generate", ENDLESS, headers={"authorization": ""}).status == 401
        assert {server.call(path).status for path in ("/", "/health_generate", "/ready")} == {200}
        assert server.call("/model_info/").headers["location"] == "/model_info"
        info = server.call("/server_info").json
        assert (info["port"], info["dp_size"], len(info["internal_states"])) == (server.port, 2, 2)

        for rank in (0, 1):
            assert server.generate("Hi", routed_dp_rank=rank)["meta_info"]["dp_rank"] == rank
        assert len({request["sampling"]["seed"] for request in server.submitted(2)}) == 2
        assert server.call("/generate", ENDLESS | {"routed_dp_rank": 2}).status == 400

        def cached():
            prompts = [f"{word} " * 40 for word in ("one", "two", "three")]
            replies = [server.generate(text, {"max_new_tokens": 1}) for text in prompts]
            return [reply["meta_info"]["cached_tokens"] > 0 for reply in replies]

        assert not any(cached()) and all(cached())
        assert server.call("/flush_cache").status == 200 and not any(cached())

        # What one replica keeps is found again.
        sessions = [server.call("/open_session", {}).json for _ in range(3)]
        for session in sessions:
            assert server.generate("Hi", session_params={"id": session})["text"] == "Hi"
        apart = [server.call("/open_session", {"routed_dp_rank": rank}).json for rank in (0, 1)]
        both = {"text": ["a", "b"], "session_params": [{"id": name} for name in apart]}
        assert "different workers" in server.call("/generate", both).text
        stored = [server.call("/v1/responses", {"input": "Hi"}).json["id"] for _ in range(3)]
        for name in stored:
            assert server.call(f"/v1/responses/{name}").json["id"] == name
            following = {"input": "More", "previous_response_id": name, "max_output_tokens": 16}
            assert server.call("/v1/responses", following).status == 200

        def opened(**fields):
            return stack.enter_context(closing(server.open("/generate", ENDLESS | fields)))

        calls = [opened() for _ in range(4)]
        eventually(lambda: running(server) == [2, 2])
        lines = server.call("/metrics").text.splitlines()
        gauges = [line for line in lines if line.startswith("sglang:num_running_reqs")]
        assert [line.split('"')[1] + line[-4:] for line in gauges] == ["0 2.0", "1 2.0"]
        assert server.call("/abort_request", {"abort_all": True}).status == 200
        for call in calls:
            assert json.load(call.getresponse())["meta_info"]["finish_reason"]["type"] == "abort"

        streams = [opened(stream=True).getresponse() for _ in range(2)]
        family[-1].kill()
        assert all("error" in events_of(stream.read().decode())[-1] for stream in streams)
        assert server.process.wait(30) == 1 and "Exiting: replica" in server.log
        eventually(lambda: all(map(gone, family)))
        assert "Traceback" not in server.log and "marker" not in server.log


@pytest.mark.slow
def test_tensors_of_any_size_reach_every_replica(tmp_path, tiny_model):
    other_model = tiny_checkpoint(tmp_path / "other", seed=1)
    padded = {"padding": " " * (MAX_BODY_BYTES + 1)}
    body = safetensors.torch.save(tensors_of(other_model), padded)
    headers = {"content-type": "application/octet-stream"}
    prompt, greedy = (
        list(range(10, 30)),
        {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True},
    )
    flags = "--dp", "2", "--max-total-tokens", "4096", "--dtype", "float32"
    with Server(tmp_path, tiny_model, *flags, command=REAL) as server:
        reply = server.until_ready().call("/update_weights_from_tensor", body, headers=headers)
        assert reply.status == 200, reply.text
        for rank in (0, 1):
            tokens = server.generate(None, greedy, input_ids=prompt, routed_dp_rank=rank)
            assert is_greedy(other_model, prompt, tokens["output_ids"])


@pytest.mark.slow
def test_a_runtime_has_replicas(tiny_model):
    runtime = Runtime(tiny_model, dp_size=2)
    try:
        assert len(runtime.get_server_info()["internal_states"]) == 2
        family = psutil.Process(runtime.pid).children(recursive=True)
    finally:
        runtime.shutdown()
    eventually(lambda: all(map(gone, family)))


@pytest.mark.slow
def test_a_runtime_ends_with_its_program_and_not_with_a_fork(tiny_model):
    line = sys.executable, "-c", OWNER, tiny_model
    with psutil.Popen(line, stdin=PIPE, stdout=PIPE) as owner:
        assert owner.stdout.readline() == b"True\n"
        family = owner.children(recursive=True)
        owner.kill()
    assert len(family) >= 2
    eventually(lambda: all(map(gone, family)))


def test_engine_refuses_replicas_by_name():
    with pytest.raises(LaunchError, match="--dp-size works only with"):
        Engine("model", dp_size=2)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["drain", "kill", "freeze", "launch error"])
def test_no_replica_is_left_behind(tmp_path, tiny_model, ending):
    flags = {"launch error": ("--device", "abacus"), "freeze": ("--watchdog-timeout", "3")}
    with replicas(tmp_path, tiny_model, *flags.get(ending, ())) as server:
        if ending == "launch error":
            assert server.process.wait(60) == 1 and "there is no abacus" in server.log
            return
        family = server.until_ready().process.children(recursive=True)
        if ending == "drain":
            assert_rests(server)
            with closing(server.open("/generate", {"text": "word " * 400, "stream": True})) as call:
                reply = call.getresponse()
                for process in (*family, server.process):  # as a service manager does
                    process.terminate()
                last = events_of(reply.read().decode())[-1]
            assert last["meta_info"]["finish_reason"]["type"] == "length"
        elif ending == "kill":
            server.process.kill()
        else:
            eventually(lambda: "Serving 2 replicas" in server.log)
            family[0].suspend()
        assert server.process.wait(30) == {"drain": 0, "kill": -signal.SIGKILL, "freeze": 1}[ending]
        eventually(lambda: all(map(gone, family)))
        assert "Traceback" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_replicas_of_two_ranks_give_the_models_own_scores(tmp_path, family):
    model = tiny_checkpoint(tmp_path / "model", family)
    prompt, env = list(range(10, 50)), {"OMP_NUM_THREADS": "1"}
    expected = reference_logprobs(model, prompt)[range(39), prompt[1:]].tolist()
    with Server(tmp_path, model, "--dp", "2", "--tp", "2", command=REAL, env=env) as server:
        eventually(lambda: server.health() == 200, timeout_s=240)
        for rank in (0, 1):
            scoring = {"return_logprob": True, "logprob_start_len": 0, "routed_dp_rank": rank}
            reply = server.generate(None, {"max_new_tokens": 0}, input_ids=prompt, **scoring)
            scores = [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]
            assert scores == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["server", "engine"])
def test_killing_one_of_three_workers_fails_only_streams_that_had_begun(
    tmp_path, tiny_model, victim
):
    prompts = [list(range(10 + n, 40 + n)) for n in range(6)]
    expected = [reference_greedy(tiny_model, prompt, 48) for prompt in prompts]
    params = {"temperature": 0, "max_new_tokens": 48, "ignore_eos": True}
    with ExitStack() as stack:

        def start(name, *words, **keywords):
            (tmp_path / name).mkdir()
            return stack.enter_context(Server(tmp_path / name, *words, **keywords))

        # With so few rows, requests also wait on the worker when it dies.
        flags = ("--max-running-requests", "2", "--max-total-tokens", "4096")
        env = {"OMP_NUM_THREADS": "1"}
        workers = [start(name, tiny_model, *flags, command=REAL, env=env) for name in "abc"]
        eventually(lambda: all(worker.health() == 200 for worker in workers), timeout_s=240)
        urls = [f"http://127.0.0.1:{worker.port}" for worker in workers]
        launch = ("-m", "headrace.launch_router")
        router = start("router", "--policy=round_robin", "--worker-urls", *urls, command=launch)
        router.until_ready()
        eventually(lambda: all(w["is_healthy"] for w in router.call("/workers").json["workers"]))

        def ask(n):
            if n == 100:
                (workers[0].process if victim == "server" else workers[0].engine).kill()
            reply = router.generate(None, params, input_ids=prompts[n % 6], stream=n % 4 < 2)
            *earlier, last = reply if isinstance(reply, list) else [reply]
            if "error" in last:
                assert earlier[-1]["output_ids"], "it had not begun to stream"
                return "cut"
            assert last["output_ids"] == expected[n % 6]
            return "whole"

        with ThreadPoolExecutor(24) as pool:
            outcomes = list(pool.map(ask, range(300)))
        (line,) = (
            line
            for line in router.call("/metrics").text.splitlines()
            if line.startswith("sglang:router_retries_total")
        )
        print(f"{outcomes.count('whole')} whole, {outcomes.count('cut')} cut; {line}")
        assert float(line.split()[1]) > 0 and set(outcomes[200:]) == {"whole"}
        router.process.terminate()
        assert router.process.wait(30) == 0 and "Traceback" not in router.log
