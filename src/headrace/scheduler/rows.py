"""The running requests as columns, so that a step costs a few array operations at any size."""

import heapq
from typing import Literal, TypeAlias

import numpy as np

from headrace.cache.tables import Indexes, sparse_zeros
from headrace.core.arrays import Ints
from headrace.core.capacity import Capacity
from headrace.scheduler.ticket import Ticket

Ending: TypeAlias = tuple[Ticket, Literal["stop", "length"]]


class Rows:
    """A row is free, live, or retired: no longer planned, but named by steps in flight."""

    def __init__(self, capacity: Capacity, count: int) -> None:
        def column() -> Ints:
            return np.zeros(count, np.int32)

        self.tickets: dict[int, Ticket] = {}
        self.free = list(range(count))  # a heap: low rows keep the device's tables compact
        self.live = np.zeros(count, np.bool_)
        self.keys = np.zeros(count, np.int64)
        self.tokens = sparse_zeros(count, capacity.context_tokens + capacity.max_width)
        self.known = column()  # committed tokens
        self.limit = column()  # the most that `known` may reach
        self.prompt = column()  # the length of the request's own prompt
        self.can_stop = np.zeros(count, np.bool_)
        self.streamed = np.zeros(count, np.bool_)
        self.borrowed = column()  # leading pages that other rows held when it arrived
        self.bound = column()  # the most tokens computed once the steps in flight are done
        self.covered = column()  # the most that `bound` may reach without another page
        self.ahead = column()  # steps in flight in which it samples
        self.left = column()  # tokens to go if each of those gives one; 0 unless it decodes
        self.wanted = column()  # the width that the runner asked for
        self.sampled_steps = column()
        self.drafted = column()
        # For each token, the live rows that stop at it: one gather clears nearly every row.
        self._stoppers = np.zeros(capacity.vocab_size, np.int32)

    def seat(self, ticket: Ticket, borrowed: int, computed: int) -> int:
        row = ticket.row = heapq.heappop(self.free)
        self.tickets[row] = ticket
        self.live[row] = True
        self.keys[row] = ticket.request.key
        self.tokens[row, : len(ticket.tokens)] = ticket.tokens
        self.known[row] = len(ticket.tokens)
        self.limit[row] = ticket.limit
        self.prompt[row] = len(ticket.request.tokens)
        self.can_stop[row] = bool(ticket.stops)
        self.streamed[row] = ticket.request.streamed
        self.borrowed[row] = borrowed
        self.bound[row] = computed
        self.covered[row] = self.sampled_steps[row] = self.drafted[row] = 0
        self.wanted[row] = 1
        self._count_stops(ticket, 1)
        return row

    def retire(self, row: int) -> None:
        """Stop planning a row, and move what it has done to its ticket."""
        ticket = self.tickets[row]
        self.live[row] = False
        self.left[row] = 0
        ticket.tokens = self.tokens[row, : self.known[row]].copy()
        ticket.decode_steps += max(int(self.sampled_steps[row]) - 1, 0)
        ticket.drafted_tokens += int(self.drafted[row])
        self._count_stops(ticket, -1)

    def vacate(self, row: int) -> None:
        self.tickets.pop(row).row = None
        heapq.heappush(self.free, row)

    def append(self, rows: Indexes, counts: Ints, tokens: Ints) -> tuple[Ints, Ints, list[Ending]]:
        """Add `tokens[i, :counts[i]]` to each row, up to a stop token or its limit.

        Returns the counts kept, those tokens in one array, and the requests that have ended.
        """
        before = self.known[rows]
        after = before + counts
        width = tokens.shape[1]
        if width == 1:
            flat = tokens[:, 0].copy()
            self.tokens[rows, before] = flat
            may_end = np.logical_or(after >= self.limit[rows], self._stoppers.take(flat))
        else:
            members = np.arange(len(rows)).repeat(counts)
            offsets = np.arange(len(members)) - (counts.cumsum() - counts)[members]
            flat = tokens.take(members * width + offsets)
            self.tokens.put((rows * self.tokens.shape[1] + before)[members] + offsets, flat)
            may_end = after >= self.limit[rows]
            may_end[members[self._stoppers.take(flat) > 0]] = True

        endings: list[Ending] = []
        for i in may_end.nonzero()[0].tolist():
            ticket, start = self.tickets[rows[i]], int(before[i])
            end = min(int(after[i]), ticket.limit)
            new = tokens[i, : end - start].tolist()
            stop = next((at for at, token in enumerate(new) if token in ticket.stops), None)
            after[i] = end if stop is None else start + stop + 1
            if stop is not None or end == ticket.limit:
                endings.append((ticket, "length" if stop is None else "stop"))
        self.known[rows] = after
        self.sampled_steps[rows] += 1
        kept = after - before
        if endings and width > 1:
            flat = flat[offsets < kept[members]]
        return kept, flat, endings

    def _count_stops(self, ticket: Ticket, change: int) -> None:
        for token in ticket.stops:
            if 0 <= token < len(self._stoppers):
                self._stoppers[token] += change
