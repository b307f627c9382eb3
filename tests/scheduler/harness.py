"""The real scheduler, cache and loop around a stub runner, audited at every step."""

from collections import defaultdict

from msgspec.structs import replace

from headrace.cache import PrefixCache
from headrace.engine.loop import Loop
from headrace.scheduler import Scheduler
from tests.stub_runner import StubRunner, solo


class Turnstile:
    """A gate that holds back the keys in `closed` and raises the errors in `refusals`."""

    def __init__(self):
        self.closed = set()
        self.refusals = {}
        self.asked = set()
        self.passed = set()
        self.released = []

    def acquire(self, request):
        assert request.key not in self.passed
        self.asked.add(request.key)
        if request.key in self.refusals:
            raise self.refusals[request.key]
        if request.key not in self.closed:
            self.passed.add(request.key)
        return request.key in self.passed

    def release(self, request):
        self.released.append(request.key)


def _salt_of(weights):
    return b"%d:" % weights if weights else b""


class Harness:
    def __init__(self, capacity, depth=1, seed=0, reuse=True, eviction="lru", **options):
        self.capacity = capacity
        self.cache = PrefixCache(capacity, reuse, eviction)
        self.scheduler = Scheduler(capacity, self.cache, **options)
        self.runner = StubRunner(capacity, seed)
        self.loop = Loop(self.scheduler, self.runner, depth, {})
        self.requests = {}
        self.starts = {}
        self.finishes = {}
        self.tokens = defaultdict(list)
        self.scores = defaultdict(list)
        self.prompt_scores = defaultdict(list)
        self.weights = {}  # by key, those of its first token, or else of its end
        self.before_update = {}  # by key, the tokens that it had when those weights were replaced
        self.rescored = set()  # keys of prompts that were partly scored by earlier weights

    def add(self, *requests):
        for request in requests:
            self.requests[request.key] = request
            self.scheduler.add(request)

    def step(self, count=1, collect=True):
        for _ in range(count):
            busy = self.loop.step()
            self.scheduler.audit()
        if collect:
            self.collect()
        return busy

    def run(self, *requests):
        self.add(*requests)
        for _ in range(20_000):
            if not self.step():
                break
        assert self.scheduler.idle

    def update(self, retract):
        """New weights, as a control brings them: with no step in flight."""
        while self.loop._flight:
            self.loop._commit_oldest()
        self.collect()
        for key in self.requests.keys() - self.finishes.keys():
            if self.tokens[key]:
                self.before_update.setdefault(key, len(self.tokens[key]))
            elif self.prompt_scores[key]:
                self.rescored.add(key)
        if retract:
            self.scheduler.retract()
        self.runner.weights += 1
        self.scheduler.resalt(_salt_of(self.runner.weights))

    def collect(self):
        outputs = self.scheduler.take_outputs()
        if outputs is None:
            return
        keys = outputs.keys.tolist()
        assert len(set(keys)) == len(keys) and outputs.counts.sum() == len(outputs.tokens)
        assert self.finishes.keys().isdisjoint([*keys, *outputs.scores, *outputs.prompt_scores])
        for start in outputs.starts:
            assert self.starts.setdefault(start.key, start) is start
        for key, count, end in zip(keys, outputs.counts, outputs.counts.cumsum(), strict=True):
            assert key in self.starts and count > 0
            self.weights.setdefault(key, self.runner.weights)
            self.tokens[key] += outputs.tokens[end - count : end].tolist()
        for key, scores in outputs.scores.items():
            self.scores[key] += scores.logprobs.tolist()
        for key, scores in outputs.prompt_scores.items():
            self.prompt_scores[key] += scores.logprobs.tolist()
        for finish in outputs.finishes:
            assert self.finishes.setdefault(finish.key, finish) is finish
            self.weights.setdefault(finish.key, self.runner.weights)

    def assert_as_if_alone(self, *keys):
        """Whole outputs equal a solo run's; those cut short or updated begin as it does."""
        for key in keys or self.requests:
            request, reason = self.requests[key], self.finishes[key].reason
            weights = self.weights[key]
            salted = replace(request, salt=_salt_of(weights) + request.salt)
            tokens, logprobs = solo(self.capacity, salted, weights)
            prompt, scoring = len(request.tokens), request.scoring
            expected = [
                tokens,
                logprobs[prompt:] if scoring else [],
                logprobs[scoring.prompt_from : prompt] if scoring and scoring.prompt_from else [],
            ]
            got = [self.tokens[key], self.scores[key], self.prompt_scores[key]]
            if key in self.rescored:
                del expected[2], got[2]
            if key in self.before_update:
                got[:2] = (part[: self.before_update[key]] for part in got[:2])
            if reason in ("stop", "length") and key not in self.before_update:
                stopped = bool(tokens) and tokens[-1] in request.sampling.stop_token_ids
                assert reason == ("stop" if stopped else "length")
            else:
                expected = [whole[: len(part)] for whole, part in zip(expected, got, strict=True)]
            assert got == expected, f"request {key}"
