"""Starting, keys, limits and ending. Each test has a server of its own."""

import shutil
import signal
import socket
import ssl
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from headrace import Runtime
from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.router.launch import route
from headrace.router.options import RouterArgs
from headrace.router.replicas import serve_replicas
from headrace.server.launch import serve
from tests.parrot import CRASH_ID
from tests.server.running import ENDLESS, PARROT, Server, events_of, eventually, gone

STREAM = ENDLESS | {"stream": True}


def test_keys_work_and_show_nowhere(tmp_path, tiny_model):
    flags = ("--api-key", "user-marker", "--admin-api-key=admin-marker", "--log-level", "debug")
    flags += ("--cluster-secret", "a-marker", "--hicache-storage-url=valkey://:b-marker@localhost")
    with Server(tmp_path, tiny_model, *flags, command=PARROT, key="user-marker") as server:
        server.until_ready()
        shown = server.call("/server_info").text + server.call("/model_info").text
        assert server.call("/flush_cache").status == 401
        shown += server.call("/metrics").text
        server.key = None
        assert server.call("/generate", {"text": "a"}).status == 401
        preflight = {"origin": "http://a.test", "access-control-request-method": "POST"}
        reply = server.call("/generate", method="OPTIONS", headers=preflight)
        assert (reply.status, reply.headers["access-control-allow-origin"]) == (200, "*")
        server.key = "admin-marker"
        assert server.call("/flush_cache").status == 200
        assert server.call("/flush_cache", headers={"origin": "http://a.test"}).status == 403
        assert server.call("/flush_cache", headers={"sec-fetch-site": "cross-site"}).status == 403
        shown += str([server.process.cmdline(), server.engine.cmdline(), server.engine.environ()])
        assert "-marker" not in shown + server.log
        listening = [each for each in server.process.net_connections() if each.status == "LISTEN"]
        assert [each.laddr for each in listening] == [("127.0.0.1", server.port)]
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()

        # Nothing outlives a parent that had no chance to clean up.
        engine = server.engine
        server.process.kill()
        server.process.wait(30)  # its engine may notice before its port is closed
        eventually(lambda: gone(engine))
        socket.create_server(("127.0.0.1", server.port)).close()


def test_a_full_queue_is_503_and_sigterm_drains(tmp_path, tiny_model):
    flags = ("--max-running-requests", "1", "--max-queued-requests", "1", "--stream-output")
    with Server(tmp_path, tiny_model, *flags) as server:
        server.until_ready()
        assert "".join(c["text"] for c in server.generate("lazy dog", stream=True)) == "lazy dog"
        first = server.open("/generate", STREAM | {"rid": "first"})
        eventually(server.running)
        second = server.open("/generate", {"text": "queued", "stream": True})
        eventually(lambda: server.call("/server_info").json["internal_states"][0]["waiting"])
        assert server.call("/generate", STREAM).status == 503

        engine = server.engine
        server.process.terminate()
        eventually(lambda: server.health() == 503)
        late = server.call("/generate", {"text": "late"})
        assert late.status == 503 and "shutting down" in late.text
        server.call("/abort_request", {"rid": "first"})
        with closing(first), closing(second):
            chunks = events_of(second.getresponse().read().decode())
        assert "".join(chunk["text"] for chunk in chunks) == "queued"
        assert server.process.wait(30) == 0
        assert gone(engine)


def test_draining_ends_at_its_deadline(tmp_path, tiny_model):
    with Server(tmp_path, tiny_model, "--drain-timeout", "0.2") as server:
        with closing(server.until_ready().open("/generate", STREAM)) as endless:
            eventually(server.running)
            server.process.terminate()
            last = events_of(endless.getresponse().read().decode())[-1]
        assert (last["error"]["code"], server.process.wait(30)) == (503, 0)


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda server: server.engine.kill(), "killed by signal 9"),
        (lambda server: server.engine.suspend(), "--watchdog-timeout"),
        (lambda server: server.call("/generate", {"input_ids": [CRASH_ID]}), "on fire"),
    ],
)
def test_a_lost_engine_fails_open_requests_and_the_server(tmp_path, tiny_model, harm, words):
    with Server(tmp_path, tiny_model, "--watchdog-timeout", "1") as server:
        engine = server.until_ready().engine
        with (
            closing(server.open("/generate", STREAM)) as streamed,
            closing(server.open("/generate", ENDLESS)) as plain,
        ):
            eventually(lambda: server.running() == 2)
            harm(server)
            assert (
                words in events_of(streamed.getresponse().read().decode())[-1]["error"]["message"]
            )
            assert plain.getresponse().status == 503
        assert server.process.wait(30) == 1
        assert words in server.log and gone(engine)


@pytest.mark.parametrize("answering", [False, True])
def test_ctrl_c_while_loading_leaves_nothing(tmp_path, tiny_model, answering):
    command = None if answering else PARROT  # which is then still importing
    with Server(tmp_path, tiny_model, command=command, env={"PARROT_LOAD_S": "600"}) as server:
        engine = server.engine
        if answering:
            assert eventually(server.health) == 503
            assert server.call("/generate", {"text": "early"}).status == 503
        server.process.send_signal(signal.SIGINT)
        server.process.wait(30)
        eventually(lambda: gone(engine))
        assert "Traceback" not in server.log


def test_a_failed_launch_says_why_without_a_traceback(tmp_path, tiny_model):
    with Server(tmp_path, tiny_model, "--device", "abacus") as server:
        assert server.process.wait(60) == 1
        assert server.log == "headrace: there is no abacus\n"


@pytest.mark.parametrize(
    "launch",
    [
        lambda port: serve(ServerArgs("no model", port=port)),
        lambda port: serve_replicas(ServerArgs("no model", port=port, dp_size=2)),
        lambda port: route(RouterArgs(ServerArgs("router", port=port))),
        lambda port: Runtime("no model", port=port),
    ],
    ids=["server", "replicas", "router", "runtime"],
)
def test_a_taken_port_fails_before_any_process_starts(launch, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a process started"))
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(LaunchError, match=r"cannot listen on .*in use"),
    ):
        launch(taken.getsockname()[1])


def test_a_bad_certificate_fails_before_anything_loads(tmp_path):
    with pytest.raises(LaunchError, match="--ssl-certfile"):
        serve(ServerArgs("no model", ssl_certfile=tmp_path / "missing.pem"))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls(tmp_path, tiny_model):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem")
    make = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    )
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    with Server(
        tmp_path, tiny_model, "--ssl-keyfile", key, "--ssl-certfile", certificate
    ) as server:
        server.tls = ssl.create_default_context(cafile=certificate)
        assert server.until_ready().generate("secure", stream=True)[-1]["text"] == "secure"
    with pytest.raises(LaunchError, match="must verify the host"):
        Runtime(tiny_model, host="localhost", ssl_keyfile=key, ssl_certfile=certificate)
