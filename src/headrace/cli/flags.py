"""Command lines and YAML files as `ServerArgs`. All checking of values is left to that class."""

import argparse
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from headrace.cli.secrecy import hide_from_process_list
from headrace.core.errors import LaunchError
from headrace.core.flags import Parser, add_flag, flag_of, from_environment
from headrace.core.foreign_options import IGNORED_SWITCHES, IGNORED_VALUES
from headrace.core.lacking import NEUTRAL
from headrace.core.options import FIELD_OF, SECRETS, ServerArgs

_TEXT = "tag:yaml.org,2002:str"
_EPILOG = (
    "Any unambiguous prefix of a flag works. The keys may also come from HEADRACE_API_KEY and "
    "HEADRACE_ADMIN_API_KEY. SGLang's flags that only choose an implementation are ignored with "
    "a notice."
)


def parse_flags(command: str, words: list[str], **defaults: Any) -> ServerArgs:
    """The command line wins over `--config`, and that over the environment."""
    parser = _parser(command)
    parsed, unknown = parser.parse_known_args([_with_dashes(word) for word in words])
    # Only names are repeated in errors: the word after a misspelt flag may be a key.
    strays = {_field_of(word.partition("=")[0]): True for word in unknown if word[:2] == "--"}
    if unknown and not strays:
        parser.error("one word on the command line is neither the model nor a flag's value")
    given = vars(parsed)
    model = given.pop("model", None)
    if model and given.setdefault("model_path", model) != model and not strays:
        parser.error("the model is named twice")
    config = _read_config(given.pop("config")) if "config" in given else {}
    options: dict[str, Any] = strays | defaults | from_environment(SECRETS) | config | given
    hide_from_process_list([given.get(name) for name in SECRETS])
    return ServerArgs(**options)


def _with_dashes(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _field_of(spelling: str) -> str:
    name = spelling.lstrip("-").replace("-", "_")
    return FIELD_OF.get(name, name)


def _parser(command: str) -> Parser:
    parser = Parser(command, f"{command} MODEL [flags]", epilog=_EPILOG)
    parser.add_argument("model", nargs="?", metavar="MODEL", help="the same as --model-path")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags")
    topics = dict.fromkeys(spec.metadata["topic"] for spec in fields(ServerArgs))
    groups = {topic: parser.add_argument_group(topic) for topic in topics}
    for spec in fields(ServerArgs):
        add_flag(groups[spec.metadata["topic"]], spec)
    for name in IGNORED_SWITCHES:
        parser.add_argument(flag_of(name), action="store_true", help=argparse.SUPPRESS)
    for name in IGNORED_VALUES:
        nargs = "+" if name.startswith("cuda_graph_bs") else None
        parser.add_argument(flag_of(name), nargs=nargs, help=argparse.SUPPRESS)
    for flag in NEUTRAL:
        parser.add_argument(flag, help=argparse.SUPPRESS)
    return parser


def _read_config(path: str) -> dict[str, Any]:
    try:
        # Given bytes, the parser itself reads byte-order marks, UTF-16 and any line ending.
        config = yaml.load(Path(path).expanduser().read_bytes(), _TextLoader)
        json.dumps(config)  # options travel to the engine as plain data
    except OSError as error:
        raise LaunchError(f"cannot read --config {path!r}: {error.strerror}") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)  # the full message would quote a key's line
        where = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or "it is not UTF-8 text"
        raise LaunchError(f"--config {path!r}{where}: {problem}") from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        # PyYAML lets these out of its tags, and their messages could quote a key.
        problem = "is not plain text, a number or a switch, or is nested too deeply; try quotes"
        raise LaunchError(f"--config {path!r}: a value {problem}") from None
    if not isinstance(config, dict | None):
        raise LaunchError(f"--config {path!r} must hold lines like `port: 30000`")
    return config or {}


class _TextLoader(yaml.SafeLoader):
    """Reads flags as a command line would give them: the key `0123` stays that text.

    YAML's own leniency could leave a server open, by dropping a repeated or an empty key.
    """

    def construct_document(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                key.value, key.tag = _field_of(str(key.value)), _TEXT
                empty = key.value in SECRETS and value.tag.endswith(":null")
                if empty or key.value in seen:
                    problem = f"{flag_of(key.value)} {'has no value' if empty else 'is set twice'}"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                if value.tag.endswith((":int", ":float", ":timestamp")):
                    value.tag = _TEXT
        return super().construct_document(node)
