"""Which adapters are loaded, and holding requests back until theirs can have a slot."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec

from headrace.core.adapters import Adapter, AdapterSource
from headrace.core.errors import LaunchError, RequestError
from headrace.core.request import Request
from headrace.engine.features.adapter_shelf import AdapterShelf, cannot_load
from headrace.engine.ranks.messages import DropAdapter, StockAdapter
from headrace.engine.ranks.team import Team


class AdapterGate:
    """Lets by the requests of as many adapters as there are slots, and all of the base's.

    While a request waits for a slot, the adapter with the fewest users admits no newcomers, so
    that busy adapters cannot starve it.
    """

    def __init__(self, team: Team, shelf: AdapterShelf) -> None:
        self._team, self._shelf, self._slots = team, shelf, shelf.slots.count
        self._host_limit = team.args.max_host_loras
        self._loaded: dict[str, Adapter] = {}  # by identity, the least recently used first
        self._pinned: set[str] = set()
        self._users: Counter[str] = Counter()
        self._admitted: set[int] = set()  # keys of requests, like the next
        self._without_slot: set[int] = set()
        self._yielding: str | None = None

    @property
    def controls(self) -> dict[str, Callable[..., Any]]:
        def load(source: dict[str, Any], folder: str) -> Any:
            return msgspec.to_builtins(self.load(AdapterSource(**source), folder))

        return {"load_adapter": load, "unload_adapter": self.unload}

    def load_those_of_launch(self) -> tuple[Adapter, ...]:
        try:
            return tuple(self.load(source, folder) for source, folder in self._shelf.at_launch)
        except RequestError as error:
            raise LaunchError(str(error)) from None

    def load(self, source: AdapterSource, folder: str) -> Adapter:
        if any(each.source.lora_name == source.lora_name for each in self._loaded.values()):
            raise RequestError(cannot_load(source, "that name is taken; unload it first"))
        if source.pinned and len(self._pinned) + 1 >= self._slots:
            problem = "one slot must stay unpinned; raise --max-loras-per-batch"
            raise RequestError(cannot_load(source, problem))
        adapter = self._stock(source, folder)
        self._loaded[adapter.identity] = adapter
        if source.pinned:
            self._pinned.add(adapter.identity)
        self._trim()
        return adapter

    def unload(self, identity: str) -> None:
        """Requests that have passed keep it until they end."""
        self._loaded.pop(identity, None)
        self._pinned.discard(identity)
        self._trim()

    def acquire(self, request: Request) -> bool:
        if (identity := request.adapter) is None:
            return True
        if (adapter := self._loaded.get(identity)) is None:
            raise RequestError("the request's adapter has been unloaded", field="lora_path")
        if identity == self._yielding and request.key not in self._without_slot:
            return False
        if identity not in self._users and not self._has_slot_for(identity):
            self._without_slot.add(request.key)
            if self._yielding is None:
                unpinned = (each for each in self._users if each not in self._pinned)
                self._yielding = min(unpinned, key=self._users.__getitem__, default=None)
            return False
        if identity not in self._shelf.host:
            self._stock(adapter.source, adapter.folder, identity)
        self._loaded[identity] = self._loaded.pop(identity)
        self._users[identity] += 1
        self._admitted.add(request.key)
        self._stop_waiting(request)
        self._trim()
        return True

    def release(self, request: Request) -> None:
        self._stop_waiting(request)
        if (identity := request.adapter) is None or request.key not in self._admitted:
            return
        self._admitted.remove(request.key)
        self._users[identity] -= 1
        if not self._users[identity]:
            del self._users[identity]
            if identity == self._yielding:
                self._yielding = None
            self._trim()

    def _has_slot_for(self, identity: str) -> bool:
        # An adapter may be pinned while others fill every slot, and must then wait too.
        taken = (
            self._users.keys() if identity in self._pinned else self._users.keys() | self._pinned
        )
        return len(taken) < self._slots

    def _stop_waiting(self, request: Request) -> None:
        self._without_slot.discard(request.key)
        if not self._without_slot:
            self._yielding = None

    def _stock(self, source: AdapterSource, folder: str, wanted: str | None = None) -> Adapter:
        self._team.tell_all(StockAdapter(source, folder, wanted))
        return self._shelf.stock(source, folder, wanted)

    def _trim(self) -> None:
        """Free the host's memory of what is unloaded, then of what exceeds its limit."""
        host = self._shelf.host
        for identity in host.keys() - self._loaded.keys() - self._users.keys():
            self._drop(identity)
        for identity in self._loaded:
            if self._host_limit is None or len(host) <= self._host_limit:
                break
            if identity in host and identity not in self._users and identity not in self._pinned:
                self._drop(identity)

    def _drop(self, identity: str) -> None:
        self._team.tell_all(DropAdapter(identity))
        self._shelf.drop(identity)
