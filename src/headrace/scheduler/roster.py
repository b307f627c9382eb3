"""Moves requests between waiting, running and gone. Every way out is the same way.

A live row is first retired, which ends its planning and drops its later results. Its row, pages
and gates are let go in `release_drained`, once no step in flight names it.
"""

import time
from typing import Literal

from headrace.cache import PrefixCache
from headrace.cache.lease import Hit
from headrace.core.arrays import Floats
from headrace.core.messages import Finish, Start
from headrace.scheduler.outbox import Outbox
from headrace.scheduler.rows import Rows
from headrace.scheduler.ticket import Ticket
from headrace.scheduler.waiting import Waiting


class Roster:
    def __init__(self, cache: PrefixCache, rows: Rows, waiting: Waiting, outbox: Outbox) -> None:
        self.tickets: dict[int, Ticket] = {}  # by key, until they finish
        self.retired: list[int] = []
        self.changed = False  # since admission last looked: a request may fit that did not
        self.preemptions = 0
        self._cache = cache
        self._rows = rows
        self._waiting = waiting
        self._outbox = outbox

    @property
    def running(self) -> int:
        return len(self._rows.tickets) - len(self.retired)

    def enter(self, ticket: Ticket) -> None:
        self.tickets[ticket.request.key] = ticket
        self._waiting.add(ticket)
        self.changed = True

    def ask_gates(self) -> None:
        gated = len(self._waiting.gated)
        for ticket, error in self._waiting.ask_gates():
            self.finish(ticket, "error", str(error), error.status, field=error.field)
        self.changed |= len(self._waiting.gated) != gated

    def seat(self, ticket: Ticket, hit: Hit) -> int:
        request, computed = ticket.request, hit.length * self._cache.tree.page_size
        self._waiting.remove(ticket)
        ticket.outdated = False
        row = self._rows.seat(ticket, hit.length - max(hit.idle), computed)
        self._cache.acquire(row, hit, request.salt, request.priority)
        if not ticket.preemptions:
            queued_s = time.monotonic() - ticket.arrived_s
            restored = min(ticket.restored_tokens, computed)
            self._outbox.starts.append(Start(request.key, computed, queued_s, restored))
        return row

    def victims(self) -> list[int]:
        """The live rows in the order of their preemption: lowest priority, then newest."""
        ranked = [
            (ticket.request.priority, -ticket.serial, row)
            for row, ticket in self._rows.tickets.items()
            if self._rows.live[row]
        ]
        return [row for _, _, row in sorted(ranked)]

    def preempt(self, row: int, *, sound: bool = True) -> None:
        """Send a live row's request back to the queue, with the tokens that it has."""
        ticket = self._rows.tickets[row]
        self._retire(row, sound)
        ticket.preemptions += 1
        self.preemptions += 1
        self._waiting.add(ticket)

    def finish(
        self,
        ticket: Ticket,
        reason: Literal["stop", "length", "abort", "error"],
        message: str = "",
        status: int = 200,
        pooled: Floats | None = None,
        field: str | None = None,
    ) -> None:
        """Say the last word on a request, whatever state it is in."""
        ticket.finished = self.changed = True
        self.tickets.pop(ticket.request.key, None)
        self._waiting.remove(ticket)
        if ticket.row is None:
            self._waiting.release_gates(ticket)
        elif self._rows.live[ticket.row]:
            self._retire(ticket.row, sound=reason != "error")
        self._outbox.finishes.append(
            Finish(
                key=ticket.request.key,
                reason=reason,
                message=message,
                status=status,
                field=field,
                preemptions=ticket.preemptions,
                decode_steps=ticket.decode_steps,
                drafted_tokens=ticket.drafted_tokens,
                pooled=pooled,
                routes=ticket.routes,
            )
        )

    def fail(self, row: int, message: str) -> None:
        """A step failed for this row. Even a retired one may have left bad pages in the tree."""
        was_misled = self._cache.discard(row)
        if self._rows.live[row] and not was_misled:
            self.finish(self._rows.tickets[row], "error", message, 500)
        for reader in self._cache.orphans():
            if self._rows.live[reader]:
                self.preempt(reader, sound=False)

    def release_drained(self) -> None:
        retired, self.retired = self.retired, []
        for row in retired:
            ticket = self._rows.tickets[row]
            if self._rows.ahead[row] or ticket.chunks_in_flight:
                self.retired.append(row)
                continue
            self._cache.release(row)
            self._rows.vacate(row)
            self.changed = True
            if ticket.finished:
                self._waiting.release_gates(ticket)

    def _retire(self, row: int, sound: bool) -> None:
        rows = self._rows
        rows.retire(row)
        self.retired.append(row)
        if sound and rows.sampled_steps[row] and not rows.tickets[row].outdated:
            # Now and not on release: the next turn may come before the last step is committed.
            # The newest token has no KV yet.
            self._cache.publish(row, rows.tickets[row].cache_key(-1))
