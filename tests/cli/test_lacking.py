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


@pytest.mark.parametrize(
    "words",
    [
        "--attn-cp-size 1 m --dcp-size=1",
        "m --speculative-accept-threshold-single 1.0 --speculative-accept-threshold-acc 1",
        "m --elastic-ep-backend none",
    ],
)
def test_a_neutral_value_asks_for_nothing(words):
    assert parse_flags("headrace serve", words.split()) == ServerArgs("m")


def test_only_a_keyword_that_is_off_asks_for_nothing():
    off = {"attn_cp_size": 1, "enable_lmcache": False, "kt_weight_path": None, "encoder_urls": []}
    assert ServerArgs("m", **off) == ServerArgs("m")
    for on in ({"attn_cp_size": 10}, {"speculative_accept_threshold_acc": 0.1}, {"grpc_port": 1}):
        with pytest.raises(LaunchError, match="does not support"):
            ServerArgs("m", **on)
    with pytest.raises(LaunchError, match="no option --enable-lmcash"):
        ServerArgs("m", enable_lmcash=False)


def test_keywords_are_refused_too_in_any_case():
    with pytest.raises(LaunchError, match="does not support DFLASH"):
        ServerArgs("m", speculative_algorithm="dflash")
