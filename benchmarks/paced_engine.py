"""An engine process without a model, for streaming.py: a token for each request in each step.

A step takes `STEP_MS` milliseconds, and the first follows an arrival at once.
"""

import os
import sys
import time
from types import SimpleNamespace

import numpy as np

from headrace.core import messages
from headrace.engine.process import run

VOCAB_SIZE = 128_256


def serve(channel):
    step_s, rng = float(os.environ["STEP_MS"]) / 1e3, np.random.default_rng(0)
    left, starts, due_s = {}, [], 0.0
    while True:
        for command in channel.receive(0 if left else None):
            if isinstance(command, messages.Shutdown):
                return
            if isinstance(command, messages.Call):
                channel.send(messages.Reply(command.key, True))
            elif isinstance(command, messages.Submit):
                due_s = due_s if left else time.perf_counter()
                left |= {r.key: r.sampling.max_new_tokens for r in command.requests}
                starts += [messages.Start(r.key, 0, 0.0) for r in command.requests]
        if not left:
            continue
        if (wait_s := due_s - time.perf_counter()) > 0:
            time.sleep(wait_s)
        due_s += step_s
        outputs = messages.Outputs(
            starts=starts,
            prompt_scores={},
            keys=np.fromiter(left, np.int64),
            counts=np.ones(len(left), np.int32),
            tokens=rng.integers(300, VOCAB_SIZE, len(left), np.int32),
            scores={},
            finishes=[messages.Finish(key=k, reason="length") for k in left if left[k] == 1],
            load=messages.Load(running=len(left)),
        )
        channel.send(outputs)
        left, starts = {key: count - 1 for key, count in left.items() if count > 1}, []


def build(args):
    ready = messages.Ready(
        vocab_size=VOCAB_SIZE,
        context_tokens=32_768,
        pool_tokens=32_768,
        rows=1024,
        step_tokens=8192,
        dtype="none",
        device="none",
        kernels="none",
    )
    return SimpleNamespace(serve=serve, ready=ready, close=lambda: None)


if __name__ == "__main__":
    sys.exit(run(build))
