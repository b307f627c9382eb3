"""`/metrics` under SGLang's names."""

import itertools
from collections.abc import Iterable, Iterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from headrace.core.messages import Load
from headrace.core.options import ServerArgs
from headrace.engine.reports.metrics import BOUNDS, Reading
from headrace.engine.reports.status import model_name, token_usage
from headrace.server.exchange import client_of
from headrace.server.replies import METRICS_TYPE

router = APIRouter()

_COUNTERS = (
    ("prompt_tokens", "prompt_tokens", "Prompt tokens of admitted requests, cached or not."),
    ("cached_tokens", "cached_tokens", "Prompt tokens that came from the prefix cache."),
    ("generation_tokens", "generation_tokens", "Tokens generated."),
    ("num_requests", "requests", "Requests that ended, for any reason; each choice is one."),
    ("num_aborted_requests", "aborted", "Requests that were aborted, or whose client left."),
)
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "From one token of a request to its next.",
    "e2e_request_latency_seconds": "From a request's arrival to its end.",
    "queue_time_seconds": "How long a request waited in the engine before it first ran.",
    "prompt_tokens_histogram": "Tokens in a request's prompt.",
    "generation_tokens_histogram": "Tokens generated for a request.",
}


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Prometheus metrics of the whole server."""
    client = client_of(request)
    scrape = _Scrape(client.args, await client.reading(), client.load)
    return Response(generate_latest(scrape), media_type=METRICS_TYPE)


class _Scrape(Collector):
    def __init__(self, args: ServerArgs, reading: Reading, load: Load) -> None:
        self._prefix, self._reading, self._load = args.metrics_prefix, reading, load
        self._model = {"model_name": model_name(args)}
        kind = "unified" if args.disaggregation_mode == "null" else args.disaggregation_mode
        self._engine = self._model | {"engine_type": kind, "tp_rank": "0", "pp_rank": "0"}

    def collect(self) -> Iterable[Metric]:
        return itertools.chain(self._counters(), self._http(), self._gauges(), self._histograms())

    def _counters(self) -> Iterator[Metric]:
        for name, total, meaning in _COUNTERS:
            family = CounterMetricFamily(self._prefix + name, meaning, labels=[*self._model])
            family.add_metric([*self._model.values()], self._reading.totals[total])
            yield family
        name, meaning = "num_retracted_requests", "Preemptions for want of KV."
        family = CounterMetricFamily(self._prefix + name, meaning, labels=[*self._engine])
        family.add_metric([*self._engine.values()], self._load.preemptions)
        yield family

    def _http(self) -> Iterator[Metric]:
        reading, labels = self._reading, [*self._model, "endpoint", "method"]
        for name, meaning, more, rows in (
            ("http_requests", "HTTP requests received.", [], reading.requests),
            ("http_responses", "HTTP responses begun.", ["status_code"], reading.responses),
        ):
            family = CounterMetricFamily(self._prefix + name, meaning, labels=labels + more)
            for row in rows:
                family.add_metric([*self._model.values(), *map(str, row[:-1])], row[-1])
            yield family

    def _gauges(self) -> Iterator[Metric]:
        reading, load, ratio = self._reading, self._load, self._reading.ratio
        for name, value, meaning in (
            ("num_running_reqs", load.running, "Requests that are running."),
            ("num_queue_reqs", load.waiting, "Requests that wait to run."),
            ("num_used_tokens", load.used_tokens, "KV slots that running requests hold."),
            ("max_total_num_tokens", load.pool_tokens, "KV slots in the pool."),
            ("token_usage", token_usage(load), "Share of the KV pool that running requests hold."),
            ("gen_throughput", reading.tokens_per_s, "Tokens a second, in the last 5 s."),
            (
                "cache_hit_rate",
                ratio("cached_tokens", "prompt_tokens"),
                "Share of the last minute's prompt tokens that were cached.",
            ),
            (
                "num_retracted_reqs",
                reading.lately["preemptions"],
                "Preemptions of the requests that ended in the last minute.",
            ),
            (
                "spec_accept_length",
                ratio("decoded_tokens", "verify_steps"),
                "Tokens a step, for requests with drafts that ended in the last minute.",
            ),
            (
                "spec_accept_rate",
                ratio("accepted_tokens", "drafted_tokens"),
                "Share of those requests' drafted tokens that were accepted.",
            ),
        ):
            family = GaugeMetricFamily(self._prefix + name, meaning, labels=[*self._engine])
            family.add_metric([*self._engine.values()], value)
            yield family

    def _histograms(self) -> Iterator[Metric]:
        for name, meaning in _HISTOGRAMS.items():
            labels = self._engine if name == "queue_time_seconds" else self._model
            bounds = [*map(floatToGoString, BOUNDS[name]), "+Inf"]
            counts = itertools.accumulate(self._reading.buckets[name])
            family = HistogramMetricFamily(self._prefix + name, meaning, labels=[*labels])
            buckets = list(zip(bounds, counts, strict=True))
            family.add_metric([*labels.values()], buckets, self._reading.sums[name])
            yield family
