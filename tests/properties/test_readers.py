"""Each reader that we wrote gives a result or its own kind of error, whatever it is fed."""

import json
import struct
from dataclasses import fields

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher

from headrace import ServerArgs, gguf
from headrace.cli.flags import parse_flags
from headrace.core.errors import LaunchError, RequestError
from headrace.core.flags import choices_of
from headrace.core.options import FIELD_OF
from headrace.decoding.grammar.gbnf import read_gbnf
from headrace.decoding.grammar.lexemes import lark_from_rules
from headrace.gguf.header import Header, read_header
from headrace.router import options as router
from headrace.stores import entry
from headrace.stores.store import Name
from headrace.text.parsers import Parsers
from headrace.text.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from tests.decoding.test_dialects import JSON_GBNF
from tests.gguf.files import write_gguf
from tests.parsers.examples import EXAMPLES, TOOLS, tool
from tests.parsers.test_parsing import outcome
from tests.properties.drawing import NUMBERS, cut_up, json_values, mutated, spliced, walk

THOUGHTS = [
    "<think>\na\n</think>\n\nb",
    "◁think▷a◁/think▷b",
    "[THINK]a[/THINK]b",
    "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b<|return|>",
]


@given(st.sampled_from(list(REASONING_FORMATS)), st.booleans(), st.booleans(), st.data())
def test_reasoning_reads_the_same_however_it_is_split(name, thinking, separate, data):
    turn = Parsers(None, name).turn(variables={"thinking": thinking}, separate_reasoning=separate)
    noise = st.sampled_from(["\n", " ", *THOUGHTS]) | st.text(max_size=3)
    text = data.draw(spliced(data.draw(st.sampled_from(THOUGHTS)), noise))
    whole = outcome(turn, [text])
    assert outcome(turn, cut_up(data.draw, text)) == outcome(turn, text) == whole
    assert separate or not whole[0]


LITERALS = [
    "1e999",
    "9" * 5000,
    "0x" + "f" * 5000,
    "'\\ud800'",
    "{1}",
    "{(): 1}",
    "b''",
    "1j",
    "\0",
]
LITERALS += ["[" * 300 + "]" * 300, "-" * 5000 + "1", "9" * 400 + "+1j", "'''", "...", "7"]


@given(st.sampled_from(EXAMPLES), st.sampled_from(LITERALS), st.data())
def test_a_complete_call_is_a_json_object_whatever_its_values(example, literal, data):
    name, text, _ = example
    text = data.draw(spliced(text.replace("7", literal), st.sampled_from([*"\"'\\<>{}[](),= \n"])))
    turn = Parsers(name).turn(tools=TOOLS)
    whole = outcome(turn, [text])
    assert outcome(turn, cut_up(data.draw, text)) == whole
    for _, arguments, complete in whole[2]:
        assert not complete or isinstance(json.loads(arguments.encode()), dict)


KEYWORDS = ["type", "properties", "required", "enum", "const", "anyOf", "allOf", "$ref", "$defs"]
KEYWORDS += ["additionalProperties", "items", "pattern", "x-guidance", "city"]
SCHEMA_WORDS = ["string", "object", "null", "integer", "#", "#/$defs/a", "#/properties/city", "a"]
SCHEMA = tool(
    "get_weather",
    {"city": {"$ref": "#/$defs/a"}, "days": {"anyOf": [{"enum": ["7", None]}, {"const": "a"}]}},
    ["city"],
    **{"$defs": {"a": {"type": ["string", "null"]}}},
)["function"]["parameters"]
keywords = st.sampled_from(KEYWORDS)


