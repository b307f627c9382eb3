"""CPU time and memory at ten times the usual prompt length, output length and client count.

Usage: python benchmarks/growth.py [--prompt 2000] [--output 400] [--clients 16] [--only NAME]

The server, scheduler and cache are real and there is no model, whose attention is quadratic by
nature. Each size gets a new server. CPU time is that of its processes, and memory is the rise of
their peak resident size. Linear growth gives a ratio of at most 10. It needs Linux.
"""

import argparse
import asyncio
import contextlib
import functools
import json
import os
import random
import re
import signal
import sys
import tempfile
from pathlib import Path

import psutil
import uvloop
from launched import free_port, until_answered
from modelless_engine import CONTEXT_TOKENS
from streaming import ask, write_tokenizer
from tokenizers import Tokenizer

SERVER = """
import sys
from headrace.core.options import ServerArgs
from headrace.server.launch import serve
folder, port = sys.argv[1:]
parsers = {"tool_call_parser": "qwen", "reasoning_parser": "qwen3"}
serve(ServerArgs(folder, port=port, log_level="error", **parsers), "modelless_engine")
"""
# A thought, then a call whose one argument never ends.
LEAD = '<think>So.</think><tool_call>\n{"name": "f", "arguments": {"a": "'
CYCLE = "é word"
TOOL = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}
TURN_TOKENS = 100


def workloads(prompt, output):
    """By name: a route and a body. One character is one token."""
    text = "".join(random.choices("abcdefgh ", k=prompt))
    turns = [text[at : at + TURN_TOKENS] for at in range(0, prompt, TURN_TOKENS)]
    roles = ("assistant", "user")
    messages = [{"role": roles[n % 2], "content": turn} for n, turn in enumerate(turns)]
    streamed = {"max_tokens": output, "stream": True}
    chat = streamed | {"messages": messages, "stream_options": {"include_usage": True}}
    native = {"text": text, "sampling_params": {"max_new_tokens": output}}
    return {
        "chat": ("/v1/chat/completions", chat),
        "chat, a long tool call": (
            "/v1/chat/completions",
            chat | {"tools": [{"type": "function", "function": TOOL}]},
        ),
        "chat, stops": ("/v1/chat/completions", chat | {"stop": "wordy", "stop_regex": r"d\d+"}),
        "chat, an open stop pattern": ("/v1/chat/completions", chat | {"stop_regex": "word.*END"}),
        "completions, top 5 logprobs": ("/v1/completions", chat | {"prompt": text, "logprobs": 5}),
        "responses": (
            "/v1/responses",
            {"input": messages, "max_output_tokens": output, "stream": True},
        ),
        "messages": ("/v1/messages", streamed | {"messages": messages}),
        "generate, whole": ("/generate", native),
        "generate, cumulative stream": ("/generate", native | {"stream": True}),
    }


@contextlib.contextmanager
def serving(folder):
    encode = Tokenizer.from_file(f"{folder}/tokenizer.json").encode
    script = {"LEAD": json.dumps(encode(LEAD).ids), "CYCLE": json.dumps(encode(CYCLE).ids)}
    environment = os.environ | script | {"PYTHONPATH": os.pathsep.join(sys.path)}
    port = free_port()
    with psutil.Popen([sys.executable, "-c", SERVER, folder, str(port)], env=environment) as server:
        server.port, server.url = port, f"http://127.0.0.1:{port}"
        try:
            until_answered(server, "/health")
            yield server
        finally:
            server.send_signal(signal.SIGTERM)


def cpu_s(processes):
    return sum(sum(each.cpu_times()[:2]) for each in processes)


def peak_mib(processes):
    reports = (Path(f"/proc/{each.pid}/status").read_text() for each in processes)
    return sum(int(re.search(r"VmHWM:\s*(\d+)", report)[1]) for report in reports) / 1024


async def play(server, name, prompt, output, clients):
    calls = [workloads(prompt, output)[name] for _ in range(clients)]
    for exchange in await asyncio.gather(*(ask(server.port, *call) for call in calls)):
        assert re.search(rb'"(completion|output)_tokens":%d\b' % output, exchange.tail), (
            exchange.tail
        )


def measure(folder, names, sizes):
    """The CPU seconds of each workload, and the MiB that they all need."""
    with serving(folder) as server:
        for name in names:
            uvloop.run(play(server, name, 200, 100, 2))
        processes = [server, *server.children()]
        for each in processes:
            Path(f"/proc/{each.pid}/clear_refs").write_text("5")  # the peak starts again from now
        idle_mib, figures = peak_mib(processes), {}
        for name in names:
            began_s = cpu_s(processes)
            uvloop.run(play(server, name, **sizes))
            figures[name] = cpu_s(processes) - began_s
        return figures | {"MiB for all": peak_mib(processes) - idle_mib}


def oversized():
    """Bodies for `/generate` that are each just beyond one limit."""
    deep = functools.reduce(lambda inner, _: [inner], range(200), [])
    return {
        "nesting": {"text": "a", "sampling_params": {"custom_params": {"a": deep}}},
        "prompts": {"text": ["a"] * 4097},
        "n": {"text": "a", "sampling_params": {"n": 129}},
        "prompts times n": {"text": ["a"] * 129, "sampling_params": {"n": 128}},
        "a schema": {"text": "a", "sampling_params": {"json_schema": {"title": "a" * 2**20}}},
        "ids in a prompt": {"input_ids": [7] * (CONTEXT_TOKENS + 1)},
        "text in a prompt": {"text": "a " * CONTEXT_TOKENS},
        "characters in a prompt": {"text": "a" * (64 * CONTEXT_TOKENS + 1)},
    }


def show_refusals(folder, repeats=5):
    with serving(folder) as server:
        processes = [server, *server.children()]
        for name, body in oversized().items():
            began_s = cpu_s(processes)
            for _ in range(repeats):
                assert b'"code":400' in uvloop.run(ask(server.port, "/generate", body)).tail
            print(f"Refusing {name:24}{1e3 * (cpu_s(processes) - began_s) / repeats:6.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompt", type=int, default=2000)
    parser.add_argument("--output", type=int, default=400)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--only", default="", help="the workloads whose name holds this")
    usual = vars(parser.parse_args())
    only = usual.pop("only")
    names = [name for name in workloads(1, 1) if only.lower() in name.lower()]
    if not names:
        parser.error(f"--only matches none of {list(workloads(1, 1))}")
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(folder)
        base = measure(folder, names, usual)
        grown = [measure(folder, names, usual | {key: 10 * size}) for key, size in usual.items()]
        print(f"{'CPU seconds':30}{'usual':>7}", *(f"{f'10x {key}':>16}" for key in usual))
        for name, figure in base.items():
            cells = (
                f"{each[name]:8.2f} ({each[name] / max(figure, 0.01):4.1f}x)" for each in grown
            )
            print(f"{name:30}{figure:7.2f}", *cells, flush=True)
        if not only:
            show_refusals(folder)


if __name__ == "__main__":
    main()
