"""Asking for vectors, which the routes and `Engine` share."""

import time
import uuid
from typing import Annotated, Any, TypeAlias

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from headrace.core.arrays import Floats
from headrace.core.errors import RequestError
from headrace.core.pooling import Normalize, Pooling
from headrace.engine.api.client import Client
from headrace.engine.api.generation import Sequence
from headrace.engine.api.native import Reply, Rid, refuse_unsupported
from headrace.text.intake import Job
from headrace.text.params import Priority, convert
from headrace.text.pooling import PoolingJob

OTHER_INPUTS = ("image_data", "video_data", "audio_data", "input_embeds")
UNSUPPORTED = (*OTHER_INPUTS, "lora_path")

# One prompt or a batch. A prompt of a batch may also be a pair of texts, or `{"text": ...}`.
Prompts: TypeAlias = str | list[int | str | list[int | str] | dict[str, Any]]


class VectorBody(Struct, frozen=True, kw_only=True):
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    rid: Rid | list[Rid] | None = None
    priority: Priority | None = None
    cache_salt: str | None = None
    extra_key: str | None = None


class EncodeBody(VectorBody, frozen=True, kw_only=True):
    text: Prompts | None = None
    input_ids: list[int | list[int]] | None = None


def pooling_of(client: Client) -> Pooling:
    client.require_service()
    if client.ready.pooling is None:
        raise RequestError("this model generates; launch it with --is-embedding to get vectors")
    return client.ready.pooling


def ranks_by_asking(client: Client) -> bool:
    """Qwen3-Reranker generates: its score is the chance that it answers yes."""
    return client.ready.pooling is None and client.tokenizer.config.get("model_type") == "qwen3"


def refuse_adapter(client: Client, model: str | None, lora_path: str | None = None) -> None:
    if client.adapters.named_by(model, lora_path) is not None:
        field = "lora_path" if lora_path else "model"
        raise RequestError(f"{field} names an adapter; a model that pools takes none", field=field)


class VectorCall:
    """The jobs for the prompts in `field`, and the vectors that answer them."""

    def __init__(self, client: Client, body: VectorBody, field: str, given: Any) -> None:
        self.pooling = pooling = pooling_of(client)
        self._client, self._body, self._field = client, body, field
        if given == []:
            raise RequestError(f"{field} is empty", field=field)
        self._batched = isinstance(given, list) and not all(isinstance(p, int) for p in given)
        self.prompts: list[Any] = given if self._batched else [given]
        width = pooling.width(client.ready.hidden_size)
        if body.dimensions is not None and (pooling.labels or body.dimensions > width):
            limit = "left out for a classifier" if pooling.labels else f"at most {width}"
            raise RequestError(f"dimensions must be {limit}", field="dimensions")

    @classmethod
    def native(cls, client: Client, fields: dict[str, Any]) -> "VectorCall":
        refuse_unsupported(fields, UNSUPPORTED)
        body = convert(fields, EncodeBody)
        if (body.text is None) == (body.input_ids is None):
            raise RequestError("give either text or input_ids", field="text")
        field = "text" if body.input_ids is None else "input_ids"
        return cls(client, body, field, getattr(body, field))

    def jobs(self) -> list[Job]:
        body, count = self._body, len(self.prompts)
        rids = body.rid if isinstance(body.rid, list) else [body.rid or uuid.uuid4().hex] * count
        if isinstance(body.rid, list):
            check_rids(rids, count)
        return [
            PoolingJob(
                prompt=prompt,
                second=second,
                field=self._field,
                params={},
                rid=rid,
                priority=body.priority or 0,
                namespace=(body.cache_salt, body.extra_key),
            )
            for (prompt, second), rid in zip(map(self._split, self.prompts), rids, strict=True)
        ]

    def _split(self, prompt: Any) -> tuple[str | list[int], str | None]:
        match prompt:
            case str():
                return prompt, None
            case [str(first), str(second)]:
                return first, second
            case list() if all(isinstance(token, int) for token in prompt):
                return prompt, None
            case {"text": str(text), **others} if not any(others.values()):
                return text, None
        message = f"each prompt of {self._field} must be a text, a pair of texts or a list of ids"
        raise RequestError(message, field=self._field)

    def vectors(self, sequences: list[Sequence]) -> Floats:
        pooled = [s.finish.pooled for s in sequences if s.finish and s.finish.pooled is not None]
        if len(pooled) < len(sequences):
            raise RequestError("the request was aborted")  # a 5xx would be tried again
        vectors = np.stack(pooled)[:, : self._body.dimensions]
        was_unit = self.pooling.stages[-1:] == (Normalize(),)
        return unit(vectors) if was_unit and self._body.dimensions else vectors

    def whole(self, sequences: list[Sequence]) -> Reply | list[Reply]:
        return self.replies(sequences, self.vectors(sequences).tolist())

    def replies(self, sequences: list[Sequence], values: list[Any]) -> Reply | list[Reply]:
        replies = [
            {"embedding": value, "meta_info": meta_info(sequence)}
            for sequence, value in zip(sequences, values, strict=True)
        ]
        return replies if self._batched else replies[0]


class PairCall(VectorCall):
    """A score for each pair: a cross-encoder's logit, or else the cosine of its two vectors."""

    def __init__(self, client: Client, body: VectorBody, field: str, pairs: Any) -> None:
        if ranks_by_asking(client):  # `pooling_of` would advise a flag that gives cosines
            raise RequestError("this model ranks by answering yes or no; use a server's /v1/rerank")
        labels = pooling_of(client).labels
        if len(labels) > 1:
            raise RequestError(f"ranking needs one score, but this model has {len(labels)} labels")
        if not all(isinstance(pair, list) and [*map(type, pair)] == [str, str] for pair in pairs):
            raise RequestError(f"{field} must be a list of pairs of texts", field=field)
        # For cosines, each second text is a job, and each first text one more.
        firsts = dict.fromkeys(first for first, _ in pairs)
        places = {first: place for place, first in enumerate(firsts, len(pairs))}
        self._firsts = [places[first] for first, _ in pairs]
        if isinstance(body.rid, list) and not labels:
            check_rids(body.rid, len(pairs))
            body = replace(body, rid=body.rid + [uuid.uuid4().hex for _ in firsts])
        texts = [second for _, second in pairs] + list(firsts)
        super().__init__(client, body, field, pairs if labels else texts)

    def scored(self, sequences: list[Sequence]) -> tuple[list[Sequence], list[float]]:
        """For each pair, the sequence that held its second text, and its score."""
        vectors = self.vectors(sequences)
        if self.pooling.labels:
            logits = vectors[:, 0]
            return sequences, (sigmoid(logits) if self.pooling.squashed else logits).tolist()
        vectors, count = unit(vectors), len(self._firsts)
        return sequences[:count], (vectors[self._firsts] * vectors[:count]).sum(1).tolist()

    def whole(self, sequences: list[Sequence]) -> Reply | list[Reply]:
        return self.replies(*self.scored(sequences))


def check_rids(rids: list[str], count: int) -> None:
    if not len(set(rids)) == len(rids) == count:
        raise RequestError(f"rid needs {count} different ids", field="rid")


def meta_info(sequence: Sequence) -> Reply:
    return {
        "id": sequence.id,
        "finish_reason": {"type": "length", "length": 0},
        "prompt_tokens": sequence.prompt_tokens,
        "cached_tokens": sequence.cached_tokens,
        "weight_version": sequence.weight_version,
        "e2e_latency": time.monotonic() - sequence.generation.began_s,
    }


def unit(vectors: Floats) -> Floats:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)


def sigmoid(logits: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -logits))
