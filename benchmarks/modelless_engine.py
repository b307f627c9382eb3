"""An engine process for growth.py: the real loop, scheduler and cache, and no model.

Every request's output is the tokens in `LEAD`, then those in `CYCLE` again and again.
"""

import json
import os
import sys
import time
from types import SimpleNamespace

import numpy as np
from paced_engine import VOCAB_SIZE

from headrace.cache import PrefixCache
from headrace.core.capacity import Capacity, KVGroup
from headrace.core.messages import Ready
from headrace.core.plan import Result, Scores
from headrace.engine.loop import Loop
from headrace.engine.process import run
from headrace.scheduler import Scheduler

ROWS, CONTEXT_TOKENS, POOL_TOKENS = 512, 2**17, 2**21
STEP_S = 0.002  # without a pause, streams would send many tokens in each event


class Runner:
    def __init__(self):
        script = json.loads(os.environ["LEAD"]) + json.loads(os.environ["CYCLE"]) * CONTEXT_TOKENS
        self.script = np.array(script[:CONTEXT_TOKENS], np.int32)
        self.said, self.top = np.zeros(ROWS, int), np.zeros(ROWS, int)

    def launch(self, plan):
        time.sleep(STEP_S)
        for arrival in plan.arrivals:
            request = arrival.request
            self.said[arrival.row] = len(arrival.tokens) - len(request.tokens)
            self.top[arrival.row] = request.scoring.top if request.scoring else 0
        tokens, tops = self.script[self.said[plan.rows], None], self.top[plan.rows] * plan.samples
        self.said[plan.rows] += plan.samples
        scores = {int(n): _scores(tokens[n], tops[n]) for n in np.flatnonzero(tops)}
        result = Result(counts=plan.samples.astype(np.int32), tokens=tokens, scores=scores)
        return SimpleNamespace(wait=lambda: result)


def _scores(token, top):
    logprobs = np.full((1, top), -1.5, np.float32)
    return Scores(logprobs[:, 0], np.tile(token, (1, top)), logprobs, logprobs[:, :0])


def build(args):
    sizes = {"context_tokens": CONTEXT_TOKENS, "vocab_size": VOCAB_SIZE, "rows": ROWS}
    capacity = Capacity(
        groups=(KVGroup(1, 1, 1, 8),),
        pages=(POOL_TOKENS // args.page_size,),
        page_size=args.page_size,
        step_tokens=8192,
        mixed_step_tokens=2048,
        **sizes,
    )
    cache = PrefixCache(capacity)
    scheduler = Scheduler(capacity, cache)
    names = dict.fromkeys(("dtype", "device", "kernels"), "none")
    ready = Ready(pool_tokens=cache.pool_tokens, step_tokens=8192, **sizes, **names)
    loop = Loop(scheduler, Runner(), 1, {"flush_cache": scheduler.flush_cache})
    return SimpleNamespace(serve=loop.run, ready=ready, close=lambda: None)


if __name__ == "__main__":
    sys.exit(run(build))
