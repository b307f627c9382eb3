"""Templates of awkward kinds, without a server."""

import pytest

import headrace as sgl
from headrace.lang.transcript import Template, Transcript

SYSTEM_INSIDE_USER = (
    "{% set own = messages[0].role == 'system' %}{% for m in messages[own | int:] %}"
    "[{{ m.role }}]{% if own and loop.first %}{{ messages[0].content }}: {% endif %}"
    "{{ m.content }}[end]{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
DROPS_OLD_REASONING = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}[end]{% endfor %}"
    "{% if add_generation_prompt %}[assistant]<think>{% endif %}"
)
TURNS = [("system", "Rules"), ("user", "One"), ("assistant", "Hm</think>Two"), ("user", "Three")]


def conversation(tiny_model, tmp_path, source):
    (path := tmp_path / "template.jinja").write_text(source)
    template = Template(sgl.ServerArgs(tiny_model, chat_template=path))
    transcript = Transcript()
    for role, content in TURNS:
        transcript = transcript.begin(role, template).add(content).end(role)
    return transcript.begin("assistant", template).add("Four")


def test_a_system_turn_that_the_template_puts_inside_the_next(tiny_model, tmp_path):
    transcript = conversation(tiny_model, tmp_path, SYSTEM_INSIDE_USER)
    expected = "[user]Rules: One[end][assistant]Hm</think>Two[end][user]Three[end][assistant]Four"
    assert transcript.prompt() == transcript.written == expected


def test_the_prompt_is_rewritten_but_the_stream_only_grows(tiny_model, tmp_path):
    transcript = conversation(tiny_model, tmp_path, DROPS_OLD_REASONING)
    shape = (
        "[system]Rules[end][user]One[end][assistant]{}[end][user]Three[end][assistant]<think>Four"
    )
    assert transcript.prompt() == shape.format("Two")
    assert transcript.written == shape.format("<think>Hm</think>Two")


def test_a_template_that_would_run_for_ever_fails_the_program(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.text.deadline._RENDER_S", 0.01)
    endless = "{% for a in range(10**5) %}{% for b in range(10**5) %}{% endfor %}{% endfor %}"
    with pytest.raises(sgl.ProgramError, match="ran for more than"):
        conversation(tiny_model, tmp_path, endless + DROPS_OLD_REASONING)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: sgl.gen(temprature=1), "temprature"),
        (lambda: sgl.select("x", "yes"), "list of strings"),
        (lambda: sgl.select("x", ["yes", ""]), "empty"),
        (lambda: f"{sgl.gen()}", "f-string"),
        (lambda: sgl.user(3), "not int"),
    ],
)
def test_a_malformed_expression_is_refused_where_it_is_written(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()


def test_the_package_exports_the_whole_language():
    assert set(sgl.lang.__all__) <= set(sgl.__all__)
