"""The gate at which a request waits for its media to be encoded, and the cache behind it."""

import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from safetensors import safe_open
from torch import Tensor

from headrace.core.errors import RequestError
from headrace.core.request import Kind, Medium, Request
from headrace.kernels.accelerator import runtime, side_stream

log = logging.getLogger(__name__)

Encode: TypeAlias = Callable[[Kind, dict[str, Tensor]], Tensor]


@dataclass(eq=False)
class _Entry:
    tokens: int
    users: dict[int, Medium] = field(default_factory=dict)  # by the key of a request
    embeddings: Tensor | None = None
    failure: RequestError | None = None


class Encodings:
    """Embeddings lie in host memory, so a long queue takes nothing from the KV pool.

    Those in use stay. A request that would take them past `budget_tokens` waits, unless it is
    alone. The encoder runs on a thread, and on a GPU in a stream, so steps go on beside it.
    """

    def __init__(self, encode: Encode, device: torch.device, budget_tokens: int) -> None:
        self.runs = 0
        self._encode = encode
        self._runtime, self._stream = runtime(device), side_stream(device)
        self._budget_tokens = budget_tokens
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # the longest unused first
        self._admitted: set[int] = set()
        self._next_in_line: int | None = None  # waits for room, and none may overtake it
        self._due: deque[_Entry] = deque()
        self._working = False
        self._lock = threading.Lock()

    def __getitem__(self, digest: bytes) -> Tensor:
        embeddings = self._entries[digest].embeddings
        assert embeddings is not None
        return embeddings

    def acquire(self, request: Request) -> bool:
        if not request.media:
            return True
        if request.key not in self._admitted and not self._admit(request):
            return False
        entries = [self._entries[medium.digest] for medium in request.media]
        for entry in entries:
            if entry.failure is not None:
                raise entry.failure
        return all(entry.embeddings is not None for entry in entries)

    def release(self, request: Request) -> None:
        if self._next_in_line == request.key:
            self._next_in_line = None
        if request.key not in self._admitted:
            return
        self._admitted.remove(request.key)
        for digest in {medium.digest for medium in request.media}:
            entry = self._entries[digest]
            with self._lock:
                del entry.users[request.key]
            self._entries.move_to_end(digest)
            if not entry.users and entry.embeddings is None:
                del self._entries[digest]

    def clear(self) -> None:
        self._evict(0)

    def _admit(self, request: Request) -> bool:
        if self._next_in_line not in (None, request.key):
            return False
        own = {medium.digest: len(medium.places) for medium in request.media}
        in_use = {digest: entry.tokens for digest, entry in self._entries.items() if entry.users}
        if in_use and sum((in_use | own).values()) > max(self._budget_tokens, sum(in_use.values())):
            self._next_in_line = request.key
            return False
        self._next_in_line = None
        self._admitted.add(request.key)
        with self._lock:
            for medium in request.media:
                if (entry := self._entries.get(medium.digest)) is None:
                    entry = self._entries[medium.digest] = _Entry(len(medium.places))
                    self._due.append(entry)
                entry.users[request.key] = medium
            if self._due and not self._working:
                self._working = True
                threading.Thread(target=self._work, name="headrace-encoder", daemon=True).start()
        self._evict(self._budget_tokens)
        return True

    def _evict(self, budget_tokens: int) -> None:
        excess = sum(entry.tokens for entry in self._entries.values()) - budget_tokens
        for digest, entry in list(self._entries.items()):
            if excess > 0 and not entry.users:
                excess -= self._entries.pop(digest).tokens

    def _work(self) -> None:
        """Ends when nothing is due: on a CPU, its idle OpenMP team would slow every step."""
        while True:
            with self._lock:
                if not self._due:
                    self._working = False
                    return
                entry = self._due.popleft()
                medium = next(iter(entry.users.values()), None)
            if medium is None:
                continue
            try:
                entry.embeddings = self._run(medium)
            except torch.OutOfMemoryError:
                message = f"the encoder ran out of memory on this {medium.kind}: send a smaller one"
                entry.failure = RequestError(message, status=413)
            except Exception:
                log.exception("The encoder failed")
                entry.failure = RequestError(f"the {medium.kind} could not be encoded", status=500)

    def _run(self, medium: Medium) -> Tensor:
        began_s, prefix, count = time.monotonic(), f"{medium.digest.hex()}.", len(medium.places)
        with safe_open(medium.inputs, "pt") as file:
            names = filter(lambda name: name.startswith(prefix), file.keys())
            inputs = {name.removeprefix(prefix): file.get_tensor(name) for name in names}
        with nullcontext() if self._stream is None else self._runtime.stream(self._stream):
            embeddings = self._encode(medium.kind, inputs | {"count": torch.tensor(count)}).cpu()
        if len(embeddings) != count:
            raise ValueError(f"{len(embeddings)} embeddings for the processor's {count} tokens")
        self.runs += 1
        log.debug(
            "Encoded %s as %d tokens in %.3f s", medium.kind, count, time.monotonic() - began_s
        )
        return embeddings
