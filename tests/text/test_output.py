"""One scripted output, in every grouping, gives one text."""

import itertools
import random

import pytest
import regex
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from headrace.core.errors import RequestError
from headrace.text.output import Output, TextRules
from headrace.text.stops import Stops
from headrace.text.tokenizer import Tokenizer
from tests.properties.drawing import cut_up

WORDS = ["<eot>", "<pad>", "a", "x", "xE", "N", "Dy", "D", "▁day", "1", "23", ".", "user"]
WORDS += [f"<0x{byte:02X}>" for byte in range(256)]
CRAB = " ".join(f"<0x{byte:02X}>" for byte in "🦀".encode())


@pytest.fixture(scope="module")
def sentencepiece():
    """Decodes as Llama 2's tokenizer does."""
    vocabulary = {word: n for n, word in enumerate(WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    specials = {"eos_token": "<eot>", "pad_token": "<pad>"}
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, **specials), {}, {})


def groupings(tokens):
    for cuts in itertools.product([False, True], repeat=len(tokens) - 1):
        edges = [0, *(n + 1 for n, cut in enumerate(cuts) if cut), len(tokens)]
        yield [tokens[start:end] for start, end in itertools.pairwise(edges)]


def play(tokenizer, rules, groups, streamed):
    output, text = Output.under(tokenizer, rules), ""
    for group in groups:
        output.extend(group)
        text += output.read(final=False) if streamed else ""
    return text + output.read(final=True), len(output.tokens), output.matched


def stop(*strings, regex=(), **rules):
    return TextRules(stops=Stops(list(strings), list(regex)), **rules)


EOT, DOT = frozenset({0}), frozenset({WORDS.index(".")})


@pytest.mark.parametrize(
    ("script", "rules", "expected"),
    [
        (f"a {CRAB} a", TextRules(), ("a🦀a", 6, None)),
        ("a <0xF0> <0x9F>", TextRules(), ("a\ufffd", 3, None)),
        ("a <0xF0> <0x9F>", stop("END"), ("a\ufffd", 3, None)),
        ("<0xF0> a <0x9F>", TextRules(), ("\ufffda\ufffd", 3, None)),
        ("▁day ▁day", TextRules(), (" day day", 2, None)),
        ("xE N Dy a", stop("END"), ("x", 3, "END")),
        ("xE N Dy a", stop("END", keep_stop=True), ("xEND", 3, "END")),
        ("xE N", stop("END"), ("xEN", 2, None)),
        ("xE N xE N D", stop("END"), ("xENx", 5, "END")),
        ("a a a x", stop("aax"), ("a", 4, "aax")),
        ("xE N Dy", stop("Dy", "END"), ("x", 3, "END")),
        (f"a {CRAB} a", stop("🦀"), ("a", 5, "🦀")),
        ("xE <pad> N D", stop("END"), ("x", 4, "END")),
        ("a <pad> a", stop("<pad>"), ("a", 2, "<pad>")),
        ("x <pad> a", stop("d", ">"), ("xa", 3, None)),
        ("a <pad> a <pad> user x", stop("<pad>user"), ("aa", 5, "<pad>user")),
        ("a <pad> a", TextRules(skip_special_tokens=False), ("a<pad>a", 3, None)),
        ("a <eot>", TextRules(stop_ids=EOT, skip_special_tokens=False), ("a", 2, 0)),
        ("a <eot>", stop("<eot>", stop_ids=EOT), ("a", 2, "<eot>")),
        ("xE .", stop("END", stop_ids=DOT), ("xE", 2, *DOT)),
        ("a .", TextRules(stop_ids=DOT, keep_stop=True), ("a.", 2, *DOT)),
        ("a 1 x 1 23 . a", stop(regex=[r"\d+\."]), ("a1x", 6, r"\d+\.")),
        ("a 1 23", stop(regex=[r"\d+\."]), ("a123", 3, None)),
        ("a N x N", stop(regex=["(?<=x)N"]), ("aNx", 4, "(?<=x)N")),
        ("a x a", stop(regex=["^x"]), ("axa", 3, None)),
        ("a 1 x", stop(regex=["a.*y|1"]), ("a", 2, "a.*y|1")),
        ("x <pad> a", stop(regex=["<(pad|eot)>"]), ("x", 2, "<(pad|eot)>")),
    ],
)
def test_every_grouping_gives_the_same_end(sentencepiece, script, rules, expected):
    tokens = [WORDS.index(word) for word in script.split()]
    for groups, streamed in itertools.product(groupings(tokens), [False, True]):
        assert play(sentencepiece, rules, groups, streamed) == expected, groups


