"""Workers that come and go, several models, control routes and keys."""

import asyncio
import io
import socket

import aiohttp
import pytest

from headrace.core.errors import LaunchError
from headrace.router import fleet
from headrace.router.launch import route
from headrace.router.options import parse_flags
from tests.router.rig import Mock, answering, mocks, on_loop, routing, streaming, until


@on_loop
async def test_workers_are_added_and_removed_while_it_runs():
    async with routing(workers := mocks("ab"), listed=False) as rig:
        (a, b), go_on = workers, asyncio.Event()
        assert (await rig.call()).status == 503 and (await rig.call("/health")).status == 200
        added = await rig.call("/workers", {"url": a.url, "worker_type": "regular"})
        assert await rig.by() == "a"
        assert (await rig.call("/workers", {"url": a.url + "/"})).json["id"] == added.json["id"]
        assert (await rig.call(f"/add_worker?url={b.url}", method="POST")).status == 200
        listed = (await rig.call("/workers")).json["workers"]
        assert [(w["url"], w["model_id"]) for w in listed] == [(a.url, "model"), (b.url, "model")]
        assert (await rig.call(f"/remove_worker?url={b.url}", method="POST")).status == 200

        a.act = streaming(b"data: 1\n\n", lambda _: go_on.wait(), b"data: [DONE]\n\n")
        calling = asyncio.create_task(rig.call())
        await until(lambda: a.running)
        assert (await rig.call("/get_loads")).json == {"workers": [{"worker": a.url, "load": 1}]}
        path = f"/workers/{added.json['id']}"
        assert [(await rig.call(path, method="DELETE")).status for _ in range(2)] == [200, 404]
        assert (await rig.call()).status == 503
        go_on.set()
        assert (await calling).events() == [1]

        for body in (
            *(b"{", {}, {"url": 3}, {"url": a.url, "worker_type": "prefill"}),
            *({"url": f"{a.url}/v1"}, {"url": f"{a.url}\r\nx: y"}, {"url": "http://127.0.0.1:0"}),
            *({"url": "http://me:marker@127.0.0.1:1"}, {"url": a.url, "api_key": "marker\r\nx: y"}),
        ):
            reply = await rig.call("/workers", body)
            assert reply.status == 400 and "marker" not in reply.text
        assert not rig.fleet.workers


@on_loop
async def test_workers_follow_a_dns_name(monkeypatch):
    a, b = mocks("ab")
    b.port = (await a.start()).port
    await b.start("127.0.0.2")
    assert await fleet.addresses_of("localhost") == ["127.0.0.1"]
    answers, lookups = ["127.0.0.1"], []

    async def addresses_of(name):
        lookups.append(name)
        if answers is None:
            raise socket.gaierror(socket.EAI_AGAIN, "try again")
        return answers

    monkeypatch.setattr(fleet, "addresses_of", addresses_of)
    flags = ("--worker-urls", f"dns+http://pods:{a.port}", "--health-check-interval-secs", 0.01)
    async with routing([a, b], *flags, listed=False) as rig:
        assert await rig.by() == "a"
        answers = ["127.0.0.2"]
        await until(lambda: [(w.url, w.healthy) for w in rig.fleet.workers] == [(b.url, True)])
        answers, before = None, len(lookups)
        await until(lambda: len(lookups) > before + 1)
        assert await rig.by() == "b" and set(lookups) == {"pods"}


