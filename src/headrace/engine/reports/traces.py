"""`--enable-trace`: OpenTelemetry spans for each sequence, written from its timeline as it ends.

This module needs the `trace` extra. Spans hold counts and times, never text.
"""

import contextlib
import re
import time
from urllib.parse import urlsplit

from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from headrace import __version__
from headrace.core.errors import LaunchError
from headrace.core.messages import Finish
from headrace.engine.reports.metrics import Timeline, outcome

_EXPORT_TIMEOUT_S = 3  # a collector that is down holds up the exit by about this
_PATH_WITHOUT_SCHEME = re.compile(r"[^/]+:\d+/[^/]")


class Traces:
    def __init__(self, endpoint: str, model_name: str) -> None:
        defaults = Resource.create({"service.name": "headrace", "service.version": __version__})
        resource = defaults.merge(OTELResourceDetector().detect())  # OTEL_* variables win
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("headrace")
        self._model_name = model_name

    def began(self, timeline: Timeline) -> None:
        pass

    def ended(self, timeline: Timeline, finish: Finish) -> None:
        sequence, epoch_ns = timeline.sequence, time.time_ns() - time.monotonic_ns()
        headers = {
            name.decode("latin-1"): text.decode("latin-1") for name, text in timeline.headers
        }

        def ns(moment_s: float) -> int:
            return epoch_ns + round(moment_s * 1e9)

        span = self._tracer.start_span(
            "request",
            propagate.extract(headers),
            trace.SpanKind.SERVER,
            start_time=ns(timeline.arrived_s),
            attributes={
                "gen_ai.request.model": self._model_name,
                "gen_ai.response.id": sequence.id,
                "gen_ai.response.finish_reasons": [outcome(sequence, finish)],
                "gen_ai.usage.input_tokens": sequence.prompt_tokens,
                "gen_ai.usage.cache_read.input_tokens": sequence.cached_tokens,
                "gen_ai.usage.output_tokens": len(sequence.output.tokens),
                "headrace.preemptions": finish.preemptions,
            },
        )
        if finish.reason == "error":
            span.set_status(trace.StatusCode.ERROR, f"status {finish.status}")
        inside = trace.set_span_in_context(span)
        for name, start_s, end_s in _phases(timeline):
            self._tracer.start_span(name, inside, start_time=ns(start_s)).end(ns(end_s))
        span.end(ns(timeline.ended_s))

    def close(self) -> None:
        self._provider.shutdown()


def _phases(timeline: Timeline) -> list[tuple[str, float, float]]:
    starts = {"tokenize": timeline.arrived_s, "queue": timeline.submitted_s}
    if timeline.queued_s is not None:
        starts["prefill"] = timeline.submitted_s + timeline.queued_s
    if timeline.first_token_s is not None:
        starts["decode"] = timeline.first_token_s
    ends = [*list(starts.values())[1:], timeline.ended_s]
    return list(zip(starts, starts.values(), ends, strict=True))


def _path_of(url: str) -> str:
    with contextlib.suppress(ValueError):
        if (parts := urlsplit(url)).hostname and parts.port != 0:
            return parts.path.strip("/")
    raise LaunchError(f"--otlp-traces-endpoint must be HOST:PORT or a URL, not {url!r}")


def _exporter(endpoint: str) -> SpanExporter:
    if _PATH_WITHOUT_SCHEME.match(endpoint):
        endpoint = f"http://{endpoint}"
    if "://" in endpoint and _path_of(endpoint):
        return over_http.OTLPSpanExporter(endpoint, timeout=_EXPORT_TIMEOUT_S)
    plain = not endpoint.startswith("https://")
    return over_grpc.OTLPSpanExporter(endpoint, insecure=plain, timeout=_EXPORT_TIMEOUT_S)
