"""Built-in templates, and what a conversation makes of a request."""

import pytest

from headrace.core.errors import LaunchError, RequestError
from headrace.core.messages import Ready
from headrace.core.options import ServerArgs
from headrace.text.chat import Chat, ChatTemplate
from headrace.text.conversation import Conversation, ConversationJob, Conversations
from headrace.text.intake import Intake
from headrace.text.output import Output
from headrace.text.parsers import Parsers
from headrace.text.tokenizer import Tokenizer
from tests.tiny import VOCAB_SIZE, _tokenizer

ROLES = zip(("system", "user", "assistant", "user"), "SUAV", strict=True)
MESSAGES = [{"role": role, "content": text} for role, text in ROLES]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CHANNELS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>"]


@pytest.fixture(scope="module")
def tokenizer():
    reference = _tokenizer(VOCAB_SIZE - 10)
    reference.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    reference.add_tokens(CHANNELS, special_tokens=True)
    reference.chat_template = None
    return Tokenizer(reference, {}, {})


def order_of(tokenizer, options, **fields):
    args = ServerArgs("tiny", **{"chat_template": "chatml"} | options)
    sizes = {"vocab_size": VOCAB_SIZE, "context_tokens": 900, "pool_tokens": 900}
    ready = Ready(**sizes, rows=1, step_tokens=1, dtype="", device="", kernels="")
    template = ChatTemplate(tokenizer, args)
    intake = Conversations(args, tokenizer, template, Intake(args, tokenizer, template, ready))
    asked = Conversation(**{"messages": MESSAGES} | fields)
    job = ConversationJob(conversation=asked, prompt=asked.chat(), field="", params={}, rid="")
    return intake.accept(job)[0]


def _llama_3(role):
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n"


PROMPTS = {
    "chatml": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n"
    "<|im_start|>assistant\nA<|im_end|>\n<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n",
    "gemma-it": "<s><start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\n"
    "A<end_of_turn>\n<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n",
    "llama-2": "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A </s><s>[INST] V [/INST]",
    "llama-3": f"<s>{_llama_3('system')}S<|eot_id|>{_llama_3('user')}U<|eot_id|>"
    f"{_llama_3('assistant')}A<|eot_id|>{_llama_3('user')}V<|eot_id|>{_llama_3('assistant')}",
    "deepseek-vl2": "<s>S\n\n<|User|>: U\n\n<|Assistant|>: A</s><|User|>: V\n\n<|Assistant|>:",
    "mistral": "<s>[INST] S\n\nU [/INST] A</s>[INST] V [/INST]",
    "vicuna_v1.1": "<s>S USER: U ASSISTANT: A</s>USER: V ASSISTANT:",
}


@pytest.mark.parametrize("name", PROMPTS)
def test_built_in_templates(tokenizer, name):
    template = ChatTemplate(tokenizer, ServerArgs("tiny", chat_template=name))
    assert template.render(Chat(messages=MESSAGES)) == PROMPTS[name]


def test_a_built_in_templates_turn_ends_at_its_own_marker(tokenizer):
    (end,) = tokenizer.encode("<|im_end|>", add_special_tokens=False)
    assert end not in tokenizer.end_ids
    assert end in order_of(tokenizer, {}).request.sampling.stop_token_ids
    output = Output.under(tokenizer, order_of(tokenizer, {"chat_template": "gemma-it"}).rules)
    assert output.extend(tokenizer.encode("Hi<end_of_turn>more", add_special_tokens=False))
    assert output.read(final=True) == "Hi"


def test_a_turn_without_tools_or_reasoning_has_no_parser_and_no_grammar(tokenizer):
    order = order_of(tokenizer, {"tool_call_parser": "qwen"}, tool_choice="auto")
    assert (order.rules.turn, order.request.grammar) == (None, None)


def test_a_template_that_knows_no_tools_is_told_of_them(tokenizer):
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a": "é"}'}}
    results = [{"role": "tool", "content": text} for text in "12"]
    messages = [MESSAGES[1], {"role": "assistant", "tool_calls": [call]}, *results]
    order = order_of(tokenizer, {"chat_template": "mistral"}, messages=messages, tools=TOOLS)
    offer, rest = tokenizer.reference.decode(order.request.tokens.tolist()).split("[/INST] ")
    assert '\n{"name": "f"}\n' in offer and offer.endswith("U ")
    written, told = rest.split("</s>")
    assert order.rules.turn.parse(written).calls[0].arguments == '{"a": "é"}'
    assert told == "[INST] Tool result: 1\nTool result: 2 [/INST]"


def test_a_switch_that_the_template_ignores_does_not_let_markers_leak(tokenizer):
    turn = order_of(tokenizer, {"reasoning_parser": "qwen3"}, thinking=False).rules.turn
    assert turn.parse("<think>a</think>b").content == "b"


def test_channels_survive_the_skipping_of_special_tokens(tokenizer):
    order = order_of(tokenizer, {"tool_call_parser": "gpt-oss"}, tools=TOOLS)
    thought = "<|channel|>analysis<|message|>a<|end|>"
    call = "<|start|>assistant<|channel|>commentary to=functions.f json<|message|>{}<|call|>"
    tokens = tokenizer.encode(thought + call, add_special_tokens=False)
    output = Output.under(tokenizer, order.rules)
    output.extend(tokens)
    reply = order.rules.turn.parse(output.read(final=True))
    assert (reply.reasoning, reply.content, reply.calls[0].name) == ("a", "", "f")
    assert tokens[-1] in order.request.sampling.stop_token_ids
    counts = [output.reasoning_tokens(among) for among in range(len(tokens) + 1)]
    assert counts[-1] == len(tokenizer.encode(thought, add_special_tokens=False))


def test_without_grammars_only_what_needs_one_is_refused(tokenizer):
    options = {"grammar_backend": "none"}
    order = order_of(tokenizer, options, tools=TOOLS)
    assert order.rules.turn and order.request.grammar is None
    with pytest.raises(RequestError, match="--grammar-backend none"):
        order_of(tokenizer, options, tools=TOOLS, tool_choice="required")


def test_an_unknown_parser_stops_the_launch(tokenizer):
    with pytest.raises(LaunchError, match="hermes"):
        order_of(tokenizer, {"tool_call_parser": "hermès"})


def test_a_schema_that_overflows_the_compilers_stack_fails_alone():
    def grammar(parameters):
        tools = [{"function": {"name": "f", "parameters": parameters}}]
        return Parsers("qwen").turn(tools=tools).grammar()

    chain = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(50_000)}
    with pytest.raises(RequestError, match="nested too deeply"):
        grammar({"$defs": chain, "properties": {"a": {"$ref": "#/$defs/d0"}}})
    assert "afterwards" in grammar({"properties": {"afterwards": {}}}).source
