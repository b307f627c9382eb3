"""Sessions: the tokens of earlier turns, kept so that a client sends only what is new.

A session holds no KV. Its next turn finds that in the prefix cache, or computes it again.
"""

import uuid
from collections import OrderedDict
from typing import Annotated, TypeAlias

import numpy as np
from msgspec import Meta, Struct

from headrace.core.arrays import Ints
from headrace.core.errors import RequestError

Id: TypeAlias = Annotated[str, Meta(min_length=1, max_length=256)]

MAX_SESSIONS = 2**14
MAX_TOKENS = 2**24  # in all turns together
_TURN_TOKENS = 256  # the memory of an empty turn, so that short ones are bounded too


class OpenSession(Struct, frozen=True):
    capacity_of_str_len: int | None = None  # has no effect
    session_id: Id | None = None
    streaming: bool | None = None


class SessionParams(Struct, frozen=True):
    id: Id
    rid: Id | None = None  # the turn to continue; without one, the prompt stands alone
    offset: int | None = None  # where to cut that turn's tokens, as in a slice; 0 keeps all
    drop_previous_output: bool | None = None
    replace: bool | None = None  # forget the turns that followed `rid`


class _Turn(Struct, frozen=True):
    tokens: Ints
    prompt_tokens: int
    parent: str | None


class Sessions:
    """Beyond its bounds, it forgets the session or the turn that was used longest ago."""

    def __init__(
        self, api_processes: int, max_sessions: int = MAX_SESSIONS, max_tokens: int = MAX_TOKENS
    ) -> None:
        self._api_processes = api_processes
        self._max_sessions = max_sessions
        self._spare_tokens = max_tokens
        self._sessions: OrderedDict[str, dict[str, _Turn]] = OrderedDict()
        self._by_use: OrderedDict[tuple[str, str], None] = OrderedDict()

    def open(self, asked: OpenSession) -> str:
        if self._api_processes > 1:
            raise RequestError("sessions live in one process, so they need --api-processes 1")
        if asked.streaming:
            raise RequestError("streaming sessions are not supported", field="streaming")
        name = asked.session_id or uuid.uuid4().hex
        if name in self._sessions:
            raise RequestError(f"session {name!r} is already open", field="session_id")
        if len(self._sessions) == self._max_sessions:
            self.close(next(iter(self._sessions)))
        self._sessions[name] = {}
        return name

    def close(self, name: str) -> None:
        for rid in list(self._sessions.get(name, ())):
            self._forget(name, rid)
        self._sessions.pop(name, None)

    def history(self, params: SessionParams) -> Ints | None:
        """The tokens that come before the new prompt."""
        if params.id not in self._sessions:
            raise RequestError(f"session {params.id!r} is not open", field="session_params")
        self._sessions.move_to_end(params.id)
        if params.rid is None:
            return None
        if (turn := self._sessions[params.id].get(params.rid)) is None:
            message = f"session {params.id!r} has no finished turn {params.rid!r}"
            raise RequestError(message, field="session_params")
        self._by_use.move_to_end((params.id, params.rid))
        tokens = turn.tokens[: turn.prompt_tokens] if params.drop_previous_output else turn.tokens
        return tokens[: params.offset or None]

    def make_way(self, params: SessionParams) -> None:
        """Carry out `replace`."""
        turns, replaced = self._sessions.get(params.id, {}), {params.rid}
        for rid, turn in list(turns.items()):  # parents come first
            if params.rid is None or turn.parent in replaced:
                replaced.add(rid)
                self._forget(params.id, rid)

    def record(self, params: SessionParams, rid: str, prompt: Ints, output: list[int]) -> None:
        if (turns := self._sessions.get(params.id)) is None:
            return  # closed while the turn ran
        if rid in turns:
            self._forget(params.id, rid)
        tokens = np.concatenate([prompt, np.array(output, np.int32)])
        turns[rid] = _Turn(tokens, len(prompt), params.rid)
        self._by_use[params.id, rid] = None
        self._spare_tokens -= len(tokens) + _TURN_TOKENS
        while self._spare_tokens < 0:
            self._forget(*next(iter(self._by_use)))

    def _forget(self, name: str, rid: str) -> None:
        self._spare_tokens += len(self._sessions[name].pop(rid).tokens) + _TURN_TOKENS
        del self._by_use[name, rid]
