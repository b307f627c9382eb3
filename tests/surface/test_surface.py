"""What is public keeps working in every later release, so it changes only on purpose."""

from pathlib import Path

from headrace import cli
from tests.surface.commands import parsers, reference
from tests.surface.promises import promises

PROMISED = Path(__file__).with_name("promised.txt")
FLAGS = Path(__file__).parents[2] / "docs" / "flags.md"


def test_exactly_what_is_promised_is_exported():
    promised, exported = set(PROMISED.read_text().splitlines()), promises()
    assert not sorted(promised - exported), "users rely on these"
    assert not sorted(exported - promised), "hide these, or run `python -m tests.surface`"


def test_the_flag_reference_is_current():
    assert FLAGS.read_text() == reference(), "run `python -m tests.surface`"


def test_the_reference_leaves_out_no_command():
    described = {command.split()[1] for command in parsers()}
    assert described | {"chat", "version"} == set(cli._COMMANDS)
