"""Time to the first token through a prefill and a decode server, and from the decode server alone.

Usage: python benchmarks/disaggregation.py [SHAPE] [--prompt-tokens 1024 8192] [-- server flags]
Give the servers --disaggregation-transfer-backend to time another transport than TCP.
Both servers have random weights and share the first device, with one request at a time. Prints a
JSON line for each length, with median milliseconds. The difference is what the transfer adds.
"""

import argparse
import contextlib
import json
import statistics
import tempfile
from pathlib import Path

from host_tier import first_token, split_flags, tokens
from launched import free_port, launched, until_answered
from shapes import SHAPES, write_shape


def all_healthy(body):
    return all(worker["is_healthy"] for worker in json.loads(body)["workers"])


def median_ms(server, length, fetched, rounds):
    times = []
    for _ in range(1 + rounds):  # the first warms up
        ms, cached = first_token(server, tokens(length))
        assert cached["host"] == fetched, cached
        times.append(ms)
    return round(statistics.median(times[1:]), 1)


def main():
    words, flags = split_flags()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="llama-8b", choices=SHAPES)
    parser.add_argument("--prompt-tokens", type=int, nargs="+", default=[1024, 8192])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args(words)

    port = free_port()
    with contextlib.ExitStack() as stack:
        model = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_shape(options.shape, model)
        own = ["--load-format", "dummy", "--max-total-tokens", 2 * max(options.prompt_tokens)]
        own += ["--max-running-requests", 8, "--disaggregation-bootstrap-port", port, *flags]
        servers = []
        for mode in ("prefill", "decode"):  # in turn, since each measures the free memory
            line = "serve", model, "--disaggregation-mode", mode, *own
            servers.append(stack.enter_context(launched(*line)))
            until_answered(servers[-1], "/health")
        prefill, decode = servers
        line = "--pd-disaggregation", "--prefill", prefill.url, port, "--decode", decode.url
        router = stack.enter_context(launched("router", *line))
        until_answered(router, "/workers", all_healthy)
        for length in options.prompt_tokens:
            alone_ms = median_ms(decode, length, 0, options.rounds)
            paired_ms = median_ms(router, length, (length - 1) // 16 * 16, options.rounds)
            print(json.dumps({"tokens": length, "alone_ms": alone_ms, "paired_ms": paired_ms}))


if __name__ == "__main__":
    main()
