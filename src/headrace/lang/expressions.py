"""What a program appends to its state. Expressions are plain data, joined with `+`."""

import base64
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from headrace.lang.choices import ChoicesMethod, token_length_normalized

SAMPLING_PARAMS = frozenset({
    "max_new_tokens", "min_new_tokens", "temperature", "top_p", "top_k", "min_p",
    "frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias", "sampling_seed",
    "stop", "stop_token_ids", "stop_regex", "ignore_eos", "regex", "json_schema", "ebnf",
})  # fmt: skip
LOGPROB_FIELDS = frozenset(
    {"return_logprob", "logprob_start_len", "top_logprobs_num", "return_text_in_logprobs"}
)
SPELLINGS = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}

# A number may end in a blank, which then stops it: models seldom follow one with an end token.
_DTYPES: dict[str, dict[str, Any]] = {
    "int": {"regex": r"[-+]?[0-9]+[ \n]?", "stop": [" ", "\n"]},
    "float": {"regex": r"[-+]?[0-9]*\.?[0-9]+[ \n]?", "stop": [" ", "\n"]},
    "str": {"regex": r'"[^"\\]*"'},
    "bool": {"regex": "True|False"},
}


@dataclass(frozen=True)
class Gen:
    name: str | None
    settings: dict[str, Any]


@dataclass(frozen=True)
class Select:
    name: str | None
    choices: tuple[str, ...]
    method: ChoicesMethod


@dataclass(frozen=True)
class Image:
    data: str


@dataclass(frozen=True)
class Begin:
    role: str


@dataclass(frozen=True)
class End:
    role: str


Step: TypeAlias = str | Gen | Select | Image | Begin | End


class Expression:
    def __init__(self, *steps: Step) -> None:
        self.steps = steps

    def __add__(self, other: "str | Expression") -> "Expression":
        return Expression(*self.steps, *steps_of(other))

    def __radd__(self, other: str) -> "Expression":
        return Expression(*steps_of(other), *self.steps)

    def __format__(self, spec: str) -> str:
        raise TypeError("an expression has no text yet: join it with +, not in an f-string")


def steps_of(value: str | Expression) -> tuple[Step, ...]:
    if not isinstance(value, str | Expression):
        raise TypeError(f"only text and expressions can be appended, not {type(value).__name__}")
    return (value,) if isinstance(value, str) else value.steps


def checked_settings(given: dict[str, Any]) -> dict[str, Any]:
    """Keywords of `gen` or `run` under the server's names, without those left as None."""
    settings = {SPELLINGS.get(key, key): value for key, value in given.items() if value is not None}
    if unknown := settings.keys() - SAMPLING_PARAMS - LOGPROB_FIELDS:
        raise TypeError(f"there is no argument or sampling setting {min(unknown)!r}")
    return settings


def gen(
    name: str | None = None,
    max_tokens: int | None = None,
    *,
    choices: Sequence[str] | None = None,
    choices_method: ChoicesMethod | None = None,
    dtype: type | str | None = None,
    **settings: Any,
) -> Expression:
    """Generate text, and keep it as `name`. Settings left out are those given to `run`."""
    settings = checked_settings({"max_tokens": max_tokens} | settings)
    if choices is not None:
        return select(name, choices, choices_method=choices_method or token_length_normalized)
    if dtype is not None:
        if (typed := _DTYPES.get(getattr(dtype, "__name__", str(dtype)))) is None:
            raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}")
        if "regex" in settings:
            raise ValueError("give either dtype or regex")
        stop = settings.get("stop", [])
        stops = [*([stop] if isinstance(stop, str) else stop), *typed.get("stop", [])]
        settings |= typed | {"stop": stops}
    return Expression(Gen(name, settings))


gen_int = partial(gen, dtype=int)
gen_string = partial(gen, dtype=str)


def select(
    name: str | None = None,
    choices: Sequence[str] = (),
    temperature: float = 0.0,
    choices_method: ChoicesMethod = token_length_normalized,
) -> Expression:
    """Append the choice that the model finds likeliest, and keep it as `name`."""
    listed = () if isinstance(choices, str) else tuple(choices)
    if not listed or not all(isinstance(choice, str) and choice for choice in listed):
        raise ValueError("choices must be a list of strings, none of them empty")
    if temperature > 1e-5:
        raise ValueError("select always takes the best choice, so its temperature must be 0")
    return Expression(Select(name, listed, choices_method))


def image(source: str | os.PathLike[str] | bytes) -> Expression:
    """Attach a picture: its bytes, a file on this machine, or a URL for the server to fetch."""
    if isinstance(source, str) and source.startswith(("http://", "https://", "data:")):
        return Expression(Image(source))
    data = source if isinstance(source, bytes) else Path(source).expanduser().read_bytes()
    return Expression(Image(base64.b64encode(data).decode()))


def turn(role: str, content: str | Expression = "") -> Expression:
    return Expression(Begin(role), *steps_of(content), End(role))


def _marker(step: Step) -> Callable[[], Expression]:
    return lambda: Expression(step)


system = partial(turn, "system")
user = partial(turn, "user")
assistant = partial(turn, "assistant")
system_begin = _marker(Begin("system"))
system_end = _marker(End("system"))
user_begin = _marker(Begin("user"))
user_end = _marker(End("user"))
assistant_begin = _marker(Begin("assistant"))
assistant_end = _marker(End("assistant"))
