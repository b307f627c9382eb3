"""A whole engine in this process, driven step by step with token ids."""

import time
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from headrace.core.messages import Finish
from headrace.core.options import ServerArgs
from headrace.core.plan import Scores
from headrace.core.request import Request, Sampling
from headrace.engine.wiring import build

_KEYS = count(1)


def request(prompt, max_new_tokens=8, *, scoring=None, grammar=None, priority=0, **sampling):
    """Greedy unless a temperature is given."""
    return Request(
        key=next(_KEYS),
        tokens=np.asarray(prompt, np.int32),
        sampling=Sampling(max_new_tokens=max_new_tokens, **{"temperature": 0.0} | sampling),
        scoring=scoring,
        grammar=grammar,
        priority=priority,
    )


def random_prompts(lengths, vocab_size=384, *, seed=0, shared=0):
    """Prompts that all begin with the same `shared` tokens, before `lengths` of their own."""
    random = np.random.default_rng(seed)
    prefix = random.integers(3, vocab_size, shared).tolist()
    return [prefix + random.integers(3, vocab_size, length).tolist() for length in lengths]


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    score_parts: list = field(default_factory=list)
    prompt_score_parts: list = field(default_factory=list)
    cached_tokens: int = 0
    finish: Finish | None = None

    @property
    def scores(self):
        return Scores.join(self.score_parts)

    @property
    def prompt_scores(self):
        return Scores.join(self.prompt_score_parts)


class Harness:
    """`options` are `ServerArgs`; `ops` and `depth` replace what the device would suggest."""

    def __init__(self, model, *, ops=None, depth=None, **options):
        args = ServerArgs(model, **{"max_total_tokens": 8192, "skip_server_warmup": True} | options)
        self.assembly = build(args, ops=ops, depth=depth)
        self.loop = self.assembly.loop
        self.scheduler = self.loop.scheduler
        self.most_in_flight = 0
        commit = self.scheduler.commit

        def counting(plan, result):
            self.most_in_flight = max(self.most_in_flight, len(self.loop._flight) + 1)
            commit(plan, result)

        self.scheduler.commit = counting

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.assembly.close()

    def generate(self, prompts, max_new_tokens=8, **settings):
        return self.run([request(prompt, max_new_tokens, **settings) for prompt in prompts])

    def run(self, requests, *, steps_between=0):
        """Answer the requests, which arrive `steps_between` steps apart, then audit the pages."""
        answers = {each.key: Answer() for each in requests}
        for each in requests:
            self.scheduler.add(each)
            for _ in range(steps_between):
                self.step(answers)
        self.step(answers)
        while not self.scheduler.idle:
            self.step(answers)
        self.scheduler.audit()
        return list(answers.values())

    def step(self, answers):
        if not self.loop.step() and not self.scheduler.idle:
            time.sleep(0.001)  # for a gate, whose workers need the interpreter
        if (outputs := self.scheduler.take_outputs()) is None:
            return
        for start in outputs.starts:
            answers[start.key].cached_tokens = start.cached_tokens
        for key, scores in outputs.prompt_scores.items():
            answers[key].prompt_score_parts.append(scores)
        pieces = np.split(outputs.tokens, outputs.counts.cumsum())
        for key, tokens in zip(outputs.keys.tolist(), pieces, strict=False):
            answers[key].tokens += tokens.tolist()
        for key, scores in outputs.scores.items():
            answers[key].score_parts.append(scores)
        for finish in outputs.finishes:
            answers[finish.key].finish = finish
