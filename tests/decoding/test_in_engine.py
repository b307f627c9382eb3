"""Rules and grammars in a whole engine."""

import json
import re
import shutil
import time
from dataclasses import dataclass

import jsonschema
import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from headrace.core.options import ServerArgs
from headrace.core.request import Grammar, Scoring
from headrace.text import tokenizer as text_side
from headrace.text.chat import ChatTemplate
from headrace.text.intake import Intake, Job
from tests.decoding.test_sampler import PENALTIES, penalized
from tests.harness import Harness, random_prompts, request
from tests.models.driver import edit_config
from tests.tiny import END_ID

SCHEMA = {
    "type": "object",
    "properties": {
        "given_name": {"type": "string", "maxLength": 6},
        "favourite_colour": {"enum": ["ultramarine", "vermilion"]},
        "scores": {
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 99},
            "maxItems": 3,
        },
    },
    "required": ["given_name", "favourite_colour", "scores"],
    "additionalProperties": False,
}
JSON = Grammar(kind="json_schema", source=json.dumps(SCHEMA))
PATTERN = r"(north|south) of the [0-9]{2,5} mill(stone|wheel)"
ENDING = {"stop_token_ids": (END_ID,)}


@dataclass
class Engine:
    harness: Harness
    tokenizer: Tokenizer

    def reply(self, grammar, max_new_tokens=200, **settings):
        [answer] = self.harness.generate([[5, 6]], max_new_tokens, grammar=grammar, **settings)
        return answer, self.tokenizer.decode(answer.tokens)


@pytest.fixture(scope="module")
def engine(tiny_model):
    with Harness(str(tiny_model), depth=2) as harness:
        yield Engine(harness, Tokenizer.from_file(str(tiny_model / "tokenizer.json")))


def mixed_requests():
    grammars = (
        [None] * 2 + [Grammar(kind="regex", source=PATTERN)] * 2 + [JSON] * 2
    )  # the last are preempted
    rules = {"frequency_penalty": 0.5, "repetition_penalty": 1.3, "min_new_tokens": 20}
    common = {"scoring": Scoring(top=2), "temperature": 1, "top_p": 0.9, **rules, **ENDING}
    return [
        request(prompt, 120 if grammar else 40, grammar=grammar, seed=seed, **common)
        for seed, (prompt, grammar) in enumerate(
            zip(random_prompts([20] * 6), grammars, strict=True)
        )
    ]


@pytest.fixture(scope="module")
def one_by_one(tiny_model):
    with Harness(str(tiny_model), depth=1, disable_jump_forward=True) as harness:
        return [harness.run([each])[0] for each in mixed_requests()]


def test_replies_fit_their_grammars(engine, one_by_one):
    texts = [engine.tokenizer.decode(answer.tokens) for answer in one_by_one]
    for text in texts[4:]:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert all(re.fullmatch(PATTERN, text) for text in texts[2:4])


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("jumps", [False, True], ids=["sampled", "jumping"])
@pytest.mark.parametrize("tight", [False, True], ids=["roomy", "preempted"])
def test_overlap_jumps_and_preemption_keep_the_output(tiny_model, one_by_one, depth, jumps, tight):
    pool = {"max_total_tokens": 208, "schedule_conservativeness": 0} if tight else {}
    with Harness(str(tiny_model), depth=depth, disable_jump_forward=not jumps, **pool) as harness:
        requests = mixed_requests()
        # Compile first, or the order of admission would depend on the workers.
        while not all(map(harness.assembly.grammars.acquire, requests)):
            time.sleep(0.001)
        answers = harness.run(requests)
        assert not harness.assembly.grammars._cursors
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in one_by_one]
    for answer, alone in zip(answers, one_by_one, strict=True):
        np.testing.assert_allclose(answer.scores.logprobs, alone.scores.logprobs, atol=1e-3)
    assert any(answer.finish.preemptions for answer in answers[4:]) == tight
    steps = answers[4].finish.decode_steps
    assert (steps < 0.7 * len(answers[4].tokens)) == jumps


@pytest.mark.parametrize("depth", [1, 2])
def test_in_a_mixed_batch_each_rule_gives_its_formula(tiny_model, depth):
    """The newest token counts too, although with overlap the host has not yet seen it."""
    rules = [{name: strength} for name, strength in PENALTIES.items()] + [PENALTIES, {}]
    liked = {"logit_bias": ((7, 9.0), (8, 9.0)), "scoring": Scoring(token_ids=tuple(range(384)))}
    jobs = [request([7, 9], 9 + 2 * n, **rule, **liked) for n, rule in enumerate(rules)]
    others = [request([5], 6), request([5], 14, temperature=1, seed=0)]
    with Harness(tiny_model, depth=depth) as harness:
        answers = harness.run([others[0], *jobs, others[1]], steps_between=2)
        alone = [harness.run([other])[0].tokens for other in others]
    assert [answers[0].tokens, answers[-1].tokens] == alone
    for rule, answer in zip(rules, answers[1:], strict=False):
        tokens = answer.tokens
        with torch.no_grad():
            model = AutoModelForCausalLM.from_pretrained(tiny_model)
            logits = model(torch.tensor([[7, 9, *tokens[:-1]]])).logits[0, 1:].numpy()
        wanted = np.array([penalized(row, tokens[:n], **rule) for n, row in enumerate(logits)])
        wanted[:, [7, 8]] += 9
        assert tokens == wanted.argmax(1).tolist() and len(set(tokens)) < len(tokens)
        np.testing.assert_allclose(answer.scores.asked_logprobs, log_softmax(wanted, 1), atol=2e-4)


