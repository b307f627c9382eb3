"""The API side of requests in flight: what has come for each, and who waits for it.

Arriving tokens are only appended. A reader takes all that is new at once, so one that lags gets
fewer, longer deltas, and nothing queues up for it.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Any, Literal

from msgspec import Struct

from headrace.core.errors import RequestError
from headrace.core.messages import Finish
from headrace.core.plan import Scores
from headrace.engine.api.turns import Turns
from headrace.text.intake import Order
from headrace.text.output import Output
from headrace.text.parsers import Content, Event


class Position(Struct, frozen=True):
    """The log-probabilities at one token. The first reported of a prompt has none."""

    token: int
    logprob: float | None = None
    top: list[tuple[float, int]] | None = None
    asked: list[tuple[float, int]] | None = None


class Delta(Struct, frozen=True, gc=False):
    """What is new in a sequence. If it is read only once, at the end, that is everything."""

    text: str
    tokens: list[int]
    first: bool
    reason: Literal["stop", "length", "abort", "error"] | None  # set on the last one


class Sequence:
    """One choice of one prompt."""

    def __init__(self, generation: "Generation", index: int, order: Order, output: Output) -> None:
        self.generation = generation
        self.index = index
        self.order = order
        self.output = output
        self.id = order.job.rid
        self.prompt_tokens = len(order.request.tokens)
        self.completion_tokens = 0  # as far as it has been read
        self.engine_tokens = 0  # with those that ran past a stop string
        self.cached_tokens = self.host_tokens = 0
        self.finish: Finish | None = None
        self.scores: list[Scores] = []
        self.prompt_scores: list[Scores] = []
        self.parser = order.rules.turn.parser() if order.rules.turn else None
        self.weight_version = ""
        self._earlier_versions: tuple[tuple[str, int], ...] = ()  # each with its last token's end
        self._unread = True
        self._scores_read = 0

    @property
    def names(self) -> set[str]:
        """The ids by which it can be aborted: its own, and that of its prompt."""
        return {self.id, self.order.job.rid}

    @property
    def reasoning_tokens(self) -> int:
        """As far as it has been read."""
        return self.output.reasoning_tokens(self.completion_tokens)

    @property
    def called(self) -> bool:
        """Whether it made calls and was not cut inside one. Known once it has been read."""
        return self.parser is not None and self.parser.calls > 0 and not self.parser.cut

    def relabel(self, version: str) -> None:
        """Later tokens come from other weights."""
        self._earlier_versions += ((self.weight_version, len(self.output.tokens)),)
        self.weight_version = version

    def weight_versions(self) -> list[dict[str, Any]]:
        """Which version gave which of the tokens that have been read."""
        spans, start, count = [], 0, self.completion_tokens
        for version, end in (*self._earlier_versions, (self.weight_version, count)):
            if (end := min(end, count)) > start:
                spans.append({"version": version, "start": start, "end": end})
                start = end
        return spans or [{"version": self.weight_version, "start": 0, "end": 0}]

    def extend(self, tokens: list[int]) -> bool:
        """Take the engine's next tokens. True if a stop string says that it should end."""
        if self.generation.error is not None:
            return False
        self.engine_tokens += len(tokens)
        stopped = self.output.extend(tokens)
        if self.generation.streamed and (
            len(self.output.tokens) - self.completion_tokens >= self.order.stream_interval
        ):
            self.generation.notify(self)
        return stopped

    def read(self) -> Delta:
        reason = self.finish.reason if self.finish else None
        if reason and self.output.matched_text is not None:
            reason = "stop"
        tokens = self.output.tokens[self.completion_tokens :]
        self.completion_tokens += len(tokens)
        first, self._unread = self._unread, False
        return Delta(self.output.read(reason is not None), tokens, first, reason)

    def read_events(self, delta: Delta) -> list[Event]:
        """The reasoning, content and calls in the delta that was just read."""
        if self.parser is None:
            return [Content(delta.text)] if delta.text else []
        events = self.parser.feed(delta.text)
        return events + self.parser.finish() if delta.reason else events

    def read_positions(self, delta: Delta) -> list[Position]:
        """The log-probabilities of the delta that was just read."""
        scores, self._scores_read = self.scores[self._scores_read :], len(self.scores)
        return self._positions(delta.tokens, scores)

    def prompt_positions(self) -> list[Position]:
        """Complete by the first delta, unless the request was aborted."""
        logprobs = self.order.job.logprobs
        if logprobs is None or logprobs.prompt_start is None:
            return []
        tokens = self.order.request.tokens[logprobs.prompt_start :].tolist()
        parts = self.prompt_scores
        if parts and self.order.job.hidden == "all":  # then the whole prompt was scored
            parts = [Scores.join(parts).between(logprobs.prompt_start, None)]
        return [*map(Position, tokens[:1]), *self._positions(tokens[1:], parts)]

    def hidden_states(self) -> list[Any]:
        """The state that predicted each token read, but first a list of all the prompt's."""
        prompt, output = (
            [state for part in parts if part.hidden is not None for state in part.hidden.tolist()]
            for parts in (self.prompt_scores, self.scores)
        )
        del output[self.completion_tokens :]
        return [prompt + output[:1], *output[1:]] if output else []

    def last_hidden_state(self) -> list[float] | None:
        states = [state for part in self.scores if part.hidden is not None for state in part.hidden]
        return states[self.completion_tokens - 1].tolist() if self.completion_tokens else None

    def _positions(self, tokens: list[int], parts: Iterable[Scores]) -> list[Position]:
        scoring = self.order.request.scoring
        asked_ids = scoring.token_ids if scoring else ()
        rows = (
            row
            for part in parts
            for row in zip(
                part.logprobs.tolist(),
                part.top_logprobs.tolist(),
                part.top_ids.tolist(),
                part.asked_logprobs.tolist(),
                strict=True,
            )
        )
        # Scores run past the tokens when a stop string cut those.
        return [
            Position(
                token,
                logprob,
                list(zip(top, top_ids, strict=True)),
                list(zip(asked, asked_ids, strict=True)),
            )
            for token, (logprob, top, top_ids, asked) in zip(tokens, rows, strict=False)
        ]


