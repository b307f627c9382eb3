"""Streaming requests to a server, and timing their tokens.

A chunk is decoded only as far as its counts: text that is not scored stays undecoded bytes.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable
from typing import Any

import aiohttp
import msgspec
from msgspec import Raw, Struct

from headrace.bench.datasets import Sample
from headrace.bench.options import Backend
from headrace.bench.records import Record
from headrace.bench.report import Outcome
from headrace.core.errors import LaunchError
from headrace.text.params import SamplingParams


class _Counts(Struct, gc=False):
    """The native `meta_info`, or OpenAI's `usage`."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    prompt_tokens_details: dict[str, Any] | None = None
    finish_reason: dict[str, Any] | None = None


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Chunk(Struct, gc=False):
    text: Raw = Raw(b'""')
    output_ids: Raw = Raw(b"null")
    meta_info: _Counts | None = None
    choices: list[_Choice] = []
    usage: _Counts | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class _Failure(Exception):
    pass


class _Stream:
    """Fills in an outcome from the chunks of either kind of route."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._sent_s = time.perf_counter()
        self._last_s: float | None = None
        self._counts: _Counts | None = None
        self._reason: str | None = None

    def read(self, chunk: _Chunk, now_s: float) -> None:
        if chunk.error is not None:
            raise _Failure(_message(chunk.error))
        scored = self._outcome.expected is not None
        if (meta := chunk.meta_info) is not None:
            before = self._counts.completion_tokens if self._counts else 0
            self._counts, self._reason = meta, (meta.finish_reason or {}).get("type")
            self._mark(meta.completion_tokens - before, now_s)
            if scored:
                ids = msgspec.json.decode(chunk.output_ids)
                is_delta = ids is not None and len(ids) < meta.completion_tokens
                earlier = self._outcome.text if is_delta else ""
                self._outcome.text = earlier + msgspec.json.decode(chunk.text)
        for choice in chunk.choices:
            text = choice.delta.content if choice.delta else choice.text
            self._reason = choice.finish_reason or self._reason
            if text or (choice.delta and choice.delta.reasoning_content):
                self._mark(1, now_s)  # these routes do not count a chunk's tokens
            if scored and text:
                self._outcome.text += text
        self._counts = chunk.usage or self._counts

    def _mark(self, tokens: int, now_s: float) -> None:
        if tokens <= 0:
            return
        if self._last_s is None:
            self._outcome.first_token_s = now_s - self._sent_s
        else:
            self._outcome.gaps_s += [(now_s - self._last_s) / tokens] * tokens
        self._last_s = now_s

    def close(self) -> None:
        outcome, counts = self._outcome, self._counts
        if self._reason is None:
            raise _Failure("the stream ended before the request did")
        if self._reason in ("abort", "error"):
            raise _Failure("the server aborted the request")
        if counts is None:
            raise _Failure("the server reported no token counts")
        outcome.latency_s = time.perf_counter() - self._sent_s
        if self._last_s is None:  # none of its tokens had any text
            outcome.first_token_s = outcome.latency_s
        details = counts.prompt_tokens_details or {}
        outcome.cached_tokens = details.get("cached_tokens") or counts.cached_tokens
        outcome.prompt_tokens = counts.prompt_tokens
        outcome.output_tokens = counts.completion_tokens


def _message(error: Any) -> str:
    if isinstance(error, dict):
        return _message(error.get("error") or error.get("message") or str(error))
    return str(error)[:300]


async def refusal(reply: aiohttp.ClientResponse) -> str:
    body: Any = (await reply.text(errors="replace")).strip()
    with contextlib.suppress(msgspec.DecodeError):
        body = msgspec.json.decode(body)
    return f"HTTP {reply.status}: {_message(body)}"


def check_native_extra(extra: Record) -> None:
    """Refuse what would be dropped or miscounted without a word."""
    flag, params = "--extra-request-body", extra.get("sampling_params") or {}
    if misplaced := extra.keys() & {*SamplingParams.__struct_fields__, "max_tokens"}:
        raise LaunchError(f'{flag}: put {min(misplaced)!r} inside "sampling_params"')
    if not isinstance(params, dict) or params.get("n") not in (None, 1):
        raise LaunchError(f'{flag}: "sampling_params" must be an object, with no n above 1')


def native_fields(sample: Sample, extra: Record) -> Record:
    """The fields of `/generate` that `Engine.generate` takes too."""
    params = {
        "temperature": 0.0,
        "max_new_tokens": sample.output_tokens,
        "ignore_eos": sample.ignore_eos,
    }
    return extra | {"sampling_params": params | (extra.get("sampling_params") or {})}


class Traffic:
    def __init__(
        self, http: aiohttp.ClientSession, url: str, backend: Backend, model: str, extra: Record
    ) -> None:
        self._http = http
        self._url = url
        self._backend = backend
        self._model = model
        self._extra = extra

    async def run(
        self,
        samples: list[Sample],
        rate: float,
        concurrency: int | None,
        seed: int,
        on_end: Callable[[Outcome], None],
    ) -> list[Outcome]:
        """Poisson arrivals. A request's clock starts once `concurrency` lets it be sent."""
        gate, rng = asyncio.Semaphore(concurrency or len(samples)), random.Random(seed)

        async def one(sample: Sample) -> Outcome:
            async with gate:
                outcome = await self.send(sample)
            on_end(outcome)
            return outcome

        tasks, due_s = [], time.perf_counter()
        for sample in samples:
            # Arrivals keep to a timetable, so that late wake-ups do not lower the rate.
            await asyncio.sleep(max(due_s - time.perf_counter(), 0))
            tasks.append(asyncio.create_task(one(sample)))
            due_s += rng.expovariate(rate)
        return await asyncio.gather(*tasks)

    async def send(self, sample: Sample) -> Outcome:
        route, body = self._request(sample)
        data, outcome = msgspec.json.encode(body | {"stream": True}), Outcome(sample.answer)
        stream, rest = _Stream(outcome), b""
        try:
            async with self._http.post(self._url + route, data=data) as reply:
                if reply.status != 200:
                    raise _Failure(await refusal(reply))
                async for part in reply.content.iter_any():
                    now_s = time.perf_counter()
                    *lines, rest = (rest + part).split(b"\n")
                    for line in lines:
                        if line.startswith((b"data: {", b"data:{")):
                            stream.read(_decode(line[5:]), now_s)
            stream.close()
        except _Failure as failure:
            outcome.error = str(failure)
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
            outcome.error = f"{type(error).__name__}: {error}"
        return outcome

    def _request(self, sample: Sample) -> tuple[str, Record]:
        if self._backend == "sglang":
            field = "text" if isinstance(sample.prompt, str) else "input_ids"
            return "/generate", {field: sample.prompt} | native_fields(sample, self._extra)
        body = {
            "model": self._model,
            "temperature": 0.0,
            "max_tokens": sample.output_tokens,
            "ignore_eos": sample.ignore_eos,
            "stream_options": {"include_usage": True},
        } | self._extra
        if self._backend == "sglang-oai-chat":
            messages = [{"role": "user", "content": sample.prompt}]
            return "/v1/chat/completions", body | {"messages": messages}
        return "/v1/completions", body | {"prompt": sample.prompt}
