"""The scheduler as the loop sees it: requests and results go in, plans and outputs come out."""

import itertools
import math
from collections import deque
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from headrace.cache import PrefixCache
from headrace.cache.audit import require
from headrace.cache.tables import Indexes
from headrace.core.capacity import Capacity
from headrace.core.messages import Load, Outputs
from headrace.core.plan import Plan, Result
from headrace.core.request import Request
from headrace.core.seams import Gate
from headrace.scheduler.admission import Admission, LowerTier
from headrace.scheduler.forecast import Forecast, OutputLengths
from headrace.scheduler.orders import ORDERS
from headrace.scheduler.outbox import Outbox, append_scores
from headrace.scheduler.planner import Planner, prompt_share
from headrace.scheduler.roster import Roster
from headrace.scheduler.rows import Rows
from headrace.scheduler.ticket import Ticket
from headrace.scheduler.waiting import Waiting


class Scheduler:
    """Every plan must be launched, and committed in the order of planning."""

    def __init__(
        self,
        capacity: Capacity,
        cache: PrefixCache,
        order: str = "fcfs",
        max_queued: int | None = None,
        conservativeness: float = 1.0,
        gates: Sequence[Gate] = (),
        share_prefixes: bool = True,
        tier: LowerTier | None = None,
    ) -> None:
        self._capacity = capacity
        self._cache = cache
        self._max_queued = math.inf if max_queued is None else max_queued
        self.pool_tokens = cache.pool_tokens
        self._widest = min(capacity.step_tokens, cache.chunk_tokens)
        self._salt = b""  # of the weights; it goes before that of each request
        self._serials = itertools.count()
        self._flight: deque[Plan] = deque()
        self._lengths = OutputLengths(capacity.rows)
        # Any more rows could not all decode in one step and leave a prompt its share.
        usable_rows = min(capacity.rows, capacity.step_tokens - prompt_share(capacity) + 1)
        rows = self._rows = Rows(capacity, usable_rows)
        waiting = self._waiting = Waiting(ORDERS[order], cache.tree, tuple(gates))
        largest = max(pool.size for pool in cache.token_pools)
        self._outbox = Outbox(Load(pool_tokens=largest * capacity.page_size))
        roster = self._roster = Roster(cache, rows, waiting, self._outbox)
        forecast = Forecast(capacity, cache, rows, self._lengths, conservativeness)
        admission = Admission(capacity, cache, rows, waiting, roster, forecast, tier)
        self._planner = Planner(capacity, cache, rows, waiting, roster, admission, share_prefixes)

    @property
    def idle(self) -> bool:
        """Nothing is waiting, running or in flight."""
        return not (self._roster.tickets or self._flight)

    @property
    def past_gates(self) -> int:
        """The requests that run or are queued."""
        return self._roster.running + len(self._waiting.queue)

    def cached_pages(self, request: Request) -> int:
        """How many of its leading pages the request would find now."""
        return self._cache.tree.match(request.tokens, self._salt + request.salt)[1]

    def add(self, request: Request) -> None:
        """Queue a request, or finish it at once with an error."""
        if self._salt:
            request = replace(request, salt=self._salt + request.salt)
        ticket = Ticket(request, next(self._serials))
        if ticket.limit > self.pool_tokens:
            message = (
                f"the prompt's {len(request.tokens)} tokens and {request.sampling.max_new_tokens} "
                f"new ones exceed the {self.pool_tokens} that the context and the KV pool can hold"
            )
            self._roster.finish(ticket, "error", message, 400)
        elif (wide := max([e - s for s, e in request.bidirectional], default=0)) > self._widest:
            message = (
                f"{wide} tokens of the prompt must be computed together, but a step takes only "
                f"{self._widest}: raise --chunked-prefill-size or --max-total-tokens"
            )
            self._roster.finish(ticket, "error", message, 400)
        elif len(self._waiting) >= self._max_queued:
            self._roster.finish(ticket, "error", "the request queue is full", 503)
        else:
            self._roster.enter(ticket)

    def abort(self, key: int) -> None:
        """End a request wherever it is. An unknown key is ignored."""
        if (ticket := self._roster.tickets.get(key)) is not None:
            self._roster.finish(ticket, "abort")
            self._roster.release_drained()

    def end_all(self, failure: str | None = None) -> None:
        """Abort every request, or fail it with that message."""
        for ticket in list(self._roster.tickets.values()):
            if failure is None:
                self._roster.finish(ticket, "abort")
            else:
                self._roster.finish(ticket, "error", failure, 503)
        self._roster.release_drained()

    def retract(self) -> None:
        """Send every running request back to the queue, to compute its KV again."""
        for row in self._roster.victims():
            self._roster.preempt(row)
        self._roster.release_drained()

    def resalt(self, salt: bytes) -> None:
        """The weights have changed, so no page may be shared across this call, in any tier.

        Decoding rows keep their KV. A prompt under way starts again, since its pages enter the
        tree as they are planned.
        """
        assert not self._flight
        for row in self._roster.victims():
            if self._rows.sampled_steps[row]:
                self._rows.tickets[row].outdated = True
            else:
                self._roster.preempt(row)
        self._roster.release_drained()
        for ticket in self._roster.tickets.values():
            own = ticket.request.salt.removeprefix(self._salt)
            ticket.request = replace(ticket.request, salt=salt + own)
        self._salt = salt

    def plan(self) -> Plan | None:
        """The next step, or None if there is none until a commit, an arrival or an open gate."""
        if self._waiting.gated:
            self._roster.ask_gates()
        plan = self._planner.plan(in_flight=bool(self._flight))
        if plan is not None:
            self._flight.append(plan)
        return plan

    def commit(self, plan: Plan, result: Result) -> None:
        if not self._flight or self._flight[0] is not plan:
            raise ValueError("plans must be committed once each, in the order of planning")
        self._flight.popleft()
        rows = plan.rows.astype(np.intp)
        for index, routes in result.routes.items():
            self._rows.tickets[int(rows[index])].routes = routes
        for index, message in result.failures.items():
            if index < plan.decoding:
                self._roster.fail(int(rows[index]), message)
        if plan.decoding < len(rows):
            self._commit_chunks(plan, result)

        if plan.decoding == len(rows) and not self._roster.retired:
            self._commit_tokens(plan, result, rows, slice(None))
            self._rows.ahead[rows] -= 1
        else:
            sampled = (plan.samples & self._rows.live[rows]).nonzero()[0]
            if len(sampled):
                self._commit_tokens(plan, result, rows[sampled], sampled)
            self._rows.ahead[rows] -= plan.samples
        if self._roster.retired:
            self._roster.release_drained()

    def take_outputs(self) -> Outputs | None:
        """All that has happened since the last call, or None if nothing has."""
        return self._outbox.take(self.load())

    def load(self) -> Load:
        pools, size = self._cache.token_pools, self._capacity.page_size
        pool = pools[0] if len(pools) == 1 else max(pools, key=lambda p: (p.held / p.size, p.size))
        return Load(
            running=self._roster.running,
            waiting=len(self._waiting),
            used_tokens=pool.held * size,
            cached_tokens=pool.cached * size,
            pool_tokens=pool.size * size,
            preemptions=self._roster.preemptions,
        )

    def flush_cache(self, despite_waiting: bool = False) -> bool:
        """Forget every cached prefix. While there is any work, do nothing and return False."""
        if quiet := not self._rows.tickets if despite_waiting else self.idle:
            self._cache.clear()
        return quiet

    def audit(self) -> None:
        """Raise an `AssertionError` if a page, a row or a request is unaccounted for."""
        self._cache.audit()
        rows, roster = self._rows, self._roster
        ahead = np.zeros_like(rows.ahead)
        for plan in self._flight:
            ahead[plan.rows] += plan.samples
        named = {row for plan in self._flight for row in plan.rows.tolist()}
        live = set(rows.live.nonzero()[0].tolist())
        require((ahead == rows.ahead).all(), "steps in flight are miscounted")
        require(sorted([*rows.free, *rows.tickets]) == list(range(len(ahead))), "a row is lost")
        require(set(rows.tickets) == live | named, "a row was freed too early or too late")
        require(set(roster.retired) == named - live, "a retired row is not on the roster")
        require(len(roster.tickets) == len(live) + len(self._waiting), "a request is lost")
        require(rows.tickets or not any(p.held for p in self._cache.pools), "pages outlive rows")

    def _commit_chunks(self, plan: Plan, result: Result) -> None:
        """In the plan's order, so that a page's writer is judged before its readers."""
        columns = self._rows
        for index in range(plan.decoding, len(plan.rows)):
            row, end = int(plan.rows[index]), int(plan.starts[index] + plan.counts[index])
            ticket = columns.tickets[row]
            ticket.chunks_in_flight -= 1
            if index in result.failures:
                self._roster.fail(row, result.failures[index])
            if not columns.live[row]:
                continue
            if (scores := result.prompt_scores.get(index)) is not None:
                ticket.scored += len(scores.logprobs)
                append_scores(self._outbox.prompt_scores, ticket.request.key, scores)
            if end < len(ticket.tokens):
                self._cache.slide(np.array([row]), np.array([end], np.int32))
                continue
            self._cache.verify(row)
            if not plan.samples[index]:
                self._roster.finish(ticket, "length", pooled=result.pooled.get(index))

    def _commit_tokens(
        self, plan: Plan, result: Result, rows: Indexes, indexes: Indexes | slice
    ) -> None:
        """Take the new tokens of live `rows`, which are at `indexes` in the plan."""
        columns = self._rows
        counts, tokens, endings = columns.append(
            rows, result.counts[indexes], result.tokens[indexes]
        )
        keys = columns.keys[rows]
        self._outbox.tokens.append((keys, counts, tokens))
        if self._capacity.max_width > 1:
            self._commit_widths(plan, result, rows, indexes)
        if result.scores:
            kept = np.zeros(len(plan.rows), np.int32)
            kept[indexes] = counts
            for index, scores in result.scores.items():
                if count := int(kept[index]):
                    key = columns.tickets[plan.rows[index]].request.key
                    append_scores(self._outbox.scores, key, scores.first(count))
        if self._cache.windows:
            self._cache.slide(rows, columns.known[rows] - 1)
        for ticket, reason in endings:
            self._roster.finish(ticket, reason)
            if ticket.stops:
                generated = len(ticket.tokens) - len(ticket.request.tokens)
                self._lengths.record(generated, was_cut=reason == "length")

    def _commit_widths(
        self, plan: Plan, result: Result, rows: Indexes, indexes: Indexes | slice
    ) -> None:
        """Replace what was assumed of each tree with what was accepted of it."""
        columns, accepted = self._rows, result.counts[indexes]
        nodes = plan.counts.copy()
        nodes[plan.decoding :] = 1
        nodes = nodes[indexes]
        columns.bound[rows] -= nodes - accepted
        columns.left[rows] -= accepted - 1
        columns.drafted[rows] += nodes - 1
        if result.widths is None:
            columns.wanted[rows] = 1
        else:
            widths = np.minimum(result.widths[indexes], self._capacity.max_width)
            columns.wanted[rows] = np.maximum(widths, 1)
