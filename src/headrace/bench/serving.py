"""`headrace bench serving`: traffic against a running server, at one load or over a sweep."""

import asyncio
import contextlib
import itertools
import math
import os
import resource
import time
from dataclasses import replace

import aiohttp
import uvloop

from headrace.bench import report
from headrace.bench.datasets import Sample, draw_samples
from headrace.bench.options import Serving
from headrace.bench.plot import Plot
from headrace.bench.records import Record, Results
from headrace.bench.traffic import Traffic, check_native_extra, refusal
from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.text.tokenizer import Tokenizer

_WARM_UP_TOKENS = 32
_SILENCE_S = 3600  # a request may wait in the queue for most of a long run
_SETTINGS = ("backend", "dataset_name", "seed")
_DATASET_SETTINGS = ("sharegpt_", "random_", "gsp_", "loogle_")


def run(options: Serving) -> int:
    """The exit code is 1 if any request failed."""
    if options.apply_chat_template and options.backend == "sglang-oai-chat":
        raise LaunchError("the chat route applies the template itself; drop --apply-chat-template")
    if options.backend == "sglang":
        check_native_extra(options.extra_request_body or {})
    plot = Plot(options.plot) if options.plot else None
    with contextlib.suppress(ValueError, OSError):  # every request in flight is an open file
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    records = uvloop.run(_connect_and_sweep(options))
    if plot:
        plot.draw(records)
    return int(any(record["failed"] for record in records))


async def _connect_and_sweep(options: Serving) -> list[Record]:
    key = os.environ.get("HEADRACE_API_KEY") or os.environ.get("OPENAI_API_KEY")
    headers = {"content-type": "application/json"}
    async with aiohttp.ClientSession(
        # A kept connection that the server closes just then would fail a request.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=60, sock_read=_SILENCE_S),
        headers=headers | ({"authorization": f"Bearer {key}"} if key else {}),
        read_bufsize=2**20,
    ) as http:
        return await _Sweep(options, http).run()


class _Sweep:
    def __init__(self, options: Serving, http: aiohttp.ClientSession) -> None:
        self._options = options
        self._http = http
        port = options.port or (8000 if options.backend == "vllm" else 30000)
        host = f"[{options.host}]" if ":" in options.host else options.host
        url = (options.base_url or f"{host}:{port}").rstrip("/").removesuffix("/v1")
        self._url = url if "://" in url else f"http://{url}"

    async def run(self) -> list[Record]:
        options = self._options
        served = await self._served_model()
        model = options.model or served
        tokenizer, args = await self._tokenizer(served)
        as_text = options.backend == "sglang-oai-chat"
        samples = draw_samples(options, tokenizer, args, as_text=as_text)
        results = Results(options.output_file or _default_file(options, len(samples)))
        extra = options.extra_request_body or {}
        if options.backend == "sglang" and model.startswith(f"{served}:"):  # /generate has no model
            extra = {"lora_path": model.removeprefix(f"{served}:")} | extra
        traffic = Traffic(self._http, self._url, options.backend, model, extra)
        await self._warm_up(traffic, samples[0])
        loads = list(itertools.product(options.request_rate, options.max_concurrency or [None]))
        records = []
        for rate, concurrency in loads:
            if options.flush_cache or len(loads) > 1:
                await self._flush_cache()
            records.append(await self._measure(traffic, samples, rate, concurrency))
            results.add({"model": model} | records[-1])
        report.note(f"Results are in {results.path}")
        return records

    async def _served_model(self) -> str:
        try:
            async with self._http.get(f"{self._url}/v1/models") as reply:
                if reply.status != 200:
                    hint = "; set HEADRACE_API_KEY to its key" if reply.status == 401 else ""
                    raise LaunchError(f"{self._url} answered {await refusal(reply)!r}{hint}")
                return (await reply.json())["data"][0]["id"]
        except (aiohttp.ClientError, OSError, LookupError) as error:
            raise LaunchError(
                f"no model is served at {self._url}; start a server, or change --base-url ({error})"
            ) from None

    async def _tokenizer(self, served: str) -> tuple[Tokenizer, ServerArgs]:
        options = self._options
        path = options.tokenizer or (options.model if options.model != served else None)
        if path is None:
            async with self._http.get(f"{self._url}/get_model_info") as reply:
                info = await reply.json() if reply.status == 200 else {}
            path = info.get("tokenizer_path") or served
        args = ServerArgs(path)
        try:
            return Tokenizer.load(args), args
        except LaunchError:
            problem = f"cannot load a tokenizer from {path!r}"
            raise LaunchError(f"{problem}; give its folder or Hub id as --tokenizer") from None

    async def _warm_up(self, traffic: Traffic, sample: Sample) -> None:
        short = replace(sample, output_tokens=min(sample.output_tokens, _WARM_UP_TOKENS))
        sent = (traffic.send(short) for _ in range(self._options.warmup_requests))
        for error in {outcome.error for outcome in await asyncio.gather(*sent)} - {None}:
            report.note(f"A warm-up request failed: {error!r}")

    async def _flush_cache(self) -> None:
        vllm = self._options.backend == "vllm"
        route = "/reset_prefix_cache" if vllm else "/flush_cache?timeout=10"
        try:
            async with self._http.post(self._url + route) as reply:
                if reply.status == 200:
                    return
                problem = await refusal(reply)
        except aiohttp.ClientError as error:
            problem = str(error)
        if self._options.flush_cache:
            raise LaunchError(f"--flush-cache failed: {problem!r}")
        report.note(f"The cache was not flushed, so this load may reuse prompts: {problem!r}")

    async def _measure(
        self, traffic: Traffic, samples: list[Sample], rate: float, concurrency: int | None
    ) -> Record:
        options = self._options
        title = "All at once" if math.isinf(rate) else f"{rate:g} requests/s"
        title += f", at most {concurrency} in flight" if concurrency else ""
        with report.Progress(title, len(samples), options.disable_tqdm) as progress:
            began_s = time.perf_counter()
            outcomes = await traffic.run(samples, rate, concurrency, options.seed, progress.count)
            duration_s = time.perf_counter() - began_s
        settings = {
            name: value
            for name, value in vars(options).items()
            if name in _SETTINGS or name.startswith(_DATASET_SETTINGS)
        }
        record = settings | {"request_rate": rate, "max_concurrency": concurrency}
        record |= report.totals(outcomes, duration_s) | report.latencies(outcomes, duration_s)
        print(report.summary(title, record), flush=True)
        return record


def _default_file(options: Serving, count: int) -> str:
    kind: str = options.dataset_name
    if kind.startswith("random"):
        kind = f"{options.random_input_len}_{options.random_output_len}"
    return f"{options.backend}_{time.strftime('%m%d')}_{count}_{kind}.jsonl"
