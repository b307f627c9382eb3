"""The gap between tokens while long prompts arrive: multiplexed, and in mixed steps.

Usage: python benchmarks/multiplexing.py SHAPE [OPTION=VALUE ...]

Some rows decode, and a prompt arrives at fixed intervals. One engine serves both ways, without
HTTP: for mixed steps its lane lets every prompt by. Prints one JSON line for each way.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from gpu_step import drain, ids, step, submit
from shapes import write_shape

from headrace.core.options import ServerArgs
from headrace.engine.wiring import build

ROWS, ROW_TOKENS, NEW_TOKENS = 32, 512, 3000
PROMPTS, PROMPT_TOKENS, INTERVAL_S = 5, 8192, 0.6
OPTIONS = {"max_running_requests": 64, "max_total_tokens": 160_000, "context_length": 16384}


def measure(loop, prompts):
    rows = submit(loop, [ids(ROW_TOKENS) for _ in range(ROWS)], NEW_TOKENS)
    while (outputs := step(loop)) is None or len(outputs.keys) < ROWS:
        pass
    began, arrivals, waits, tokens = time.perf_counter(), {}, [], []
    while len(waits) < prompts or time.perf_counter() < began + prompts * INTERVAL_S:
        if len(arrivals) < prompts and time.perf_counter() > began + len(arrivals) * INTERVAL_S:
            [key] = submit(loop, [ids(PROMPT_TOKENS)], 1)
            arrivals[key] = time.perf_counter()
        if (outputs := step(loop)) is None:
            continue
        now, keys = time.perf_counter(), outputs.keys.tolist()
        waits += [now - arrivals[key] for key in keys if key in arrivals]
        tokens += [now] * (rows[0] in keys)
    loop.scheduler.end_all()
    drain(loop)
    loop.scheduler.flush_cache()
    gaps_ms = 1e3 * np.diff(tokens)
    return {
        "gap_ms": {f"p{p}": round(float(np.percentile(gaps_ms, p)), 2) for p in (50, 90, 99, 100)},
        "first_token_ms": round(1e3 * float(np.mean(waits)), 1),
        "decoded_tokens_per_s": round(ROWS * len(gaps_ms) / (tokens[-1] - tokens[0])),
    }


def main(shape, *words):
    options = OPTIONS | {k: json.loads(v) for k, v in (word.split("=") for word in words)}
    with tempfile.TemporaryDirectory() as folder:
        write_shape(shape, Path(folder))
        assembly = build(ServerArgs(folder, load_format="dummy", enable_pdmux=True, **options))
        loop = assembly.loop
        measure(loop, 1)  # which compiles what is left
        print(json.dumps({"way": "multiplexed"} | measure(loop, PROMPTS)), flush=True)
        with patch.object(assembly.lane, "acquire", lambda _: True):
            print(json.dumps({"way": "mixed steps"} | measure(loop, PROMPTS)), flush=True)
        assembly.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
