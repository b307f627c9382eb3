"""The API's side of updates, pauses and releases, which the routes and `Engine` share."""

import asyncio
import base64
import binascii
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct

from headrace.core import updates
from headrace.core.errors import RequestError
from headrace.core.options import ServerArgs
from headrace.engine.api.peers import Peers
from headrace.text.params import convert

Fields: TypeAlias = dict[str, Any]
Version: TypeAlias = Annotated[str, Meta(max_length=256)] | int

_DRAIN_POLL_S = 0.02
_BETWEEN_BEGIN_AND_END = "batch"


class UpdateOptions(Struct, frozen=True, kw_only=True):
    weight_version: Version | None = None
    abort_all_requests: bool | None = None
    flush_cache: bool | None = None  # no effect: old pages are never used again


class SerializedTensors(Struct, frozen=True):
    serialized_named_tensors: list[str]
    load_format: Literal["flattened_bucket"] | None = None  # the bytes tell this too


class Pause(Struct, frozen=True):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class NewVersion(Struct, frozen=True):
    new_version: Version
    abort_all_requests: bool = True


class NamedWeight(Struct, frozen=True):
    name: updates.Name
    truncate_size: Annotated[int, Meta(ge=0, lt=2**31)] = 100


class WeightCalls:
    """Every API process knows the version. `relabel` gives a new one to this one's requests."""

    def __init__(
        self,
        args: ServerArgs,
        peers: Peers,
        call: Callable[..., Awaitable[Any]],
        relabel: Callable[[str], None],
    ) -> None:
        self.version, self.model_path = args.weight_version, args.model_path
        self.serving = True  # neither paused, nor without its weights or pages
        self._peers, self._call, self._relabel = peers, call, relabel
        peers.offer("weights", self._learn)

    async def update(self, order: updates.Update, fields: Fields) -> int:
        """Unless paused, running requests end first. Returns how many others were kept waiting."""
        options = convert(fields, UpdateOptions)
        if options.abort_all_requests:
            await self._abort_all()
        news = {"model_path": order.model_path} if isinstance(order, updates.FromDisk) else {}
        if options.weight_version is not None:
            news["version"] = str(options.weight_version)
        holder = uuid.uuid4().hex
        try:
            await self._hold(holder)
        except BaseException:
            await self._let_go(holder)
            raise
        # The engine goes through with it even if the caller leaves, so the labels must follow.
        return await asyncio.shield(self._carry_out(order, news, holder))

    async def update_from_bytes(self, fields: Fields) -> None:
        texts = convert(fields, SerializedTensors).serialized_named_tensors
        try:
            parts = [base64.b64decode(text, validate=True) for text in texts]
        except (binascii.Error, ValueError):
            raise RequestError("serialized_named_tensors must hold base64") from None
        await self.update(updates.FromBytes(parts), fields)

    async def begin(self) -> None:
        """Nothing is generated until `end`, so that several updates count as one."""
        await self._hold(_BETWEEN_BEGIN_AND_END)

    async def end(self) -> None:
        await self._call("let_go", holder=_BETWEEN_BEGIN_AND_END)

    async def rename(self, fields: Fields) -> str:
        asked = convert(fields, NewVersion)
        if asked.abort_all_requests:
            await self._abort_all()
        await self._announce(version=str(asked.new_version))
        return str(asked.new_version)

    async def pause(self, fields: Fields) -> None:
        if (mode := convert(fields, Pause).mode) == "abort":
            await self._abort_all()
        await self._announcing(self._call("pause", mode=mode))

    async def go_on(self) -> None:
        await self._announcing(self._call("continue"))

    async def move_memory(self, order: updates.ReleaseMemory | updates.ResumeMemory) -> None:
        await self._announcing(self.tend(order))

    async def leading_rows(self, fields: Fields) -> list[Any]:
        asked = convert(fields, NamedWeight)
        read = await self.tend(updates.ReadRows(asked.name, 0, asked.truncate_size))
        return await asyncio.to_thread(_as_lists, read["rows"])

    async def tend(self, order: updates.WeightOrder) -> Any:
        return await self._call("tend", order=msgspec.to_builtins(order, builtin_types=[bytes]))

    async def _abort_all(self) -> None:
        await self._peers.ask_all("abort", rid=None)  # the engine knows none that is being prepared
        await self._call("abort_all")

    async def _carry_out(self, order: updates.Update, news: dict[str, str], holder: str) -> int:
        learnt: dict[str, str] = {}
        try:
            await self.tend(order)
            learnt = news
        finally:
            try:
                await self._peers.ask_all("flushed")
                waiting = await self._announce(**learnt)
            finally:
                await self._let_go(holder)
        return waiting

    async def _let_go(self, holder: str) -> None:
        with suppress(RequestError):  # the engine is gone
            await self._call("let_go", holder=holder)

    async def _hold(self, holder: str) -> None:
        while not await self._call("hold", holder=holder):
            await asyncio.sleep(_DRAIN_POLL_S)

    async def _announcing(self, change: Awaitable[Any]) -> None:
        try:
            await change
        finally:
            await self._announce()

    async def _announce(self, **news: str) -> int:
        standing = await self._call("standing")
        await self._peers.ask_all("weights", serving=standing["serving"], **news)
        return standing["requests"]

    def _learn(self, serving: bool, version: str | None = None, model_path: str = "") -> None:
        self.serving, self.model_path = serving, model_path or self.model_path
        if version is not None and version != self.version:
            self._relabel(version)
            self.version = version


def _as_lists(data: bytes) -> list[Any]:
    """An API process has no torch, and NumPy no bfloat16."""
    import numpy as np
    from safetensors import deserialize

    [(_, rows)] = deserialize(data)
    if rows["dtype"] == "BF16":
        values = (np.frombuffer(rows["data"], "<u2").astype("<u4") << 16).view("<f4")
    else:
        values = np.frombuffer(rows["data"], {"F16": "<f2", "F32": "<f4"}[rows["dtype"]])
    return values.reshape(rows["shape"]).tolist()
