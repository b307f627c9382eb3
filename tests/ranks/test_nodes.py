"""Machines on loopback serve one model, admit only each other, and end together."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.engine.nodes import joining, protocol
from headrace.engine.nodes.hosting import LOST, admit_ranks
from headrace.engine.pipe import Pipe
from tests.engine.test_speculation import answers_of, varied_jobs
from tests.models.driver import edit_config
from tests.ranks.teams import EPLB, PP, TBO, TP, flags_of, ranks_of, serving, stream_error, team
from tests.ranks.test_same_answers import assert_same
from tests.server.running import Server, eventually, gone
from tests.tiny import reference_greedy, tiny_checkpoint


@pytest.fixture
def nodes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    return {"nnodes": 2, "dist_init_addr": address, "cluster_secret": "marker", "device": "cpu"}


def second_node(folder, model, options):
    (folder / "second").mkdir()
    return Server(folder / "second", model, *flags_of(options | {"node_rank": 1}))


@pytest.mark.parametrize(
    "layout", [TP, pytest.param(TP | PP, marks=pytest.mark.slow)], ids=["tp", "tp-pp"]
)
def test_two_nodes_give_the_answers_of_one_rank(tmp_path, tiny_model, nodes, layout):
    with second_node(tmp_path, tiny_model, nodes | layout) as node:
        with team(tiny_model, layout, **nodes, chunked_prefill_size=48) as engine:
            answers = engine.run(varied_jobs(12), steps_between=1)
            assert len(ranks_of(node.process)) == len(ranks_of()) + 1
        assert node.process.wait(30) == 0, node.log
    assert_same(answers, answers_of(tiny_model, varied_jobs(12), device="cpu"))
    assert "marker" not in node.log


@pytest.mark.slow
def test_attention_groups_on_two_nodes_serve_one_mixture(tmp_path, nodes):
    model, options = tiny_checkpoint(tmp_path / "model", "deepseek_v3"), nodes | TBO | EPLB
    prompts = [list(range(10 + n, 40 + 30 * n)) for n in range(3)]
    greedy = {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True}
    with second_node(tmp_path, model, options) as node, serving(tmp_path, model, options) as server:
        replies = server.until_ready().generate(params=greedy, input_ids=prompts)
        assert server.call("/flush_cache").status == 200
        server.process.terminate()
        assert (server.process.wait(30), node.process.wait(30)) == (0, 0)
    for reply, prompt in zip(replies, prompts, strict=True):
        assert reply["output_ids"] == reference_greedy(model, prompt, 24)


@pytest.mark.slow
def test_a_node_with_another_model_fails_the_launch(tmp_path, tiny_model, nodes):
    other = shutil.copytree(tiny_model, tmp_path / "other")
    edit_config(other, rms_norm_eps=0.1)
    with second_node(tmp_path, other, nodes | TP) as node:
        with pytest.raises(LaunchError, match=r"Node 1 has another config\.json"):
            team(tiny_model, TP, **nodes)
        assert node.process.wait(30) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "harm", "message"),
    [
        ("rank", "kill", "rank 1 was killed by signal 9"),
        ("node", "kill", "rank 1 was lost with its node"),
        ("engine", "kill", "killed by signal 9"),
        ("rank", "suspend", "--watchdog-timeout"),
    ],
)
def test_every_node_ends_with_any_part(tmp_path, tiny_model, nodes, victim, harm, message):
    options = nodes | TP | {"watchdog_timeout": 10}
    with (
        second_node(tmp_path, tiny_model, options) as node,
        serving(tmp_path, tiny_model, options) as server,
    ):
        engine, [rank] = server.until_ready().engine, ranks_of(node.process)
        parts = {"rank": rank, "node": node.process, "engine": engine}
        assert message in stream_error(server, getattr(parts[victim], harm))
        assert server.process.wait(30) != 0
        assert node.process.wait(30) != 0
        eventually(lambda: gone(rank) and gone(engine), 30)


def test_only_the_right_callers_are_admitted(nodes):
    def call(rank, is_lifeline=False, **changes):
        own = ServerArgs("model", **options | changes)
        hello = protocol.Hello(protocol.launch_of(own), rank, is_lifeline)
        connection, brief = joining._call(own, hello)
        assert brief == {"depth": 7}
        return connections.enter_context(connection)

    options = nodes | {"tp_size": 3, "nnodes": 3}
    with ThreadPoolExecutor(1) as host, ExitStack() as connections:
        admitting = host.submit(admit_ranks, ServerArgs("model", **options), {"depth": 7})
        call(1), call(1, is_lifeline=True)
        for rank, changes, message in [
            (2, {"cluster_secret": "another"}, "--cluster-secret is not the same"),
            (2, {"cluster_secret": None}, "--cluster-secret is not the same"),
            (2, {"tp_size": 6}, "--tp-size 3 --pp-size 1', not"),
            (1, {}, "--node-rank 1 is taken"),
        ]:
            with pytest.raises(LaunchError, match=message):
                call(rank, **changes)
        call(2), call(2, is_lifeline=True)
        ranks = admitting.result(30)
    assert list(ranks) == [1, 2]
    for rank in ranks.values():
        with closing(rank), closing(Pipe(rank.descriptor)):
            assert rank.exit_code.result(30) == LOST


def test_nodes_do_not_wait_for_ever(nodes, monkeypatch):
    monkeypatch.setattr(protocol, "join_timeout_s", lambda _: 0)
    with pytest.raises(LaunchError, match="did not join in time: 1"):
        admit_ranks(ServerArgs("model", **nodes, **TP), {})
    with pytest.raises(LaunchError, match="Cannot join node 0"):
        joining.serve_node(ServerArgs("model", **nodes, **TP, node_rank=1))


def test_off_loopback_the_secret_is_required():
    with pytest.raises(LaunchError, match="needs --cluster-secret"):
        protocol.resolve(ServerArgs("model", **TP, nnodes=2, dist_init_addr="0.0.0.0:5000"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"node_rank": 2}, "less than --nnodes"),
        ({"tp_size": 3}, "--nnodes must divide"),
        ({"distributed_executor_backend": "ray", "nnodes": 1}, "Ray needs --nnodes"),
        ({"dp_size": 2}, "takes no --dp-size"),
        ({"enable_hierarchical_cache": True}, "cannot be combined with --nnodes"),
        *(({"dist_init_addr": bad}, "HOST:PORT") for bad in (None, "a", "a:0", "::1:5", "a..b:5")),
    ],
)
def test_bad_options_are_refused(nodes, changes, message):
    with pytest.raises(LaunchError, match=message):
        ServerArgs("model", **nodes | TP | changes)
