"""Calls that were taken on, but that the engine has not heard of yet.

Fetching media or tokenizing can take seconds. A drain, an abort or an unload must not miss them.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from headrace.engine.api.generation import Sequence
from headrace.text.intake import Job


class Preparation:
    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.aborted: set[str | None] = set()  # rids; None stands for all

    def was_aborted(self, sequence: Sequence) -> bool:
        return not self.aborted.isdisjoint((None, *sequence.names))


class Preparations:
    def __init__(self) -> None:
        self._open: set[Preparation] = set()

    def __bool__(self) -> bool:
        return bool(self._open)

    @contextmanager
    def open(self) -> Iterator[Preparation]:
        self._open.add(preparation := Preparation())
        try:
            yield preparation
        finally:
            self._open.remove(preparation)

    def abort(self, rid: str | None) -> None:
        for preparation in self._open:
            preparation.aborted.add(rid)

    def adapters(self) -> Iterator[str | None]:
        return (job.adapter for preparation in self._open for job in preparation.jobs)