def test_a_bad_grammar_fails_alone(engine):
    bad = Grammar(kind="json_schema", source='{"type": "strng"}')
    requests = [request([5], 200, grammar=grammar, **ENDING) for grammar in (bad, JSON)]
    refused, served = engine.harness.run(requests)
    assert (refused.finish.status, refused.tokens) == (400, [])
    assert "strng" in refused.finish.message
    assert served.finish.reason == "stop"


def test_favoured_whitespace_cannot_go_on_for_ever(engine):
    spaces = [(engine.tokenizer.encode(space).ids[0], 100.0) for space in "\n\t "]
    answer, text = engine.reply(JSON, logit_bias=tuple(spaces), **ENDING)
    assert answer.finish.reason == "stop"
    assert text == json.dumps(json.loads(text))


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "integer"}, "9" * 32),
        ({"type": "integer", "multipleOf": 10}, "9" * 31 + "0"),
        ({"type": "number", "minimum": 9, "exclusiveMaximum": 10}, "9." + "9" * 14),
        ({"type": "string", "pattern": "^[0-9]{1,60}$"}, f'"{"9" * 60}"'),
    ],
)
def test_favoured_digits_end_in_numbers_and_go_on_in_strings(engine, schema, expected):
    bias = (engine.tokenizer.token_to_id("9"), 100.0), (engine.tokenizer.token_to_id("."), 50.0)
    grammar = Grammar(kind="json_schema", source=json.dumps(schema))
    _, text = engine.reply(grammar, logit_bias=bias, **ENDING)
    assert text == expected
    jsonschema.validate(json.loads(text), schema)


def test_the_fraction_of_a_second_ends(engine):
    bias = (engine.tokenizer.token_to_id("1"), 100.0), (engine.tokenizer.token_to_id("."), 50.0)
    grammar = Grammar(kind="json_schema", source='{"type": "string", "format": "time"}')
    _, text = engine.reply(grammar, logit_bias=bias, **ENDING)
    assert re.fullmatch(r"\d\d:11:11\.1{30}\D.*", json.loads(text))


def test_an_exclusive_bound_holds_for_the_readers_float(engine):
    schema = {"type": "array", "items": {"type": "number", "exclusiveMinimum": 34, "maximum": 34.5}}
    bias = (engine.tokenizer.token_to_id("0"), 100.0), (engine.tokenizer.token_to_id("1"), 50.0)
    grammar = Grammar(
        kind="json_schema", source=json.dumps(schema | {"minItems": 1, "maxItems": 1})
    )
    _, text = engine.reply(grammar, logit_bias=bias, **ENDING)
    assert 34 < json.loads(text)[0] < 34.000001


def test_a_finished_grammar_stops_despite_the_minimum(engine):
    answer, text = engine.reply(Grammar(kind="regex", source="ok"), min_new_tokens=20, **ENDING)
    assert (text, answer.tokens[-1], answer.finish.reason) == ("ok", END_ID, "stop")


def test_ignoring_the_end_repeats_it(engine):
    answer, text = engine.reply(Grammar(kind="regex", source="ok"), 8)
    assert (text, answer.tokens[2:], answer.finish.reason) == ("ok", [END_ID] * 6, "length")


def test_a_jump_is_cut_at_the_length_limit(engine):
    answer, text = engine.reply(Grammar(kind="regex", source="Z{50}"), 9, **ENDING)
    assert (text, answer.finish.reason) == ("Z" * 9, "length")


@pytest.mark.parametrize("named_by", ["the model's files", "flags"])
def test_every_end_token_stops_waits_for_the_minimum_and_ends_a_grammar(
    tiny_model, tmp_path, named_by
):
    """They are letters here, which the grammar would otherwise take for text."""
    model = shutil.copytree(tiny_model, tmp_path / "model")
    a, b = map(Tokenizer.from_file(str(model / "tokenizer.json")).token_to_id, "AB")
    options = {}
    if named_by == "flags":
        options = {"tokenizer_path": tiny_model, "json_model_override_args": {"eos_token_id": a}}
    else:
        edit_config(model, text_config={"eos_token_id": a})
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [END_ID, b]}))
    args = ServerArgs(model, **options)
    tokenizer = text_side.Tokenizer.load(args)
    with Harness(model, **options) as harness:
        intake = Intake(args, tokenizer, ChatTemplate(tokenizer, args), harness.assembly.ready)
        for end in (a, b, END_ID):
            for length, asked in (0, {}), (3, {"min_new_tokens": 3}), (2, {"regex": "[A-D]{2}"}):
                params = {"logit_bias": {end: 100}} | asked
                [order] = intake.accept(Job(prompt=[5], field="", params=params, rid=""))
                [answer] = harness.run([order.request])
                assert (answer.tokens[length:], answer.finish.reason) == ([end], "stop")


def test_compact_json_has_no_spaces(tiny_model, engine):
    with Harness(str(tiny_model), constrained_json_disable_any_whitespace=True) as harness:
        _, text = Engine(harness, engine.tokenizer).reply(JSON, **ENDING)
    assert '","favourite_colour":"' in text
