"""Every command's parser, and the flag reference that is made from them."""

import argparse
import re

from headrace.cli import bench, calibrate, flags, plan, train_draft
from headrace.core.flags import flag_of
from headrace.core.foreign_options import IGNORED_SWITCHES, IGNORED_VALUES
from headrace.router import options as router

_HEAD = """\
# Flags

<!-- Made from the parsers by `python -m tests.surface`. Edit a flag's help, not this page. -->

Each command prints its part with `--help`. `headrace chat` takes the flags of `headrace serve`, and
so does [`Engine`](python.md), as keywords with underscores. A flag without a value is a switch.
An empty default means that the value is computed, or that the feature is off.
[The server](server.md#flags) has the rules for spellings and for `--config`.
"""


def parsers():
    found = [flags._parser("headrace serve"), router._parser(), plan._parser()]
    found += [train_draft._parser(), calibrate._parser()]
    found += [
        bench._parser(f"headrace bench {name}", kind) for name, kind in bench._OPTIONS.items()
    ]
    return {parser.prog: parser for parser in found}


def is_shown(action):
    return action.option_strings and action.dest != "help" and action.help != argparse.SUPPRESS


def choices(action):
    """Where checking is left to the options' class, only the help lists them."""
    listed = re.search(r" \(([\w-]+(?:, [\w-]+)+)\)(?: \[.*\])?$", action.help)
    return list(action.choices or (listed[1].split(", ") if listed else ()))


def default_of(action):
    found = re.search(r" \[([^][]*)\]$", action.help)
    return found[1] if found else ""


def _row(action):
    values, default = choices(action), default_of(action)
    text = action.help.removesuffix(f" [{default}]").removesuffix(f" ({', '.join(values)})")
    text = re.sub(r"(?<![\w`])--[a-z-]+", r"`\g<0>`", text)
    if values:
        text += ". One of " + ", ".join(f"`{value}`" for value in values)
    value = action.metavar or "NAME"
    value = value if isinstance(value, str) else " ".join(value)
    value += " ..." if action.nargs in ("+", "*") and " " not in value else ""
    first, *others = action.option_strings
    names = ", ".join(f"`{name}`" for name in (first + f" {value}" * (action.nargs != 0), *others))
    return f"| {names} | {'required' if action.required else default} | {text} |"


def reference():
    lines = [_HEAD]
    for command, parser in parsers().items():
        lines += [f"## `{command}`\n", *(f"{text}\n" for text in [parser.description] if text)]
        for group in parser._action_groups:
            if rows := [*map(_row, filter(is_shown, group._group_actions))]:
                if group is not parser._optionals:
                    lines.append(f"### {group.title[0].upper()}{group.title[1:]}\n")
                lines += ["| Flag | Default | Meaning |", "|---|---|---|", *rows, ""]
        if command == "headrace serve":
            ignored = sorted(map(flag_of, (*IGNORED_VALUES, *IGNORED_SWITCHES)))
            lines.append("### Ignored\n\nThese of SGLang's flags are accepted with a notice:\n")
            lines.append(", ".join(f"`{flag}`" for flag in ignored) + ".\n")
    return "\n".join(lines)
