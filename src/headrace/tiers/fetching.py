"""The gate at which a request waits for its prefix to reach host memory."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field

from headrace.cache.pool import MISSING
from headrace.core.request import Handoff, Request
from headrace.scheduler.ticket import Ticket
from headrace.stores.peer import Peer
from headrace.stores.store import Store
from headrace.tiers.fetch import Fetch
from headrace.tiers.host import HostTier
from headrace.tiers.storage import Breaker

log = logging.getLogger(__name__)

_READERS = 4
# By prefetch policy, how long a store is waited for: seconds, and seconds for each token.
_PATIENCE = {"best_effort": (0, 0), "timeout": (1, 0.25 / 1024), "wait_complete": (math.inf, 0)}


@dataclass(eq=False)
class _Wait:
    deadline_s: float
    job: Future[None] = field(default_factory=Future)
    fetch: Fetch | None = None  # unless the job is another request's
    keys: frozenset[bytes] = frozenset()
    peer: Peer | None = None


class Fetching:
    """It never refuses a request: whatever has not come in time is computed."""

    def __init__(
        self,
        host: HostTier,
        store: Store | None,
        prefetch_policy: str,
        peer_of: Callable[[Handoff], Peer] | None,
        peer_timeout_s: float,
    ) -> None:
        self._host, self._store, self._patience = host, store, _PATIENCE[prefetch_policy]
        self._peer_of, self._peer_timeout_s = peer_of, peer_timeout_s
        self._breaker = Breaker("read from")
        self._readers = ThreadPoolExecutor(_READERS, "headrace-reader")
        self._waits: dict[int, _Wait] = {}
        host.on_restored = self.release

    def acquire(self, request: Request) -> bool:
        wait = self._waits.get(request.key)
        if wait is None or (wait.fetch is None and wait.job.done()):
            if (wait := self._begin(request, wait)) is None:
                return True
            self._waits[request.key] = wait
        return wait.job.done() or time.monotonic() >= wait.deadline_s

    def release(self, request: Request) -> None:
        wait = self._waits.pop(request.key, None)
        if wait is not None and (fetch := wait.fetch) is not None:
            fetch.cancelled.set()
            if wait.peer is not None:
                wait.peer.interrupt()
            wait.job.add_done_callback(lambda _: self._host.frames.unpin(fetch.pinned))

    def close(self) -> None:
        for wait in self._waits.values():
            if wait.fetch is not None:
                wait.fetch.cancelled.set()
        self._readers.shutdown(wait=False, cancel_futures=True)

    def _begin(self, request: Request, earlier: _Wait | None) -> _Wait | None:
        host, tokens = self._host, Ticket(request, 0).reusable
        if not (keys := host.keys_of(tokens, request.salt)):
            return None
        on_device = host.cache.survey(tokens, request.salt) != MISSING
        fetch = Fetch(host.frames, host.cache.retentions, host.identity, keys, on_device)
        lacking = keys[fetch.local_pages :]
        if self._peer_of is not None and request.handoff is not None:
            return self._from_peer(self._peer_of(request.handoff), fetch, lacking)
        if not lacking:
            return None
        if earlier is None:  # a burst, or the choices of one call, read a shared prefix once
            for other in self._waits.values():
                if lacking[0] in other.keys and not other.job.done():
                    return _Wait(other.deadline_s, other.job)
        if self._store is None or self._breaker.resting:
            return None
        least_s, token_s = self._patience
        deadline_s = time.monotonic() + least_s + token_s * len(lacking) * len(tokens) / len(keys)
        job = self._readers.submit(self._from_store, self._store, fetch)
        return _Wait(deadline_s, job, fetch, frozenset(lacking))

    def _from_store(self, store: Store, fetch: Fetch) -> None:
        if not (fetch.cancelled.is_set() or self._breaker.resting):
            with self._breaker.watching():
                fetch.from_store(store)

    def _from_peer(self, peer: Peer, fetch: Fetch, lacking: list[bytes]) -> _Wait | None:
        """A thread each, since they wait for prompts. With nothing lacking it frees the room."""
        deadline_s = time.monotonic() + self._peer_timeout_s
        wait = _Wait(deadline_s, fetch=fetch, keys=frozenset(lacking), peer=peer)

        def run() -> None:
            try:
                with closing(peer):
                    fetch.from_peer(peer, deadline_s)
            except OSError as error:
                if not fetch.cancelled.is_set():
                    peer.unlink()
                if lacking and (not fetch.cancelled.is_set() or time.monotonic() >= deadline_s):
                    log.warning("Computing a prompt here, for want of %s: %s", peer, error)
            finally:
                wait.job.set_result(None)

        threading.Thread(target=run, name="headrace-peer", daemon=True).start()
        return wait if lacking else None
