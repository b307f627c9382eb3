"""Prompts and parameters on their way to becoming requests."""

import json
import math
import shutil
from contextlib import suppress
from itertools import product

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, dynamic_module_utils

from headrace.core.errors import LaunchError, RequestError
from headrace.core.messages import Ready
from headrace.core.options import ServerArgs
from headrace.text import deadline
from headrace.text.chat import Chat, ChatTemplate
from headrace.text.intake import Intake, Job, check_default_params
from headrace.text.tokenizer import Tokenizer
from tests.models.driver import edit_config
from tests.tiny import VOCAB_SIZE

PLAIN = "{% for m in messages %}{{ m.role + ':' + m.content + ';' }}{% endfor %}"
USER = {"role": "user", "content": "Hi"}


@pytest.fixture
def door(tiny_model):
    """Makes the function that turns a prompt into its first request. The tokenizer adds a BOS."""

    def make(template=PLAIN, pool_tokens=500, **options):
        reference = AutoTokenizer.from_pretrained(tiny_model, chat_template=template)
        adding = TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
        reference.backend_tokenizer.post_processor = adding
        args, tokenizer = ServerArgs("tiny", **options), Tokenizer(reference, {}, {})
        sizes = {"vocab_size": VOCAB_SIZE, "context_tokens": 500, "pool_tokens": pool_tokens}
        ready = Ready(**sizes, rows=1, step_tokens=1, dtype="", device="", kernels="")
        intake = Intake(args, tokenizer, ChatTemplate(tokenizer, args), ready)

        def accept(prompt="Hi", priority=0, **params):
            job = Job(prompt=prompt, field="prompt", params=params, rid="r", priority=priority)
            return intake.accept(job)[0].request

        accept.reference = reference
        accept.text = lambda **chat: reference.decode(accept(Chat(**chat)).tokens.tolist())
        return accept

    return make


def test_there_is_one_start_token_on_every_route(door):
    accept = door("<|endoftext|>" + PLAIN)
    expected = accept.reference.apply_chat_template([USER], add_generation_prompt=True)
    assert accept(Chat(messages=[USER])).tokens.tolist() == expected["input_ids"]
    assert expected["input_ids"].count(0) == accept("Hi").tokens.tolist().count(0) == 1
    assert accept([7, 8]).tokens.tolist() == [7, 8]


@pytest.mark.parametrize("role", ["user", "system", "tool"])
def test_a_text_part_is_its_text(door, role):
    message = {"role": role, "content": [{"type": "text", "text": "Hi"}]}
    assert door().text(messages=[message]) == f"{role}:Hi;"


@pytest.mark.parametrize("written", ["A | tojson", "'' + A", "A"])
@pytest.mark.parametrize("arguments", ['{"a": "é"}', {"a": "é"}])
def test_tool_arguments_are_escaped_once(door, written, arguments):
    written = written.replace("A", "c.function.arguments")
    calls = "{% for c in m.tool_calls %}{{ " + written + " }}{% endfor %}"
    accept = door("{% for m in messages %}{{ m.content }}" + calls + "{% endfor %}")
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    assistant = {"role": "assistant", "content": None, "tool_calls": [call]}
    assert accept.text(messages=[USER, assistant]) == 'Hi{"a": "é"}'


def test_a_role_is_a_usual_one_or_the_templates_own(door):
    accept = door("{# observation #}" + PLAIN)
    messages = [{"role": role, "content": "a"} for role in ("User", "observation")]
    assert accept.text(messages=messages) == "user:a;observation:a;"
    with pytest.raises(RequestError, match=r"messages\[2\].role"):
        accept.text(messages=[*messages, {"role": "usr", "content": "a"}])


def test_calls_are_written_for_a_template_that_offers_tools_but_drops_calls(door):
    accept = door('{# <tool_call>\n{"name": N, "arguments": A} #}' + PLAIN)
    calls = [{"function": {"name": name, "arguments": '{"a":"é"}'}} for name in "fg"]
    text = accept.text(messages=[USER, {"role": "assistant", "tool_calls": calls}])
    tagged = '<tool_call>\n{"name": "%s", "arguments": {"a": "é"}}\n</tool_call>'
    assert text == f"user:Hi;assistant:{tagged % 'f'}\n{tagged % 'g'};"


def test_tools_keep_their_order_and_characters(door):
    tools = [{"z": "é <b>", "a": 1}]
    text = door("{{ tools | tojson }}").text(messages=[USER], tools=tools)
    assert text == json.dumps(tools, ensure_ascii=False)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% for n in range(10**9) %}{% endfor %}", "Range too big"),
        (None, "no chat template"),
    ],
)
def test_a_templates_refusal_is_the_requests_error(door, template, words):
    with pytest.raises(RequestError, match=words):
        door(template).text(messages=[USER])


