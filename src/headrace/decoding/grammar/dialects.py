"""Each kind of grammar that a request may bring, rewritten for llguidance.

A `ValueError` from here says what is wrong with the source.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from llguidance import LLMatcher

from headrace.core.request import Grammar
from headrace.decoding.grammar.gbnf import read_gbnf
from headrace.decoding.grammar.lexemes import lark_from_rules

# In Lark: a string, a comment, a regular expression, or the start of an embedded grammar. Beside
# llguidance's `%json`, ours may have `%ebnf` or `%structural_tag` before a quoted source.
_LARK_WORD = re.compile(
    r'"(?:[^"\\\n]|\\.)*"|(?://|#).*|/(?:[^/\\]|\\.)+/|%(?P<kind>json|ebnf|structural_tag)\s*'
)


class _Structure(msgspec.Struct):
    begin: str
    end: str
    schema: dict[str, Any] | bool | None = None


class _StructuralTag(msgspec.Struct, forbid_unknown_fields=True):
    structures: list[_Structure]
    triggers: list[str]
    type: Literal["structural_tag"] = "structural_tag"


class Dialects:
    """JSON is written on one line with fixed separators, which leaves the most to be forced."""

    def __init__(self, special_ids: Mapping[str, int], compact: bool) -> None:
        self._special_ids = special_ids
        longest_first = sorted(special_ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._json_style = {
            "whitespace_flexible": False,
            "item_separator": "," if compact else ", ",
            "key_separator": ":" if compact else ": ",
        }

    def translate(self, grammar: Grammar) -> str:
        source = grammar.source
        if grammar.kind == "json_schema":
            return LLMatcher.grammar_from_json_schema(self._schema(msgspec.json.decode(source)))
        if grammar.kind == "regex":
            return LLMatcher.grammar_from_regex(source)
        return LLMatcher.grammar_from_lark(self._lark(grammar.kind, source))

    def _lark(self, kind: str, source: str) -> str:
        if kind == "ebnf":
            return lark_from_rules(read_gbnf(source))
        if kind == "structural_tag":
            return self._tags(msgspec.json.decode(source, type=_StructuralTag))
        return self._with_embedded(source)

    def _schema(self, schema: Any) -> str:
        if isinstance(schema, bool):
            schema = {} if schema else {"enum": []}
        if not isinstance(schema, dict):
            raise ValueError("a schema must be a JSON object")
        # This replaces a client's own x-guidance, which could have keywords silently ignored.
        return json.dumps(schema | {"x-guidance": self._json_style})

    def _with_embedded(self, lark: str) -> str:
        parts, done = [], 0
        while word := _LARK_WORD.search(lark, done):
            if not (kind := word["kind"]):
                parts.append(lark[done : word.end()])
                done = word.end()
                continue
            parts.append(lark[done : word.start()])
            given, done = json.JSONDecoder().raw_decode(lark, word.end())
            if kind == "json":
                parts.append(f"%json {self._schema(given)}")
            else:
                parts.append(f"%lark {{\n{self._lark(kind, given)}\n}}")
        return "".join(parts) + lark[done:]

    def _literal(self, text: str) -> str:
        """Lark for this text, in which special tokens stand for themselves."""
        return " ".join(
            f"<[{self._special_ids[part]}]>" if index % 2 else json.dumps(part, ensure_ascii=False)
            for index, part in enumerate(self._special.split(text))
            if part
        )

    def _tags(self, tag: _StructuralTag) -> str:
        """Free text, in which a trigger commits the model to one of the structures it begins."""
        if not tag.structures or not all(tag.triggers):
            raise ValueError("structures must not be empty, and neither may any trigger")
        lines = ["TEXT: /(?s:.)*/"]
        options = []
        for index, structure in enumerate(tag.structures):
            fitting = [trigger for trigger in tag.triggers if structure.begin.startswith(trigger)]
            if not fitting:
                raise ValueError(f"no trigger starts {structure.begin!r}")
            trigger, text = min(fitting, key=len), self._special.split(structure.begin)[0]
            # A lazy lexeme ends at the first trigger. A special token ends any lexeme.
            lead, lazy = (trigger, "[lazy]") if len(trigger) <= len(text) else (text, "")
            lines.append(f"LEAD_{index}: TEXT {self._literal(lead)}")
            lines.append(f"lead_{index}{lazy}: LEAD_{index}")
            schema = self._schema(True if structure.schema is None else structure.schema)
            lines.append(f"body_{index}: %json {schema}")
            rest, end = self._literal(structure.begin[len(lead) :]), self._literal(structure.end)
            options.append(f"lead_{index} {rest} body_{index} {end}")
        return "\n".join([f"start: ({' | '.join(options)})* TEXT", *lines])
