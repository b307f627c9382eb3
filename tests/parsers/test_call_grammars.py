"""What the grammars allow, and that the parsers make valid calls of all of it."""

import json
import random
import re
from functools import cache

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from tokenizers import AddedToken

from headrace.core.errors import RequestError
from headrace.core.request import Grammar
from headrace.decoding.grammar.dialects import Dialects
from headrace.text.parsers import Parsers, Tokens
from tests.parsers.examples import (
    EXAMPLE_IDS,
    EXAMPLES,
    FORMATS,
    TOOLS,
    TWO_CALLS,
    calls_of,
    named,
    tool,
)

END = 256
MARKERS = sorted(
    {marker for name in FORMATS for marker in Parsers(name).turn(tools=TOOLS).markers}
    | {"<think>", "</think>"}
)
every_example = pytest.mark.parametrize(("name", "text", "calls"), EXAMPLES, ids=EXAMPLE_IDS)
# A tokenizer may spell markers out, or have a token for each that is or is not marked special.
every_spelling = pytest.mark.parametrize("spelling", ["text", "added", "special"])


class Bytes:
    """A tokenizer of single bytes, an end token, and perhaps the markers."""

    eos_token_id, bos_token_id = END, None

    def __init__(self, spelling):
        self.added = {} if spelling == "text" else {m: END + 1 + n for n, m in enumerate(MARKERS)}
        self.tokens = [*(bytes([b]) for b in range(256)), b"<end>", *map(str.encode, self.added)]
        self.special_token_ids = [END, *(self.added.values() if spelling == "special" else ())]
        self.known = Tokens(len(self.tokens), self.added, frozenset(self.special_token_ids))
        self.trie = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text):
        return list(text) if len(self.special_token_ids) > 1 else self.encode(text.decode())

    def encode(self, text):
        """Markers inside the examples' JSON strings are text."""
        tokens = []
        for part in re.split(f'(\\["<.*é"\\]|{"|".join(map(re.escape, MARKERS))})', text):
            tokens += [self.added[part]] if part in self.added else part.encode()
        return tokens

    def matcher(self, grammar):
        matcher = LLMatcher(self.trie, Dialects({}, compact=False).translate(grammar), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, grammar, text):
        """If so, it can also all be taken back, as the engine needs for drafts."""
        matcher, tokens = self.matcher(grammar), self.encode(text)
        start = matcher.compute_bitmask()
        for token in tokens:
            if not matcher.compute_logit_bias()[token]:
                return False
            matcher.consume_token(token)
        accepting = matcher.is_accepting()
        assert matcher.rollback(len(tokens)) and matcher.compute_bitmask() == start
        return accepting

    def walk(self, grammar, rng, lead=""):
        """A random text of the grammar, drawn with a taste for whatever closes things."""
        matcher, tokens = self.matcher(grammar), self.encode(lead)
        assert matcher.consume_tokens(tokens)
        weights = np.ones(len(self.tokens))
        weights[128:256], weights[END:], weights[list(b'"]}),\n<')] = 0.05, 4, 25
        closers = [self.encode(m) for m in ("</parameter>", "</arg_value>", "</think>", "<|end|>")]
        while True:
            closer = rng.choice(closers)
            if rng.random() < 0.3 and matcher.validate_tokens(closer) == len(closer):
                step = closer
            else:
                allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
                step = rng.choices(allowed.tolist(), weights[allowed].tolist())
            if step == [END]:
                assert matcher.is_accepting(), matcher.get_error()
                return b"".join(self.tokens[t] for t in tokens).decode(errors="replace")
            assert matcher.consume_tokens(step), matcher.get_error()
            tokens += step


tokenizer = cache(Bytes)


def turn_of(name, spelling="text", reasoning=None, prompt="", tools=TOOLS, **settings):
    parsers = Parsers(name, reasoning, tokens=tokenizer(spelling).known)
    return parsers.turn(prompt, tools=tools, **settings)


@every_spelling
@every_example
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_only_valid_calls_are_accepted(name, text, calls, spelling, choice):
    grammar, accepts = (
        turn_of(name, spelling, tool_choice=choice).grammar(),
        tokenizer(spelling).accepts,
    )
    assert accepts(grammar, text)
    assert not accepts(grammar, text.replace("city", "town"))
    assert not accepts(grammar, re.sub(r"\b7", "7.5", text))
    assert not accepts(grammar, text[: text.index("days")])
    # With no marker before it, a name that is no tool's is just the start of an answer.
    unmarked = name in ("llama3", "pythonic", "json") and not text.startswith("<")
    assert accepts(grammar, text.replace("get_weather", "rain")) == (unmarked and choice == "auto")
    answer = "<|channel|>final<|message|>" * (name == "gpt-oss") + "It is {sunny} <b>."
    assert accepts(grammar, answer) == (choice == "auto")


@every_spelling
@pytest.mark.parametrize(("name", "text"), TWO_CALLS, ids=[name for name, _ in TWO_CALLS])
def test_a_second_call_needs_leave(name, text, spelling):
    for choice in ("auto", "required"):
        turn = turn_of(name, spelling, tool_choice=choice, parallel_tool_calls=False)
        assert not tokenizer(spelling).accepts(turn.grammar(), text)


