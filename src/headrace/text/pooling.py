"""The door to an engine that pools: texts and pairs of texts become requests for a vector."""

from copy import deepcopy

import numpy as np

from headrace.core.arrays import Ints
from headrace.core.errors import RequestError
from headrace.core.messages import Ready
from headrace.core.options import ServerArgs
from headrace.core.request import Request, Sampling
from headrace.text.chat import ChatTemplate
from headrace.text.intake import Intake, Job, Order
from headrace.text.output import TextRules
from headrace.text.tokenizer import Tokenizer

_NO_TOKENS = Sampling(max_new_tokens=0)


class PoolingJob(Job, frozen=True, kw_only=True):
    second: str | None = None  # the other text of a pair

    @property
    def effort(self) -> int:
        return super().effort + len(self.second or "")


class PoolingIntake(Intake):
    def __init__(
        self, args: ServerArgs, tokenizer: Tokenizer, template: ChatTemplate, ready: Ready
    ) -> None:
        super().__init__(args, tokenizer, template, ready)
        assert ready.pooling is not None
        self._pooling = ready.pooling
        self._reference = tokenizer.reference
        self._cut = {}
        if args.allow_auto_truncate:
            # A tokenizer keeps its limit between calls, so threads cannot share one with others.
            self._reference = deepcopy(tokenizer.reference)
            self._cut = {"truncation": True, "max_length": self.max_tokens}

    def accept(self, job: Job) -> list[Order]:
        if not isinstance(job, PoolingJob):
            raise RequestError(
                "this model gives a vector for each prompt and cannot generate; use "
                "/v1/embeddings, /encode, /v1/rerank or /classify"
            )
        tokens = self._tokens(job)
        request = Request(
            key=self.new_key(),
            tokens=tokens,
            sampling=_NO_TOKENS,
            bidirectional=((0, len(tokens)),) if self._pooling.bidirectional else (),
            priority=self._priority(job),
            salt=self._salt(job),
        )
        return [Order(job=job, choice=0, request=request, rules=TextRules(), stream_interval=1)]

    def _tokens(self, job: PoolingJob) -> Ints:
        if isinstance(job.prompt, str):
            tokens = self._from_text(job.prompt, job.second, job.field)
        else:
            tokens = self._checked(self.ids(job), job.field)
        if self._cut:
            tokens = tokens[: self.max_tokens]
        if not len(tokens):
            raise RequestError(f"{job.field} is empty", field=job.field)
        if len(tokens) > self.max_tokens:
            message = f"{self._limit()}, but {job.field} has {len(tokens)}"
            raise RequestError(f"{message}; --allow-auto-truncate cuts it", field=job.field)
        if self._pooling.padding_id is not None:
            tokens = tokens[: np.flatnonzero(tokens != self._pooling.padding_id).max(initial=0) + 1]
        return tokens

    def _from_text(self, first: str, second: str | None, field: str) -> Ints:
        self._tokenizer.require(field)
        pooling, given = self._pooling, [self._pooling.prefix + first, second]
        texts = [self._bounded(text, field) for text in given if text is not None]
        # As a batch, since a single pair whose second text is empty would count as one text.
        batches = [[text.lower() if pooling.lower_case else text] for text in texts]
        encoded = self._reference(*batches, verbose=False, **self._cut)
        tokens = self._checked(encoded["input_ids"][0], field)
        if pooling.segments > 1 and "token_type_ids" in encoded:
            segments = np.array(encoded["token_type_ids"][0], np.int32)
            tokens = tokens + segments.clip(max=pooling.segments - 1) * self._ready.vocab_size
        return tokens