@pytest.mark.parametrize(
    "endless",
    [
        "{% for a in range(10**5) %}{% for b in range(10**5) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ n and f(n - 1) + f(n - 1) or '' }}{% endmacro %}{{ f(60) }}",
    ],
)
def test_a_template_that_would_run_for_ever_fails_its_request(door, monkeypatch, endless):
    accept = door("{% if long %}" + endless + "{% endif %}" + PLAIN)
    with monkeypatch.context() as patch, pytest.raises(RequestError, match="ran for more than"):
        patch.setattr(deadline, "_RENDER_S", 0.01)
        accept.text(messages=[USER], variables={"long": True})
    for name in deadline.RESERVED_NAMES:
        with pytest.raises(RequestError, match=name):
            accept.text(messages=[USER], variables={name: None})
    assert accept.text(messages=[USER]) == "user:Hi;"


def test_the_deadline_changes_no_whitespace_and_no_line_number(door, tmp_path):
    template = "{# {% for #} a\n\n{%- raw %} {% for %}\n {%- endraw %}{{ '{% for %}' }}\n"
    for left, right in product(["", "-", "+"], repeat=2):
        template += f" \n  {{%{left} for m in messages {right}%}}\n\n  b\n {{% endfor %}}\n"
    accept, chat = door(template), {"add_generation_prompt": True, "tokenize": False}
    assert accept.text(messages=[USER]) == accept.reference.apply_chat_template([USER], **chat)
    (path := tmp_path / "broken.jinja").write_text(template + "{% if %}")
    with pytest.raises(LaunchError, match=f"line {len(template.splitlines()) + 1}:"):
        door(chat_template=path)


