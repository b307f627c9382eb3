"""The one door to the engine: every route's prompts become checked `Request`s here."""

import hashlib
import itertools
import json
import random
import struct
from typing import Any, Literal

import numpy as np
from msgspec import Struct, UnsetType, structs

from headrace.core.arrays import Ints
from headrace.core.errors import LaunchError, RequestError
from headrace.core.messages import Ready
from headrace.core.options import ServerArgs
from headrace.core.request import Grammar, Processor, Request, Scoring, Span
from headrace.media.prepared import Prepared
from headrace.text.bootstrap import Bootstrap
from headrace.text.chat import Chat, ChatTemplate
from headrace.text.embeds import Embeds
from headrace.text.marks import Attachment
from headrace.text.output import TextRules
from headrace.text.params import (
    DEFAULT_NEW_TOKENS,
    SamplingParams,
    check_text,
    check_tokens,
    outside_vocabulary,
)
from headrace.text.stops import Stops
from headrace.text.tokenizer import Tokenizer

# Text with more than this for each token of the context is refused without being tokenized.
MAX_CHARS_PER_TOKEN = 64
_DETERMINISTIC_SEED = 42


class Logprobs(Struct, frozen=True, kw_only=True):
    """The log-probabilities that a job asks for."""

    prompt_start: int | None = None  # the first prompt position reported; its own value is null
    top: int = 0
    token_ids: list[int] = []


class Job(Struct, frozen=True, kw_only=True):
    """One prompt as a route received it, not yet checked."""

    prompt: str | list[int] | Chat | Embeds
    field: str  # what the route calls the prompt
    grammar_field: str | None = None  # and its grammar, if `params` has it by another name
    params: dict[str, Any]
    rid: str
    index: int = 0  # among its call's prompts, for a route that has to find it again
    defaults: dict[str, Any] = {}  # the route's own, beneath everything else
    logprobs: Logprobs | None = None
    hidden: Literal["output", "all"] | None = None  # whose hidden states to report
    routes: bool = False  # whether to report each token's experts
    processor: str | None = None
    adapter: str | None = None  # its name, which the client replaces with its identity
    priority: int = 0
    namespace: tuple[str | None, str | None] = (None, None)  # cache_salt and extra_key
    bootstrap: Bootstrap | None = None
    history: Ints | None = None  # tokens that come before the prompt
    attachments: list[Attachment] = []  # a chat has its own in its messages
    media: list[Prepared] = []  # all of those, once they are prepared

    @property
    def effort(self) -> int:
        """About how long checking it takes, in characters tokenized."""
        if isinstance(self.prompt, Chat):
            size = len(str(self.prompt.messages)) + len(str(self.prompt.tools))
        elif isinstance(self.prompt, Embeds):
            size = 1000 * len(self.prompt.vectors)
        else:
            size = len(self.prompt) if isinstance(self.prompt, str) else len(self.prompt) // 16
        size += 16 * sum(medium.item.count for medium in self.media)
        return 100 + size + (10_000 if self.params.get("stop_regex") else 0)


class Order(Struct, frozen=True, kw_only=True):
    """A request, and what the API side keeps to answer it."""

    job: Job
    choice: int
    request: Request
    rules: TextRules
    stream_interval: int
    grammar_field: str | None = None  # to blame if the grammar does not compile


def check_default_params(args: ServerArgs, tokenizer: Tokenizer) -> None:
    """At launch, or each request that leaves a field out would be blamed for its default."""
    preferred = args.preferred_sampling_params or {}
    try:
        SamplingParams.merge(preferred)
    except RequestError as error:
        raise LaunchError(f"--preferred-sampling-params: {error}") from None
    try:
        SamplingParams.merge(tokenizer.chat_defaults(args), preferred)
    except RequestError as error:
        raise LaunchError(
            f"generation_config.json: {error}. Correct it, or give --sampling-defaults openai"
        ) from None


