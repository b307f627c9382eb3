"""`/v1/completions`."""

from collections import defaultdict
from typing import Any

from fastapi import APIRouter, Request, Response

from headrace.core.errors import RequestError
from headrace.engine.api.client import Client
from headrace.engine.api.generation import Delta, Position, Sequence
from headrace.engine.api.native import refuse_unsupported
from headrace.server.bodies import check_prompt_count
from headrace.server.exchange import answer, client_of
from headrace.server.openai.common import (
    Body,
    Call,
    described,
    finite,
    read_fields,
    sampling_params,
)
from headrace.text.intake import Job, Logprobs
from headrace.text.output import Characters
from headrace.text.params import TopCount, convert

router = APIRouter()

_DEFAULTS = {"max_new_tokens": 16}


class CompletionBody(Body, frozen=True, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool | None = None
    logprobs: TopCount | None = None


@router.post("/v1/completions", openapi_extra=described(CompletionBody))
async def completions(request: Request) -> Response:
    """Continue text or token ids, for one prompt or a batch."""
    fields = await read_fields(request)
    refuse_unsupported(fields, ("suffix",))
    if fields.get("best_of") not in (None, 1, fields.get("n")):
        raise RequestError("best_of is not supported; use n", field="best_of")
    body = convert(fields, CompletionBody)
    params = sampling_params(fields, body)
    logprobs = None
    if body.logprobs is not None:
        logprobs = Logprobs(prompt_start=0 if body.echo else None, top=body.logprobs)
    client = client_of(request)
    call = _CompletionCall(client, body)
    shared = call.job_fields()
    shared.update(params=params, defaults=_DEFAULTS, logprobs=logprobs)
    jobs = [Job(prompt=prompt, field="prompt", **shared) for prompt in _prompts(body)]
    return await answer(request, jobs, call, streamed=bool(body.stream))


def _prompts(body: CompletionBody) -> list[Any]:
    given = body.prompt
    if isinstance(given, str) or not given or isinstance(given[0], int):
        return [given]
    check_prompt_count(len(given), "prompt")
    if any(isinstance(prompt, int) for prompt in given):
        raise RequestError("prompt mixes token ids and whole prompts", field="prompt")
    return given


class _Offsets:
    """Where each token of a choice begins in its text."""

    def __init__(self) -> None:
        self._characters = Characters()
        self._at = 0

    def in_prompt(self, prompt: str, pieces: list[bytes]) -> list[int]:
        """Tokenizers add start tokens and leading spaces, which take no room in the prompt."""
        offsets, characters = [], Characters()
        for piece in pieces:
            offsets.append(self._at)
            text = characters.feed(piece)
            for form in (text, text.removeprefix(" ")):
                if prompt.startswith(form, self._at):
                    self._at += len(form)
                    break
        self._at = len(prompt)
        return offsets

    def in_output(self, pieces: list[bytes]) -> list[int]:
        offsets = []
        for piece in pieces:
            offsets.append(self._at)
            self._at += len(self._characters.feed(piece))
        return offsets


class _CompletionCall(Call):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, client: Client, body: CompletionBody) -> None:
        super().__init__(client, body)
        self._echo = body.echo
        self._offsets: dict[int, _Offsets] = defaultdict(_Offsets)

    def whole_choice(self, sequence: Sequence, delta: Delta) -> dict[str, Any]:
        echo = self._prompt_text(sequence) if self._echo and delta.first else ""
        scored = sequence.order.job.logprobs is not None
        return {
            "index": sequence.index,
            "text": echo + delta.text,
            "logprobs": self._logprobs(sequence, delta, echo) if scored else None,
            **self.ending(sequence, delta),
            **self.token_ids(sequence, delta),
            **self.hidden_state(sequence, delta),
        }

    def chunk_choices(self, sequence: Sequence, delta: Delta) -> list[dict[str, Any]]:
        return [self.whole_choice(sequence, delta)]

    def _prompt_text(self, sequence: Sequence) -> str:
        order = sequence.order
        if isinstance(order.job.prompt, str):
            return order.job.prompt
        skip = order.rules.skip_special_tokens
        return self.tokenizer.decode(order.request.tokens.tolist(), skip_special_tokens=skip)

    def _logprobs(self, sequence: Sequence, delta: Delta, echo: str) -> dict[str, Any]:
        tokenizer, offsets = self.tokenizer, self._offsets[sequence.index]
        shown = tokenizer.pieces_of(skip_special_tokens=sequence.order.rules.skip_special_tokens)
        prompt = sequence.prompt_positions() if delta.first else []
        output = sequence.read_positions(delta)
        starts = (
            offsets.in_prompt(echo, [tokenizer.pieces[p.token] for p in prompt]) if prompt else []
        )
        starts += offsets.in_output([shown[position.token] for position in output])
        positions = prompt + output
        return {
            "tokens": [tokenizer.token_text(position.token) for position in positions],
            "token_logprobs": [None if p.logprob is None else finite(p.logprob) for p in positions],
            "top_logprobs": [self._top(position) for position in positions],
            "text_offset": starts,
        }

    def _top(self, position: Position) -> dict[str, float] | None:
        if position.top is None:
            return None
        top: dict[str, float] = {}
        for logprob, token in position.top:  # of tokens that read alike, the likeliest stands
            top.setdefault(self.tokenizer.token_text(token), finite(logprob))
        return top
