"""A helper process that freezes costs the request that it had, and is then replaced."""

import psutil
import pytest

from headrace.core import trial
from headrace.core.errors import RequestError
from headrace.core.options import ServerArgs
from headrace.engine.api import media_workers
from headrace.media.messages import Task

LARGE = "a" * 2**23  # more than a pipe holds, so that even sending it blocks


def test_the_trial_of_grammars(monkeypatch):
    helper = trial.Trial(timeout_s=10)
    helper.check('start: "a"')
    psutil.Process(helper._child.pid).suspend()
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="too long"):
        patch.setattr(trial, "_FROZEN_AFTER_S", -9.9)
        helper.check(LARGE)
    assert helper.refusal("{}") == ""
    helper.close()


def test_a_decoder_of_media(monkeypatch, tmp_path):
    monkeypatch.setattr(media_workers, "_TASK_TIMEOUT_S", 0.1)
    worker = media_workers._Worker(ServerArgs(tmp_path))
    frozen = worker.child
    psutil.Process(frozen.pid).suspend()
    monkeypatch.setattr(worker, "greeting", lambda: None)
    task = Task(kind="image", data=LARGE.encode(), varied=False, digest=b"", dtype="", path="")
    with pytest.raises(RequestError, match=r"takes over 0\.1 s"):
        worker.run(task)
    assert frozen.exit_code.done() and worker.child is not frozen
    worker.close()
