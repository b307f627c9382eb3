"""`ServerArgs` as training frameworks handle it: they list its fields, and assign to them."""

import argparse
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import msgspec

from headrace.core import options
from headrace.core.flags import flags_of, takes


@dataclass(frozen=True, init=False, repr=False)
class _WithSentCode(options.ServerArgs):
    # A framework passes only the options that it finds among the fields. Were this one left out,
    # the framework would drop it unseen, where Headrace should refuse it.
    enable_custom_logit_processor: bool = False


class ServerArgs(_WithSentCode):
    def __setattr__(self, name: str, value: Any) -> None:
        """An assignment is checked like a keyword."""
        given = vars(self) | {options.FIELD_OF.get(name, name): value}
        self.__dict__.update(vars(ServerArgs(**given)))

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> None:
        """Add every flag to the caller's own parser."""
        for spec in fields(cls):
            how: dict[str, Any] = {"type": partial(_typed, spec.type), "default": spec.default}
            if spec.type is bool:
                how = {"action": "store_true"}
            elif takes(list, spec.type):
                how = {"nargs": "+"}
            text = spec.metadata.get("help", argparse.SUPPRESS)
            parser.add_argument(*flags_of(spec), help=text, **how)

    @classmethod
    def from_cli_args(cls, parsed: argparse.Namespace) -> "ServerArgs":
        return cls(**{spec.name: getattr(parsed, spec.name, None) for spec in fields(cls)})


def _typed(kind: Any, text: str) -> Any:
    try:
        return msgspec.convert(text, kind, strict=False)
    except msgspec.ValidationError:
        return text  # `ServerArgs` reads it, or says what is wrong with it
