"""`sampling_params` as users write them, and the limits on them."""

import json
import re
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from headrace.core.errors import RequestError
from headrace.core.request import Grammar, Sampling

MAX_CHOICES = 128
MAX_STOPS = 32
MAX_STOP_CHARS = 1024
MAX_LISTED_TOKENS = 1024  # in logit_bias, stop_token_ids and token_ids_logprob
MAX_TOP_LOGPROBS = 128
MAX_GRAMMAR_CHARS = 2**20
MAX_CALL_GRAMMAR_CHARS = 2**28  # each sequence takes a copy to the engine
DEFAULT_NEW_TOKENS = 128
_GREEDY_BELOW = 1e-6
_MAX_FLOAT = 1e30  # far inside float32, and a bound that NaN and infinity fail

TokenCount: TypeAlias = Annotated[int, Meta(ge=0, lt=2**31)]
Seed: TypeAlias = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Priority: TypeAlias = Annotated[int, Meta(gt=-(2**31), lt=2**31)]
TopCount: TypeAlias = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty: TypeAlias = Annotated[float, Meta(ge=-2, le=2)]
Bias: TypeAlias = Annotated[float, Meta(ge=-_MAX_FLOAT, le=_MAX_FLOAT)]
Stop: TypeAlias = Annotated[str, Meta(max_length=MAX_STOP_CHARS)]
StopList: TypeAlias = Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)]

Shape = TypeVar("Shape")

_GRAMMARS: tuple[Literal["json_schema", "regex", "ebnf", "structural_tag"], ...] = (
    "json_schema",
    "regex",
    "ebnf",
    "structural_tag",
)
_FIELD_IN_ERROR = re.compile(r"`\$\.(\w+)|field `(\w+)`")


def convert(value: Any, shape: type[Shape]) -> Shape:
    """Check plain data against a struct, or raise an error that names the field.

    As in SGLang, 40.0 and "40" count as 40, and 1 and "true" as true. A field that has no use
    for null takes it as left out.
    """
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        found = _FIELD_IN_ERROR.search(str(error))
        field = found and (found[1] or found[2])
        if isinstance(value, dict) and value.get(field, UNSET) is None:
            return convert({name: each for name, each in value.items() if each is not None}, shape)
        problem, _, path = str(error).partition(" - at `$.")
        message = f"{path.rstrip('`')}: {problem}" if path else problem
        raise RequestError(message, field=field) from None


def check_tokens(tokens: list[int], vocab_size: int, field: str) -> None:
    if len(tokens) > MAX_LISTED_TOKENS:
        raise RequestError(f"{field} may hold at most {MAX_LISTED_TOKENS} tokens", field=field)
    for token in tokens:
        if not 0 <= token < vocab_size:
            raise outside_vocabulary(token, vocab_size, field)


def check_grammar_size(chars: int, call_chars: int, field: str | None) -> None:
    """Of one grammar, and of those of all a call's sequences so far."""
    if chars > MAX_GRAMMAR_CHARS:
        raise RequestError(f"{field} is longer than {MAX_GRAMMAR_CHARS} characters", field=field)
    if call_chars > MAX_CALL_GRAMMAR_CHARS:
        message = f"{field} times prompts times n is over {MAX_CALL_GRAMMAR_CHARS} characters"
        raise RequestError(f"{message}; split the batch", field=field)


def check_text(text: str, field: str) -> None:
    """Half a surrogate pair can come from Python, or from JSON inside a JSON string."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{field} is not valid text: {error.reason}", field=field) from None


def outside_vocabulary(token: object, vocab_size: int, field: str) -> RequestError:
    message = f"{field} holds {token}, but token ids run from 0 to {vocab_size - 1}"
    return RequestError(message, field=field)


class SamplingParams(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    max_new_tokens: TokenCount | UnsetType | None = UNSET  # None fills the context
    min_new_tokens: TokenCount = 0
    temperature: Annotated[float, Meta(ge=0, le=_MAX_FLOAT)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = -1
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=2)] = 1.0
    stop: StopList = []
    stop_regex: StopList = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # as with any fast tokenizer, it has no effect
    no_stop_trim: bool = False
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    logit_bias: dict[Any, Bias] = {}
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    sampling_seed: Seed | None = None
    stream_interval: Annotated[int, Meta(ge=1)] | None = None
    custom_params: dict[str, Any] | None = None

    @classmethod
    def merge(cls, *layers: dict[str, Any]) -> "SamplingParams":
        """Later layers win. A null is left out, but lifts an earlier layer's token limit."""
        merged: dict[str, Any] = {}
        for layer in layers:
            if "max_new_tokens" in layer or "max_tokens" in layer:
                merged["max_new_tokens"] = None
            for spelling, value in layer.items():
                if value is not None:
                    merged["max_new_tokens" if spelling == "max_tokens" else spelling] = value
        return convert(merged, cls)

    def sampling(self, max_new_tokens: int, end_ids: frozenset[int], vocab_size: int) -> Sampling:
        """What the engine needs, but for the seed."""
        if self.min_new_tokens > max_new_tokens:
            raise RequestError(
                f"min_new_tokens is {self.min_new_tokens}, but at most {max_new_tokens} tokens "
                "can be generated",
                field="min_new_tokens",
            )
        check_tokens(self.stop_token_ids, vocab_size, "stop_token_ids")
        stop_ids = () if self.ignore_eos else tuple(sorted(end_ids.union(self.stop_token_ids)))
        return Sampling(
            max_new_tokens=max_new_tokens,
            min_new_tokens=self.min_new_tokens,
            temperature=0.0 if self.temperature < _GREEDY_BELOW else self.temperature,
            top_p=max(self.top_p, 1 / _MAX_FLOAT),
            top_k=self.top_k if 0 < self.top_k < vocab_size else 0,
            min_p=self.min_p,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self._biases(vocab_size),
            stop_token_ids=stop_ids,
        )

    def grammar(self) -> Grammar | None:
        given = [kind for kind in _GRAMMARS if getattr(self, kind) not in (None, "")]
        if len(given) > 1:
            raise RequestError(f"give only one of {' and '.join(given)}", field=given[1])
        if not given:
            return None
        source = getattr(self, given[0])
        if not isinstance(source, str):
            source = json.dumps(source, ensure_ascii=False)
        check_text(source, given[0])
        return Grammar(kind=given[0], source=source)

    def _biases(self, vocab_size: int) -> tuple[tuple[int, float], ...]:
        try:
            biases = {int(str(token)): bias for token, bias in self.logit_bias.items()}
        except ValueError:
            raise RequestError("logit_bias takes token ids as keys", field="logit_bias") from None
        check_tokens(list(biases), vocab_size, "logit_bias")
        return tuple(biases.items())