class Generation:
    """The sequences of one call, ordered by prompt and then by choice. It has one reader.

    Leaving its `with` block aborts whatever still runs.
    """

    def __init__(
        self,
        outputs: list[tuple[Order, Output]],
        streamed: bool,
        abort: Callable[[Iterable[Sequence]], None],
        turns: Turns,
    ) -> None:
        self.streamed = streamed
        self.began_s = time.monotonic()
        self.sequences = [Sequence(self, n, *pair) for n, pair in enumerate(outputs)]
        self._abort = abort
        self.running = len(outputs)
        self._heard = False
        self.error: RequestError | None = None
        self._changed: dict[Sequence, None] = {}
        self._waiter: asyncio.Future[None] | None = None
        self._turns = turns
        if len({order.job.rid for order, _ in outputs}) < len(outputs):
            for sequence in self.sequences:
                sequence.id += f"_{sequence.index}"

    def __enter__(self) -> "Generation":
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    def abort(self) -> None:
        if self.running:
            self._abort(self.sequences)

    def discard(self) -> None:
        """Undo the cycle with the sequences, which only a long collection would free."""
        self.sequences, self._changed = [], {}

    async def accepted(self) -> None:
        """Wait for the engine's first word, which raises if it is a refusal."""
        while not self._heard:
            await self._sleep()
        if self.error:
            raise self.error

    async def changes(self) -> Iterable[Sequence]:
        """Wait for sequences with something to read, and read them before awaiting anything.

        Unless streamed, those are the ones that ended. None are left when all have been read.
        """
        while not self._changed and self.running and not self.error:
            await self._sleep()
        if self.error:
            raise self.error
        changed, self._changed = self._changed, {}
        return changed

    async def finished(self) -> None:
        while await self.changes():
            pass

    def notify(self, sequence: Sequence) -> None:
        self._changed[sequence] = None
        self.wake()

    def wake(self) -> None:
        self._heard = True
        if (waiter := self._waiter) is not None:
            self._waiter = None
            self._turns.wake(waiter)

    def end(self, sequence: Sequence, finish: Finish) -> None:
        sequence.finish = finish
        self.running -= 1
        if finish.reason == "error" and sequence.output.matched_text is None:
            field, grammar = finish.field, sequence.order.request.grammar
            if grammar is not None and field == grammar.kind:
                field = sequence.order.grammar_field
            self.fail(RequestError(finish.message, field=field, status=finish.status))
        self.notify(sequence)

    def fail(self, error: RequestError) -> None:
        """A call has one status, so one sequence's failure is that of all."""
        if self.error is None:
            self.error = error
            self.abort()
            self.wake()

    def _sleep(self) -> "asyncio.Future[None]":
        self._waiter = self._turns.loop.create_future()
        return self._waiter