@given(
    st.sampled_from([each for each in EXAMPLES if each[0] in TOOL_FORMATS]),
    mutated(SCHEMA, keywords, json_values(keywords, SCHEMA_WORDS)),
    st.booleans(),
)
def test_any_schema_of_a_tool_is_used_or_refused(example, schema, strict):
    name, text, _ = example
    tools = [{"function": {"name": "get_weather", "parameters": schema, "strict": strict}}]
    turn = Parsers(name).turn(tools=tools, tool_choice="required")
    assert turn.parse(text).calls[0].name == "get_weather"
    try:
        assert turn.grammar(None, None).source
    except RequestError as error:
        assert error.field == "tools"


GBNF_NOISE = [
    *'"[]()|*+?.^-\\#\n',
    "::=",
    "{2,}",
    "{0}",
    "{3,1}",
    "\\U00110000",
    "\\ud800",
    "[z-a]",
]


@given(spliced(JSON_GBNF, st.sampled_from(GBNF_NOISE) | st.text(max_size=2)))
def test_gbnf_is_refused_in_its_own_terms_or_becomes_valid_lark(source):
    try:
        lark = lark_from_rules(read_gbnf(source))
    except ValueError as error:
        assert str(error)
    else:
        assert not LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark))


@pytest.fixture(scope="module")
def gguf_file(tiny_model, tmp_path_factory):
    return write_gguf(tiny_model, tmp_path_factory.mktemp("damaged") / "model.gguf")


def settings_or_refusal(read):
    try:
        header = read()
        config, ends = gguf.model_config(header), gguf.generation_config(header)["eos_token_id"]
        gguf.tokenizer_settings(header)
        tokenizer = gguf.build_tokenizer(header)
    except LaunchError as error:
        assert ".gguf" in str(error)
    else:
        assert config["num_hidden_layers"] and tokenizer.get_vocab_size() > 0
        assert all(0 <= end < len(header.metadata["tokenizer.ggml.tokens"]) for end in ends)


@given(data=st.data())
def test_a_damaged_gguf_file_is_read_or_refused_by_name(gguf_file, data):
    whole, path = gguf_file.read_bytes(), gguf_file.with_name("damaged.gguf")
    end = min(tensor.offset for tensor in read_header([gguf_file]).tensors.values())
    # The tokens fill most of a header, so damage is aimed at what comes before and after them.
    at = data.draw(st.integers(0, 700) | st.integers(end - 2500, end) | st.integers(0, end))
    sizes = st.sampled_from([0, 1, 8, 9, 2**31, 2**63, 2**64 - 1]).map(struct.Struct("<Q").pack)
    new = data.draw(sizes | st.binary(min_size=1, max_size=4))
    rest = data.draw(st.sampled_from([whole[at + len(new) : end], whole[at:end], b""]))
    path.write_bytes(whole[:at] + new + rest)
    settings_or_refusal(lambda: read_header([path]))


@given(data=st.data())
def test_any_gguf_metadata_is_read_or_refused_by_name(gguf_file, data):
    header = read_header([gguf_file])
    more = ["llama.rope.dimension_count", "llama.attention.key_length", "llama.rope.scaling.factor"]
    more += [f"tokenizer.ggml.{key}" for key in ("scores", "bos_token_id", "add_bos_token")]
    odd = [
        0,
        -1,
        1,
        2**63,
        0.5,
        float("nan"),
        float("inf"),
        True,
        "",
        "llama",
        [],
        [0.0],
        [""],
        [3],
    ]
    changes = st.dictionaries(
        st.sampled_from([*header.metadata, *more]), st.sampled_from(odd), max_size=3
    )
    base = data.draw(st.sampled_from([{}, {"tokenizer.ggml.model": "llama", more[3]: [0.0] * 384}]))
    metadata = header.metadata | base | data.draw(changes)
    settings_or_refusal(lambda: Header(gguf_file, metadata, header.tensors))


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("rope.dimension_count", -1, "states -1 as llama.rope.dimension_count"),
        ("attention.head_count_kv", -2, "states -2 as llama.attention.head_count_kv"),
        ("block_count", float("nan"), "states nan as llama.block_count"),
        ("rope.freq_base", float("inf"), "states inf as llama.rope.freq_base"),
        ("attention.key_length", 0, "heads no channel"),
    ],
)
def test_an_impossible_size_in_a_gguf_file_is_named(gguf_file, key, value, words):
    header = read_header([gguf_file])
    with pytest.raises(LaunchError, match=words):
        gguf.model_config(
            Header(gguf_file, header.metadata | {f"llama.{key}": value}, header.tensors)
        )


