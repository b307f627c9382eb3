"""How long a GPU waits for the host during a workload of `workloads.py`, run without HTTP.

Usage: python benchmarks/gpu_idle.py SHAPE [chat] [batch] [OPTION=VALUE ...]

Idle is all the time between one step's last copy and the next step's forward pass, so it includes
the step's uploads. Each workload's steps are also summed up by their number of tokens.
"""

import json
import sys
import tempfile
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from shapes import write_shape
from workloads import SAMPLED, Draw, batch_jobs, chat_jobs

from headrace.core.options import ServerArgs
from headrace.core.request import Request, Sampling
from headrace.engine.wiring import build
from headrace.runner.passes import Passes
from headrace.runner.runner import Runner

WORKLOADS = {"chat": (chat_jobs, 64), "batch": (batch_jobs, 256)}
FORWARD, LAUNCH = Passes.forward, Runner.launch


def now():
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def timed_steps(loop, jobs, at_once):
    steps = []

    def forward(self, plan, shape):
        steps.append([shape.padded_tokens, now()])
        FORWARD(self, plan, shape)

    def launch(self, plan):
        step = LAUNCH(self, plan)
        steps[-1].append(now())
        return step

    Passes.forward, Runner.launch, free = forward, launch, at_once
    while jobs or not loop.scheduler.idle:
        while jobs and free:
            (prompt, wanted), free = jobs.pop(0), free - 1
            sampling = Sampling(max_new_tokens=wanted, **SAMPLED)
            tokens = np.array(prompt, np.int32)
            loop.scheduler.add(Request(key=len(jobs), tokens=tokens, sampling=sampling))
        loop.step()
        if (outputs := loop.scheduler.take_outputs()) is not None:
            free += len(outputs.finishes)
    torch.cuda.synchronize()
    return steps


def report(name, steps):
    total_ms = steps[0][1].elapsed_time(steps[-1][2])
    idle_ms = sum(before[2].elapsed_time(after[1]) for before, after in pairwise(steps))
    print(f"{name}: {total_ms:.0f} ms, of which {100 * idle_ms / total_ms:.1f}% idle")
    by_size = defaultdict(list)
    for tokens, start, end in steps:
        by_size[1 << (tokens - 1).bit_length()].append(start.elapsed_time(end))
    for size, times in sorted(by_size.items()):
        print(f"  up to {size} tokens: {len(times)} steps of {np.mean(times):.2f} ms", flush=True)


def main(shape, *words):
    options = {k: json.loads(v) for k, v in (word.split("=") for word in words if "=" in word)}
    with tempfile.TemporaryDirectory() as folder:
        write_shape(shape, Path(folder))
        assembly = build(ServerArgs(folder, load_format="dummy", **options))
        for name in [word for word in words if "=" not in word] or WORKLOADS:
            jobs, at_once = WORKLOADS[name]
            report(name, timed_steps(assembly.loop, jobs(Draw(name, None, 1.0)), at_once))
            assembly.loop.scheduler.flush_cache()
        assembly.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
