"""`/generate`, the native route."""

from collections import defaultdict
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Raw

from headrace.engine.api.generation import Sequence
from headrace.engine.api.native import GenerateBody, NativeCall, Reply, growing_lists
from headrace.server.bodies import check_prompt_count, read_object
from headrace.server.exchange import Writer, answer, client_of
from headrace.server.replies import encode, event
from headrace.server.schemas import takes
from headrace.text.params import SamplingParams

router = APIRouter()


class _DescribedBody(GenerateBody, frozen=True, kw_only=True):
    """A list where one value would do gives one value for each prompt."""

    sampling_params: SamplingParams | list[SamplingParams] | None = None  # type: ignore[assignment]


@router.post("/generate", openapi_extra=takes(_DescribedBody))
@router.put("/generate", include_in_schema=False)
async def generate(request: Request) -> Response:
    """Generate from text or token ids, for one prompt or a batch."""
    client = client_of(request)
    call = NativeCall(client, await read_object(request))
    check_prompt_count(call.prompt_count, "the batch")
    writer = _Writer(call, cumulative=not client.args.incremental_streaming_output)
    return await answer(request, call.jobs(), writer, streamed=call.streamed)


class _Writer(Writer):
    def __init__(self, call: NativeCall, cumulative: bool) -> None:
        self._call = call
        self._so_far: dict[int, _SoFar] | None = defaultdict(_SoFar) if cumulative else None

    def whole(self, sequences: list[Sequence]) -> Any:
        return self._call.whole(sequences)

    def events(self, sequence: Sequence) -> bytes:
        chunk = self._call.chunk(sequence)
        if self._so_far is not None:
            self._so_far[sequence.index].widen(chunk)
        return event(chunk)


class _SoFar:
    """A sequence's growing fields, kept as JSON so that a chunk encodes only what is new."""

    def __init__(self) -> None:
        self._text = b'""'
        self._ids = b"[]"
        self._lists: dict[str, bytes] = {}

    def widen(self, chunk: Reply) -> None:
        """Replace the chunk's new parts with everything so far."""
        if "text" in chunk:
            self._text = self._text[:-1] + encode(chunk["text"])[1:]
            chunk["text"] = Raw(self._text)
        self._ids = _extended(self._ids, chunk["output_ids"])
        chunk["output_ids"] = Raw(self._ids)
        meta = chunk["meta_info"]
        if "output_token_logprobs" in meta:
            for key in growing_lists(meta):
                self._lists[key] = _extended(self._lists.get(key, b"[]"), meta[key])
                meta[key] = Raw(self._lists[key])


def _extended(array: bytes, items: list[Any]) -> bytes:
    if not items:
        return array
    return encode(items) if array == b"[]" else b"%b,%b" % (array[:-1], encode(items)[1:])
