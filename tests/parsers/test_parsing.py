"""What the parsers make of a model's text, however it is split."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.core.errors import LaunchError, RequestError
from headrace.text.parsers import Arguments, CallClosed, CallOpened, Content, Parsers, join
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

every_example = pytest.mark.parametrize(("name", "text", "calls"), EXAMPLES, ids=EXAMPLE_IDS)


def outcome(turn, parts):
    parser = turn.parser()
    reply = join([event for part in parts for event in parser.feed(part)] + parser.finish())
    calls = [(call.name, call.arguments, call.complete) for call in reply.calls]
    return reply.reasoning, reply.content, calls, parser.cut


def parse(turn, text):
    """The reply, once it is known to be the same whole, by character and at every split."""
    whole = outcome(turn, [text])
    assert outcome(turn, text) == whole
    for at in range(len(text)):
        assert outcome(turn, [text[:at], text[at:]]) == whole
    return turn.parse(text)


def with_tools(name, tools=TOOLS, **settings):
    return Parsers(name).turn(tools=tools, **settings)


@every_example
def test_calls_keep_their_arguments(name, text, calls):
    reply = parse(with_tools(name), text)
    assert (reply.content, calls_of(reply)) == ("", calls)
    assert len({call.id for call in reply.calls}) == len(calls)
    if name != "kimi_k2":
        assert all(re.fullmatch("call_[0-9a-f]{24}", call.id) for call in reply.calls)


@every_example
def test_a_cut_call_leaves_no_markup_and_is_not_complete(name, text, calls):
    turn = with_tools(name, tool_choice="required")
    whole = turn.parse(text).calls[0].arguments
    for end in range(text.index("get_weather"), text.index("é")):
        _, content, found, cut = outcome(turn, [text[:end]])
        assert (content, cut) == ("", True)
        assert all(whole.startswith(part) and not complete for _, part, complete in found)
    assert outcome(turn, [text])[3] is False


@every_example
def test_a_call_is_reported_before_it_ends(name, text, calls):
    opened, arguments = with_tools(name).parser().feed(text[: text.index("days")])
    assert (type(opened), opened.index, opened.name) == (CallOpened, 0, "get_weather")
    assert arguments.text.startswith('{"city": "007')


@every_example
def test_an_unknown_tool_is_content(name, text, calls):
    reply = with_tools(name, [tool("other")]).parse(text)
    assert not reply.calls
    assert reply.content == (text.partition("<|message|>")[2] if name == "gpt-oss" else text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen", "Write <tool_call> and then </tool_call>.\n"),
        ("qwen", "a < b <tool_"),
        ("glm", "<tool_call>get_weather_now</tool_call>"),
        ("mistral", "[TOOL_CALLS] are lists"),
        ("llama3", ' {"name": "Ada", "age": 36}'),
        ("llama3", '{"na'),
        ("llama3", "  "),
        ("pythonic", "[1, 2] and [get()]"),
        ("pythonic", "[get"),
        ("gpt-oss", " to"),
    ],
)
def test_text_that_only_looks_like_a_call_is_given_back(name, text):
    reply = parse(with_tools(name), text)
    assert (reply.content, reply.calls) == (text, [])


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("qwen25", '<tool_call>{"arguments":{"days":1},"name":"get"}</tool_call>', {"days": 1}),
        ("qwen", '<tool_call>{"name":"get","arguments":"{\\"a\\":1}"}</tool_call>', {"a": 1}),
        ("qwen", '<tool_call>{"name":"get"}</tool_call>', {}),
        ("qwen", '<tool_call>{"name":"get","arguments":{"a":""}</tool_call>', {"a": ""}),
        ("mistral", '[TOOL_CALLS][{"name":"get","arguments":null,"id":"abc"}]', {}),
        ("llama3", '{"type": "function", "name": "get", "parameters": {}}', {}),
        (
            "glm45",
            "<tool_call>get<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>",
            {"a": 1},
        ),
        ("gpt-oss", "<|channel|>commentary to=functions.get<|message|>{}<|call|>", {}),
        (
            "pythonic",
            "[get(a='it\\'s', b=[True, null, (1, -2.5)], c='''x'y''', d={'k': None},)]",
            {"a": "it's", "b": [True, None, [1, -2.5]], "c": "x'y", "d": {"k": None}},
        ),
    ],
)
def test_the_liberties_that_models_take(name, text, arguments):
    reply = parse(with_tools(name), text)
    assert (reply.content, calls_of(reply)) == ("", [("get", arguments)])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '\n  "a"\\\n\n', '  "a"\\\n'),
        ({"type": "string"}, "a</parameter> b</parameter>\n", "a</parameter> b</parameter>"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        pytest.param({"type": "number"}, *["9" * 310 + "+1j"] * 2, id="overflow"),
        ({"type": "integer"}, "many", "many"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"$ref": "#/$defs/loop"}, "12", 12),
        ({"type": "string", "pattern": "^[0-9]+$"}, "12", "12"),
        ({"type": "string", "pattern": "^[0-9]+$"}, '"12"', "12"),
        ({"type": "object"}, "{'a': 1}", {"a": 1}),
    ],
)
def test_tagged_values_take_the_schemas_type(schema, written, value):
    definitions = {"$defs": {"code": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}}
    turn = with_tools("qwen3_coder", [tool("f", {"x": schema}, **definitions)])
    text = f"<tool_call><function=f><parameter=x>{written}</parameter></function></tool_call>"
    assert calls_of(parse(turn, text)) == [("f", {"x": value})]


def test_malformed_arguments_spoil_only_their_own_call():
    good = '<tool_call>{"name": "get", "arguments": {}}</tool_call>'
    reply = parse(with_tools("qwen"), good.replace("{}}", '{"a": [1') + good)
    assert (reply.content, [call.complete for call in reply.calls]) == ("", [False, True])


def test_reasoning_content_and_calls_come_in_order():
    turn = Parsers("qwen", "qwen3").turn(tools=TOOLS)
    call = '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'
    reply = parse(turn, f"<think>\nTry {call}\n</think>\n\nLooking.\n{call}\n\nDone.")
    assert (reply.reasoning, reply.content) == (f"Try {call}", "Looking.\nDone.")
    kinds = [type(event) for event in turn.parser().feed(f"Hi\n{call}")]
    assert kinds == [Content, CallOpened, Arguments, CallClosed]


def test_kimi_numbers_its_calls_through_the_conversation():
    reply = with_tools("kimi_k2", earlier_calls=3).parse(dict(TWO_CALLS)["kimi_k2"])
    assert [call.id for call in reply.calls] == ["functions.get_weather:3", "functions.get:4"]


def test_no_call_is_read_when_none_may_be_made():
    text = dict(TWO_CALLS)["qwen"]
    assert with_tools("qwen", tool_choice="none").parse(text).content == text


@pytest.mark.parametrize(
    ("name", "prompt", "variables", "text", "reasoning", "content"),
    [
        ("qwen3", "<think>\n", {}, "a</think>b", "a", "b"),
        ("qwen3", "", {}, "<think>\na\n</think>\n\n  b", "a", "  b"),
        ("qwen3", "", {}, " b <think>", "", " b <think>"),
        ("qwen3", "", {}, "<thi", "", "<thi"),
        ("qwen3", "", {}, "<think>a</th", "a</th", ""),
        ("qwen3", "Explain <think> tags.<|im_end|>", {}, "b", "", "b"),
        ("qwen3", "", {"enable_thinking": False}, "<think>b", "", "<think>b"),
        ("qwen3", "<think>", {"enable_thinking": False}, "a</think>b", "a", "b"),
        ("glm45", "", {}, "\n<think>a</think>\nb", "a", "b"),
        ("nemotron_3", "<think></think>", {}, "b", "", "b"),
        ("deepseek-v3", "", {}, "<think>b", "", "<think>b"),
        ("deepseek-v3", "", {"thinking": True}, "<think>a</think>b", "a", "b"),
        ("kimi_k2", "", {}, "<think>a</think>b", "a", "b"),
        ("deepseek-r1", "", {}, "a</think>b", "a", "b"),
        ("qwen3-thinking", "", {}, "<think>a</think>b", "a", "b"),
        ("kimi", "", {}, "◁think▷a◁/think▷b", "a", "b"),
        ("mistral", "", {}, "[THINK]a[/THINK]b", "a", "b"),
        (
            "gpt-oss",
            "<|start|>assistant",
            {},
            "<|channel|>analysis<|message|>a<|end|>"
            "<|start|>assistant<|channel|>final<|message|>b<|return|>",
            "a",
            "b",
        ),
        ("gpt-oss", "", {}, "<|channel|>analysis<|message|>a<|end|><|start|>assis", "a", ""),
    ],
)
def test_reasoning(name, prompt, variables, text, reasoning, content):
    reply = parse(Parsers(None, name).turn(prompt, variables=variables), text)
    assert (reply.reasoning, reply.content) == (reasoning, content)


def test_a_continued_message_goes_on_where_it_was():
    parsers = Parsers(None, "deepseek-r1")
    assert parsers.turn(continued="<think>So").parse(" a</think>b").reasoning == " a"
    assert parsers.turn(continued="It is").parse(" b").content == " b"


def test_reasoning_can_stay_in_the_content():
    text = "<think>\na\n</think>\n\nb"
    assert parse(Parsers(None, "qwen3").turn(separate_reasoning=False), text).content == text


@pytest.mark.parametrize("name", FORMATS)
@given(data=st.data())
def test_any_text_reads_the_same_however_it_is_split(name, data):
    turn = Parsers(name, None if name == "gpt-oss" else "qwen3").turn(tools=TOOLS)
    text = data.draw(st.sampled_from([text for own, text, _ in EXAMPLES if own == name]))
    places = st.integers(0, len(text))
    slices = st.builds(lambda a, b: text[a:b], places, places)
    noise = st.sampled_from(["<think>", "</think>", "\n", " ", '"', "\\", text]) | st.text(
        max_size=4
    )
    spliced = text[: data.draw(places)] + "".join(data.draw(st.lists(slices | noise, max_size=5)))
    spliced = data.draw(noise | st.just("")) + spliced
    cuts = sorted(data.draw(st.lists(st.integers(0, len(spliced)), max_size=8)))
    parts = [spliced[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    whole = outcome(turn, [spliced])
    assert outcome(turn, parts) == outcome(turn, spliced) == whole
    assert all(isinstance(json.loads(text), dict) for _, text, complete in whole[2] if complete)


@pytest.mark.parametrize("name", FORMATS)
@given(text=st.text(st.characters(exclude_characters="<[{=", exclude_categories=["Cs"])))
def test_plain_text_is_untouched(name, text):
    assert outcome(with_tools(name), text) == ("", text, [], False)


@pytest.mark.parametrize(
    ("tools", "choice", "message"),
    [
        ([], "required", "no tools"),
        (TOOLS, named("other"), "'other', which is not among"),
        (TOOLS, "any", "must be"),
        ([tool("f"), tool("f")], None, "two tools"),
        ([tool("a\nb")], None, "printable"),
        ([{"function": {"name": 1}}], None, r"function\.name"),
    ],
)
def test_bad_tools_are_refused(tools, choice, message):
    with pytest.raises(RequestError, match=message):
        with_tools("qwen", tools, tool_choice=choice)


def test_bad_parser_names_are_refused():
    with pytest.raises(LaunchError, match="qwen3_coder"):
        Parsers("qwen4")
    with pytest.raises(LaunchError, match="cannot be combined"):
        Parsers("qwen", "gpt-oss")


def test_formats_name_the_tokens_that_they_need():
    assert Parsers("mistral", "mistral").turn(tools=[{"function": {"name": "f"}}]).markers == {
        "[TOOL_CALLS]",
        "[ARGS]",
        "[THINK]",
        "[/THINK]",
    }
    assert "<|channel|>" in Parsers("gpt-oss").turn().markers
    assert "<|call|>" in Parsers("gpt-oss").end_markers
