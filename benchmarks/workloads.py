"""Five workloads over HTTP, with one JSON line of figures for each.

    python benchmarks/workloads.py llama-8b [WORKLOAD ...] [-- server flags]
    python benchmarks/workloads.py --url URL [WORKLOAD ...]

The first form serves a shape with dummy weights, and reports its launch too. The second times any
running server that has SGLang's /generate route or, with --openai, /v1/completions.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from launched import free_port
from shapes import SHAPES, write_shape

GREEDY = {"temperature": 0.0}
SAMPLED = {"temperature": 0.7, "top_p": 0.9}
Job = tuple[list[int], int]  # prompt ids, tokens to generate
Figures = dict[str, float]


@dataclass
class Timing:
    sent: float
    chunks: list[float]
    tokens: int


class Draw:
    """Random prompts and lengths. Every length is multiplied by `scale`."""

    def __init__(self, name: str, seed: int | None, scale: float) -> None:
        self.rng = random.Random(name if seed is None else f"{name} {seed}")
        self.scale = scale

    def length(self, least: int, most: int | None = None) -> int:
        drawn = least if most is None else self.rng.randint(least, most)
        return max(2, round(drawn * self.scale))  # the time per token needs two

    def ids(self, least: int, most: int | None = None) -> list[int]:
        return [self.rng.randrange(300, 30000) for _ in range(self.length(least, most))]


@dataclass
class Driver:
    http: aiohttp.ClientSession
    openai: bool

    def request(self, job: Job, sampling: dict, stream: bool) -> tuple[str, dict]:
        prompt, wanted = job
        if self.openai:
            body = {"prompt": prompt, "max_tokens": wanted, "ignore_eos": True, "stream": stream}
            usage = {"stream_options": {"include_usage": True}} if stream else {}
            return "/v1/completions", body | sampling | usage
        params = sampling | {"max_new_tokens": wanted, "ignore_eos": True}
        return "/generate", {"input_ids": prompt, "sampling_params": params, "stream": stream}

    async def send(self, job: Job, sampling: dict, stream: bool) -> Timing:
        route, body = self.request(job, sampling, stream)
        wanted = job[1]
        timing, last = Timing(time.perf_counter(), [], wanted), b""
        async with self.http.post(route, json=body) as reply:
            if not reply.ok:
                raise RuntimeError(f"HTTP {reply.status}: {await reply.text()}")
            if stream:
                async for line in reply.content:
                    if line.startswith(b"data: {"):
                        timing.chunks.append(time.perf_counter())
                        last = line[6:]
            else:
                last = await reply.read()
                timing.chunks.append(time.perf_counter())
        if self.openai and stream:
            timing.chunks.pop()  # the last chunk holds the usage and no token
        counts = json.loads(last).get("usage" if self.openai else "meta_info", {})
        if counts.get("completion_tokens") != wanted:
            raise RuntimeError(f"asked for {wanted} tokens, but the reply ends {last[-300:]!r}")
        return timing

    async def drive(
        self, jobs: list[Job], at_once: int, sampling: dict, stream: bool
    ) -> tuple[list[Timing], float]:
        """Each job's timing, and the output tokens a second over all of them."""
        gate = asyncio.Semaphore(at_once)

        async def one(job: Job) -> Timing:
            async with gate:
                return await self.send(job, sampling, stream)

        start = time.perf_counter()
        timings = await asyncio.gather(*map(one, jobs))
        return timings, sum(t.tokens for t in timings) / (time.perf_counter() - start)


def first_token_ms(timings: list[Timing]) -> float:
    return 1e3 * statistics.median(t.chunks[0] - t.sent for t in timings)


def per_token_ms(timings: list[Timing]) -> float:
    return 1e3 * statistics.median((t.chunks[-1] - t.chunks[0]) / (t.tokens - 1) for t in timings)


async def single(driver: Driver, draw: Draw) -> Figures:
    """One user: 128 tokens in, 256 out, streamed, greedy."""
    jobs = [(draw.ids(128), draw.length(256)) for _ in range(3)]
    timings, _ = await driver.drive(jobs, 1, GREEDY, True)
    return {"ms_per_token": per_token_ms(timings), "first_token_ms": first_token_ms(timings)}


async def prefill(driver: Driver, draw: Draw) -> Figures:
    """One long prompt at a time: 8,192 tokens in, 1 out."""
    timings, _ = await driver.drive([(draw.ids(8192), 1) for _ in range(5)], 1, GREEDY, False)
    return {"first_token_ms": first_token_ms(timings)}


def chat_jobs(draw: Draw) -> list[Job]:
    return [(draw.ids(512, 1536), draw.length(128, 384)) for _ in range(192)]


