"""Prepares the media of jobs: fetched, decoded and preprocessed, once for each content."""

import asyncio
import hashlib
import os
import resource
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Iterable
from contextlib import AsyncExitStack
from typing import Any, TypeVar

from msgspec.structs import replace

from headrace.core.errors import RequestError
from headrace.core.media import Family, family_of, why_text_only
from headrace.core.messages import Ready
from headrace.core.options import ServerArgs
from headrace.core.request import Kind
from headrace.engine.api.media_workers import Workers
from headrace.media.messages import Task
from headrace.media.prepared import Prepared, Spool
from headrace.text.chat import Chat, ChatTemplate
from headrace.text.intake import Intake, Job
from headrace.text.marks import Attachment, marked
from headrace.text.media_intake import MediaIntake
from headrace.text.pooling import PoolingIntake
from headrace.text.tokenizer import Tokenizer

T = TypeVar("T")

_DEFAULT_LIMITS: dict[Kind, int] = {"image": 64, "video": 8, "audio": 16}
_KEPT_FILES = 256


class Attachments:
    """For a model that takes only text, this starts nothing and refuses all media."""

    def __init__(self, args: ServerArgs, config: dict[str, Any]) -> None:
        self._args = args
        self.family = family_of(config)
        self._refusal = why_text_only(args, self.family)
        self.kinds = self.family.kinds if self.family and not self._refusal else ()
        self._limits = _DEFAULT_LIMITS | (args.limit_mm_data_per_request or {})
        self._pending: dict[bytes, asyncio.Task[list[Prepared]]] = {}
        self._kept: OrderedDict[bytes, tuple[list[Prepared], int]] = OrderedDict()  # with bytes
        if self.kinds:
            from headrace.media.sources import Sources  # aiohttp takes a while to import

            _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # one a medium
            self._sources, self._workers = Sources(args), Workers(args)

    async def intake(
        self, args: ServerArgs, tokenizer: Tokenizer, template: ChatTemplate, ready: Ready
    ) -> Intake:
        """Wait for the workers, and return the intake that goes with them."""
        if ready.pooling:
            self.close()
            self.kinds, self._refusal = (), why_text_only(self._args, self.family, pools=True)
            return PoolingIntake(args, tokenizer, template, ready)
        if not (self.family and self.kinds):
            return Intake(args, tokenizer, template, ready)
        self._dtype = "float32" if ready.device == "cpu" else ready.dtype
        greeting = await self._workers.greeting()
        return MediaIntake(self.family, greeting, args, tokenizer, template, ready)

    def close(self) -> None:
        if self.kinds:
            self._workers.close()

    async def prepare(self, jobs: list[Job]) -> list[Job]:
        """The jobs with their `media`."""
        if self.family is None and not any(job.attachments for job in jobs):
            return jobs
        checked = [self._checked(job) for job in jobs]
        if not any(checked):
            return jobs
        return await _all(map(self._prepare, jobs, checked))

    def _checked(self, job: Job) -> list[Attachment]:
        given = marked(job.prompt.messages)[1] if isinstance(job.prompt, Chat) else job.attachments
        if self.family and self.family.transcribes and len(given) + len(job.media) != 1:
            message = "this model needs one recording: use /v1/audio/transcriptions or audio_data"
            raise RequestError(message, field=job.field)
        counts: Counter[Kind] = Counter()
        for each in given:
            counts[each.kind] += 1
            if each.kind not in self.kinds:
                raise _about(each, self._refusal or f"this model takes no {each.kind}")
            if counts[each.kind] > (most := self._limits[each.kind]):
                flag = "--limit-mm-data-per-request"
                raise _about(each, f"a request may have {most} of kind {each.kind} ({flag})")
            if not isinstance(job.prompt, str | list | Chat):
                raise _about(each, "media cannot be combined with input_embeds")
        return given

    async def _prepare(self, job: Job, given: list[Attachment]) -> Job:
        assert self.family is not None
        loads = (
            self.load(each, job.namespace, _varies(self.family, each, given)) for each in given
        )
        media = []
        for each, clips in zip(given, await _all(loads), strict=True):
            if len(clips) > 1:
                raise _about(each, "it is longer than one clip: use /v1/audio/transcriptions")
            media += clips
        return replace(job, media=media) if media else job

    async def load(
        self, each: Attachment, namespace: object = (None, None), varied: bool = False
    ) -> list[Prepared]:
        """One medium, or the clips of a recording. Salts keep these caches apart too."""
        context = each.kind, varied, namespace, self._args.mm_process_config
        try:
            async with AsyncExitStack() as fetch:
                data = await fetch.enter_async_context(self._sources.read(each.source))
                digest = await asyncio.to_thread(_digest, context, data)
                if digest in self._kept:
                    self._kept.move_to_end(digest)
                    return self._kept[digest][0]
                if digest not in self._pending:
                    processing = self._process(each.kind, data, varied, digest)
                    work = asyncio.create_task(_holding(fetch.pop_all(), processing))
                    work.add_done_callback(_seen)
                    self._pending[digest] = work
                return await asyncio.shield(self._pending[digest])  # others may wait for it too
        except RequestError as error:
            raise _about(each, str(error), error.status) from None

    async def _process(
        self, kind: Kind, data: bytes, varied: bool, digest: bytes
    ) -> list[Prepared]:
        try:
            spool = Spool()
            task = Task(
                kind=kind,
                data=data,
                varied=varied,
                digest=digest,
                dtype=self._dtype,
                path=spool.path,
            )
            media = [Prepared(kind, item, spool) for item in await self._workers.run(task)]
        except OSError as error:
            raise RequestError(f"there is no room for it: {error.strerror}", status=503) from None
        finally:
            del self._pending[digest]
        self._kept[digest] = media, os.stat(spool.path).st_size
        excess = sum(size for _, size in self._kept.values()) - self._args.mm_cache_mb * 2**20
        while excess > 0 or len(self._kept) > _KEPT_FILES:
            excess -= self._kept.popitem(last=False)[1][1]
        return media


async def _all(work: Iterable[Awaitable[T]]) -> list[T]:
    """Once one fails, nothing more is fetched for the others."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _holding(fetch: AsyncExitStack, work: Awaitable[T]) -> T:
    """Fetches are few at a time, which bounds memory only if one lasts as long as its bytes."""
    async with fetch:
        return await work


def _seen(task: asyncio.Task[Any]) -> None:
    """If all who waited for it have left, asyncio would log its failure."""
    if not task.cancelled():
        task.exception()


def _varies(family: Family, each: Attachment, given: list[Attachment]) -> bool:
    if family.varies is None:
        return False
    kind, company, least = family.varies
    return each.kind == kind and sum(x.kind == company for x in given if x is not each) >= least


def _digest(context: object, data: bytes) -> bytes:
    return hashlib.sha256(hashlib.sha256(data).digest() + ascii(context).encode()).digest()


def _about(each: Attachment, problem: str, status: int = 400) -> RequestError:
    return RequestError(
        f"{each.field}: {problem}", field=each.field.partition("[")[0], status=status
    )
