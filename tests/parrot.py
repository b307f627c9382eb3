"""An engine process whose model repeats its prompt, so that a test writes the output it needs.

The loop, scheduler and cache are the real ones, and it starts without torch. After the prompt
comes the end token, again and again. A token's log-probability is `logprob(token)`.

    PARROT_LOG      a file that gets each request as a line of JSON
    PARROT_LOAD_S   how long loading takes
    PARROT_VOCAB    the size of the vocabulary, for a tokenizer other than the tiny model's
"""

import json
import os
import sys
import time
from types import SimpleNamespace

import msgspec
import numpy as np

from headrace.cache import PrefixCache
from headrace.core.capacity import Capacity, KVGroup
from headrace.core.errors import LaunchError, RequestError
from headrace.core.messages import Ready
from headrace.core.plan import Result, Scores
from headrace.engine.loop import Loop
from headrace.engine.process import run
from headrace.scheduler import Scheduler

VOCAB_SIZE, END_ID = int(os.environ.get("PARROT_VOCAB", 384)), 2  # those of the tiny model
CONTEXT_TOKENS = 32_768
STEP_S = 0.001
CRASH_ID = 383  # as a prompt's only token, this raises in the step


def logprob(token):
    return -token / 64


def scores(tokens, scoring):
    """The top is the token itself, then tokens that cannot occur."""
    own = np.array([logprob(token) for token in tokens], np.float32)
    top_ids = (np.array(tokens, np.int32)[:, None] + np.arange(scoring.top)) % VOCAB_SIZE
    top = np.where(np.arange(scoring.top) == 0, own[:, None], -np.inf)
    asked = np.tile([logprob(token) for token in scoring.token_ids], (len(tokens), 1))
    return Scores(own, top_ids.astype(np.int32), top.astype(np.float32), asked.astype(np.float32))


class Parrot:
    def __init__(self):
        self.rows = {}

    def launch(self, plan):
        time.sleep(STEP_S)
        for arrival in plan.arrivals:
            said = len(arrival.tokens) - len(arrival.request.tokens)
            self.rows[arrival.row] = SimpleNamespace(arrival=arrival, said=said)
        tokens, scored, prompt_scored = np.zeros((len(plan.rows), 1), np.int32), {}, {}
        for n, row in enumerate(self.rows[row] for row in plan.rows.tolist()):
            prompt, scoring = row.arrival.request.tokens, row.arrival.request.scoring
            if len(prompt) == 1 and prompt[0] == CRASH_ID:
                raise RuntimeError("the device is on fire")
            if n >= plan.decoding and row.arrival.score_from is not None:
                start = max(row.arrival.score_from, plan.starts[n] + 1)
                if len(chunk := prompt[start : plan.starts[n] + plan.counts[n] + 1]):
                    prompt_scored[n] = scores(chunk, scoring)
            if plan.samples[n]:
                tokens[n] = prompt[row.said] if row.said < len(prompt) else END_ID
                row.said += 1
                if scoring is not None:
                    scored[n] = scores(tokens[n], scoring)
        counts = plan.samples.astype(np.int32)
        result = Result(counts=counts, tokens=tokens, scores=scored, prompt_scores=prompt_scored)
        return SimpleNamespace(wait=lambda: result)


class Doorman:
    """Notes each request down, and refuses the grammar `(` as a compiler would."""

    def acquire(self, request):
        if path := os.environ.get("PARROT_LOG"):
            with open(path, "a") as log:
                fields = msgspec.to_builtins(request, enc_hook=np.ndarray.tolist)
                print(json.dumps(fields), file=log)
        grammar = request.grammar
        if grammar is not None and (grammar.source == "(" or '"("' in grammar.source):
            raise RequestError("the grammar has an unclosed group", field=grammar.kind)
        return True

    def release(self, request):
        pass


def build(args):
    time.sleep(float(os.environ.get("PARROT_LOAD_S", 0)))
    if args.device == "abacus":
        raise LaunchError("there is no abacus")
    context = args.context_length or CONTEXT_TOKENS
    pool = args.max_total_tokens or 16 * context
    capacity = Capacity(
        groups=(KVGroup(1, 1, 1, 8),),
        pages=(pool // args.page_size,),
        page_size=args.page_size,
        rows=args.max_running_requests or 64,
        context_tokens=context,
        vocab_size=VOCAB_SIZE,
        step_tokens=256,
        mixed_step_tokens=256,
    )
    cache = PrefixCache(capacity)
    scheduler = Scheduler(capacity, cache, max_queued=args.max_queued_requests, gates=[Doorman()])
    controls = {
        "flush_cache": scheduler.flush_cache,
        "load": lambda: msgspec.to_builtins(scheduler.load()),
    }
    ready = Ready(
        vocab_size=VOCAB_SIZE,
        context_tokens=context,
        pool_tokens=cache.pool_tokens,
        rows=capacity.rows,
        step_tokens=capacity.step_tokens,
        dtype="float32",
        device="cpu",
        kernels="parrot",
        load=scheduler.load(),
    )

    def serve(channel):
        Loop(scheduler, Parrot(), 1, controls).run(channel)
        scheduler.audit()

    return SimpleNamespace(serve=serve, ready=ready, close=lambda: None)


if __name__ == "__main__":
    sys.exit(run(build))
