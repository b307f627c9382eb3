"""What each kind of grammar accepts, and how bad ones are refused."""

import json
import random
import threading
from itertools import product

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from headrace.core.errors import RequestError
from headrace.core.request import Grammar
from headrace.core.trial import Trial
from headrace.decoding.grammar import lexemes
from headrace.decoding.grammar.compiler import Compiler
from headrace.decoding.grammar.dialects import Dialects
from headrace.decoding.grammar.gbnf import Chars, Choice, Reference, Repeat, Series, read_gbnf
from headrace.decoding.grammar.vocabulary import Vocabulary
from tests.tiny import END_ID

PAIR = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "string"}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
# Enough to overflow the stack of whoever compiles it.
REF_CHAIN = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(20_000)} | {"20000": {}}
JSON_GBNF = r"""
root   ::= object
value  ::= object | array | string | number | ("true" | "false" | "null") ws
object ::= "{" ws (string ":" ws value ("," ws string ":" ws value)*)? "}" ws
array  ::= "[" ws (value ("," ws value)*)? "]" ws  # a comment
string ::= "\"" ([^"\\\x00-\x1F] | "\\" (["\\bfnrt] | "u" [0-9a-fA-F]{4}))* "\"" ws
number ::= "-"? ([0-9] | [1-9] [0-9]{0,15}) ("." [0-9]+)? ws
ws     ::= | " " | "\n" [ \t]{0,20}
"""


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken("<tool_call>", special=False)])
    tokenizer.add_special_tokens(["<|call|>"])
    return tokenizer


@pytest.fixture(scope="module")
def compiler(tokenizer):
    own = Tokenizer.from_str(tokenizer.to_str())
    compiler = Compiler(lambda: Vocabulary(own, 400, (END_ID,)), compact=False, timeout_s=60)
    yield compiler
    compiler.close()


def compiled(compiler, kind, source):
    source = source if isinstance(source, str) else json.dumps(source)
    job = compiler.submit(Grammar(kind=kind, source=source))
    job.future.exception()
    return job.result()


def accepts(grammar, tokens):
    tokens = [*tokens, grammar.vocabulary.size]
    return grammar.matcher.deep_copy().validate_tokens(tokens) == len(tokens)


def tag(begin, trigger, end):
    structures = [{"begin": begin, "schema": PAIR, "end": end}]
    structures.append({"begin": f"{trigger}=g>", "schema": {"type": "null"}, "end": ""})
    return {"type": "structural_tag", "structures": structures, "triggers": [trigger]}


AB = '{"a": 1, "b": "x"}'
LENIENT = {"x-guidance": {"lenient": True, "whitespace_flexible": True}}


@pytest.mark.parametrize(
    ("kind", "source", "good", "bad"),
    [
        ("json_schema", PAIR, [AB], ['{"a": 1}', f" {AB}", '{\n"a": 1, "b": ""}']),
        ("json_schema", PAIR | LENIENT, [AB], ['{\n"a": 1, "b": ""}']),
        (
            "json_schema",
            {"type": "string", "pattern": "^x+$", "minLength": 4},
            ['"xxxx"'],
            ['"xxx"', '"yyyy"'],
        ),
        ("json_schema", {"type": "array", "items": {"$ref": "#"}}, ["[[], [[]]]"], ["[1]"]),
        ("json_schema", {"type": "string", "maxLength": 50_000}, ['"a"'], ["1"]),
        ("json_schema", True, ["[1, {}]"], ["["]),
        ("regex", r"^\d{2}/é+$", ["12/éé"], ["12/", "1/é"]),
        ("ebnf", 'root ::= word "ing"\nword ::= [a-z]+', ["going", "inging"], ["ing", "go"]),
        ("ebnf", 'root ::= [a-z]+ "ing" | "(" root ")"', ["(going)", "inxing"], ["(go)"]),
        ("ebnf", r'root ::= "\u00e9a\[" . [^a-c\]-]', ["éa[\n你"], ["éa[\n]", "éa[x-", "éa[xb"]),
        ("ebnf", JSON_GBNF, ['{"k": [1.5, "é\\n" ,{}]}\n  '], ['{"k": 01}', "[]"]),
        (
            "lark",
            f'start: "%json {{" %json {json.dumps(PAIR | LENIENT)}',
            ["%json {" + AB],
            ['%json {{ "a": 1, "b": ""}'],
        ),
        ("lark", 'start: <|call|> "<tool_call>"', ["<|call|><tool_call>"], ["<tool_call>"]),
        (
            "structural_tag",
            tag("<f=a>", "<f", "</f>"),
            ["", "no <g call", f"so <f=a>{AB}</f> and <f=g>null!"],
            ["<f=a>{}</f>", "x<f=b>", f"<f=a>{AB}"],
        ),
        (
            "structural_tag",
            tag("<tool_call>\n", "<tool_call>", ""),
            [f"a<tool_call>\n{AB}"],
            ["<tool_call>a"],
        ),
        (
            "structural_tag",
            tag("<|call|>f", "<|call|>", "<|call|>"),
            ["a", f"a<|call|>f{AB}<|call|>b"],
            ["<|call|>a"],
        ),
    ],
)
def test_a_grammar_accepts_its_texts_and_no_others(compiler, tokenizer, kind, source, good, bad):
    grammar = compiled(compiler, kind, source)
    assert [text for text in good + bad if accepts(grammar, tokenizer.encode(text).ids)] == good


