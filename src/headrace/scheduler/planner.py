"""Builds the next step: every row that can decode, then prompt chunks in the tokens left over."""

import bisect
from typing import NamedTuple

import numpy as np

from headrace.cache import PrefixCache
from headrace.cache.tables import Indexes
from headrace.core.arrays import Ints
from headrace.core.capacity import Capacity
from headrace.core.plan import Arrival, Plan, SharedPrefix
from headrace.scheduler.admission import Admission
from headrace.scheduler.roster import Roster
from headrace.scheduler.rows import Rows
from headrace.scheduler.waiting import Waiting

_SPREAD_STEPS = 4  # a mixed step takes about one in this many of the waiting prompt tokens


class _Chunk(NamedTuple):
    row: int
    tokens: int
    start: int
    samples: bool


def prompt_share(capacity: Capacity) -> int:
    """The tokens of a step that decoding rows can never take from waiting prompts."""
    return max(min(capacity.mixed_step_tokens, capacity.step_tokens) // 4, 1)


def shrink_evenly(widths: Ints, budget: int) -> Ints:
    """Cap all widths at the highest level, of at least 1, at which they sum to `budget` or less."""
    if widths.sum() <= budget:
        return widths
    levels = range(1, int(widths.max()))
    level = bisect.bisect_right(levels, budget, key=lambda cap: np.minimum(widths, cap).sum())
    return np.minimum(widths, max(level, 1))


class Planner:
    def __init__(
        self,
        capacity: Capacity,
        cache: PrefixCache,
        rows: Rows,
        waiting: Waiting,
        roster: Roster,
        admission: Admission,
        share_prefixes: bool,
    ) -> None:
        self._capacity = capacity
        self._cache = cache
        self._rows = rows
        self._waiting = waiting
        self._roster = roster
        self._admission = admission
        self._share_prefixes = share_prefixes
        self._prompt_share = prompt_share(capacity)
        self._drafts = capacity.drafts
        self._ones = np.ones(capacity.rows, np.int32)
        self._trues = np.ones(capacity.rows, np.bool_)
        self._unfinished: int | None = None  # the one row whose prompt is partly planned
        self._prefixes: tuple[SharedPrefix, ...] = ()
        self._prefix_rows = b""  # the decoding rows that `_prefixes` describes
        self._reseated: set[int] = set()  # rows that have changed hands since then

    def plan(self, in_flight: bool) -> Plan | None:
        """The next step, if there is one before another commit.

        When pages run out, the steps in flight are committed first: that tightens bounds, slides
        windows and ends rows, so nobody is preempted on a guess and no token is thrown away.
        """
        while (plan := self._try_plan(in_flight)) is None:
            if in_flight or not self._roster.running:
                break
            self._roster.preempt(self._roster.victims()[0])
            self._roster.release_drained()
            self._admission.back_off()
        return plan

    def _try_plan(self, in_flight: bool) -> Plan | None:
        if self._unfinished is not None and not self._rows.live[self._unfinished]:
            self._unfinished = None
        admitting = bool(self._waiting.queue) and self._admission.due()
        if admitting and self._unfinished is None:
            self._admission.make_way()
        prompts = len(self._waiting.queue) if admitting else 0
        prompts = min(prompts, len(self._rows.free)) + (self._unfinished is not None)

        rows, counts = self._choose_decoding(prompts)
        starts = self._rows.bound[rows]
        if not self._reserve(rows, starts + counts):
            counts = self._ones[: len(rows)].copy()
            if in_flight or not self._reserve(rows, starts + counts):
                return None
        self._rows.ahead[rows] += 1
        self._rows.left[rows] -= 1
        prefixes = self._shared_prefixes(rows) if self._share_prefixes else ()

        decoding, samples = len(rows), self._trues[: len(rows)].copy()
        arrivals: list[Arrival] = []
        if admitting or self._unfinished is not None:
            chunks = self._plan_prompts(int(counts.sum()), admitting, arrivals)
            if chunks:
                added = np.array(chunks, np.int32).T
                rows = np.concatenate((rows, added[0]))
                counts = np.concatenate((counts, added[1]))
                starts = np.concatenate((starts, added[2]))
                samples = np.concatenate((samples, added[3] > 0))
        if not len(rows):
            return None
        return Plan(
            rows=rows.astype(np.int32),
            counts=counts,
            starts=starts,
            samples=samples,
            decoding=decoding,
            arrivals=tuple(arrivals),
            pages=self._cache.take_writes(),
            prefixes=prefixes,
        )

    def _choose_decoding(self, prompts: int) -> tuple[Indexes, Ints]:
        """The rows that can decode and their widths, leaving room for that many prompts."""
        columns, capacity = self._rows, self._capacity
        rows = ((columns.left > 0) & (columns.ahead < capacity.steps_ahead)).nonzero()[0]
        if capacity.max_width == 1 or not len(rows):
            return rows, self._ones[: len(rows)].copy()
        tokens = capacity.step_tokens - (self._prompt_share if prompts else 0)
        widths = np.minimum(columns.wanted[rows], columns.left[rows])
        nodes = min(capacity.nodes - prompts, tokens, len(rows) + self._drafts)
        return rows, shrink_evenly(widths, nodes)

    def _reserve(self, rows: Indexes, ends: Ints) -> bool:
        """Move the bounds of `rows` to `ends`, with pages to match. Does nothing if it cannot."""
        columns = self._rows
        short = (ends > columns.covered[rows]).nonzero()[0]
        if len(short):
            size, margin = self._capacity.page_size, self._capacity.margin_tokens
            growing, lengths = rows[short], (ends[short] + (margin + size - 1)) // size
            if (lengths - self._cache.tables.length[growing]).sum() > self._cache.available:
                return False
            self._cache.extend(growing, lengths)
            columns.covered[growing] = lengths * size - margin
        columns.bound[rows] = ends
        return True

    def _plan_prompts(self, nodes: int, admitting: bool, arrivals: list[Arrival]) -> list[_Chunk]:
        """Fill a step that has `nodes` decoding tokens. New rows are added to `arrivals`."""
        capacity = self._capacity
        budget = capacity.step_tokens - nodes
        if nodes or self._rows.left.any():
            budget = min(budget, self._mixed_budget(nodes))
        if admitting:
            self._admission.begin_round()
        chunks: list[_Chunk] = []
        while budget > 0 and nodes + len(chunks) < capacity.nodes:
            # A range that cannot be cut may exceed the budget of a mixed step, if it comes first.
            room = budget if chunks else capacity.step_tokens - nodes
            if self._unfinished is None:
                if not (admitting and self._waiting.queue):
                    break
                if (arrival := self._admission.admit(room)) is None:
                    break
                arrivals.append(arrival)
                self._unfinished = arrival.row
                self._reseated.add(arrival.row)
            if (chunk := self._plan_chunk(self._unfinished, budget, room)) is None:
                break
            chunks.append(chunk)
            budget -= chunk.tokens
            if self._unfinished is not None:
                break
        if admitting and not chunks:
            self._admission.back_off()
        return chunks

    def _mixed_budget(self, nodes: int) -> int:
        """The prompt tokens to put beside `nodes` decoding ones.

        Decoding leaves the arithmetic units idle, so a small backlog is spread over several steps.
        """
        capacity, rows = self._capacity, self._rows
        watched = (rows.streamed & rows.live).any()
        limit = capacity.mixed_step_tokens if watched else capacity.step_tokens
        most = max(limit - nodes, self._prompt_share)
        if not (tile := capacity.light_step_tokens // 2):
            return most
        wanted = max(self._backlog(most * _SPREAD_STEPS) // _SPREAD_STEPS, tile // 2)
        return min(max(-(-(nodes + wanted) // tile), 2) * tile - nodes, most)

    def _backlog(self, enough: int) -> int:
        """The prompt tokens that are yet to be planned, counted until there are `enough`."""
        total, row = 0, self._unfinished
        if row is not None:
            total = len(self._rows.tickets[row].tokens) - int(self._rows.bound[row])
        for ticket in self._waiting.queue:
            if total >= enough:
                break
            total += len(ticket.tokens)
        return total

    def _plan_chunk(self, row: int, budget: int, room: int) -> _Chunk | None:
        """As much of a row's prompt as the budget and the pages allow."""
        columns, capacity = self._rows, self._capacity
        ticket, start = columns.tickets[row], int(columns.bound[row])
        budget = min(max(budget, ticket.least_chunk(start)), room)
        end = ticket.uncut(min(len(ticket.tokens), start + budget, self._cache.reach(row)))
        if end <= start:
            return None
        self._cache.extend_prompt(row, start, end, len(ticket.tokens))
        pages = self._cache.tables.length[row]
        columns.bound[row] = end
        columns.covered[row] = pages * capacity.page_size - capacity.margin_tokens
        self._cache.publish(row, ticket.cache_key(end))
        ticket.chunks_in_flight += 1
        if end < len(ticket.tokens):
            return _Chunk(row, end - start, start, False)
        self._unfinished = None
        if samples := ticket.limit > end:
            columns.ahead[row] = 1
            columns.left[row] = ticket.limit - end - 1
        return _Chunk(row, end - start, start, samples)

    def _shared_prefixes(self, rows: Indexes) -> tuple[SharedPrefix, ...]:
        if len(rows) < 2:
            return ()
        same_rows = rows.tobytes() == self._prefix_rows
        if not same_rows or (self._reseated and not self._reseated.isdisjoint(rows.tolist())):
            self._prefixes = self._cache.shared_prefixes(rows)
            self._prefix_rows = rows.tobytes()
            self._reseated.clear()
        return self._prefixes
