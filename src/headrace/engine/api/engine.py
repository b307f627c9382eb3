"""`Engine`: the whole engine as a Python object.

Its client runs on an event loop in a thread of its own, so any thread or loop may call it.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from msgspec import Struct
from tqdm import tqdm

from headrace.core.errors import LaunchError, RequestError
from headrace.core.options import ServerArgs, refuse_replicas
from headrace.engine.api.adapter_names import AdapterUpdate
from headrace.engine.api.client import Client
from headrace.engine.api.generation import Generation
from headrace.engine.api.labels import LabelCall, LabelScores
from headrace.engine.api.link import ENGINE_MODULE, Link
from headrace.engine.api.native import KNOWN_FIELDS, NativeCall, Reply, widen
from headrace.engine.api.sessions import OpenSession
from headrace.engine.api.trainer_methods import TrainerMethods
from headrace.engine.api.vectors import UNSUPPORTED, EncodeBody, PairCall, VectorCall
from headrace.engine.logs import show_logs
from headrace.engine.reports import status
from headrace.text.params import convert

Value = TypeVar("Value")

_EXIT_GRACE_S = 5.0
_NUMBERS = frozenset({int, float})


class Flushed(Struct, frozen=True):
    """Whether the cache was emptied, which it is not while requests run."""

    success: bool

    def __bool__(self) -> bool:
        return self.success


class TextSide(Struct, frozen=True):
    """What evaluation harnesses read of SGLang's `tokenizer_manager`."""

    tokenizer: Any  # that of Transformers; None with `skip_tokenizer_init`
    context_len: int


