"""Compare Headrace, over HTTP, with llama.cpp's own benchmark on the same CPU and weights.

The two take turns, and each figure is the median of the rounds' ratios, because the speed of a
shared machine drifts. llama.cpp gets the better of flash attention on and off. Both run the
same GGUF file, unless --model names another form of it. With --context, a prompt of that length and
one stream after it are measured instead. Options that are not listed here go to the server.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from statistics import median

import aiohttp
import psutil
from launched import free_port

WORKLOADS = ("one stream", "256-token prefill", "16 streams")
PROMPT_TOKENS, PREFILL_TOKENS, STEPS = 128, 256, 32
READY_TIMEOUT_S = 600


def llama_bench(arguments, prompt_tokens, steps, streams, *fields):
    """The best tokens a second for each number of streams, field by field."""
    command = [arguments.llama_bench, "-m", arguments.gguf, "-t", arguments.threads]
    command += ["-c", max(4096, prompt_tokens + steps), "-npp", prompt_tokens, "-ntg", steps]
    command += ["-npl", streams, "--output-format", "jsonl"]
    runs = []
    for flash in ("on", "off"):
        words = [*map(str, command), "-fa", flash]
        output = subprocess.run(words, check=True, capture_output=True, text=True).stdout
        lines = [json.loads(line) for line in output.splitlines() if line[:1] == "{"]
        runs.append([line[field] for field in fields for line in lines])
    return list(map(max, *runs))


def measure_llama(arguments):
    if arguments.context:
        return llama_bench(arguments, arguments.context, STEPS, "1", "speed_tg", "speed_pp")
    one, many = llama_bench(arguments, PROMPT_TOKENS, STEPS, "1,16", "speed_tg")
    # The first of these two runs warms up, as the server's earlier requests do.
    prefill = llama_bench(arguments, PREFILL_TOKENS, 1, "1,1", "speed_pp")[1]
    return one, prefill, many


def fresh_prompt(length):
    return [random.randrange(300, 30000) for _ in range(length)]


async def generate(http, prompt, count):
    """When each chunk arrived, with the number of tokens up to it."""
    sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, "stream": True}
    async with http.post("/generate", json=body, raise_for_status=True) as reply:
        pieces = [(time.perf_counter(), piece) async for piece in reply.content.iter_any()]
    # Parsed only now, since this client shares the server's cores.
    chunks, rest = [], b""
    for arrived, piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
        chunks += [(arrived, event["meta_info"]["completion_tokens"]) for event in events]
    if chunks[-1][1] != count:
        raise RuntimeError(f"asked for {count} tokens and got {chunks[-1][1]}")
    return chunks


async def decoding_rate(http, streams):
    """Tokens a second while all the streams are decoding, which is what llama.cpp reports."""
    prompts = [fresh_prompt(PROMPT_TOKENS) for _ in range(streams)]
    # With their prompts cached, the streams start nearly together.
    await asyncio.gather(*(generate(http, prompt, 1) for prompt in prompts))
    replies = await asyncio.gather(*(generate(http, prompt, STEPS + 1) for prompt in prompts))
    start, end = max(chunks[0][0] for chunks in replies), min(chunks[-1][0] for chunks in replies)
    inside = [[chunk for chunk in chunks if start <= chunk[0] <= end] for chunks in replies]
    return sum((last[1] - first[1]) / (last[0] - first[0]) for first, *_, last in inside)


async def rates_in_context(http, length):
    started = time.perf_counter()
    first, *_, last = await generate(http, fresh_prompt(length), STEPS + 1)
    return (last[1] - first[1]) / (last[0] - first[0]), length / (first[0] - started)


async def measure_headrace(url, context=None):
    async with aiohttp.ClientSession(url) as http:
        if context:
            return await rates_in_context(http, context)
        one = await decoding_rate(http, 1)
        started = time.perf_counter()
        [(arrived, _), *_] = await generate(http, fresh_prompt(PREFILL_TOKENS), 1)
        return one, PREFILL_TOKENS / (arrived - started), await decoding_rate(http, 16)


async def wait_until_ready(server, url):
    async with asyncio.timeout(READY_TIMEOUT_S), aiohttp.ClientSession(url) as http:
        while server.poll() is None:
            try:
                async with http.get("/health", raise_for_status=True):
                    return
            except aiohttp.ClientError:
                await asyncio.sleep(0.2)
    sys.exit("The server stopped before it was ready.")


def resident(server):
    first = psutil.Process(server.pid)
    total = sum(process.memory_info().rss for process in (first, *first.children(recursive=True)))
    return f"{total / 1e9:.2f} GB resident in all of the server's processes"


@contextmanager
def serving(arguments, options):
    port = free_port()
    model = arguments.model or arguments.gguf
    command = [sys.executable, "-m", "headrace.launch_server", "--model-path", model]
    command += ["--device", "cpu", "--port", str(port), *options]
    environment = os.environ | {"OMP_NUM_THREADS": str(arguments.threads)}
    with subprocess.Popen(command, env=environment, stdout=sys.stderr) as server:
        try:
            started, url = time.perf_counter(), f"http://127.0.0.1:{port}"
            asyncio.run(wait_until_ready(server, url))
            print(f"Ready after {time.perf_counter() - started:.1f} s, with {resident(server)}")
            yield url
            print(f"At the end: {resident(server)}")
        finally:
            server.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("llama_bench", help="the path of llama-batched-bench")
    parser.add_argument("gguf", help="the model's weights, converted for llama.cpp")
    parser.add_argument("--model", help="what Headrace serves instead of that file")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--context", type=int, help="the tokens of one long prompt")
    arguments, options = parser.parse_known_args()

    ours, theirs = [], []
    with serving(arguments, options) as url:
        asyncio.run(measure_headrace(url))  # records each size of step
        for _ in range(arguments.rounds):
            ours.append(asyncio.run(measure_headrace(url, arguments.context)))
            theirs.append(measure_llama(arguments))
            pairs = (f"{a:.1f} / {b:.1f}" for a, b in zip(ours[-1], theirs[-1], strict=True))
            print("Headrace / llama.cpp:", ", ".join(pairs), file=sys.stderr)

    print("| Tokens a second | Headrace | llama.cpp | Ratio | Range of ratios |")
    print("|---|--:|--:|--:|--:|")
    in_context = f"one stream after {arguments.context}", f"{arguments.context}-token prefill"
    for index, name in enumerate(in_context if arguments.context else WORKLOADS):
        own, peer = ([figures[index] for figures in rounds] for rounds in (ours, theirs))
        ratios = [a / b for a, b in zip(own, peer, strict=True)]
        print(
            f"| {name} | {median(own):.1f} | {median(peer):.1f} | {median(ratios):.2f} "
            f"| {min(ratios):.2f} to {max(ratios):.2f} |"
        )


if __name__ == "__main__":
    main()