@pytest.mark.parametrize(
    ("kind", "source", "named"),
    [
        ("json_schema", {"type": "strng"}, "strng"),
        ("json_schema", {"enum": []}, "Unsatisfiable"),
        ("json_schema", {"type": "array", "uniqueItems": True} | LENIENT, "uniqueItems"),
        ("json_schema", {"type": "string", "format": "rune"}, "rune"),
        ("json_schema", {"oneOf": [{"type": "integer"}, {"minimum": 3}]}, "oneOf"),
        ("json_schema", {"$ref": "#"}, "no text can satisfy"),
        ("json_schema", "{", "truncated"),
        ("json_schema", "[]", "object"),
        ("json_schema", '{"items":' * 5000 + "{}" + "}" * 5000, "nested too deeply"),
        ("json_schema", {"$ref": "#/$defs/0", "$defs": REF_CHAIN}, "nested too deeply"),
        ("regex", "(a", "unclosed group"),
        ("ebnf", "root ::= word", "word is not defined"),
        ("ebnf", 'root ::= "a"\nb ::= ("b"', r"line 2: expected \)"),
        ("ebnf", r'root ::= "\d"', "unknown escape"),
        ("lark", 'start: a "x"\na[stop="q"]: /.*/', "stop="),
        ("structural_tag", {"structures": []}, "triggers"),
        ("structural_tag", tag("<g>", "<f", ""), "no trigger starts '<g>'"),
        ("ebnf", "root ::= [z-a]", "reversed"),
        ("ebnf", r"root ::= [\ud800]", "no Unicode character"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_grammar_is_refused_by_name(compiler, kind, source, named):
    with pytest.raises(RequestError, match=named) as refusal:
        compiled(compiler, kind, source)
    assert (refusal.value.field, refusal.value.status) == (kind, 400)


def test_a_slow_grammar_is_refused_at_its_deadline_and_others_go_by(compiler, monkeypatch):
    started, let_go, translate = threading.Event(), threading.Event(), Dialects.translate

    def stall(self, grammar):
        if grammar.source == "slow":
            started.set()
            let_go.wait()
        return translate(self, grammar)

    monkeypatch.setattr(Dialects, "translate", stall)
    job = compiler.submit(Grammar(kind="regex", source="slow"))
    try:
        started.wait()
        assert job.result() is None
        assert compiled(compiler, "regex", "quick") is compiled(compiler, "regex", "quick")
        job.started_s -= 60
        with pytest.raises(RequestError, match="within 60 s"):
            job.result()
    finally:
        let_go.set()


def test_a_busy_grammar_gets_more_lexers_and_a_quiet_one_is_compiled_once(compiler, monkeypatch):
    monkeypatch.setattr(compiler, "_most_lexers", 3)
    grammar = Grammar(kind="regex", source="busy+")
    jobs = [compiler.submit(grammar) for _ in range(2)]
    assert len(set(jobs)) == 1
    jobs += [compiler.submit(grammar) for _ in range(16)]
    assert [job.users for job in set(jobs)] == [6, 6, 6]
    assert len({id(job.future.result().matcher) for job in jobs}) == 3
    jobs[4].users -= 1
    assert compiler.submit(grammar) is jobs[4]


def test_a_trial_that_overruns_is_ended_and_the_next_one_works():
    trial = Trial(timeout_s=1)
    with pytest.raises(ValueError, match="too long"):
        trial.check(f"start: /{'a?' * 100_000}/")
    trial.check('start: "a"')
    trial.close()


def test_forced_text_may_spell_added_tokens(compiler, tokenizer):
    grammar = compiled(compiler, "ebnf", 'root ::= "a<tool_call><|im_end|><|call|>!"')
    forced = grammar.matcher.deep_copy().compute_ff_tokens()
    assert tokenizer.token_to_id("<tool_call>") in forced
    assert tokenizer.decode(forced, skip_special_tokens=True) == "a<tool_call><|im_end|><|call|>!"
    assert accepts(grammar, forced)


@pytest.mark.parametrize("style", ["normalizer", "metaspace"])
def test_sentencepiece_text_gains_no_leading_space(style):
    spellings = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    ids = {spelling: token for token, spelling in enumerate(spellings)}
    tokenizer = Tokenizer(models.BPE(ids, [("▁", "a")], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    if style == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace()])
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokens = Vocabulary(tokenizer, len(ids), (0,)).trie.tokenize_str("a aé")
    assert [spellings[token] for token in tokens] == ["a", "▁a", "<0xC3>", "<0xA9>"]


def test_strings_of_a_recursive_grammar_stay_in_the_lexer():
    grammar = lexemes._Grammar(rules := read_gbnf(JSON_GBNF))
    automaton = lexemes._Automaton(grammar)
    while joints := automaton.conflicts():
        grammar.add_cuts(joints)
    assert rules["string"].items[1] not in grammar.parsed


def random_gbnf(seed):
    choose = random.Random(seed).choice

    def expression(depth):
        if not depth:
            return choose(['"a"', '"b"', '"ab"', '"aab"', "[ab]", '""', "x", "y", "root"])
        left, right = (expression(choose(range(depth))) for _ in range(2))
        repeated = f"({left}){choose(['*', '+', '?', '{1,2}', '{2}'])} {right}"
        return choose([f"{left} {right}", f"({left} | {right})", repeated])

    return "\n".join(f'{name} ::= {expression(3)} | "b"' for name in ("root", "x", "y"))


def language(rules, longest):
    """Every text up to that length, by iterating the rules to their fixed point."""
    known = {name: set() for name in rules}

    def joined(lefts, rights):
        return {a + b for a in lefts for b in rights if len(a + b) <= longest}

    def texts(expression):
        match expression:
            case Chars(ranges):
                return {chr(code) for low, high in ranges for code in range(low, high + 1)}
            case Reference(name):
                return known[name]
            case Choice(items):
                return set().union(*map(texts, items))
            case Series([]):
                return {""}
            case Series([first, *rest]):
                return joined(texts(first), texts(Series(rest)))
            case Repeat(item, least, most):
                powers, once = [{""}], texts(item)
                for _ in range(most or longest):
                    powers.append(joined(powers[-1], once))
                return set().union(*powers[least:])

    while (grown := {name: texts(rule) for name, rule in rules.items()}) != known:
        known = grown
    return known["root"]


@pytest.mark.parametrize(("work", "seeds"), [(lexemes._MOST_WORK, range(60)), (0, range(60, 70))])
def test_random_gbnf_accepts_exactly_its_language(compiler, tokenizer, monkeypatch, work, seeds):
    monkeypatch.setattr(lexemes, "_MOST_WORK", work)
    texts = ["".join(letters) for length in range(6) for letters in product("ab", repeat=length)]
    for source in map(random_gbnf, seeds):
        grammar = compiled(compiler, "ebnf", source)
        accepted = {text for text in texts if accepts(grammar, map(tokenizer.token_to_id, text))}
        assert accepted == language(read_gbnf(source), 5), source