def test_a_tokenizers_own_code_runs_only_when_trusted(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    model, ran = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "ran"
    (model / "mill.py").write_text(
        f"from transformers import PreTrainedTokenizerFast\nopen({str(ran)!r}, 'w').close()\n"
        "class Mill(PreTrainedTokenizerFast): pass\n"
    )
    own = {"tokenizer_class": "Mill", "auto_map": {"AutoTokenizer": [None, "mill.Mill"]}}
    path = model / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    for trusted in (False, True):
        with suppress(LaunchError):
            Tokenizer.load(ServerArgs(model, trust_remote_code=trusted))
        assert ran.exists() == trusted


def test_variables_and_continuing(door):
    accept = door("{{ a }}{{ b }}" + PLAIN, default_chat_template_kwargs={"a": 1, "b": 2})
    messages = [{"role": "developer", "content": "D"}, {"role": "assistant", "content": "Once"}]
    text = accept.text(messages=messages, variables={"b": 3}, continue_final_message=True)
    assert text == "13system:D;assistant:Once"


def test_a_template_file_may_come_from_windows(door, tmp_path):
    path = tmp_path / "template.jinja"
    path.write_bytes(("\ufeff[\r\n" + PLAIN + "\r\n \r\n").encode())
    assert door(chat_template=path).text(messages=[USER]) == "[\nuser:Hi;"
    (wrapped := tmp_path / "T.JSON").write_text(json.dumps({"chat_template": PLAIN}))
    assert door(chat_template=wrapped).text(messages=[USER]) == "user:Hi;"
    path.write_text("\n{% for m in messages %}")
    with pytest.raises(LaunchError, match="line 2"):
        door(chat_template=path)
    with pytest.raises(LaunchError, match="--chat-template"):
        door(chat_template="no-such-name")


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_byte_order_mark_in_a_checkpoint_is_skipped_or_named(tiny_model, tmp_path, name):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    clean = (model / name).read_text()
    (model / name).write_text(clean, encoding="utf-8-sig", newline="\r\n")
    if name.endswith(".jinja"):
        assert Tokenizer.load(ServerArgs(model)).reference.chat_template == clean
    else:
        with pytest.raises(LaunchError, match=f" {name} .*byte-order mark"):
            Tokenizer.load(ServerArgs(model))


def test_end_tokens_are_the_union_of_three_sources(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "generation_config.json").write_text('{"eos_token_id": [5, "7"], "top_p": 0.5}')
    args = ServerArgs(model, json_model_override_args={"eos_token_id": 9})
    tokenizer = Tokenizer.load(args)
    assert tokenizer.end_ids == {2, 5, 7, 9}
    assert tokenizer.chat_defaults(args)["top_p"] == 0.5
    assert "top_p" not in tokenizer.chat_defaults(ServerArgs(model, sampling_defaults="openai"))


def test_a_folder_without_a_tokenizer_is_refused(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    with pytest.raises(LaunchError, match="--tokenizer-path"):
        Tokenizer.load(ServerArgs(tmp_path))


@pytest.mark.parametrize("name", ["", "misspelt"])
def test_a_missing_model_is_not_blamed_on_its_tokenizer(tmp_path, name):
    with pytest.raises(LaunchError, match=r"neither a folder with a config\.json nor a model"):
        Tokenizer.load(ServerArgs(tmp_path / name))


@pytest.mark.parametrize("fault", [{"vocab_size": 400.5}, {"num_attention_heads": 7}])
def test_a_faulty_config_is_not_blamed_on_the_tokenizer(tiny_model, tmp_path, fault):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    edit_config(model, **fault)
    with pytest.raises(LaunchError, match=r"(?s)^config\.json of .*(vocab_size|attention heads)"):
        Tokenizer.load(ServerArgs(model))


def test_the_whole_window_is_usable_and_no_more(door):
    accept = door()
    assert accept([5] * 490, max_new_tokens=10).sampling.max_new_tokens == 10
    assert accept([5] * 500, max_new_tokens=0).sampling.max_new_tokens == 0
    assert accept([5] * 490).sampling.max_new_tokens == 10
    assert accept([5], max_new_tokens=None).sampling.max_new_tokens == 499
    assert accept([5], max_new_tokens=3, max_tokens=None).sampling.max_new_tokens == 3
    assert accept([5], max_tokens=3, max_new_tokens=None).sampling.max_new_tokens == 3
    assert accept([5]).sampling.max_new_tokens == 128
    for length, params in [(490, {"max_tokens": 11}), (500, {})]:
        with pytest.raises(RequestError, match=r"length is 500 tokens.*501"):
            accept([5] * length, **params)


def test_the_pool_limits_a_request_too(door):
    accept = door(pool_tokens=100)
    assert accept([5] * 90, max_new_tokens=None).sampling.max_new_tokens == 10
    with pytest.raises(RequestError, match="KV pool"):
        accept([5] * 101)


def test_truncation_is_opt_in(door):
    request = door(allow_auto_truncate=True)([4] + [5] * 600, max_new_tokens=50)
    assert (request.tokens[0], len(request.tokens), request.sampling.max_new_tokens) == (4, 499, 1)


def test_extreme_values_become_plain_ones(door):
    sampling = door()(temperature=1e-30, top_k=VOCAB_SIZE + 1, logit_bias={5: 1, "5": 2}).sampling
    assert (sampling.temperature, sampling.top_k, sampling.logit_bias) == (0, 0, ((5, 2),))


@pytest.mark.parametrize("field", ["temperature", "top_p", "min_p", "presence_penalty"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_numbers_must_be_finite(door, field, value):
    with pytest.raises(RequestError, match=field):
        door()(**{field: value})


def test_a_request_wins_over_preferred_values(door):
    accept = door(preferred_sampling_params='{"top_k": 3, "top_p": 0.5}')
    sampling = accept(top_k=4, top_p=None).sampling
    assert (sampling.top_k, sampling.top_p) == (4, 0.5)


def test_a_preferred_limit_gives_way_to_the_prompt(door):
    accept = door(preferred_sampling_params='{"max_new_tokens": 8192}')
    assert accept([7] * 20).sampling.max_new_tokens == 480
    with pytest.raises(RequestError, match="8192 to generate"):
        accept([7] * 20, max_tokens=8192)


def test_where_seeds_come_from(door):
    def seeds(**options):
        accept = door(**options)
        return [accept().sampling.seed for _ in range(2)]

    assert seeds(random_seed=1) == seeds(random_seed=1)
    assert len({*seeds(random_seed=1), *seeds(), *seeds()}) == 6
    fixed = door()(sampling_seed=42).sampling.seed
    assert seeds(enable_deterministic_inference=True) == [fixed, fixed]


def test_priorities_count_only_when_enabled(door):
    on = {"enable_priority_scheduling": True}
    doors = [door(), door(**on), door(**on, schedule_low_priority_values_first=True)]
    assert [accept(priority=5).priority for accept in doors] == [0, 5, -5]


def test_grammars_can_be_switched_off(door):
    assert door()(ebnf='root ::= "a"').grammar.kind == "ebnf"
    with pytest.raises(RequestError, match="--grammar-backend none"):
        door(grammar_backend="none")(regex="a")


@pytest.mark.parametrize("generation", [{"temperature": "n/a"}, {"top_k": 0.5}], ids=str)
def test_a_models_bad_default_stops_the_launch(door, generation):
    with pytest.raises(LaunchError, match=f"generation_config.json .* {min(generation)}"):
        Tokenizer(door().reference, {}, generation)


@pytest.mark.parametrize(
    "generation",
    [{"temperature": float("nan")}, {"top_p": 1.5}, {"repetition_penalty": 0}],
    ids=str,
)
def test_a_default_out_of_range_stops_the_launch_unless_it_is_unused(door, generation):
    tokenizer, [name] = Tokenizer(door().reference, {}, generation), generation
    with pytest.raises(LaunchError, match=f"generation_config.json: {name}"):
        check_default_params(ServerArgs("model"), tokenizer)
    check_default_params(ServerArgs("model", sampling_defaults="openai"), tokenizer)
    check_default_params(ServerArgs("model", preferred_sampling_params={name: 1}), tokenizer)
