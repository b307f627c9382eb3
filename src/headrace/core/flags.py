"""A dataclass's fields as flags: how each is spelt, declared, parsed and checked."""

import argparse
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import Field, field, fields
from typing import Any, NoReturn, get_args, get_origin

import msgspec.inspect

from headrace.core.errors import LaunchError


def option(default: Any, help: str, *aliases: str, topic: str = "") -> Any:
    return field(default=default, metadata={"help": help, "aliases": aliases, "topic": topic})


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def flags_of(spec: Field[Any]) -> list[str]:
    return [flag_of(name) for name in (spec.name, *spec.metadata.get("aliases", ()))]


def takes(container: type, kind: Any) -> bool:
    """Whether a field's type admits a `list`, or a `dict`."""
    return any(get_origin(member) is container for member in get_args(kind))


def choices_of(kind: Any) -> tuple[str, ...]:
    """The values that a field's type lists, if it lists any."""
    described = msgspec.inspect.type_info(kind)
    for member in getattr(described, "types", (described,)):
        if isinstance(member, msgspec.inspect.LiteralType):
            return tuple(map(str, member.values))
    return ()


def checked(name: str, kind: Any, value: Any, *, secret: bool = False) -> Any:
    """The value as its field's type. Text is converted, since command lines hold nothing else."""
    shown = "" if secret else f" {value!r}"
    try:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif hasattr(value, "item"):  # a NumPy scalar
            value = value.item()
        elif isinstance(value, str) and takes(dict, kind):
            value = json.loads(value)
        elif isinstance(value, str):
            spellings = {choice.lower(): choice for choice in choices_of(kind)}
            value = spellings.get(value.lower(), value)
        return msgspec.convert(value, kind, strict=False)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        choices = choices_of(kind)
        reason = f"choose from {', '.join(choices)}" if choices else str(error)
        raise LaunchError(f"{flag_of(name)}{shown} is not valid: {reason}") from None


def checked_fields(options: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the given values for which the dataclass has a field."""
    specs = (spec for spec in fields(options) if spec.name in given)
    return {spec.name: checked(spec.name, spec.type, given[spec.name]) for spec in specs}


def variable_of(name: str) -> str:
    """The environment variable that may hold a secret in place of its flag."""
    return f"HEADRACE_{name.upper()}"


def from_environment(names: Iterable[str]) -> dict[str, Any]:
    return {name: os.environ.get(variable_of(name)) or None for name in names}


class Parser(argparse.ArgumentParser):
    """It only sorts the words, and leaves out the flags that were not given."""

    def __init__(self, command: str, usage: str | None = None, **texts: Any) -> None:
        super().__init__(command, usage, argument_default=argparse.SUPPRESS, **texts)

    def error(self, message: str) -> NoReturn:
        if message.startswith("ambiguous"):  # argparse repeats the value, which may be a key
            message = re.sub(r"(?s)=.*(?= could match )", "", message)
        raise LaunchError(f"{message}; see {self.prog} --help")


def add_flag(group: "argparse._ActionsContainer", spec: Field[Any]) -> None:
    text = spec.metadata["help"]
    if spec.type is bool:
        group.add_argument(*flags_of(spec), action="store_true", help=text)
        return
    if choices := choices_of(spec.type):
        text += f" ({', '.join(choices)})"
    if spec.default is not None:
        text += f" [{spec.default}]"
    nargs = "+" if takes(list, spec.type) else None
    is_json = takes(dict, spec.type) and not nargs
    metavar = "JSON" if is_json else spec.name.rpartition("_")[2].upper()
    group.add_argument(*flags_of(spec), nargs=nargs, metavar=metavar, help=text)
