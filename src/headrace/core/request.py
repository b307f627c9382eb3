"""A request as the engine sees it: token ids and validated settings, never text."""

from typing import Literal, TypeAlias

import numpy as np
from msgspec import Struct

from headrace.core.arrays import Floats, Ints

Kind: TypeAlias = Literal["image", "video", "audio"]


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How the next token is drawn, and when drawing ends."""

    max_new_tokens: int  # 0 only prefills; the prompt and this always fit the context
    min_new_tokens: int = 0
    temperature: float = 1.0  # exactly 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # each token at most once
    stop_token_ids: tuple[int, ...] = ()  # the model's end tokens included
    seed: int = 0  # a signed 64-bit value, already different for each choice


class Scoring(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Which log-probabilities to report, beside that of each generated token."""

    prompt_from: int | None = None  # the first prompt position to score, at least 1
    top: int = 0
    token_ids: tuple[int, ...] = ()
    hidden: bool = False  # also the state from which each scored position was predicted


class Grammar(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A constraint on the generated text."""

    kind: Literal["json_schema", "regex", "ebnf", "structural_tag", "lark"]
    source: str


class Processor(Struct, frozen=True):
    """One of the logit processors that were named at launch."""

    name: str
    params: str  # a JSON object


class Span(Struct, frozen=True, eq=False):
    """Prompt positions whose embeddings are given. The request's salt covers them."""

    start: int
    embeddings: Floats  # [tokens, hidden size]


class Medium(Struct, frozen=True, eq=False):
    """An image, a video or a clip, whose embeddings the engine's encoder makes."""

    kind: Kind
    digest: bytes  # of its content and of all that shaped its processing
    inputs: str  # a safetensors file on this machine, which lasts as long as the request
    places: Ints  # the prompt positions that get its embeddings, ascending

    def between(self, start: int, end: int) -> range:
        """Which of its places lie in that part of the prompt."""
        return range(*self.places.searchsorted((start, end)))

    def stamp(self, tokens: Ints) -> None:
        """Write its digest over its places, round and round, as ids that no token has."""
        places = self.places[: self.places.searchsorted(len(tokens))]
        words = np.frombuffer(self.digest, np.int32) | np.int32(-(2**31))
        tokens[places] = np.resize(words, len(places))


class Handoff(Struct, frozen=True):
    """Where a prefill server leaves a prompt's pages for a decode server."""

    host: str
    port: int
    room: int


class Request(Struct, frozen=True, kw_only=True, eq=False):
    """One sequence to generate. A call with `n` choices becomes `n` requests."""

    key: int  # unique for the life of the engine
    # Never empty, and inside the vocabulary. An encoder's has a copy of it for each segment.
    tokens: Ints
    sampling: Sampling
    scoring: Scoring | None = None
    grammar: Grammar | None = None
    processor: Processor | None = None
    spans: tuple[Span, ...] = ()
    media: tuple[Medium, ...] = ()
    positions: Ints | None = None  # for M-RoPE, [3, tokens]: in time, height and width
    # Ranges [start, end) of the prompt, ascending and apart, whose tokens all see one another.
    # Each is computed in one step. Its KV depends on all of it, so the salt must cover its
    # content, unless its first token's id already stands for that.
    bidirectional: tuple[tuple[int, int], ...] = ()
    handoff: Handoff | None = None
    adapter: str | None = None  # the identity of a loaded LoRA adapter, which the salt covers
    wants_routes: bool = False  # the experts that each of its tokens is sent to
    streamed: bool = True  # someone reads each token as it comes, and would notice a gap
    priority: int = 0  # larger goes first
    salt: bytes = b""  # requests share cached pages only under the same salt
