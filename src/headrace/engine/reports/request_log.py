"""`--log-requests`: a line of JSON as each sequence is submitted, and one as it ends."""

import json
import logging
from typing import Any

from headrace.core.messages import Finish
from headrace.engine.reports.metrics import Timeline, outcome
from headrace.text.chat import Chat
from headrace.text.embeds import Embeds
from headrace.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_SETTINGS, _SOME_TEXT, _ALL_TEXT = 1, 2, 3
_KEPT = 1024  # characters or ids at each end of something long


class RequestLog:
    def __init__(self, level: int, tokenizer: Tokenizer) -> None:
        self._level = level
        self._tokenizer = tokenizer
        log.setLevel(logging.INFO)  # asked for by name, so whatever --log-level says

    def began(self, timeline: Timeline) -> None:
        sequence = timeline.sequence
        job = sequence.order.job
        fields: dict[str, Any] = {"id": sequence.id, "prompt_tokens": sequence.prompt_tokens}
        if self._level >= _SETTINGS:
            fields["sampling_params"] = job.params
        if (
            self._level >= _SOME_TEXT
            and sequence.order.choice == 0
            and not isinstance(job.prompt, Embeds)
        ):
            fields["prompt"] = job.prompt.messages if isinstance(job.prompt, Chat) else job.prompt
        self._write("Received", fields)

    def ended(self, timeline: Timeline, finish: Finish) -> None:
        sequence, first_s = timeline.sequence, timeline.first_token_s
        fields: dict[str, Any] = {
            "id": sequence.id,
            "finish_reason": outcome(sequence, finish),
            "prompt_tokens": sequence.prompt_tokens,
            "cached_tokens": sequence.cached_tokens,
            "completion_tokens": len(sequence.output.tokens),
            "first_token_s": None if first_s is None else round(first_s - timeline.arrived_s, 4),
            "e2e_s": round(timeline.ended_s - timeline.arrived_s, 4),
        }
        if finish.reason == "error":
            fields["status"] = finish.status
        if self._level >= _SOME_TEXT:
            tokens = sequence.output.tokens
            fields["output"] = tokens
            if self._tokenizer.loaded:
                fields["output"] = self._tokenizer.decode(tokens, skip_special_tokens=False)
            if finish.message:  # it may quote the request
                fields["error"] = finish.message
        self._write("Finished", fields)

    def close(self) -> None:
        pass

    def _write(self, word: str, fields: dict[str, Any]) -> None:
        # Only printable ASCII leaves, so no text can forge a line or steer a terminal.
        try:
            line = json.dumps(fields if self._level >= _ALL_TEXT else _cut(fields), default=repr)
        except (RecursionError, TypeError):
            line = json.dumps({"id": fields["id"]})
        log.info("%s %s", word, line)


def _cut(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cut(item) for key, item in value.items()}
    if isinstance(value, str) and len(value) > 2 * _KEPT:
        return f"{value[:_KEPT]} ... {value[-_KEPT:]}"
    if isinstance(value, list):
        kept = [*value[:_KEPT], "...", *value[-_KEPT:]] if len(value) > 2 * _KEPT else value
        return [_cut(item) for item in kept]
    return value
