"""RL rollouts as slime makes them, through a router, with a trainer in a process of its own."""

import base64
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import safetensors.torch
import torch

from headrace.core.errors import LaunchError
from tests.harness import Harness
from tests.live.tending import tensors_of
from tests.server.nursery import ROOT
from tests.server.running import ENDLESS, Server, eventually
from tests.tiny import is_greedy, reference_logprobs, tiny_checkpoint

PROMPT = list(range(10, 50))
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Large enough that their memory shows in that of the process."""
    folder = tmp_path_factory.mktemp("policies")
    return [tiny_checkpoint(folder / str(n), seed=n, intermediate_size=4096) for n in (0, 1)]


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    flags = ("--enable-memory-saver", "--max-total-tokens", "8192", "--api-processes", "2")
    folder = tmp_path_factory.mktemp("rollout")
    with Server(folder, models[0], *flags, engine="headrace.engine.process") as server:
        yield server.until_ready()
        assert "Traceback" not in server.log


def rolls_out_as(server, folder):
    params = {"temperature": 1, "top_p": 0.95, "top_k": 50, "max_new_tokens": 8}
    params |= {"stop": ["never"], "no_stop_trim": True, "spaces_between_special_tokens": False}
    meta = server.generate(None, params, input_ids=PROMPT, return_logprob=True)["meta_info"]
    logprobs, tokens, _ = zip(*meta["output_token_logprobs"], strict=True)
    wanted = reference_logprobs(folder, [*PROMPT, *tokens[:-1]])[len(PROMPT) - 1 :]
    assert logprobs == pytest.approx(wanted[range(len(tokens)), tokens].tolist(), abs=1e-3)
    return meta


def requests_in(server):
    [load] = server.call("/v1/loads?include=core,disagg,queues").json["loads"]
    return load["num_running_reqs"] + load["num_waiting_reqs"]


def test_a_completion_that_waited_for_an_update_names_the_new_version(server):
    def rename(version):
        server.call("/update_weight_version", {"new_version": version, "abort_all_requests": False})

    before = server.call("/get_weight_version").json["weight_version"]
    server.call("/pause_generation", {"mode": "in_place"})
    with closing(server.open("/v1/completions", {"prompt": PROMPT})) as waiting:
        eventually(lambda: requests_in(server))
        rename("later")
        server.call("/continue_generation", {})
        reply = json.load(waiting.getresponse())
    rename(before)
    assert reply["metadata"] == {"weight_version": "later"}


def test_rollouts_between_steps_of_training(server, models, tmp_path):
    url = f"http://127.0.0.1:{server.port}"
    line = [sys.executable, "-m", "tests.live.trainer", url, str(models[1]), str(models[0])]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    routing = ("-m", "headrace", "router", "--policy")  # where a server has its model
    with (
        Server(tmp_path, "round_robin", command=routing) as router,
        subprocess.Popen(line, **pipes) as trainer,
    ):
        assert (
            server.call("/health_generate", headers={"authorization": "Bearer None"}).status == 200
        )
        assert router.until_ready().call("/workers", {"url": url}).status == 200
        assert rolls_out_as(router, models[0])["weight_version"] == "default"
        while trainer.stdout.readline() != "joined\n":  # Gloo prints too
            assert trainer.poll() is None

        for version, folder in (("2", models[1]), ("3", models[0])):
            server.call(
                "/pause_generation", {"mode": "in_place"}
            )  # so that it cannot end by itself
            with closing(router.open("/generate", ENDLESS)) as partial:
                eventually(lambda: requests_in(server))
                assert server.call("/release_memory_occupation", {}).status == 400
                server.call("/abort_request", {"abort_all": True})
                reply = partial.getresponse()
                assert reply.status == 200
                assert json.load(reply)["meta_info"]["finish_reason"]["type"] == "abort"
            server.call("/continue_generation", {})
            eventually(
                lambda: not requests_in(server) and server.call("/flush_cache").status == 200
            )

            engine = max(server.process.children(), key=lambda each: each.memory_info().rss)
            before = engine.memory_full_info().rss
            released = server.call("/release_memory_occupation", {})
            assert (released.status, released.text) == (200, "null")
            weight_bytes = sum(each.nbytes for each in tensors_of(folder).values())
            if not torch.cuda.is_available():  # other tests may be using the card
                assert before - engine.memory_full_info().rss > 0.95 * weight_bytes
            assert [server.call(p).status for p in ("/ready", "/health_generate")] == [503, 200]

            print(file=trainer.stdin, flush=True)
            assert trainer.stdout.readline() == "updated\n"
            assert server.call("/get_weight_version").json == {"weight_version": version}
            meta = rolls_out_as(router, folder)
            assert (meta["weight_version"], meta["cached_tokens"]) == (version, 0)
        assert trainer.wait(30) == 0


def test_updates_over_http(server, models):
    def succeeds(*call, **keywords):
        reply = server.call(*call, **keywords)
        assert (reply.status, reply.json["success"]) == (200, True), reply.text

    served = server.call("/model_info").json["served_model_name"]
    succeeds("/update_weights_from_disk", {"model_path": str(models[1]), "weight_version": 7})
    info = server.call("/model_info").json
    assert (info["model_path"], info["served_model_name"]) == (str(models[1]), served)
    assert {rolls_out_as(server, models[1])["weight_version"] for _ in range(4)} == {"7"}

    # Between these two, a request waits and does not see half of the weights.
    succeeds("/begin_weight_update", {})
    with ThreadPoolExecutor() as pool:
        rollout = pool.submit(rolls_out_as, server, models[0])
        eventually(lambda: requests_in(server))
        tensors = tensors_of(models[0])
        norm = base64.b64encode(safetensors.torch.save({NORM: tensors.pop(NORM)})).decode()
        succeeds("/update_weights_from_tensor", {"serialized_named_tensors": [norm]})
        raw = {"content-type": "application/octet-stream"}
        path = "/update_weights_from_tensor?weight_version=8"
        succeeds(path, safetensors.torch.save(tensors), headers=raw)
        succeeds("/end_weight_update", {})
        [span] = rollout.result()["weight_versions"]
    assert (span["version"], span["start"]) == ("8", 0)

    rows = server.call("/get_weights_by_name", {"name": "lm_head.weight", "truncate_size": 2}).json
    assert torch.equal(torch.tensor(rows), tensors["lm_head.weight"][:2])
    assert server.call("/update_weight_version", {"new_version": "9"}).json["new_version"] == "9"
    assert rolls_out_as(server, models[0])["weight_version"] == "9"


def test_a_new_engine_copies_the_weights_that_are_being_served(server, models):
    options = {
        "load_format": "remote_instance",
        "remote_instance_weight_loader_seed_instance_ip": "127.0.0.1",
        "remote_instance_weight_loader_seed_instance_service_port": server.port,
    }
    with Harness(models[1], **options) as engine:
        assert is_greedy(models[0], PROMPT, engine.generate([PROMPT])[0].tokens)
    server.call("/begin_weight_update", {})
    with pytest.raises(LaunchError, match="half updated"):
        Harness(models[1], **options)
    server.call("/end_weight_update", {})


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/update_weights_from_disk", {}, "model_path"),
        ("/update_weights_from_disk", {"model_path": "/no/such/folder"}, "/no/such/folder"),
        ("/update_weights_from_tensor", {"serialized_named_tensors": ["é!"]}, "base64"),
        ("/update_weights_from_tensor", {"serialized_named_tensors": []}, "one entry"),
        ("/update_weights_from_distributed", {"names": [], "dtypes": [], "shapes": []}, "no group"),
        ("/destroy_weights_update_group", {"group_name": "none"}, "no group"),
        ("/init_weights_update_group", {"master_port": 0}, "master_port"),
        ("/get_weights_by_name", {"name": "nothing"}, "nothing"),
        ("/generate", {"text": "a", "return_routed_experts": True}, "--enable-return-routed"),
        ("/pause_generation", {"mode": "sleep"}, "mode"),
        ("/release_memory_occupation", {"tags": ["all"]}, "tags"),
    ],
)
def test_bad_orders_change_nothing(server, models, path, body, named):
    reply = server.call(path, body)
    assert reply.status == 400 and named in reply.text
    rolls_out_as(server, models[0])
