"""What one API process has counted and timed. The work is per message and per request."""

import bisect
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, Protocol, Self

import msgspec
from msgspec import Struct

from headrace.core.messages import Finish, Outputs
from headrace.engine.api.generation import Sequence

log = logging.getLogger(__name__)

_STEPS = (1, 1.5, 2, 3, 5, 7.5)


def _seconds(least: float, most: float) -> tuple[float, ...]:
    bounds = (round(step * 10**power, 6) for power in range(-4, 4) for step in _STEPS)
    return tuple(bound for bound in bounds if least <= bound <= most)


_TOKENS = tuple(2**power for power in range(21))
# The upper bounds of each histogram's buckets.
BOUNDS: dict[str, tuple[float, ...]] = {
    "time_to_first_token_seconds": _seconds(0.002, 300),
    "inter_token_latency_seconds": _seconds(0.0005, 10),
    "e2e_request_latency_seconds": _seconds(0.01, 3000),
    "queue_time_seconds": _seconds(0.001, 300),
    "prompt_tokens_histogram": _TOKENS,
    "generation_tokens_histogram": _TOKENS,
}
THROUGHPUT_WINDOW_S = 5.0
RATIO_WINDOW_S = 60.0
_MARK_EVERY_S = 1.0

# Those of the HTTP request that this task serves, which may name the trace that it belongs to.
HEADERS: ContextVar[Iterable[tuple[bytes, bytes]]] = ContextVar("headers", default=())


class Timeline(Struct, kw_only=True):
    """When things happened to one sequence, by `time.monotonic`."""

    sequence: Sequence
    headers: Iterable[tuple[bytes, bytes]]
    arrived_s: float
    submitted_s: float
    queued_s: float | None = None  # how long the engine let it wait
    first_token_s: float | None = None
    ended_s: float = 0.0


class Witness(Protocol):
    """Hears of each sequence as it is submitted and as it ends."""

    def began(self, timeline: Timeline) -> None: ...

    def ended(self, timeline: Timeline, finish: Finish) -> None: ...

    def close(self) -> None: ...


class Reading(Struct, kw_only=True):
    """Figures that all add up, so that the readings of several processes make the server's."""

    totals: dict[str, float]
    lately: dict[str, float]  # the totals' growth in the last `RATIO_WINDOW_S`
    tokens_per_s: float
    buckets: dict[str, list[int]]  # not cumulative; the last has no upper bound
    sums: dict[str, float]
    requests: list[tuple[str, str, int]]  # endpoint, method, count
    responses: list[tuple[str, str, int, int]]  # endpoint, method, status, count

    @classmethod
    def sum_of(cls, plain: Iterable[Any]) -> Self:
        readings = [msgspec.convert(each, cls) for each in plain]
        return cls(
            totals=_added(each.totals.items() for each in readings),
            lately=_added(each.lately.items() for each in readings),
            tokens_per_s=sum(each.tokens_per_s for each in readings),
            buckets={
                name: list(map(sum, zip(*(each.buckets[name] for each in readings), strict=True)))
                for name in BOUNDS
            },
            sums=_added(each.sums.items() for each in readings),
            requests=_added_rows(each.requests for each in readings),
            responses=_added_rows(each.responses for each in readings),
        )

    def ratio(self, part: str, whole: str) -> float:
        return self.lately[part] / self.lately[whole] if self.lately[whole] else 0.0


def _added(tables: Iterable[Iterable[tuple[Any, Any]]]) -> dict[Any, Any]:
    total: dict[Any, Any] = defaultdict(int)
    for table in tables:
        for key, value in table:
            total[key] += value
    return total


def _added_rows(tables: Iterable[list[Any]]) -> list[Any]:
    total = _added(((row[:-1], row[-1]) for row in table) for table in tables)
    return sorted((*labels, count) for labels, count in total.items())