def plainly(tokenizer, tokens, strings, keep_stop):
    """Decode the whole text again after each token, and search all of it."""
    pieces = tokenizer.pieces_of(skip_special_tokens=True)
    for count in range(1, len(tokens) + 1):
        text = b"".join(pieces[token] for token in tokens[:count]).decode(errors="replace")
        if found := [(text.find(s), text.find(s) + len(s), s) for s in strings if s in text]:
            start, end, matched = min(found)
            return text[: end if keep_stop else start], count, matched
    return text, len(tokens), None


@given(
    script=st.lists(
        st.sampled_from(["<pad>", "x", "xE", "N", "Dy", "D", CRAB, *CRAB.split(), "1 " * 600]),
        min_size=1,
    ),
    strings=st.lists(st.text("xEND🦀", min_size=1, max_size=3), max_size=3),
    as_patterns=st.booleans(),
    keep_stop=st.booleans(),
    data=st.data(),
)
def test_any_output_ends_where_a_plain_search_ends_it(
    sentencepiece, script, strings, as_patterns, keep_stop, data
):
    tokens = [WORDS.index(word) for word in " ".join(script).split()]
    stops = Stops([], strings) if as_patterns else Stops(strings, [])
    rules, groups = TextRules(stops=stops or None, keep_stop=keep_stop), cut_up(data.draw, tokens)
    expected = plainly(sentencepiece, tokens, strings, keep_stop)
    assert play(sentencepiece, rules, groups, data.draw(st.booleans())) == expected


ATOMS = [
    "x",
    "E",
    "N",
    "D",
    "n",
    ".*",
    ".+?",
    r"\w{2}",
    "[^N]+",
    "(N|Dy)",
    "(?:xE)*",
    "(?i:e)",
    "|x",
]


@given(
    script=st.lists(st.sampled_from(["x", "xE", "N", "Dy", "D", "▁day"]), min_size=1, max_size=20),
    atoms=st.lists(st.sampled_from([*ATOMS, "(?=N)", "x*+"]), max_size=4),
    last=st.sampled_from("ENDy"),
)
def test_a_pattern_ends_the_output_at_its_first_match(sentencepiece, script, atoms, last):
    pattern, text = f"({''.join(atoms)}){last}", ""
    tokens = [WORDS.index(word) for word in script]
    for count, word in enumerate(script, 1):
        text += word.replace("▁", " ")
        found = regex.search(pattern, text)
        expected = (text[: found.start()], count, pattern) if found else (text, count, None)
        if found:
            break
    assert play(sentencepiece, stop(regex=[pattern]), [tokens], streamed=False) == expected


def test_only_what_could_become_a_stop_is_held(sentencepiece):
    output, sent = Output.under(sentencepiece, stop("END")), []
    for word in ["xE", "N", "a", "N"]:
        output.extend([WORDS.index(word)])
        sent.append(output.read(final=False))
    assert sent == ["x", "", "ENa", "N"]


def test_byte_level_text_equals_the_tokenizers_own(tiny_model):
    reference = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer, rng = Tokenizer(reference, {}, {}), random.Random(0)
    for skip, stops in itertools.product([False, True], [None, Stops("never this", [])]):
        tokens = rng.choices(range(len(reference) + 5), k=2000)  # some ids are only padding
        rules = TextRules(stops=stops, skip_special_tokens=skip)
        text, *_ = play(tokenizer, rules, [[token] for token in tokens], streamed=True)
        assert text == reference.decode(tokens, skip_special_tokens=skip)


@pytest.mark.parametrize("pattern", ["(a", "a*", "(a{60000}){60000}", "a{99999999999999999999}"])
def test_unusable_patterns_are_refused(pattern):
    with pytest.raises(RequestError, match="stop_regex"):
        Stops([], pattern)