@on_loop
async def test_model_chooses_the_workers_once_there_are_two_models():
    small, large = Mock("s", "org/small"), await Mock("l", "large").start()
    async with routing([small]) as rig:
        assert await rig.by(body={"model": "default"}) == "s"
        await rig.call("/workers", {"url": large.url})
        for model, name in [("org/small", "s"), ("large", "l"), ("large:adapter", "l")] * 2:
            assert await rig.by("/v1/chat/completions", {"model": model}) == name
        assert await rig.by("/model_info?model=large") == "l"
        form = aiohttp.FormData({"file": io.BytesIO(b"RIFF\xff"), "model": "large"})
        async with rig.session.post("/v1/audio/transcriptions", data=form) as reply:
            assert await reply.json() == {"by": "l"}
        assert await rig.by("/v1/models/org/small") == "s"
        cards = (await rig.call("/v1/models")).json["data"]
        assert [card["id"] for card in cards] == ["org/small", "large"]
        for body, status in (({"model": "default"}, 404), ({}, 400)):
            reply = await rig.call(body=body)
            assert reply.status == status and "large, org/small" in reply.json["message"]
        assert (await rig.call("/health_generate")).status == 200

        large.kill()  # its requests must never get the other model's answer
        assert (await rig.call(body={"model": "large"})).status == 503
        await rig.call(f"/remove_worker?url={large.url}", method="POST")
        assert (await rig.call(body={"model": "large"})).status == 404


@on_loop
async def test_control_routes_reach_every_worker_and_any_failure_shows():
    async with routing(workers := mocks("abc")) as rig:
        assert (await rig.call("/abort_request", {"rid": "x"})).status == 200
        assert [worker.last for worker in workers] == [{"rid": "x"}] * 3
        workers[1].act = answering(400)
        assert (await rig.call("/flush_cache?timeout=1")).status == 400
        assert {worker.seen[-1].target for worker in workers} == {"/flush_cache?timeout=1"}

        workers[1].kill()
        assert (await rig.call("/flush_cache")).status == 502
        await rig.fleet.check(rig.fleet.workers[1])
        assert (await rig.call("/flush_cache")).status == 200
        assert (await rig.call("/start_profile")).status == 502


@on_loop
async def test_keys_guard_the_router_and_reach_the_workers():
    def bearing(key):
        return {"headers": {"authorization": f"Bearer {key}"}}

    keys = ("--api-key", "user", "--admin-api-key", "admin")
    async with routing([worker := Mock("a")], *keys) as rig:
        for path in ("/generate", "/v1/models", "/workers", "/flush_cache", "/unknown"):
            assert (await rig.call(path)).status == 401
        for path in ("/workers", "/workers/x", "/add_worker", "/remove_worker", "/flush_cache"):
            assert (await rig.call(path, method="POST", **bearing("user"))).status == 401
        assert (await rig.call("/flush_cache", method="OPTIONS")).status == 405
        assert not worker.seen
        for path in ("/health", "/liveness", "/readiness", "/metrics"):
            assert (await rig.call(path)).status == 200
        assert (await rig.call("/workers", **bearing("admin"))).status == 200
        await rig.by(**bearing("user"))
        assert worker.seen[-1].headers["authorization"] == "Bearer user"

    async with routing([worker := Mock("a")], "--worker-api-key", "marker") as rig:
        await rig.by(**bearing("mine"))
        assert worker.seen[-1].headers.getall("authorization") == ["Bearer marker"]
        shown = [(await rig.call(path)).text for path in ("/workers", "/metrics")]
        assert worker.url in shown[0] and "marker" not in str(shown)
        page = {"origin": "https://example.org"}
        assert (await rig.call("/workers", {"url": worker.url}, headers=page)).status == 403

    async with routing([], "--host", "0.0.0.0") as rig:
        assert (await rig.call("/workers")).status == 403


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--policy fastest", "choose from cache_aware"),
        ("--cache-threshold 2", "--cache-threshold '2' is not valid"),
        ("--service-discovery --selector app=x", r"dns\+http"),
        ("--api-kye marker", "no option --api-kye$"),
        ("--worker=marker", "option: --worker could match"),
        ("--worker-urls localhost:1", "http://HOST:PORT"),
        ("--decode http://127.0.0.1:1", "--decode need --pd-disaggregation"),
        ("--prefill http://127.0.0.1:1 8998", "need --pd-disaggregation"),
    ],
)
def test_bad_flags_stop_the_launch(line, words):
    with pytest.raises(LaunchError, match=words):
        route(parse_flags(["--port", "0", *line.split()]))
