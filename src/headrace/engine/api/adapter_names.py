"""The adapters as an API process knows them: by name. Every such process has the same list."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import msgspec
from msgspec import Struct, structs

from headrace.core.adapters import Adapter, AdapterSource, Text, locate
from headrace.core.errors import RequestError
from headrace.core.media import Family
from headrace.core.options import ServerArgs
from headrace.engine.api.peers import Peers
from headrace.engine.reports.status import model_name
from headrace.text.intake import Job
from headrace.text.params import convert

_UNLOAD_POLL_S = 0.02


class UnloadBody(Struct, frozen=True):
    lora_name: Text


class AdapterUpdate(Struct, frozen=True):
    """What came of loading or unloading an adapter."""

    success: bool
    error_message: str
    loaded_adapters: dict[str, str]  # the path by name

    def __bool__(self) -> bool:
        return self.success


class AdapterNames:
    """`call` runs a control of the engine. `in_use` gives the identities of open requests."""

    def __init__(
        self,
        args: ServerArgs,
        peers: Peers,
        call: Callable[..., Awaitable[Any]],
        in_use: Callable[[], Iterable[str | None]],
    ) -> None:
        self.by_name: dict[str, Adapter] = {}
        self._for_media: set[str] = set()
        self._args, self._peers, self._call, self._in_use = args, peers, call, in_use
        peers.offer("adapter_loaded", lambda adapter: self.learn(convert(adapter, Adapter)))
        peers.offer("adapter_leaving", self._forget)

    def learn(self, *adapters: Adapter) -> None:
        self.by_name |= {adapter.source.lora_name: adapter for adapter in adapters}

    def keep_for_media(self, family: Family) -> None:
        """Requests take these without naming them, and would all fail once they were unloaded."""
        self._for_media = {name for _, name in family.adapters} & self.by_name.keys()

    def named_by(self, model: str | None, lora_path: str | None = None) -> str | None:
        """The name in `BASE:ADAPTER` or of a listed model, or else `lora_path`."""
        base = model_name(self._args)
        if model and model != base:
            if model.startswith(f"{base}:"):
                return model.removeprefix(f"{base}:")
            if model in self.by_name:
                return model
            # The base's name is not checked. Without LoRA, `llama3:8b` is just such a name.
            if ":" in model and self._args.enable_lora:
                return model.partition(":")[2]
        return lora_path or None

    def resolve(self, job: Job) -> Job:
        """The job with its adapter's identity in place of the name."""
        if job.adapter is None:
            return job
        return structs.replace(job, adapter=self._find(job.adapter, "lora_path").identity)

    async def load(self, fields: dict[str, Any]) -> AdapterUpdate:
        return await self._outcome(self._load(fields))

    async def unload(self, fields: dict[str, Any]) -> AdapterUpdate:
        """New requests for it are refused at once. This returns when its open ones have ended."""
        return await self._outcome(self._unload(fields))

    async def _outcome(self, change: Awaitable[None]) -> AdapterUpdate:
        problem = ""
        try:
            # Left half done, the processes would disagree on what is loaded.
            await asyncio.shield(change)
        except RequestError as error:
            if error.status != 400:
                raise
            problem = str(error)
        paths = {name: adapter.source.lora_path for name, adapter in self.by_name.items()}
        return AdapterUpdate(not problem, problem, paths)

    async def _load(self, fields: dict[str, Any]) -> None:
        self._require_lora("lora_name")
        source = convert(fields, AdapterSource)
        folder = await asyncio.to_thread(locate, source.lora_path, self._args.download_dir)
        try:
            msgspec.json.encode((source, folder))
        except UnicodeEncodeError:
            raise RequestError("lora_name and lora_path must be valid text") from None
        adapter = await self._call("load_adapter", source=structs.asdict(source), folder=folder)
        await self._peers.ask_all("adapter_loaded", adapter=adapter)

    async def _unload(self, fields: dict[str, Any]) -> None:
        self._require_lora("lora_name")
        if (name := convert(fields, UnloadBody).lora_name) in self._for_media:
            raise RequestError(f"the model's media need {name}: replace it with --lora-paths")
        identity = self._find(name, "lora_name").identity
        await self._peers.ask_all("adapter_leaving", identity=identity)
        await self._call("unload_adapter", identity=identity)

    async def _forget(self, identity: str) -> None:
        self.by_name = {n: each for n, each in self.by_name.items() if each.identity != identity}
        while identity in self._in_use():
            await asyncio.sleep(_UNLOAD_POLL_S)

    def _find(self, name: str, field: str) -> Adapter:
        if name not in self.by_name:
            self._require_lora(field)
            raise RequestError(f"no adapter named {name[:256]!r} is loaded", field=field)
        return self.by_name[name]

    def _require_lora(self, field: str) -> None:
        if not self._args.enable_lora:
            raise RequestError(f"{field} names an adapter, which needs --enable-lora", field=field)