class Meter:
    """Follows the sequences given to `open`, and ignores others, which probes make."""

    def __init__(self, witnesses: list[Witness]) -> None:
        self.requests: Counter[tuple[str, str]] = Counter()
        self.responses: Counter[tuple[str, str, int]] = Counter()
        self._witnesses = witnesses
        self._totals: dict[str, float] = defaultdict(int)
        self._buckets = {name: [0] * (len(bounds) + 1) for name, bounds in BOUNDS.items()}
        self._sums = dict.fromkeys(BOUNDS, 0.0)
        self._marks: deque[tuple[float, dict[str, float]]] = deque(
            maxlen=round(RATIO_WINDOW_S / _MARK_EVERY_S) + 1
        )
        self._timelines: dict[int, Timeline] = {}
        # Who had tokens in the last message that had any, and when the others last had some.
        self._latest: list[int] = []
        self._latest_s = 0.0
        self._earlier_s: dict[int, float] = {}

    def open(self, sequences: list[Sequence], arrived_s: float) -> None:
        now_s, headers = time.monotonic(), HEADERS.get()
        for sequence in sequences:
            timeline = Timeline(
                sequence=sequence, headers=headers, arrived_s=arrived_s, submitted_s=now_s
            )
            self._timelines[sequence.order.request.key] = timeline
            for witness in self._witnesses:
                _tell(witness.began, timeline)

    def count(self, outputs: Outputs, keys: list[int], now_s: float) -> None:
        """Take in a message's starts and tokens. `keys` are its keys, as a list."""
        if not self._marks or now_s - self._marks[-1][0] >= _MARK_EVERY_S:
            self._marks.append((now_s, self._totals.copy()))
        for start in outputs.starts:
            if (timeline := self._timelines.get(start.key)) is not None:
                timeline.queued_s = start.queued_s
                self._observe("queue_time_seconds", start.queued_s)
                self._totals["prompt_tokens"] += timeline.sequence.prompt_tokens
                self._totals["cached_tokens"] += start.cached_tokens
        if not keys:
            return
        tokens = len(outputs.tokens)
        if keys == self._latest:
            self._observe_gap(now_s - self._latest_s, len(keys), tokens / len(keys))
        else:
            tokens -= self._time_changed_batch(keys, tokens / len(keys), now_s)
        self._totals["generation_tokens"] += tokens
        self._latest, self._latest_s = keys, now_s

    def _time_changed_batch(self, keys: list[int], tokens_each: float, now_s: float) -> int:
        """Only those who joined or left are looked at. Returns how many were probes."""
        before, now, probes = set(self._latest), set(keys), 0
        for key in before - now:
            if key in self._timelines:
                self._earlier_s[key] = self._latest_s
        joined = now - before
        if stayed := len(now) - len(joined):
            self._observe_gap(now_s - self._latest_s, stayed, tokens_each)
        for key in joined:
            if key in self._earlier_s:
                self._observe_gap(now_s - self._earlier_s.pop(key), 1, tokens_each)
            elif (timeline := self._timelines.get(key)) is not None:
                timeline.first_token_s = now_s
                self._observe("time_to_first_token_seconds", now_s - timeline.arrived_s)
            else:
                probes += 1
        return probes

    def close(self, finish: Finish) -> None:
        if (timeline := self._timelines.pop(finish.key, None)) is None:
            return
        self._earlier_s.pop(finish.key, None)
        timeline.ended_s = time.monotonic()
        sequence, totals = timeline.sequence, self._totals
        totals["requests"] += 1
        totals["aborted"] += outcome(sequence, finish) == "abort"
        totals["preemptions"] += finish.preemptions
        if finish.drafted_tokens:
            totals["drafted_tokens"] += finish.drafted_tokens
            totals["verify_steps"] += finish.decode_steps
            totals["decoded_tokens"] += max(sequence.engine_tokens - 1, 0)
            totals["accepted_tokens"] += max(sequence.engine_tokens - 1 - finish.decode_steps, 0)
        if timeline.queued_s is not None:  # a refusal's speed would flatter the latencies
            self._observe("e2e_request_latency_seconds", timeline.ended_s - timeline.arrived_s)
            self._observe("prompt_tokens_histogram", sequence.prompt_tokens)
            self._observe("generation_tokens_histogram", sequence.engine_tokens)
        for witness in self._witnesses:
            _tell(witness.ended, timeline, finish)

    def stop(self) -> None:
        while self._witnesses:
            self._witnesses.pop().close()

    def read(self) -> Any:
        """A `Reading`, as plain data."""
        span_s, growth = self._growth(THROUGHPUT_WINDOW_S)
        reading = Reading(
            totals=dict(self._totals),
            lately=self._growth(RATIO_WINDOW_S)[1],
            tokens_per_s=growth.get("generation_tokens", 0) / max(span_s, _MARK_EVERY_S),
            buckets=self._buckets,
            sums=self._sums,
            requests=[(*labels, count) for labels, count in self.requests.items()],
            responses=[(*labels, count) for labels, count in self.responses.items()],
        )
        return msgspec.to_builtins(reading)

    def _growth(self, window_s: float) -> tuple[float, dict[str, float]]:
        now_s = time.monotonic()
        for marked_s, then in self._marks:
            if now_s - marked_s <= window_s:
                growth = {name: total - then.get(name, 0) for name, total in self._totals.items()}
                return now_s - marked_s, growth
        return window_s, {}

    def _observe_gap(self, gap_s: float, sequences: int, tokens_each: float) -> None:
        """Tokens that come together, as accepted drafts do, share the wait for them."""
        times = round(sequences * tokens_each)
        self._observe("inter_token_latency_seconds", gap_s / tokens_each, times)

    def _observe(self, name: str, value: float, times: int = 1) -> None:
        self._buckets[name][bisect.bisect_left(BOUNDS[name], value)] += times
        self._sums[name] += value * times


def _tell(hear: Callable[..., None], *news: Any) -> None:
    """A log line or a trace that cannot be written must cost no request its answer."""
    try:
        hear(*news)
    except Exception:
        log.exception("A request could not be logged or traced")


def outcome(sequence: Sequence, finish: Finish) -> str:
    """Why it ended, as its caller sees it: to the engine a stop string is an abort."""
    return finish.reason if sequence.output.matched_text is None else "stop"
