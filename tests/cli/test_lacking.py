"""What SGLang can do and Headrace cannot is refused by name, and the docs list it."""

import re
from pathlib import Path

import pytest

from headrace import ServerArgs
from headrace.cli.flags import parse_flags
from headrace.core.errors import LaunchError
from headrace.core.lacking import LACKING

PAGE = (Path(__file__).parents[2] / "docs" / "sglang.md").read_text()


@pytest.mark.parametrize("system", LACKING)
def test_each_request_stops_the_launch_and_is_in_the_docs(system):
    for flag, *values in map(str.split, LACKING[system]):
        assert all(word in PAGE for word in (flag, *values))
        for value in values or ["2"]:
            words = [word.replace("*", "x") for word in ("m", flag, value)]
            with pytest.raises(LaunchError, match=f"{words[1]} .*support {re.escape(system)}"):
                parse_flags("headrace serve", words)


def test_keywords_are_refused_too_in_any_case():
    with pytest.raises(LaunchError, match="does not support DFLASH"):
        ServerArgs("m", speculative_algorithm="dflash")