class Engine(TrainerMethods):
    """Takes the flags of `headrace serve` as keywords, or a `ServerArgs`."""

    _module = ENGINE_MODULE

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        *,
        server_args: ServerArgs | None = None,
        **options: Any,
    ) -> None:
        if server_args is None:
            server_args = ServerArgs(model_path, **{"log_level": "error"} | options)
        elif model_path is not None or options:
            raise LaunchError("give either server_args or keywords")
        refuse_replicas(server_args)
        self.server_args = server_args
        show_logs(server_args.log_level)
        self._owner = os.getpid()
        self._lock = threading.RLock()  # an abandoned stream may be collected while it is held
        self._open = True
        self._link = Link(server_args, self._module)
        try:
            self._client = Client(server_args, self._link)
        except BaseException:
            self._link.close()
            raise
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="headrace", daemon=True)
        self._thread.start()
        atexit.register(self.shutdown)
        try:
            self._run(self._client.start())
        except BaseException:
            self.shutdown()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: dict[str, Any] | list[dict[str, Any]] | None = None,
        input_ids: Any = None,
        image_data: Any = None,
        **fields: Any,
    ) -> Any:
        """A reply, a list of them for a batch or `n > 1`, or with `stream=True` an iterator.

        The other keywords are the fields of `/generate`. A bad request raises `ValueError`.
        """
        call = self._call(prompt, sampling_params, input_ids, fields | {"image_data": image_data})
        if call.streamed:
            return iter(self._run(self._open_stream(call)))
        return self._run(self._complete(call))

    async def async_generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: dict[str, Any] | list[dict[str, Any]] | None = None,
        input_ids: Any = None,
        image_data: Any = None,
        **fields: Any,
    ) -> Any:
        """As `generate`. Cancelling it aborts the request."""
        call = self._call(prompt, sampling_params, input_ids, fields | {"image_data": image_data})
        if call.streamed:
            return aiter(await asyncio.wrap_future(self._spawn(self._open_stream(call))))
        return await asyncio.wrap_future(self._spawn(self._complete(call)))

    def score(
        self,
        query: str | list[int],
        items: str | list[str] | list[list[int]],
        label_token_ids: list[int],
        apply_softmax: bool = False,
        item_first: bool = False,
        *,
        lora_path: str | None = None,
    ) -> LabelScores:
        """For each item, the probability that each label comes next after the query and it."""
        work = self._score(query, items, label_token_ids, apply_softmax, item_first, lora_path)
        return self._run(work)

    async def async_score(
        self,
        query: str | list[int],
        items: str | list[str] | list[list[int]],
        label_token_ids: list[int],
        apply_softmax: bool = False,
        item_first: bool = False,
        *,
        lora_path: str | None = None,
    ) -> LabelScores:
        work = self._score(query, items, label_token_ids, apply_softmax, item_first, lora_path)
        return await asyncio.wrap_future(self._spawn(work))

    def encode(self, prompt: Any = None, **fields: Any) -> Any:
        """A reply with an `embedding`, or a list of them. The keywords are those of `/encode`."""
        return self._run(self._pool(self._vector_call(prompt, fields)))

    async def async_encode(self, prompt: Any = None, **fields: Any) -> Any:
        return await asyncio.wrap_future(self._spawn(self._pool(self._vector_call(prompt, fields))))

    def rerank(self, prompt: list[list[str]]) -> Any:
        """For each pair of a query and a document, a reply whose `embedding` is its score."""
        return self._run(self._pool(PairCall.native(self._client, {"text": _plain(prompt)})))

    def open_session(
        self, capacity_of_str_len: int | None = None, session_id: str | None = None
    ) -> str:
        """The id to give in `session_params`."""
        given = {"capacity_of_str_len": capacity_of_str_len, "session_id": session_id}
        return self._run(_called(self._client.sessions.open, convert(given, OpenSession)))

    def close_session(self, session_id: str) -> None:
        self._run(_called(self._client.sessions.close, session_id))

    def load_lora_adapter(
        self, lora_name: str, lora_path: str | os.PathLike[str], pinned: bool = False
    ) -> AdapterUpdate:
        """Load a PEFT adapter, which `generate` then takes by name as `lora_path`."""
        fields = {"lora_name": lora_name, "lora_path": os.fspath(lora_path), "pinned": pinned}
        return self._run(self._client.adapters.load(fields))

    def unload_lora_adapter(self, lora_name: str) -> AdapterUpdate:
        """Returns once the adapter's open requests have ended."""
        return self._run(self._client.adapters.unload({"lora_name": lora_name}))

    def start_profile(self, **options: Any) -> None:
        """Record the engine process with torch's profiler. Takes the fields of `/start_profile`."""
        self._run(self._client.start_profile(**options))

    def stop_profile(self) -> str:
        """End the recording, and return the path of its trace."""
        return self._run(self._client.stop_profile())

    @property
    def tokenizer_manager(self) -> TextSide:
        tokenizer = self._client.tokenizer
        reference = tokenizer.reference if tokenizer.loaded else None
        return TextSide(reference, self._client.intake.max_tokens)

    def flush_cache(self, *, timeout: float = 0.0) -> Flushed:
        """Forget every cached prefix. The result is false if requests outlast `timeout` seconds."""
        return Flushed(self._run(self._client.flush_cache({"timeout": timeout})))

    def get_server_info(self) -> dict[str, Any]:
        return status.server_info(self._client.current_args, self._client.ready, self._client.load)

    def get_model_info(self) -> dict[str, Any]:
        return status.model_info(
            self._client.current_args, self._client.tokenizer.config, self._client.ready
        )

    def shutdown(self) -> None:
        """End the engine process and fail open requests. Calling it again does nothing."""
        if self._forked:
            return
        with self._lock:
            if not self._open:
                return
            stopping = self._spawn(self._stop())
            self._open = False
        atexit.unregister(self.shutdown)
        stopping.result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._link.close(_EXIT_GRACE_S)
        self._loop.close()

    @property
    def _forked(self) -> bool:
        """A fork has no thread to run the loop, and perhaps a lock that nobody will release."""
        return os.getpid() != self._owner

    def _call(self, prompt: Any, params: Any, input_ids: Any, fields: dict[str, Any]) -> NativeCall:
        if unknown := fields.keys() - KNOWN_FIELDS:
            raise TypeError(f"generate() has no argument {min(unknown)!r}")
        given = {"text": prompt, "sampling_params": params, "input_ids": input_ids} | fields
        return NativeCall(self._client, _plain(given))

    def _vector_call(self, prompt: Any, fields: dict[str, Any]) -> VectorCall:
        if unknown := fields.keys() - {*EncodeBody.__struct_fields__, *UNSUPPORTED}:
            raise TypeError(f"encode() has no argument {min(unknown)!r}")
        return VectorCall.native(self._client, _plain({"text": prompt} | fields))

    def _spawn(self, work: Coroutine[Any, Any, Value]) -> Future[Value]:
        if self._forked:
            work.close()
            advice = "call it from threads of the process that made it, or use a server"
            raise RequestError(f"an engine does not work in a forked process; {advice}", status=503)
        with self._lock:
            if self._open:
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        raise RequestError("the engine was shut down", status=503)

    def _run(self, work: Coroutine[Any, Any, Value]) -> Value:
        future = self._spawn(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this aborts the request

    def _abort(self, generation: Generation) -> None:
        if self._forked:
            return
        with self._lock:
            if self._open:
                self._loop.call_soon_threadsafe(generation.abort)

    async def _open_stream(self, call: NativeCall) -> "_Stream":
        return _Stream(self, call, await self._client.generate(call.jobs(), streamed=True))

    async def _complete(self, call: NativeCall) -> Reply | list[Reply]:
        with await self._client.generate(call.jobs(), streamed=False) as generation:
            if len(generation.sequences) == 1:
                await generation.finished()
            else:
                await _finish_with_progress(generation)
            return call.whole(generation.sequences)

    async def _score(self, *arguments: Any) -> LabelScores:
        names = ("query", "items", "label_token_ids", "apply_softmax", "item_first", "lora_path")
        call = LabelCall(self._client, _plain(dict(zip(names, arguments, strict=True))))
        with await self._client.generate(call.jobs(), streamed=False) as generation:
            await _finish_with_progress(generation)
            return call.scores(generation.sequences)

    async def _pool(self, call: VectorCall) -> Reply | list[Reply]:
        with await self._client.generate(call.jobs(), streamed=False) as generation:
            await _finish_with_progress(generation)
            return call.whole(generation.sequences)

    async def _stop(self) -> None:
        self._client.stop()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*others, return_exceptions=True)  # each gives its caller the error


