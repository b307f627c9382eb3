"""Grammars for one tool's arguments, in each way of writing them."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from headrace.core.errors import RequestError
from headrace.core.trial import Trial
from headrace.text.parsers.formats import Envelope, Json, Keywords, Tags
from headrace.text.parsers.lark import Lark, either, styled
from headrace.text.parsers.tools import ANNOTATIONS, Parameter, Tool

_DEFINITIONS = ("$defs", "definitions")
_FLAT = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *ANNOTATIONS}
_ROOT_REFERENCE = re.compile(r'"\$ref": "(?!#/(?:\$defs|definitions)/)')
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_.-]*/"
_TRIAL = Trial(timeout_s=2.0)


class _Unenforceable(Exception):
    """Says which part of a schema no grammar can be made from."""


def arguments_rule(lark: Lark, tool: Tool, style: Envelope | Json | Keywords | Tags) -> str:
    try:
        return _rule(lark, tool, style)
    except _Unenforceable as problem:
        if tool.strict:
            message = f"the strict tool {tool.name!r} cannot be enforced: {problem}"
            raise RequestError(message, field="tools") from None
        return _rule(lark, Tool(tool.name, {"type": "object"}), style)


def _rule(lark: Lark, tool: Tool, style: Envelope | Json | Keywords | Tags) -> str:
    schema = {"type": "object"} | (tool.parameters or {"properties": {}})
    if schema["type"] != "object":
        raise _Unenforceable("its parameters must have the type object")
    _check(schema)
    obstacle = _obstacle(schema)
    if isinstance(style, Envelope | Json):
        # Models invent arguments, so a plain list of them is closed unless it says otherwise.
        closed = "properties" in schema and not obstacle
        return lark.json({"additionalProperties": False} | schema if closed else schema)
    if obstacle := obstacle or (_ROOT_REFERENCE.search(json.dumps(schema)) and "this $ref"):
        raise _Unenforceable(f"arguments are written one by one, which rules out {obstacle}")
    if isinstance(style, Keywords):
        return _keywords(lark, tool, schema)
    return _tags(lark, tool, schema, style)


def _obstacle(schema: dict[str, Any]) -> str | None:
    """What makes the schema more than a list of arguments."""
    if keywords := schema.keys() - _FLAT - {"x-guidance"}:
        return f"{min(keywords)} at the top level"
    if undeclared := set(schema.get("required", ())) - schema.get("properties", {}).keys():
        return f"requiring {min(undeclared)!r}, which is not among the properties"
    return None


@lru_cache(1024)
def _refusal(schema: str) -> str:
    try:
        return _TRIAL.refusal(schema)
    except (ValueError, OSError) as error:
        raise RequestError(f"a schema in tools cannot be used: {error}", field="tools") from None


def _check(schema: dict[str, Any]) -> None:
    try:
        refusal = _refusal(styled(schema))
    except RecursionError as error:
        refusal = str(error)
    if refusal:
        raise _Unenforceable(refusal)


def _value(lark: Lark, schema: dict[str, Any], own: Any) -> str:
    alone = {"allOf": [own]}
    if '"$ref"' in json.dumps(own):
        alone |= {word: schema[word] for word in _DEFINITIONS if word in schema}
    _check(alone)
    return lark.json(alone)


def _is_open(schema: dict[str, Any]) -> bool:
    """It names no arguments, and allows any."""
    allowed = schema.get("additionalProperties", "properties" not in schema)
    return not schema.get("properties") and allowed in (True, {})


def _in_order(lark: Lark, schema: dict[str, Any], spell: Callable[[str, bool], str]) -> str:
    """Each argument at most once, in the schema's order. `spell` is told if one is the first."""
    required = schema.get("required", ())
    as_first = as_later = '""'
    for key, own in reversed(schema.get("properties", {}).items()):
        if own is False:
            continue
        first, later = f"{spell(key, True)} {as_later}", f"{spell(key, False)} {as_later}"
        if key not in required:
            first, later = f"{first} | {as_first}", f"{later} | {as_later}"
        as_first, as_later = lark.rule(first), lark.rule(later)
    return as_first


def _keywords(lark: Lark, tool: Tool, schema: dict[str, Any]) -> str:
    if _is_open(schema):
        pair = f'{_ANY_KEY} "=" {lark.json({})}'
        return f'({pair} (", " {pair})*)?'

    def spell(key: str, first: bool) -> str:
        value = _value(lark, schema, tool.properties[key])
        return f"{lark.markup('' if first else ', ', key, '=')} {value}"

    return _in_order(lark, schema, spell)


def _tags(lark: Lark, tool: Tool, schema: dict[str, Any], tags: Tags) -> str:
    opened, closing = tags.after_key + tags.padding, tags.padding + tags.after_value
    if _is_open(schema):
        key = f"{lark.markup(tags.before_key)} {_ANY_KEY} {lark.markup(opened)}"
        return f"({key} {lark.through(tags.after_value)})*"

    def spell(key: str, first: bool) -> str:
        parameter = Parameter(tool, key)
        if not parameter.bare:
            value = f"{_value(lark, schema, tool.properties[key])} {lark.markup(closing)}"
        elif parameter.choices is None:
            value = lark.through(tags.after_value)
        else:
            texts = ("null" if choice is None else choice for choice in parameter.choices)
            value = either(lark.markup("", text, closing) for text in texts)
        return f"{lark.markup(tags.before_key, key, opened)} {value}"

    return _in_order(lark, schema, spell)
