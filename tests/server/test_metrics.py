"""Metrics, load and profiling."""

import gzip
import json
import re
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from headrace.core.messages import Finish, Load, Outputs, Start
from headrace.engine.reports.metrics import Meter, Reading
from headrace.engine.reports.status import status_line
from tests.server.running import ENDLESS, ROOT, eventually
from tests.server.scraping import Scrape

NAMES = {
    "counter": """prompt_tokens generation_tokens cached_tokens num_requests num_aborted_requests
        num_retracted_requests http_requests http_responses""",
    "gauge": """num_running_reqs num_queue_reqs num_used_tokens max_total_num_tokens token_usage
        cache_hit_rate gen_throughput num_retracted_reqs spec_accept_length spec_accept_rate""",
    "histogram": """time_to_first_token_seconds inter_token_latency_seconds queue_time_seconds
        e2e_request_latency_seconds prompt_tokens_histogram generation_tokens_histogram""",
}


def growth(server, before):
    after = Scrape(server)
    return lambda name, **labels: after(name, **labels) - before(name, **labels)


def test_names_and_labels_are_sglangs(server):
    scrape = Scrape(server)
    expected = {f"sglang:{name}": kind for kind, names in NAMES.items() for name in names.split()}
    assert {family.name: family.type for family in scrape.families} == expected
    assert {sample.labels["model_name"] for sample in scrape.samples} == {"org/parrot"}
    assert scrape("max_total_num_tokens", engine_type="unified", tp_rank="0", pp_rank="0") > 0


def test_the_dashboard_names_only_series_and_labels_that_exist(server):
    samples = Scrape(server).samples
    dashboard = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for query in [*queries, dashboard["templating"]["list"][1]["query"]]:
        names = re.findall(r"sglang:\w+", query)
        labels = {*re.findall(r"by \((\w+)\)", query), *re.findall(r"(\w+)=~", query)}
        assert names
        for name in names:
            assert any(s.name == name and labels <= s.labels.keys() for s in samples), query


def test_counts_are_those_of_the_replies_and_leave_probes_out(server):
    before = Scrape(server)
    prompt = list(range(10, 50))
    server.generate(input_ids=prompt)
    server.generate("lazy dog", {"stop": "zy", "ignore_eos": True, "max_new_tokens": 9999})
    assert growth(server, before)("num_aborted_requests_total") == 0

    before = Scrape(server)
    metas = [server.generate(input_ids=prompt, stream=s) for s in (False, True)]
    metas = [metas[0]["meta_info"], metas[1][-1]["meta_info"]]
    assert server.call("/health_generate").status == 200
    grown = growth(server, before)
    generated = sum(meta["completion_tokens"] for meta in metas)
    assert grown("prompt_tokens_total") == grown("prompt_tokens_histogram_sum") == 80
    assert grown("generation_tokens_total") == grown("generation_tokens_histogram_sum") == generated
    assert grown("cached_tokens_total") == sum(meta["cached_tokens"] for meta in metas) > 0
    assert grown("inter_token_latency_seconds_count") == generated - 2
    for name in ("time_to_first_token", "e2e_request_latency", "queue_time"):
        assert grown(f"{name}_seconds_count") == grown(f"{name}_seconds_bucket", le="+Inf") == 2
    assert [grown("prompt_tokens_histogram_bucket", le=le) for le in ("32.0", "64.0")] == [0, 2]
    assert 0 < Scrape(server)("cache_hit_rate") < 1


def test_http_is_counted_by_route_so_that_clients_add_no_series(server):
    before = Scrape(server)
    server.call("/generate", {"text": ""})
    server.call("/v1/models/marker")
    server.call("/marker")
    grown = growth(server, before)
    assert grown("http_requests_total", endpoint="/generate", method="POST") == 1
    assert grown("http_responses_total", endpoint="/generate", status_code="400") == 1
    assert grown("http_responses_total", status_code="404") == 2
    assert grown("http_requests_total", endpoint="other") == 1
    assert "marker" not in server.call("/metrics").text