def batch_jobs(draw: Draw) -> list[Job]:
    return [(draw.ids(100, 1024), draw.length(100, 1024)) for _ in range(256)]


async def chat(driver: Driver, draw: Draw) -> Figures:
    """64 users, 192 requests: 512-1,536 tokens in, 128-384 out, streamed, sampled."""
    timings, rate = await driver.drive(chat_jobs(draw), 64, SAMPLED, True)
    gaps = sorted(b - a for t in timings for a, b in itertools.pairwise(t.chunks))
    return {
        "tokens_per_s": rate,
        "first_token_ms": first_token_ms(timings),
        "ms_per_token": per_token_ms(timings),
        "p99_gap_ms": 1e3 * gaps[int(0.99 * len(gaps))],
    }


async def batch(driver: Driver, draw: Draw) -> Figures:
    """256 requests at once: 100-1,024 tokens in and out, sampled."""
    return {"tokens_per_s": (await driver.drive(batch_jobs(draw), 256, SAMPLED, False))[1]}


async def agents(driver: Driver, draw: Draw) -> Figures:
    """256 requests at once over 8 shared 8,192-token prefixes, cold: +64 in, 256 out, sampled."""
    prefixes = [draw.ids(8192) for _ in range(8)]
    jobs = [(prefix + draw.ids(64), draw.length(256)) for prefix in prefixes for _ in range(32)]
    draw.rng.shuffle(jobs)
    return {"tokens_per_s": (await driver.drive(jobs, 256, SAMPLED, False))[1]}


WORKLOADS = {w.__name__: w for w in (single, prefill, chat, batch, agents)}


def report(name: str, figures: Figures) -> None:
    print(json.dumps({"workload": name} | {k: round(v, 3) for k, v in figures.items()}), flush=True)


async def measure(url: str, names: list[str], args: argparse.Namespace) -> None:
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(
        url, connector=connector, timeout=timeout, read_bufsize=2**20
    ) as http:
        driver, draw = Driver(http, args.openai), Draw("warm-up", args.seed, args.scale)
        warm_up = [(draw.ids(50, 600), draw.length(4, 40)) for _ in range(256)]
        await driver.drive(warm_up, 256, SAMPLED, False)
        await driver.drive([(draw.ids(8192), 4)], 1, GREEDY, True)
        for name in names:
            await asyncio.sleep(0.3)
            if not args.openai:
                async with http.post("/flush_cache") as reply:
                    reply.raise_for_status()
            report(name, await WORKLOADS[name](driver, Draw(name, args.seed, args.scale)))


def healthy(url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False


@contextlib.contextmanager
def serving(shape: str, flags: list[str]) -> Iterator[str]:
    """The URL of a ready server of this shape. Its log goes to standard error."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder:
        write_shape(shape, Path(folder))
        command = [sys.executable, "-m", "headrace", "serve", folder, "--load-format", "dummy"]
        began = time.perf_counter()
        with subprocess.Popen([*command, *flags, "--port", str(port)], stdout=sys.stderr) as server:
            try:
                while not healthy(url):
                    if server.poll() is not None:
                        sys.exit(f"The server exited with status {server.returncode}.")
                    time.sleep(0.05)
                ready_s = time.perf_counter() - began
                with urllib.request.urlopen(f"{url}/server_info") as reply:
                    kv_tokens = json.load(reply)["max_total_num_tokens"]
                report("launch", {"ready_s": ready_s, "kv_tokens": kv_tokens})
                yield url
            finally:
                server.terminate()


def main(words: list[str]) -> None:
    split = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name:<9}{workload.__doc__}" for name, workload in WORKLOADS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="SHAPE WORKLOAD", help=", ".join(SHAPES))
    parser.add_argument("--url", help="time this running server instead of starting one")
    parser.add_argument("--openai", action="store_true", help="no cache is flushed: start afresh")
    parser.add_argument("--seed", type=int, help="other prompts and lengths than the usual ones")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on every length")
    args, flags = parser.parse_intermixed_args(words[:split]), words[split + 1 :]
    names = list(args.names)
    shape = names.pop(0) if names and names[0] in SHAPES else None
    if shape is None and args.url is None:
        parser.error(f"give --url, or begin with a shape: {', '.join(SHAPES)}")
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)!r}; choose from {', '.join(WORKLOADS)}")
    if args.url and flags:
        parser.error("server flags cannot change the running server at --url")
    if not args.scale > 0:
        parser.error("--scale must be positive")
    with contextlib.nullcontext(args.url) if args.url else serving(shape, flags) as url:
        asyncio.run(measure(url, names or list(WORKLOADS), args))


if __name__ == "__main__":
    main(sys.argv[1:])
