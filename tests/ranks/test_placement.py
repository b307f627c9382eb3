"""CPU ranks keep to their own cores, and one that lags is named."""

import os
from contextlib import suppress

import psutil
import pytest

from headrace.core.messages import Shutdown
from headrace.engine.ranks import cores, pace
from tests.harness import request
from tests.ranks.teams import PP, TP, ranks_of, team


def test_ranks_get_whole_cores_of_one_node(tmp_path, monkeypatch):
    # Two nodes whose cores alternate, with a second thread on each core.
    for cpu in range(8):
        (tmp_path / f"cpu{cpu}" / f"node{cpu % 2}").mkdir(parents=True)
        (topology := tmp_path / f"cpu{cpu}" / "topology").mkdir()
        (topology / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    monkeypatch.setattr(cores, "_CPUS", tmp_path)

    def shares(ranks, cpus=range(8)):
        return [cores.share_of(set(cpus), rank, ranks) for rank in range(ranks)]

    assert shares(2) == [{0, 2, 4, 6}, {1, 3, 5, 7}]
    assert shares(4) == [{0, 4}, {2, 6}, {1, 5}, {3, 7}]
    assert shares(2, [0, 4]) == [{0, 4}, {0, 4}]
    assert shares(2, [8, 9]) == [{8}, {9}], "with no topology, each CPU is a core"


def test_a_lag_is_named_once_it_lasts(caplog):
    paces = pace.Paces(3)

    def named(*lags):
        caplog.clear()
        for lag in lags:
            for rank, seconds in enumerate([1.0, lag, 0.9]):
                paces.note(rank, seconds)
        return [message.partition(" times")[0] for message in caplog.messages]

    assert named(5, 5, 1, 5, 1.9, 1.9, 1.9) == []
    assert named(5, 5, 5, 5, 5) == ["Rank 1 takes 5.0"]
    assert named(1, 3, 3, 3) == ["Rank 1 takes 3.0"]


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
@pytest.mark.parametrize("layout", [TP, pytest.param(PP, marks=pytest.mark.slow)], ids=["tp", "pp"])
def test_running_ranks_are_bound_and_compared(tiny_model, monkeypatch, caplog, layout):
    class UntilIdle(list):
        send = list.append

        def receive(self, timeout_s):
            return [Shutdown()] if engine.scheduler.idle else []

    allowed = os.sched_getaffinity(0)
    monkeypatch.setattr(pace, "INTERVAL_S", 0)
    monkeypatch.setattr(pace, "probe", lambda _: 1e6)  # only rank 0 is patched
    with team(tiny_model, layout, device="cpu") as engine:
        for rank, process in enumerate([psutil.Process(), *ranks_of()]):
            for thread in process.threads():
                with suppress(ProcessLookupError):  # a worker of an earlier pool has just ended
                    assert os.sched_getaffinity(thread.id) == cores.share_of(allowed, rank, 2)
        engine.scheduler.add(request([5, 6], 12))
        engine.assembly.serve(UntilIdle())
    assert caplog.text.count("Rank 0 takes") == 1
    assert os.sched_getaffinity(0) == allowed