def test_load_follows_a_request_until_its_client_leaves(server):
    before = Scrape(server)
    with closing(server.open("/generate", ENDLESS)):
        eventually(lambda: Scrape(server)("gen_throughput") and Scrape(server)("num_running_reqs"))
        (load,) = server.call("/v1/loads?include=core,disagg,queues").json["loads"]
        assert (load["dp_rank"], load["num_running_reqs"], load["num_waiting_reqs"]) == (0, 1, 0)
        assert load["token_usage"] == load["num_used_tokens"] / load["max_total_num_tokens"] > 0
        assert server.call("/get_load").json[0]["num_reqs"] == 1
    eventually(lambda: Scrape(server)("num_running_reqs") == 0)
    assert growth(server, before)("num_aborted_requests_total") == 1
    assert server.call("/get_weight_version").json == {"weight_version": "default"}


def outputs(counts, starts=()):
    return Outputs(
        starts=[Start(key, 4, 0.0) for key in starts],
        prompt_scores={},
        keys=np.array([*counts], np.int64),
        counts=np.array([*counts.values()], np.int32),
        tokens=np.zeros(sum(counts.values()), np.int32),
        scores={},
        finishes=[],
        load=Load(),
    )


def sequence(key):
    order = SimpleNamespace(request=SimpleNamespace(key=key))
    output = SimpleNamespace(matched_text=None)
    return SimpleNamespace(order=order, output=output, prompt_tokens=10, engine_tokens=7)


def test_each_gap_is_the_requests_own_whoever_joins_skips_or_gets_several_tokens():
    meter = Meter([])
    meter.open([sequence(1), sequence(2)], arrived_s=0.0)
    steps = {1.0: {1: 1}, 2.0: {1: 1, 2: 1}, 3.0: {2: 1, 1: 1}, 4.0: {2: 1}, 9.0: {1: 2, 2: 2}}
    for now_s, counts in steps.items():
        meter.count(outputs(counts), [*counts], now_s)
    reading = Reading.sum_of([meter.read()])
    assert reading.sums["time_to_first_token_seconds"] == 1 + 2
    assert reading.sums["inter_token_latency_seconds"] == (9 - 1) + (9 - 2)
    assert sum(reading.buckets["inter_token_latency_seconds"]) == 10 - 2


def test_the_status_line_mentions_only_what_is_in_use(monkeypatch):
    monkeypatch.setattr(
        "headrace.engine.reports.metrics.time", SimpleNamespace(monotonic=lambda: 2.0)
    )
    meter, load = Meter([]), Load(running=3, waiting=1, used_tokens=25, pool_tokens=100)
    plain = "3 running, 1 waiting, {} tokens/s, KV 25% used"
    assert status_line(load, Reading.sum_of([meter.read()])) == plain.format(0)
    meter.open([sequence(1)], arrived_s=0.0)
    meter.count(outputs({1: 7}, starts=[1]), [1], 0.0)
    meter.close(Finish(key=1, reason="length", decode_steps=4, drafted_tokens=8, preemptions=1))
    both = Reading.sum_of([meter.read()] * 2)
    more = ", 40% of prompts cached, 1.50 tokens a draft, 2 preempted"
    assert status_line(load, both) == plain.format(7) + more
    assert both.ratio("accepted_tokens", "drafted_tokens") == 0.25


@pytest.mark.parametrize("body", [{"num_steps": 0}, {"activities": ["MEM"]}, {"output_dir": 1}])
def test_a_bad_profile_request_names_its_field(server, body):
    reply = server.call("/start_profile", body)
    assert (reply.status, reply.json["param"]) == (400, *body)


def test_a_profile_ends_when_asked_or_after_its_steps(server, tmp_path):
    assert server.call("/stop_profile", method="POST").status == 400
    assert server.call("/start_profile", {"output_dir": f"{__file__}/below"}).status == 400
    assert server.call("/start_profile", {"output_dir": str(tmp_path / "asked")}).status == 200
    assert "already" in server.call("/start_profile", method="POST").text
    server.generate("Hello")
    path = Path(server.call("/stop_profile", method="POST").text.split()[-1])
    assert path.parent == tmp_path / "asked"
    assert json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]

    server.call("/start_profile", {"output_dir": str(tmp_path), "start_step": 4, "num_steps": 4})
    server.generate(input_ids=[50] * 4)
    assert not [*tmp_path.glob("headrace-*")]
    server.generate(input_ids=[50] * 4)
    assert len([*tmp_path.glob("headrace-*")]) == 1
    assert server.call("/stop_profile", method="POST").status == 400
