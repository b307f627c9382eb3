"""One line of a program's execution: its queue of steps, and the thread that works it off.

The thread lives only while steps are queued. After a failure the rest are dropped, so whoever
waits is always woken.
"""

import logging
import threading
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from headrace.lang.endpoint import Meta, RuntimeEndpoint
from headrace.lang.expressions import Begin, End, Gen, Image, Select, Step
from headrace.lang.transcript import Transcript
from headrace.text.marks import MARKS

log = logging.getLogger(__name__)


class Branch:
    """`changed` guards every public field, and is notified whenever one changes."""

    def __init__(self, backend: RuntimeEndpoint, defaults: dict[str, Any], stream: bool) -> None:
        self.changed = threading.Condition()
        self.transcript = Transcript()
        self.pieces: list[tuple[str | None, str]] = []  # the text as it grew, by variable
        self.variables: dict[str, Any] = {}
        self.meta: dict[str, Meta] = {}
        self.owed: Counter[str | None] = Counter()  # queued steps, by the variable that they set
        self.error: Exception | None = None
        self._backend = backend
        self._defaults = defaults
        self._stream = stream
        self._steps: deque[Step] = deque()  # the first is the one being done

    @property
    def idle(self) -> bool:
        return not self._steps

    def submit(self, steps: Iterable[Step]) -> None:
        with self.changed:
            if self.error is not None:
                return
            was_idle = self.idle
            for step in steps:
                self._steps.append(step)
                self.owed[_variable(step)] += 1
            if was_idle and self._steps:
                threading.Thread(target=self._work, name="headrace-program", daemon=True).start()

    def fail(self, error: Exception) -> None:
        """Call it only when idle, or from the working thread."""
        with self.changed:
            if self.error is None:
                log.warning("A program failed: %s", error)
                self.error = error
            self._steps.clear()
            self.changed.notify_all()

    def wait(self) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.idle)

    def fork(self, count: int) -> list["Branch"]:
        """The shared text is computed once here, so that every copy finds it in the cache."""
        self.wait()
        if count > 1 and self.transcript.written and self.error is None:
            try:
                self._backend._prefill(self.transcript)
            except Exception as error:
                self.fail(error)
        copies = [Branch(self._backend, self._defaults, self._stream) for _ in range(count)]
        for copy in copies:
            copy.transcript, copy.error = self.transcript, self.error
            copy.pieces = [(None, self.transcript.written)]
            copy.variables, copy.meta = dict(self.variables), dict(self.meta)
            copy.owed = +self.owed
        return copies

    def _work(self) -> None:
        while True:
            step = self._steps[0]
            try:
                self._do(step)
            except Exception as error:
                return self.fail(error)
            with self.changed:
                self.owed[_variable(self._steps.popleft())] -= 1
                self.changed.notify_all()
                if self.idle:
                    return None

    def _do(self, step: Step) -> None:
        transcript = self.transcript
        match step:
            case str():
                self._advance(transcript.add(step))
            case Begin(role):
                self._advance(transcript.begin(role, self._backend._load_template()))
            case End(role):
                self._advance(transcript.end(role))
            case Image(data):
                images = (*transcript.images, data)
                self._advance(replace(transcript.add(MARKS["image"]), images=images))
            case Gen(name, settings):
                settings = self._defaults | settings
                self._take(name, self._backend._generate(transcript, settings, self._stream))
            case Select(name):
                self._take(name, [self._backend._select(transcript, step)])

    def _take(self, name: str | None, pieces: Iterable[tuple[str, Meta]]) -> None:
        value = ""
        for text, meta in pieces:
            value += text
            with self.changed:
                if name is not None:
                    self.meta[name] = meta
                self._advance(self.transcript.add(text), name)
        if name is not None:
            with self.changed:
                self.variables[name] = value

    def _advance(self, transcript: Transcript, name: str | None = None) -> None:
        with self.changed:
            self.pieces.append((name, transcript.written[len(self.transcript.written) :]))
            self.transcript = transcript
            self.changed.notify_all()


def _variable(step: Step) -> str | None:
    return step.name if isinstance(step, Gen | Select) else None
