"""The programs in `examples/`, on a tiny model. `tests/live` runs the one that trains."""

import json
import re
import runpy
import sys

import pytest
from transformers import AutoTokenizer

from headrace.engine.api.link import ENGINE_MODULE
from tests.server.nursery import ROOT
from tests.server.running import Server
from tests.tiny import reference_greedy

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def url(tiny_model, tmp_path_factory):
    flags = "--max-total-tokens", "4096", "--skip-server-warmup"
    folder = tmp_path_factory.mktemp("examples")
    with Server(folder, tiny_model, *flags, engine=ENGINE_MODULE) as server:
        yield f"http://127.0.0.1:{server.until_ready().port}"


@pytest.fixture
def printed(monkeypatch, capsys):
    def run(name, argument):
        monkeypatch.setattr(sys, "argv", [name, str(argument)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_every_example_has_a_test():
    tested = {name.removeprefix("test_") for name in globals()} | {"reinforce"}
    assert {path.stem for path in EXAMPLES.glob("*.py")} <= tested


def test_batch(printed, tiny_model):
    lines, tokenizer = printed("batch", tiny_model), AutoTokenizer.from_pretrained(tiny_model)
    tokens = reference_greedy(tiny_model, tokenizer.encode("Once upon a time"), 16)
    assert lines.splitlines()[1] == f"'Once upon a time' -> {tokenizer.decode(tokens)!r}"


def test_chat(printed, url):
    first, second = map(int, re.findall(r"\[(\d+) prompt tokens", printed("chat", url)))
    assert first == 0 < second


def test_structured(printed, url):
    assert list(json.loads(printed("structured", url))) == ["name", "continent", "is_capital"]


def test_forks(printed, url):
    assert re.fullmatch("food: (good|bad)\nservice: (good|bad)\n", printed("forks", url))
