"""One very long prompt on random weights that YaRN stretches: its time, and the memory it takes.

Usage: python benchmarks/long_context.py SHAPE [--tokens 128000] [OPTION=VALUE ...]

The engine sizes its pool as a server does, so the run shows that the budget holds. It fails if
the answer is cut short or not finite.
"""

import argparse
import json
import resource
import tempfile
import time
from math import ceil
from pathlib import Path

import numpy as np
import torch
from shapes import SHAPES, write_shape

from headrace.core.options import ServerArgs
from headrace.core.request import Request, Sampling
from headrace.engine.wiring import build

TRAINED_TOKENS = 32768
NEW_TOKENS = 64
GIB = 2**30


def answer(loop, key, prompt):
    """The seconds to the first token and for each later one, and the tokens from the cache."""
    sampling = Sampling(max_new_tokens=NEW_TOKENS, temperature=0.0)
    began, times, cached, finishes = time.perf_counter(), [], 0, []
    loop.scheduler.add(Request(key=key, tokens=prompt, sampling=sampling))
    while not finishes:
        loop.step()
        if outputs := loop.scheduler.take_outputs():
            times += [time.perf_counter()] * len(outputs.tokens)
            cached += sum(start.cached_tokens for start in outputs.starts)
            finishes = outputs.finishes
    assert finishes[0].reason == "length" and len(times) == NEW_TOKENS, finishes[0]
    return times[0] - began, (times[-1] - times[0]) / (NEW_TOKENS - 1), cached


def measure(args, tokens):
    engine = build(args)
    ready, on_gpu = engine.ready, engine.ready.device == "cuda"
    print(f"context {ready.context_tokens:,} tokens, pool {ready.load.pool_tokens:,}")
    if on_gpu:
        at_rest = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
    prompt = np.random.default_rng(0).integers(2, ready.vocab_size, tokens, dtype=np.int32)
    for key in (1, 2):
        first_s, each_s, cached = answer(engine.loop, key, prompt)
        print(
            f"{tokens:,} tokens, {cached:,} of them cached: first token after {first_s:.2f} s, "
            f"then {1e3 * each_s:.1f} ms each"
        )
    if on_gpu:
        peak, (free, total) = torch.cuda.max_memory_allocated(), torch.cuda.mem_get_info()
        print(
            f"peak device memory: {peak / GIB:.1f} GiB in tensors, {(peak - at_rest) / GIB:.2f} "
            f"more than at rest; {(total - free) / GIB:.1f} of the card's {total / GIB:.1f} in use"
        )
    else:
        print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")
    engine.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--tokens", type=int, default=128_000)
    parser.add_argument("options", nargs="*", metavar="OPTION=VALUE", help="values are JSON")
    given = parser.parse_intermixed_args()
    options = {k: json.loads(v) for k, v in (each.split("=", 1) for each in given.options)}
    yarn = {
        "rope_type": "yarn",
        "factor": ceil((given.tokens + NEW_TOKENS) / TRAINED_TOKENS),
        "original_max_position_embeddings": TRAINED_TOKENS,
    }
    override = {"max_position_embeddings": TRAINED_TOKENS, "rope_scaling": yarn}
    print(f"--json-model-override-args '{json.dumps(override)}'")
    with tempfile.TemporaryDirectory() as folder:
        write_shape(given.shape, Path(folder))
        options |= {"load_format": "dummy", "json_model_override_args": override}
        measure(ServerArgs(folder, **options), given.tokens)
