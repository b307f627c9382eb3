"""What the API process costs, measured against an engine that only keeps a pace.

Usage: python benchmarks/streaming.py [--clients 256] [--tokens 512] [--step-ms 4]
                                      [--api-processes 1]
Prints one JSON line for each measurement. The engine offers clients / step tokens a second.
`cpu_us_per_token` is the API processes' own time, which other programs disturb least.
`/health` is asked by a process of its own, on a new connection each time, from before the clients
connect until the last has left.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import signal
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import uvloop
from launched import free_port
from paced_engine import VOCAB_SIZE
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SERVER = """
import sys
from headrace.core.options import ServerArgs
from headrace.server.launch import serve
folder, port, processes = sys.argv[1:]
serve(ServerArgs(folder, port=port, api_processes=processes, log_level="error"), "paced_engine")
"""
PROBE_PAUSE_S = 0.005  # short enough that some probe lands inside the burst of connections


def write_tokenizer(folder):
    words = sorted(pre_tokenizers.ByteLevel.alphabet())
    words += [f"Ġt{n}" for n in range(len(words), VOCAB_SIZE)]
    tokenizer = Tokenizer(models.BPE(dict(zip(words, range(VOCAB_SIZE), strict=True)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(f"{folder}/tokenizer.json")
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}",
    }
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))


class Exchange(asyncio.Protocol):
    """One request on its own connection. It parses almost nothing, to leave the cores free."""

    def __init__(self, message):
        self.message, self.tail, self.events, self.first_s = message, b"", 0, None
        self.closed = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.sent_s = time.perf_counter()
        transport.write(self.message)

    def data_received(self, data):
        if self.first_s is None and b"{" in data:
            self.first_s = time.perf_counter() - self.sent_s
        self.events += data.count(b"data: {")
        self.tail = (self.tail + data[-1024:])[-1024:]

    def connection_lost(self, error):
        self.closed.set_result(None)


async def ask(port, route, body=None):
    content = json.dumps(body).encode() if body else b""
    head = f"{'POST' if body else 'GET'} {route} HTTP/1.1\r\nHost: bench\r\nConnection: close\r\n"
    exchange = Exchange(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
    await asyncio.get_running_loop().create_connection(lambda: exchange, "127.0.0.1", port)
    await asyncio.shield(exchange.closed)
    return exchange


def body_for(route, prompt_tokens, tokens, stream):
    ids = random.choices(range(300, VOCAB_SIZE), k=prompt_tokens)
    if route == "/generate":
        return {"input_ids": ids, "sampling_params": {"max_new_tokens": tokens}, "stream": stream}
    body = {"max_tokens": tokens, "stream": stream, "stream_options": {"include_usage": True}}
    return body | {"prompt": ids, "messages": [{"role": "user", "content": "Hello"}]}


def api_processes(server):
    return [server, *(each for each in server.children() if "paced_engine" not in each.cmdline())]


def cpu_s(server):
    return sum(sum(each.cpu_times()[:2]) for each in api_processes(server))


def probe(port):
    began_s = time.perf_counter()
    with socket.socket() as connection:
        connection.connect(("127.0.0.1", port))
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: bench\r\nConnection: close\r\n\r\n")
        assert b" 200 " in connection.recv(4096)
        return time.perf_counter() - began_s


def keep_probing(port, pipe):
    """In the clients' process, a probe would wait for them as well as for the server."""
    probe(port)
    pipe.send("probing")
    times = []
    while not pipe.poll(PROBE_PAUSE_S):
        times.append(probe(port))
    pipe.send(times)


async def throughput(port, server, route, stream, options):
    bodies = [body_for(route, 128, options.tokens, stream) for _ in range(options.clients)]
    total, (pipe, theirs) = options.clients * options.tokens, multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(
        target=keep_probing, args=(port, theirs), daemon=True
    ).start()
    theirs.close()
    pipe.recv()
    began_cpu_s, began_s = cpu_s(server), time.perf_counter()
    exchanges = await asyncio.gather(*(ask(port, route, body) for body in bodies))
    took_s, took_cpu_s = time.perf_counter() - began_s, cpu_s(server) - began_cpu_s
    pipe.send("enough")
    probes = pipe.recv()
    for exchange in exchanges:
        assert b'"completion_tokens":%d,' % options.tokens in exchange.tail, exchange.tail
    return {
        "route": route,
        "stream": stream,
        "tokens_per_s": total / took_s,
        "cpu_us_per_token": 1e6 * took_cpu_s / total,
        "tokens_per_event": total / max(sum(e.events for e in exchanges), options.clients),
        "health_median_ms": 1e3 * statistics.median(probes),
        "health_worst_ms": 1e3 * max(probes),
    }


async def first_token(port, server, prompt_tokens):
    body = body_for("/generate", prompt_tokens, 1, True)
    began_cpu_s = cpu_s(server)
    times = [(await ask(port, "/generate", body)).first_s for _ in range(400)]
    return {
        "prompt_tokens": prompt_tokens,
        "first_token_ms": 1e3 * statistics.median(times),
        "cpu_ms_per_request": 1e3 * (cpu_s(server) - began_cpu_s) / len(times),
    }


async def measure(port, server, options):
    while True:
        try:
            if b" 200 " in (await ask(port, "/health")).tail:
                break
        except OSError:
            assert server.poll() is None, "the server did not start"
        await asyncio.sleep(0.2)
    for route in ("/generate", "/v1/completions", "/v1/chat/completions"):
        show(await throughput(port, server, route, True, options))
    show(await throughput(port, server, "/generate", False, options))
    for prompt_tokens in (128, 8192):
        show(await first_token(port, server, prompt_tokens))
    show({"api_process_mb": max(each.memory_info().rss for each in api_processes(server)) / 1e6})


def show(figures):
    print(json.dumps({k: round(v, 2) if type(v) is float else v for k, v in figures.items()}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--step-ms", type=float, default=4.0)
    parser.add_argument("--api-processes", type=int, default=1)
    options = parser.parse_args()
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(folder)
        paths = os.pathsep.join(sys.path)
        environment = os.environ | {"STEP_MS": str(options.step_ms), "PYTHONPATH": paths}
        command = [sys.executable, "-c", SERVER, folder, str(port), str(options.api_processes)]
        with psutil.Popen(command, env=environment) as s:
            try:
                uvloop.run(measure(port, s, options))
            finally:
                s.send_signal(signal.SIGINT)


if __name__ == "__main__":
    main()