AWKWARD = [
    tool(
        'a"b\\c/|.*',
        {
            'k"ey>=': {"type": "string"},
            "unit": {"enum": ["c", "cc", "7", 'q"', None]},
            "n": {"type": "integer", "minimum": 3, "maximum": 40},
            "code": {"type": "string", "pattern": "^[0-9]{3}$"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "either": {"type": ["string", "boolean"], "maxLength": 2},
            "at": {"$ref": "#/$defs/point"},
        },
        required=["unit", "code"],
        strict=True,
        additionalProperties=False,
        **{"$defs": {"point": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}}},
    ),
    tool("a", {"x": {"type": "boolean"}, "xy": {"const": "</think>"}}, strict=True),
    {"function": {"name": "a2"}},
]


@every_spelling
@pytest.mark.parametrize("name", FORMATS)
def test_random_walks_parse_into_valid_calls(name, spelling):
    schemas = {t["function"]["name"]: t["function"].get("parameters", {}) for t in AWKWARD}
    reasoning, rng = None if name == "gpt-oss" else "qwen3", random.Random(0)
    for choice in ["required", named('a"b\\c/|.*')] * 2:
        turn = turn_of(name, spelling, reasoning, tools=AWKWARD, tool_choice=choice)
        text = tokenizer(spelling).walk(turn.grammar(), rng)
        reply = turn.parse(text)
        assert reply.calls and (name == "gpt-oss" or not reply.content), text
        if choice != "required":
            assert [call.name for call in reply.calls] == [choice["function"]["name"]]
        for called, arguments in calls_of(reply):
            jsonschema.validate(arguments, schemas[called])


@every_spelling
@every_example
def test_a_call_that_the_model_opens_by_itself_is_valid(name, text, calls, spelling):
    turn = turn_of(name, spelling)
    lead = text[: text.index("get_weather") + len("get_weather")]
    lead += {"pythonic": "(", "llama3": '"', "json": '"'}.get(name, "")
    found = calls_of(turn.parse(tokenizer(spelling).walk(turn.grammar(), random.Random(1), lead)))
    jsonschema.validate(found[0][1], TOOLS[0]["function"]["parameters"])


@pytest.mark.parametrize("name", FORMATS)
def test_a_schema_that_cannot_be_enforced(name):
    properties = {"city": {"type": "array", "uniqueItems": True}}
    guidance = {"x-guidance": {"lenient": True}}
    with pytest.raises(RequestError, match=r"'get_weather'.*uniqueItems"):
        turn_of(name, tools=[tool("get_weather", properties, strict=True, **guidance)]).grammar()
    turn = turn_of(
        name, tools=[tool("get_weather", properties), tool("get")], tool_choice="required"
    )
    text = next(text for own, text, _ in EXAMPLES if own == name)
    assert tokenizer("text").accepts(turn.grammar(), re.sub(r'\["<.*é"\]', "[]", text))


def test_tags_cannot_hold_a_rule_about_the_whole_object():
    tools = [tool("f", {"a": {"type": "integer"}}, strict=True, anyOf=[{"required": ["a"]}])]
    with pytest.raises(RequestError, match="anyOf at the top level"):
        turn_of("glm", tools=tools).grammar()


@every_spelling
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_reasoning_before_a_call_is_free(spelling, choice):
    accepts, calls = tokenizer(spelling).accepts, dict(TWO_CALLS)["qwen"]
    thought = "Maybe <tool_call" + ">" * (spelling != "special") + " rain?\n</think>\n\n"
    grammar = turn_of("qwen", spelling, "qwen3", tool_choice=choice).grammar()
    assert accepts(grammar, f"<think>\n{thought}{calls}")
    assert accepts(grammar, calls)
    assert not accepts(grammar, f"<think>{thought}{calls.replace('city', 'town')}")
    inside = turn_of("qwen", spelling, "qwen3", "<think>\n", tool_choice=choice).grammar()
    assert accepts(inside, thought + calls)
    assert not accepts(inside, calls)


@every_spelling
def test_a_response_format_applies_after_reasoning_and_beside_tools(spelling):
    accepts = tokenizer(spelling).accepts
    schema = Grammar(kind="json_schema", source=json.dumps({"type": "object", "required": ["a"]}))
    grammar = turn_of("qwen", spelling, "qwen3").grammar(schema)
    for lead in ("", "<think>free</think>\n\n"):
        assert accepts(grammar, lead + '{"a": 1}')
        assert accepts(grammar, lead + dict(TWO_CALLS)["qwen"])
        assert not accepts(grammar, lead + "free")
    grammar = turn_of("gpt-oss", spelling).grammar(Grammar(kind="regex", source="a/b+"))
    lead = "<|channel|>analysis<|message|>so<|end|><|start|>assistant<|channel|>final<|message|>"
    assert accepts(grammar, lead + "a/bb")
    assert not accepts(grammar, lead + "a/c")


