"""The bounds of sessions."""

import numpy as np
import pytest

from headrace.engine.api.sessions import OpenSession, SessionParams, Sessions


def test_the_turn_and_the_session_used_longest_ago_go_first():
    sessions = Sessions(1, max_sessions=2, max_tokens=3000)
    for name in "ab":
        sessions.open(OpenSession(session_id=name))
    for rid in ("first", "second", "third"):
        sessions.record(SessionParams("a"), rid, np.zeros(1000, np.int32), [7])
        assert sessions.history(SessionParams("a", "first"))[-1] == 7
    with pytest.raises(ValueError, match="no finished turn 'second'"):
        sessions.history(SessionParams("a", "second"))
    sessions.open(OpenSession())
    with pytest.raises(ValueError, match="'b' is not open"):
        sessions.history(SessionParams("b"))
    sessions.close("a")
    assert sessions._spare_tokens == 3000


def test_several_api_processes_are_refused_by_name():
    with pytest.raises(ValueError, match="--api-processes"):
        Sessions(2).open(OpenSession())
