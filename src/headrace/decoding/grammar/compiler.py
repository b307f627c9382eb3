"""Compiles grammars on worker threads, and keeps the latest ones.

All copies of a matcher share one lexer, behind a lock. So a grammar with many users at once is
compiled several times, or their masks could not be computed in parallel.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from queue import LifoQueue

from llguidance import LLMatcher, LLParserLimits

from headrace.core.errors import RequestError
from headrace.core.request import Grammar
from headrace.core.trial import Trial
from headrace.decoding.grammar.dialects import Dialects
from headrace.decoding.grammar.numbers import DigitLimit
from headrace.decoding.grammar.vocabulary import Vocabulary

_WORKERS = 2  # so that one slow grammar does not hold up the rest
_KEPT_GRAMMARS = 256
_USERS_OF_A_LEXER = 2  # before another is made
# The default limits bound the work for each mask. Verbose errors would quote the output.
_LIMITS = LLParserLimits(verbose_errors=False)


def error_of(matcher: LLMatcher) -> str:
    message = matcher.get_error().removesuffix("<non-verbose/>").strip()
    if message.startswith("NoExtension"):
        return "no text can satisfy it"
    return message.partition(" Enable '")[0][:500]  # that names options which clients cannot set


@dataclass(frozen=True)
class Compiled:
    vocabulary: Vocabulary
    matcher: LLMatcher  # at its start, and only ever copied
    digit_limit: DigitLimit | None


class Job:
    """One grammar on its way through a worker."""

    def __init__(self, kind: str, timeout_s: float) -> None:
        self.future: Future[Compiled] = Future()
        self.started_s: float | None = None
        self.users = 0  # each takes itself off when it is done
        self._kind = kind
        self._timeout_s = timeout_s

    @property
    def failed(self) -> bool:
        return self.future.done() and self.future.exception() is not None

    def result(self) -> Compiled | None:
        """None until it is ready."""
        if self.future.done():
            if (error := self.future.exception()) is None:
                return self.future.result()
            problem = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
        elif self.started_s is None or time.monotonic() - self.started_s < self._timeout_s:
            return None
        else:
            problem = f"it did not compile within {self._timeout_s:g} s"
        raise RequestError(f"{self._kind} cannot be used: {problem}", field=self._kind)


class Compiler:
    def __init__(
        self, load: Callable[[], Vocabulary], compact: bool, timeout_s: float, most_lexers: int = 1
    ) -> None:
        self._load = load
        self._most_lexers = most_lexers
        self._compact = compact
        self._timeout_s = timeout_s
        self._loading = threading.Lock()
        self._loaded: tuple[Vocabulary, Dialects] | None = None
        self._digit_limit = lru_cache(2)(DigitLimit)
        self._workers = ThreadPoolExecutor(_WORKERS, thread_name_prefix="grammar")
        # A grammar is compiled twice, so its trial gets half of the time.
        self._trials = [Trial(timeout_s / 2) for _ in range(_WORKERS)]
        self._idle_trials: LifoQueue[Trial] = LifoQueue()
        for trial in self._trials:
            self._idle_trials.put(trial)
        self._jobs: OrderedDict[Grammar, list[Job]] = OrderedDict()

    def submit(self, grammar: Grammar) -> Job:
        # A failure is not kept: the machine may have been busy, or the Hub out of reach.
        jobs = [job for job in self._jobs.pop(grammar, ()) if not job.failed]
        job = min(jobs, key=lambda job: job.users, default=None)
        if job is None or (job.users >= _USERS_OF_A_LEXER and len(jobs) < self._most_lexers):
            jobs.append(job := Job(grammar.kind, self._timeout_s))
            job.future = self._workers.submit(self._compile, grammar, job)
        job.users += 1
        self._jobs[grammar] = jobs
        if len(self._jobs) > _KEPT_GRAMMARS:
            self._jobs.popitem(last=False)
        return job

    def close(self) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)
        for trial in self._trials:
            trial.close()

    def _tools(self) -> tuple[Vocabulary, Dialects]:
        with self._loading:
            if self._loaded is None:
                try:
                    vocabulary = self._load()
                except Exception as error:
                    raise ValueError(f"grammars cannot read the tokenizer: {error}") from error
                self._loaded = vocabulary, Dialects(vocabulary.special_ids, self._compact)
            return self._loaded

    def _compile(self, grammar: Grammar, job: Job) -> Compiled:
        vocabulary, dialects = self._tools()
        job.started_s = time.monotonic()
        source = dialects.translate(grammar)
        trial = self._idle_trials.get()
        try:
            trial.check(source)
        finally:
            self._idle_trials.put(trial)
        matcher = LLMatcher(vocabulary.trie, source, log_level=0, limits=_LIMITS)
        # Some grammars fail only at their first mask, or when a token is taken back, as drafts are.
        first = int.from_bytes(matcher.compute_bitmask(), "little")
        probe, token = matcher.deep_copy(), (first & -first).bit_length() - 1
        if 0 <= token < vocabulary.size and probe.consume_token(token):
            probe.rollback(1)
        if probe.is_error():
            raise ValueError(error_of(probe))
        digit_limit = None
        if grammar.kind == "json_schema":
            digit_limit = self._digit_limit(vocabulary, '"exclusiveM' in grammar.source)
        return Compiled(vocabulary, matcher, digit_limit)