class _Stream:
    """A generation's chunks, for either kind of loop. Dropping it aborts the generation."""

    def __init__(self, engine: Engine, call: NativeCall, generation: Generation) -> None:
        self._engine = engine
        self._call = call
        self._generation = generation
        self._so_far: dict[int, Reply] = {}

    def __iter__(self) -> Iterator[Reply]:
        while chunks := self._engine._run(self._next()):
            yield from chunks

    async def __aiter__(self) -> AsyncIterator[Reply]:
        while chunks := await asyncio.wrap_future(self._engine._spawn(self._next())):
            for chunk in chunks:
                yield chunk

    def __del__(self) -> None:
        self._engine._abort(self._generation)

    async def _next(self) -> list[Reply]:
        chunks = []
        for sequence in await self._generation.changes():
            chunk = self._call.chunk(sequence)
            if not self._engine.server_args.incremental_streaming_output:
                widen(chunk, self._so_far.setdefault(sequence.index, {}))
            chunks.append(chunk)
        return chunks


async def _called(function: Callable[..., Value], *arguments: Any) -> Value:
    """Lets a plain function run on the client's loop, which owns what it touches."""
    return function(*arguments)


async def _finish_with_progress(generation: Generation) -> None:
    """The bar appears only on a terminal, and only if the batch takes a while."""
    total, tokens = len(generation.sequences), 0
    with tqdm(total=total, desc="Generating", unit="seq", disable=None, delay=0.5) as bar:
        while ended := list(await generation.changes()):
            tokens += sum(len(sequence.output.tokens) for sequence in ended)
            bar.set_postfix(tokens=tokens, refresh=False)
            bar.update(len(ended))


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars as the lists and numbers that JSON would hold."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return value if value and _NUMBERS.issuperset(map(type, value)) else [*map(_plain, value)]
    return value.tolist() if hasattr(value, "tolist") else value