class Intake:
    """Safe to use from several threads, so that long prompts need not stop the event loop."""

    def __init__(
        self, args: ServerArgs, tokenizer: Tokenizer, template: ChatTemplate, ready: Ready
    ) -> None:
        self._args = args
        self._tokenizer = tokenizer
        self._template = template
        self._ready = ready
        self._end_ids = frozenset(end for end in tokenizer.end_ids if 0 <= end < ready.vocab_size)
        self._keys = itertools.count()
        self._seeds = random.Random(args.random_seed)
        listed = args.custom_logit_processors.split(",") if args.custom_logit_processors else ()
        self._processors = [entry.strip().partition("=")[0] for entry in listed]
        self.max_tokens = min(ready.context_tokens, ready.pool_tokens)

    def new_key(self) -> int:
        return next(self._keys)

    def accept(self, job: Job) -> list[Order]:
        """An order for each of the job's choices."""
        preferred = self._args.preferred_sampling_params or {}
        params = SamplingParams.merge(job.defaults, preferred, job.params)
        if params.stop or params.stop_regex:
            self._tokenizer.require("stop" if params.stop else "stop_regex")
        tokens, new_tokens = self._fit(self._tokenize(job), params, job)
        sampling = params.sampling(new_tokens, self._end_ids, self._ready.vocab_size)
        scoring = self._scoring(job.logprobs, len(tokens)) if job.logprobs else None
        if job.hidden:
            scoring = self._with_hidden(scoring or Scoring(), job, len(tokens), new_tokens)
        if job.routes and not self._args.enable_return_routed_experts:
            field = "return_routed_experts"
            raise RequestError(f"{field} needs --enable-return-routed-experts", field=field)
        grammar = self._grammar(params)
        processor = self._processor(job.processor, params) if job.processor else None
        salt = self._salt(job)
        spans: tuple[Span, ...] = ()
        if isinstance(job.prompt, Embeds):
            vectors = job.prompt.checked(self._ready.hidden_size, job.field)[: len(tokens)]
            spans = (Span(0, vectors),)
            salt = _digest((salt, hashlib.blake2b(vectors.data).digest()), 16)
        rules = TextRules(
            stops=Stops(params.stop, params.stop_regex) or None,
            stop_ids=frozenset(sampling.stop_token_ids),
            skip_special_tokens=params.skip_special_tokens,
            keep_stop=params.no_stop_trim,
        )
        seed = self._seed(params)
        return [
            Order(
                job=job,
                choice=choice,
                rules=rules,
                stream_interval=params.stream_interval or self._args.stream_interval,
                grammar_field=(job.grammar_field or grammar.kind) if grammar else None,
                request=Request(
                    key=self.new_key(),
                    tokens=tokens,
                    sampling=structs.replace(sampling, seed=_choice_seed(seed, choice)),
                    scoring=scoring,
                    grammar=grammar,
                    processor=processor,
                    spans=spans,
                    adapter=job.adapter,
                    wants_routes=job.routes,
                    priority=self._priority(job),
                    salt=salt,
                ),
            )
            for choice in range(params.n)
        ]

    def _tokenize(self, job: Job) -> Ints:
        tokens = self._checked(self.ids(job), job.field)
        if job.history is not None and len(job.history):
            # Clients tokenize each turn alone, which gives each a start token.
            restarts = len(tokens) and tokens[0] == self._tokenizer.reference.bos_token_id
            tokens = np.concatenate([job.history, tokens[1:] if restarts else tokens])
        if not len(tokens):
            raise RequestError(f"{job.field} is empty", field=job.field)
        return tokens

    def ids(self, job: Job) -> list[int]:
        """The tokens of its prompt, even if they are too many to run."""
        if isinstance(job.prompt, list):
            return job.prompt
        if isinstance(job.prompt, Embeds):
            if job.logprobs and job.logprobs.prompt_start is not None:
                raise RequestError(f"{job.field} has no tokens to score", field="logprob_start_len")
            return [0] * len(job.prompt.vectors)  # the salt tells such prompts apart
        self._tokenizer.require(job.field)
        if isinstance(job.prompt, Chat):
            # The template writes the special tokens that it wants.
            return self._encode(self._template.render(job.prompt), job.field, special=False)
        return self._encode(job.prompt, job.field, special=job.history is None)

    def _checked(self, ids: list[int], field: str) -> Ints:
        vocab_size = self._ready.vocab_size
        try:
            # Several times as fast as np.array, and unsigned, so one comparison checks both ends.
            tokens = np.frombuffer(struct.Struct(f"{len(ids)}I").pack(*ids), np.uint32)
            if not ids or tokens[tokens.argmax()] < vocab_size:  # `max` is slower to start
                return tokens.view(np.int32)
        except struct.error:
            pass
        stray = next(t for t in ids if not isinstance(t, int) or not 0 <= t < vocab_size)
        raise outside_vocabulary(stray, vocab_size, field)

    def _encode(self, text: str, field: str, *, special: bool) -> list[int]:
        return self._tokenizer.encode(self._bounded(text, field), add_special_tokens=special)

    def _bounded(self, text: str, field: str) -> str:
        most = MAX_CHARS_PER_TOKEN * self._ready.context_tokens
        if len(text) > most and not self._args.allow_auto_truncate:
            raise RequestError(
                f"{self._limit()}, but {field} has {len(text)} characters", field=field
            )
        check_text(text, field)
        return text[:most]

    def _fit(self, tokens: Ints, params: SamplingParams, job: Job) -> tuple[Ints, int]:
        """The prompt and the most tokens to generate, which together fit the engine."""
        asked = params.max_new_tokens
        if isinstance(asked, int):
            least = most = asked
            if job.params.keys().isdisjoint(("max_new_tokens", "max_tokens")):
                least = min(asked, 1)  # a default gives way to the prompt
        else:
            least, most = 1, DEFAULT_NEW_TOKENS if isinstance(asked, UnsetType) else self.max_tokens
        if self._args.allow_auto_truncate:
            least = min(least, 1)
            tokens = tokens[: max(self.max_tokens - least, 1)]
        if len(tokens) + least > self.max_tokens:
            raise RequestError(
                f"{self._limit()}, but the request needs {len(tokens) + least}: {len(tokens)} for "
                f"{job.field} and {least} to generate",
                field=job.field,
            )
        return tokens, min(most, self.max_tokens - len(tokens))

    def _limit(self) -> str:
        if self.max_tokens == self._ready.context_tokens:
            return f"this model's maximum context length is {self.max_tokens} tokens"
        return f"in this server's KV pool the maximum context length is {self.max_tokens} tokens"

    def _scoring(self, logprobs: Logprobs, prompt_tokens: int) -> Scoring:
        vocab_size, start = self._ready.vocab_size, logprobs.prompt_start
        check_tokens(logprobs.token_ids, vocab_size, "token_ids_logprob")
        if start is not None and start > prompt_tokens:
            raise RequestError(
                f"logprob_start_len is {start}, but the prompt has {prompt_tokens} tokens",
                field="logprob_start_len",
            )
        return Scoring(
            prompt_from=start + 1 if start is not None and start + 1 < prompt_tokens else None,
            top=min(logprobs.top, vocab_size),
            token_ids=tuple(logprobs.token_ids),
        )

    def _with_hidden(
        self, scoring: Scoring, job: Job, prompt_tokens: int, new_tokens: int
    ) -> Scoring:
        field = "return_hidden_states"
        if not self._args.enable_return_hidden_states:
            raise RequestError(f"{field} needs --enable-return-hidden-states", field=field)
        if not new_tokens:
            raise RequestError(f"{field} needs at least one token to generate", field=field)
        whole = job.hidden == "all" and prompt_tokens > 1
        return structs.replace(
            scoring, hidden=True, prompt_from=1 if whole else scoring.prompt_from
        )

    def _processor(self, name: str, params: SamplingParams) -> Processor:
        if name not in self._processors:
            raise RequestError(
                "custom_logit_processor takes no code, only a name from --custom-logit-processors; "
                f"this server has {', '.join(self._processors) or 'none'}",
                field="custom_logit_processor",
            )
        try:
            return Processor(name, json.dumps(params.custom_params or {}))
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"custom_params: {error}", field="custom_params") from None

    def _grammar(self, params: SamplingParams) -> Grammar | None:
        grammar = params.grammar()
        if grammar and self._args.grammar_backend == "none":
            message = f"{grammar.kind} cannot be used: this server has --grammar-backend none"
            raise RequestError(message, field=grammar.kind)
        return grammar

    def _seed(self, params: SamplingParams) -> int:
        if params.sampling_seed is not None:
            return params.sampling_seed
        if self._args.enable_deterministic_inference:
            return _DETERMINISTIC_SEED
        return self._seeds.getrandbits(63)

    def _salt(self, job: Job) -> bytes:
        if job.adapter is not None:
            return _digest((*job.namespace, job.adapter), 16)
        return _digest(job.namespace, 16) if any(job.namespace) else b""

    def _priority(self, job: Job) -> int:
        if not self._args.enable_priority_scheduling:
            return 0
        return -job.priority if self._args.schedule_low_priority_values_first else job.priority


def _digest(value: object, size: int) -> bytes:
    return hashlib.blake2b(ascii(value).encode(), digest_size=size).digest()


def _choice_seed(seed: int, choice: int) -> int:
    """Hashed, since with a sum the second choice of seed 3 would be the first of seed 4."""
    return int.from_bytes(_digest((seed, choice), 8), "little", signed=True)