@pytest.mark.parametrize(
    ("kind", "source"),
    [("json_schema", '{"type": "strng"}'), ("json_schema", '{"enum": []}'), ("regex", "(a")],
)
@pytest.mark.parametrize("tools", [(), TOOLS], ids=["alone", "beside tools"])
def test_a_bad_constraint_is_still_bad_after_reasoning(kind, source, tools):
    grammar = turn_of("qwen", "text", "qwen3", tools=tools).grammar(
        Grammar(kind=kind, source=source)
    )
    lark = Dialects({}, compact=False).translate(grammar)
    assert LLMatcher(tokenizer("text").trie, lark, log_level=0).is_error()


def test_a_schema_after_reasoning_keeps_its_keywords_and_allows_no_padding():
    word = {"type": "string", "pattern": "^x+$", "minLength": 4}
    schema = {"properties": {"a": word}, "x-guidance": {"whitespace_flexible": True}}
    answer = Grammar(kind="json_schema", source=json.dumps(schema))
    grammar = turn_of(None, "text", "qwen3", "<think>").grammar(answer)
    texts = ['{"a": "xxxx"}', '{"a": "xxx"}', '{"a": "xxxy"}', '{\n"a": "xxxx"}', "\n" * 9 + "{}"]
    accepted = [text for text in texts if tokenizer("text").accepts(grammar, "</think>" + text)]
    assert accepted == texts[:1]


TAG = {"structures": [{"begin": "<f>", "schema": {"enum": [7]}, "end": "}"}], "triggers": ["<f"]}


@every_spelling
@pytest.mark.parametrize(
    ("kind", "source", "good", "bad"),
    [
        ("ebnf", 'root ::= "(" root ")" | "%json }" [0-9]+', "((%json }12))", "free"),
        ("structural_tag", json.dumps(TAG), "So <f>7} it is", "So <f>8}"),
    ],
)
def test_other_constraints_hold_whether_or_not_the_model_reasons(spelling, kind, source, good, bad):
    accepts, answer = tokenizer(spelling).accepts, Grammar(kind=kind, source=source)
    final = "<|channel|>final<|message|>"
    for parsers, prompt, leads in [
        (("qwen", "qwen3"), "", ["", "<think>a <f>8</think>\n\n"]),
        (("qwen", "qwen3"), "<think>", ["a</think>"]),
        (
            ("gpt-oss", None),
            "",
            [final, f"<|channel|>analysis<|message|>a<|end|><|start|>assistant{final}"],
        ),
    ]:
        for budget in (None, 20):
            turn = turn_of(parsers[0], spelling, parsers[1], prompt)
            grammar = turn.grammar(answer, budget)
            for lead in leads:
                assert accepts(grammar, lead + good) and turn.parse(lead + good).content == good
                assert not accepts(grammar, lead + bad)
    assert not accepts(turn_of(None, spelling, "qwen3", "<think>").grammar(answer), "unfinished")


def test_a_turn_adds_to_a_constraint_only_what_it_must():
    ebnf = Grammar(kind="ebnf", source='root ::= "a"')
    assert turn_of("qwen", "text", "qwen3", "</think>").grammar(ebnf) == ebnf
    assert turn_of(None, "text", "qwen3").grammar() is None
    with pytest.raises(RequestError, match="output constraint"):
        turn_of("qwen", tool_choice="required").grammar(ebnf)


@every_spelling
@pytest.mark.parametrize("budget", [0, 1, 7, 300])
@pytest.mark.parametrize(("prompt", "lead"), [("<think>", ""), ("", "<think>")])
def test_a_budget_forces_the_end_of_reasoning(spelling, budget, prompt, lead):
    own = tokenizer(spelling)
    grammar = turn_of(None, spelling, "qwen3", prompt).grammar(budget_tokens=budget)
    most = 4 * budget if spelling == "text" else budget
    assert own.accepts(grammar, f"{lead}</think>answer")
    assert own.accepts(grammar, f"{lead}{'x' * most}</think>{'y' * 20}")
    matcher = own.matcher(grammar)
    assert matcher.consume_tokens(own.encode(lead + "x" * most))
    assert not matcher.compute_logit_bias()[ord("x")]
    assert matcher.consume_tokens(own.encode("</think>"))
    assert matcher.rollback(1)


def test_a_model_without_a_format_calls_in_plain_json():
    turn = turn_of(None, tool_choice=named("get"))
    text = tokenizer("text").walk(turn.grammar(), random.Random(0))
    assert text == '[{"name": "get", "arguments": {}}]'
    assert calls_of(turn.parse(text)) == [("get", {})]
    assert turn_of(None).grammar() is None


def test_tokens_are_read_from_a_tokenizer():
    class Reference(list):  # of Transformers' kind, which takes seconds to import
        added_tokens_decoder = property(lambda _: {7: AddedToken("</think>"), 8: special})

    special = AddedToken("[ARGS]", special=True)
    tokens = Tokens.of(Reference(range(9)), end_ids=[5])
    assert tokens == Tokens(9, {"</think>": 7, "[ARGS]": 8}, frozenset({5, 8}))
