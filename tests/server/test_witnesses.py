"""Request logs and traces. The collectors are mocks on loopback."""

import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from headrace.core.errors import LaunchError
from headrace.core.messages import Finish
from headrace.core.options import ServerArgs
from headrace.engine.api.client import _witnesses
from headrace.engine.reports.metrics import Timeline
from headrace.engine.reports.request_log import RequestLog
from headrace.engine.reports.traces import Traces
from tests.server.running import Server
from tests.server.scraping import Scrape

TRACE_ID, PARENT_ID = "ab" * 16, "cd" * 8
HOSTILE = "one\n00:00:00 ERROR forged \x1b[2J\u2028"


def spans_of(request):
    return [s for each in request.resource_spans for scope in each.scope_spans for s in scope.spans]


@pytest.fixture
def collector():
    spans, resource = [], {}

    class Collector(service.TraceServiceServicer):
        def Export(self, request, context):
            spans.extend(spans_of(request))
            for each in request.resource_spans[0].resource.attributes:
                resource[each.key] = each.value.string_value
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield SimpleNamespace(endpoint=f"127.0.0.1:{port}", spans=spans, resource=resource)
    server.stop(0).wait()


def test_a_request_is_logged_and_traced_and_the_key_is_in_neither(tmp_path, tiny_model, collector):
    flags = ["--enable-trace", "--otlp-traces-endpoint", collector.endpoint, "--log-requests"]
    flags += ["--api-key", "marker", "--metrics-prefix", "ours_", "--log-level", "error"]
    with Server(tmp_path, tiny_model, *flags, key="marker") as server:
        headers = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01"}
        body = {"text": HOSTILE, "rid": "a\nb", "sampling_params": {"top_k": 3}}
        meta = server.until_ready().call("/generate", body, headers=headers).json["meta_info"]
        assert Scrape(server, "ours_")("num_requests_total") == 1
        shown = server.call("/metrics").text
        server.process.terminate()
        assert server.process.wait(30) == 0

    lines = [re.fullmatch(r"\S+ INFO (\w+) ([ -~]+)", line) for line in server.log.splitlines()]
    assert [line[1] for line in lines] == ["Received", "Finished"]
    received, finished = (json.loads(line[2]) for line in lines)
    assert (received["id"], received["prompt"]) == ("a\nb", HOSTILE)
    assert received["sampling_params"] == {"top_k": 3}
    assert finished["output"].startswith(HOSTILE)
    assert finished["completion_tokens"] == meta["completion_tokens"]

    *phases, whole = collector.spans
    assert [span.name for span in phases] == ["tokenize", "queue", "prefill", "decode"]
    assert (whole.trace_id.hex(), whole.parent_span_id.hex()) == (TRACE_ID, PARENT_ID)
    assert {span.parent_span_id for span in phases} == {whole.span_id}
    starts = [span.start_time_unix_nano for span in phases] + [whole.end_time_unix_nano]
    assert starts == [whole.start_time_unix_nano] + [span.end_time_unix_nano for span in phases]
    numbers = {each.key: each.value.int_value for each in whole.attributes}
    assert numbers["gen_ai.usage.output_tokens"] == meta["completion_tokens"]
    assert "forged" not in str(collector.spans)
    assert "marker" not in shown + server.log + str(collector.spans)


def refused(prompt="text"):
    job = SimpleNamespace(prompt=prompt, params={"top_k": 3})
    sequence = SimpleNamespace(
        id="a",
        order=SimpleNamespace(job=job, choice=0),
        output=SimpleNamespace(tokens=[], matched_text=None),
        prompt_tokens=1,
        cached_tokens=0,
    )
    timeline = Timeline(sequence=sequence, headers=(), arrived_s=1.0, submitted_s=2.0, ended_s=3.0)
    return timeline, Finish(key=0, reason="error", message="the queue is full", status=503)


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({}, "headrace"),
        ({"OTEL_SERVICE_NAME": "mine"}, "mine"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=mine"}, "mine"),
    ],
)
def test_the_environment_names_the_service(collector, monkeypatch, variables, name):
    for variable in ("OTEL_SERVICE_NAME", "OTEL_RESOURCE_ATTRIBUTES"):
        monkeypatch.setenv(variable, variables.get(variable, ""))
    traces = Traces(collector.endpoint, "model")
    traces.ended(*refused())
    traces.close()
    assert collector.resource["service.name"] == name


@pytest.mark.parametrize("endpoint", ["http://[::1:1/x", "http://127.0.0.1:port", "http:///x"])
def test_a_malformed_endpoint_stops_the_launch(endpoint):
    with pytest.raises(LaunchError, match="--otlp-traces-endpoint"):
        Traces(endpoint, "model")


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_an_endpoint_with_a_path_gets_spans_over_http(scheme):
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["content-length"]))
            spans.extend(spans_of(messages.ExportTraceServiceRequest.FromString(data)))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        traces = Traces(f"{scheme}127.0.0.1:{server.server_port}/v1/traces", "model")
        traces.ended(*refused())
        traces.close()
    assert [span.name for span in spans] == ["tokenize", "queue", "request"]
    assert spans[-1].status.message == "status 503"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "headrace.engine.reports.traces")
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    with pytest.raises(LaunchError, match=r"headrace\[trace\]"):
        _witnesses(ServerArgs("model", enable_trace=True), None)


@pytest.mark.parametrize(
    ("level", "settings", "characters"),
    [(0, False, 0), (1, True, 0), (2, True, 2048), (3, True, 5000)],
)
def test_each_level_shows_more(monkeypatch, level, settings, characters):
    lines = []
    monkeypatch.setattr(
        "headrace.engine.reports.request_log.log.info", lambda *parts: lines.append(parts)
    )
    log = RequestLog(level, SimpleNamespace(loaded=True, decode=lambda *_, **__: "Z" * 5000))
    timeline, finish = refused("Q" * 5000)
    log.began(timeline)
    log.ended(timeline, finish)
    text = str(lines)
    assert ("top_k" in text, text.count("Q"), text.count("Z")) == (settings, characters, characters)
    assert '"status": 503' in text


def test_without_a_tokenizer_the_output_is_logged_as_ids(caplog):
    timeline, finish = refused()
    timeline.sequence.output.tokens = [5, 6]
    RequestLog(2, SimpleNamespace(loaded=False)).ended(timeline, finish)
    assert '"output": [5, 6]' in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="other systems cannot lock a pipe")
def test_long_lines_of_several_processes_stay_whole_on_a_pipe():
    script = """
import logging, os
from headrace.engine.logs import show_logs
show_logs("info")
letter = "a" if os.fork() else "b"
for _ in range(100):
    logging.getLogger("headrace").info(letter * 100_000)
"""
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True).stderr.splitlines()
    whole = [line for line in lines if re.fullmatch(rb"\S+ INFO (a{100000}|b{100000})", line)]
    assert len(whole) == 200
