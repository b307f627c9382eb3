"""Scoring by label, which `/v1/score` and `Engine.score` share."""

import uuid
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from headrace.core.errors import RequestError
from headrace.engine.api.client import Client
from headrace.engine.api.generation import Sequence
from headrace.engine.api.native import Rid
from headrace.text.intake import Job, Logprobs
from headrace.text.params import Priority, check_tokens, convert

# Each overrides whatever --preferred-sampling-params has that would change the distribution.
_UNCHANGED = {
    "max_new_tokens": 1,
    "min_new_tokens": 0,
    "n": 1,
    "temperature": 0,
    "logit_bias": {},
    **dict.fromkeys(("json_schema", "regex", "ebnf", "structural_tag"), ""),
}


class ScoreBody(Struct, frozen=True, kw_only=True):
    """The query and the items are all text, or all token ids."""

    query: str | list[int]
    items: str | Annotated[list[str | list[int]], Meta(min_length=1)]
    label_token_ids: Annotated[list[int], Meta(min_length=1)]
    apply_softmax: bool | None = None
    item_first: bool | None = None
    model: str | None = None
    lora_path: str | None = None
    rid: Rid | None = None
    priority: Priority | None = None
    cache_salt: str | None = None
    extra_key: str | None = None


class LabelScores(list[list[float]]):
    """Probabilities by item and label. Clients read it as a list, or through `scores`."""

    prompt_tokens = 0

    @property
    def scores(self) -> list[list[float]]:
        return list(self)


class LabelCall:
    def __init__(self, client: Client, fields: dict[str, Any]) -> None:
        client.require_service()
        self.body = body = convert(fields, ScoreBody)
        self._adapter = client.adapters.named_by(body.model, body.lora_path)
        self.items: list[Any] = [body.items] if isinstance(body.items, str) else body.items
        check_tokens(body.label_token_ids, client.ready.vocab_size, "label_token_ids")
        if any(type(item) is not type(body.query) for item in self.items):
            raise RequestError("query and items must all be text, or all ids", field="items")

    def jobs(self) -> list[Job]:
        query, rid = self.body.query, self.body.rid or uuid.uuid4().hex
        logprobs = Logprobs(token_ids=self.body.label_token_ids)
        prompts = [item + query if self.body.item_first else query + item for item in self.items]
        return [
            Job(
                prompt=prompt,
                field="items",
                params=_UNCHANGED,
                rid=rid,
                logprobs=logprobs,
                adapter=self._adapter,
                priority=self.body.priority or 0,
                namespace=(self.body.cache_salt, self.body.extra_key),
            )
            for prompt in prompts
        ]

    def scores(self, sequences: list[Sequence]) -> LabelScores:
        if not all(sequence.scores for sequence in sequences):
            raise RequestError("the request was aborted")
        logprobs = np.array([s.scores[0].asked_logprobs[0] for s in sequences], np.float64)
        if self.body.apply_softmax:
            logprobs -= np.logaddexp.reduce(logprobs, axis=1, keepdims=True)
        scores = LabelScores(np.exp(logprobs).tolist())
        scores.prompt_tokens = sum(sequence.prompt_tokens for sequence in sequences)
        return scores