@given(st.binary(min_size=1, max_size=64), st.integers(0, 2**16 - 1), st.data())
def test_a_stored_page_comes_back_only_from_an_untouched_entry(page, group, data):
    identity, name = bytes(range(16)), Name(b"k" * 16, group)
    whole, inside = entry.blank(len(page))
    inside[:] = list(page)
    entry.seal(whole, identity, name)
    stored = data.draw(spliced(bytes(whole), st.binary(max_size=2)))
    found = entry.page_of(stored, identity, name, len(page))
    assert found.tobytes() == page if stored == whole else found is None
    assert entry.page_of(whole, identity, Name(name.key, group ^ 1), len(page)) is None


VALUES = ["", " ", "nan", "inf", "1e999", "9" * 5000, "true", "null", "{}", "[]", '{"a": 1}', "a=b"]
VALUES += ["[" * 5000, '{"lora_name": 1}', "=", "--", "\udcff", "\0", "~nobody-here", "٣"]
values = st.sampled_from([*VALUES, *map(str, NUMBERS)]) | st.text(max_size=3)


@st.composite
def command_lines(draw, specs):
    words = []
    for spec in draw(st.lists(st.sampled_from(specs), max_size=3)):
        flag = "--" + spec.name.replace("_", "-")
        value = draw(st.sampled_from(choices_of(spec.type) or ["2"]) | values)
        words += (
            [flag]
            if spec.type is bool
            else draw(st.sampled_from([[flag, value], [f"{flag}={value}"]]))
        )
    return words


@given(command_lines(fields(ServerArgs)))
def test_any_flags_are_refused_or_survive_the_trip_to_the_engine(words):
    try:
        args = parse_flags("headrace serve", ["model", *words])
    except LaunchError as error:
        assert "--" in str(error)
    else:
        assert ServerArgs(**json.loads(json.dumps(vars(args), allow_nan=False))) == args


@given(command_lines([spec for spec in fields(router.RouterArgs) if "help" in spec.metadata]))
def test_any_flags_of_the_router_are_taken_or_refused(words):
    try:
        assert router.parse_flags(words).request_timeout_secs > 0
    except LaunchError as error:
        assert "--" in str(error) or "no flag" in str(error)


YAML_NOISE = [
    *":-[]{}&*!|>'\"#?\t\n",
    "&a ",
    "*a",
    "<<: ",
    "!!int ",
    "!!binary ",
    "!!set ",
    "---\n",
]
YAML_NOISE += ["2001-13-45", "[2001-13-45]", "[0x_]", "!!bool ", "!!python/name:a "]
CONFIG = {"model": "m", "tp": 2, "lora-paths": ["a=b"], "json-model-override-args": {"a": [1]}}
options = st.sampled_from(list(FIELD_OF))


@given(mutated(CONFIG, options, json_values(options, ["a", "auto", "1"])), st.data())
def test_any_config_file_is_taken_or_refused(tmp_path_factory, config, data):
    path = tmp_path_factory.getbasetemp() / "fuzzed.yaml"
    path.write_text(data.draw(spliced(yaml.safe_dump(config), st.sampled_from(YAML_NOISE))))
    try:
        args = parse_flags("headrace serve", ["--config", str(path)])
    except LaunchError as error:
        assert "--" in str(error)
    else:
        plain = str | int | float | list | tuple | dict | None
        assert all(isinstance(value, plain) for value in walk(vars(args)))
