"""Time to the first token when a prefix is computed, on the device, in host memory or in a folder.

Usage: python benchmarks/host_tier.py [SHAPE] [--prefix-tokens 8192] [--folder DIR]
                                      [-- server flags]
Starts a server with random weights and a pool that two other prompts fill. Each round uses a new
prefix, and each request adds 16 tokens of its own to it. The first round only warms up. Prints one
JSON line: median milliseconds over HTTP, and how many times sooner than computing each place is.
"""

import argparse
import contextlib
import json
import random
import statistics
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from pathlib import Path

from launched import launched, until_answered
from shapes import SHAPES, write_shape

TAIL_TOKENS, SPARE_TOKENS = 16, 256
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def tokens(count):
    return random.choices(range(10, 250), k=count)


def first_token(server, prompt):
    """The milliseconds, and where the cached tokens came from."""
    params = {"max_new_tokens": 1, "temperature": 0}
    body = json.dumps({"input_ids": prompt, "sampling_params": params}).encode()
    began_s = time.perf_counter()
    with opener.open(server.url + "/generate", body) as response:
        reply = json.load(response)
    return 1000 * (time.perf_counter() - began_s), reply["meta_info"]["cached_tokens_details"]


def one_round(server, length, stored):
    prefix, took_ms = tokens(length), {}

    def measure(place, device, host):
        time.sleep(0.3)  # for saves, which would otherwise be timed too
        took_ms[place], cached = first_token(server, prefix + tokens(TAIL_TOKENS))
        assert cached == {"device": device, "host": host}, f"{place}: {cached}"

    measure("computed", 0, 0)
    measure("device", length, 0)
    for _ in range(2):  # together more than the pool holds
        first_token(server, tokens(length // 2 + SPARE_TOKENS))
    measure("host", 0, length)
    if stored:
        time.sleep(5)  # for the writes
        opener.open(server.url + "/flush_cache?timeout=10").close()
        measure("folder", 0, length)
    return took_ms


def split_flags():
    """This script's arguments, and the server's."""
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    return words[:end], words[end + 1 :]


def main():
    words, flags = split_flags()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="llama-8b", choices=SHAPES)
    parser.add_argument("--prefix-tokens", type=int, default=8192, help="a multiple of 16")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="also time the file store, in a new folder under this one")
    options = parser.parse_args(words)

    with contextlib.ExitStack() as stack:
        model = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_shape(options.shape, model)
        own = ["--load-format", "dummy", "--enable-hierarchical-cache", "--hicache-ratio", 3]
        own += ["--max-total-tokens", options.prefix_tokens + SPARE_TOKENS]
        own += ["--max-running-requests", 8]
        if options.folder:
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=options.folder))
            own += ["--hicache-storage-backend", "file", "--hicache-storage-dir", folder]
            own += ["--hicache-storage-prefetch-policy", "wait_complete"]
        server = stack.enter_context(launched("serve", model, *own, *flags))
        until_answered(server, "/health")
        times = defaultdict(list)
        for _ in range(1 + options.rounds):
            for place, ms in one_round(server, options.prefix_tokens, options.folder).items():
                times[place].append(ms)

    median_ms = {place: round(statistics.median(ms[1:]), 1) for place, ms in times.items()}
    sooner = {place: round(median_ms["computed"] / ms, 1) for place, ms in median_ms.items()}
    print(json.dumps(vars(options) | {"ms": median_ms, "sooner": sooner}))


if __name__ == "__main__":
    main()
