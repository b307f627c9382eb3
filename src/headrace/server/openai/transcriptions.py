"""`/v1/audio/transcriptions`. A long recording is cut at pauses, and its clips run as one batch."""

import uuid
from collections.abc import AsyncIterator
from importlib.util import find_spec
from math import ceil
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from msgspec import Meta, Struct
from starlette.formparsers import MultiPartException, MultiPartParser

from headrace.core.errors import RequestError
from headrace.engine.api.client import Client
from headrace.engine.api.generation import Sequence
from headrace.engine.api.preparations import Preparation
from headrace.media.prepared import Prepared
from headrace.server.bodies import read_body
from headrace.server.disconnects import while_connected
from headrace.server.exchange import Writer, answer, client_of
from headrace.server.replies import event
from headrace.server.schemas import takes
from headrace.text.intake import Job
from headrace.text.marks import Attachment
from headrace.text.params import convert

router = APIRouter()

_NEVER, _FAVOURED = -1e30, 1000.0


class TranscriptionForm(Struct, frozen=True, kw_only=True):
    """The fields of a multipart form, beside `file`."""

    model: str | None = None
    language: str | None = None  # an ISO 639-1 code; found from the first clip if left out
    prompt: Annotated[str, Meta(max_length=8192)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 0.0
    response_format: Literal["json", "text", "verbose_json"] = "json"
    stream: bool = False


_FORM = takes(TranscriptionForm)["requestBody"]["content"]["application/json"]
_FORM["schema"]["properties"]["file"] = {"type": "string", "format": "binary"}


@router.post(
    "/v1/audio/transcriptions",
    openapi_extra={"requestBody": {"required": True, "content": {"multipart/form-data": _FORM}}},
)
async def transcriptions(request: Request) -> Response:
    """Write down what is said in a recording."""
    client = client_of(request)
    client.require_service()
    if not (client.attachments.family and client.attachments.family.transcribes):
        raise RequestError("this model does not transcribe: serve a Whisper model", field="model")
    if find_spec("python_multipart") is None:
        raise RequestError("forms need python-multipart, of the extra headrace[media]", status=501)
    data, form = await _read_form(request)
    with client.preparing() as within:
        async with while_connected(request.receive):
            clips = await client.attachments.load(Attachment("audio", data, "file"))
            jobs = await (call := _Call(client, form, clips)).jobs(within)
        return await answer(request, jobs, call, streamed=form.stream, within=within)


async def _read_form(request: Request) -> tuple[bytes, TranscriptionForm]:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise RequestError("the body must be multipart/form-data")

    async def body() -> AsyncIterator[bytes]:
        yield await read_body(request.scope, request.receive)

    try:
        form = await MultiPartParser(request.headers, body(), max_files=1).parse()  # type: ignore[arg-type]
    except RequestError:
        raise
    except (MultiPartException, ValueError) as error:
        raise RequestError(f"the body is not a valid form: {error}") from None
    try:
        if (file := form.get("file")) is None or isinstance(file, str):
            raise RequestError("file must be an uploaded recording", field="file")
        if "word" in form.getlist("timestamp_granularities[]"):
            raise RequestError("words have no timestamps", field="timestamp_granularities")
        fields = {name: value for name, value in form.items() if isinstance(value, str) and value}
        return await file.read(), convert(fields, TranscriptionForm)
    finally:
        await form.close()


class _Call(Writer):
    def __init__(self, client: Client, form: TranscriptionForm, clips: list[Prepared]) -> None:
        self._client, self._form, self._clips = client, form, clips
        self._settings = client.tokenizer.generation
        self._id_of = client.tokenizer.reference.convert_tokens_to_ids
        self._language = "en"
        self._texts = [""] * len(clips)
        self._ended = [False] * len(clips)
        self._sent = ""

    async def jobs(self, within: Preparation) -> list[Job]:
        start = [self._id_of("<|startoftranscript|>")]
        languages = self._settings.get("lang_to_id")  # none in the models for English alone
        known = sorted(name[2:-2] for name in languages or ["<|en|>"])
        if (asked := (self._form.language or "").lower()) and asked not in known:
            raise RequestError(f"language can be {', '.join(known)}", field="language")
        if languages:
            self._language = asked or await self._detect(languages, within)
            start += [self._id_of(f"<|{self._language}|>"), self._id_of("<|transcribe|>")]
        start += [self._id_of("<|notimestamps|>")]
        if self._form.prompt:
            # As in training, it takes at most half of the decoder's positions.
            most = self._client.tokenizer.config.get("max_target_positions", 448) // 2 - 1
            text = " " + self._form.prompt.strip()
            earlier = self._client.tokenizer.encode(text, add_special_tokens=False)[-most:]
            start = [self._id_of("<|startofprev|>"), *earlier, *start]
        params = {
            "max_new_tokens": None,
            "min_new_tokens": 1,
            "temperature": self._form.temperature,
            "logit_bias": dict.fromkeys(self._settings.get("suppress_tokens") or (), _NEVER),
        }
        return [self._job(clip, start, params) for clip in self._clips]

    async def _detect(self, languages: dict[str, int], within: Preparation) -> str:
        """The clip stays in the prefix cache, so this costs one step."""
        favoured = dict.fromkeys(languages.values(), _FAVOURED)
        params = {"max_new_tokens": 1, "temperature": 0, "logit_bias": favoured}
        job = self._job(self._clips[0], [self._id_of("<|startoftranscript|>")], params)
        with await self._client.generate([job], streamed=False, within=within) as run:
            await run.finished()
        found = run.sequences[0].output.tokens
        return next((name[2:-2] for name, token in languages.items() if token in found), "en")

    def _job(self, clip: Prepared, prompt: list[int], params: dict[str, Any]) -> Job:
        rid = uuid.uuid4().hex
        return Job(prompt=prompt, field="prompt", params=params | {"n": 1}, rid=rid, media=[clip])

    def whole(self, sequences: list[Sequence]) -> Any:
        texts = [sequence.read().text for sequence in sequences]
        text = "".join(texts).strip()
        if self._form.response_format == "text":
            return PlainTextResponse(text)
        reply: dict[str, Any] = {"text": text, "usage": self._usage()}
        if self._form.response_format == "verbose_json":
            reply |= {"task": "transcribe", "language": self._language}
            reply["duration"] = self._clips[-1].item.seconds[1]
            reply["segments"] = [
                dict(zip(("start", "end"), clip.item.seconds, strict=True), id=n, text=texts[n])
                for n, clip in enumerate(self._clips)
            ]
        return reply

    def events(self, sequence: Sequence) -> bytes:
        """Clips run together, but a clip's text waits until those before it have ended."""
        delta = sequence.read()
        self._texts[sequence.index] += delta.text
        self._ended[sequence.index] = delta.reason is not None
        ready = [*self._ended, False].index(False) + 1
        text = "".join(self._texts[:ready]).strip()
        new, self._sent = text[len(self._sent) :], text
        return event({"type": "transcript.text.delta", "delta": new}) if new else b""

    def closing(self, sequences: list[Sequence]) -> bytes:
        return event({"type": "transcript.text.done", "text": self._sent, "usage": self._usage()})

    def _usage(self) -> dict[str, Any]:
        return {"type": "duration", "seconds": ceil(self._clips[-1].item.seconds[1])}
