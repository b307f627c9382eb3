"""A child process that never outlives its parent: the parent's hold on it, and its own start."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any

_PR_SET_PDEATHSIG = 1
# About 0.1 ms. OpenMP's threads then sleep between steps, and leave a core to the API process.
_SPIN_COUNT = "5000"


def _environment() -> dict[str, str]:
    spin = {} if "OMP_WAIT_POLICY" in os.environ else {"GOMP_SPINCOUNT": _SPIN_COUNT}
    return {**spin, **os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


class Child:
    """Runs `module`, which calls `read_brief`. `exit_code` resolves when it has ended.

    The descriptors become the child's, under the same numbers, and are closed here.
    """

    def __init__(self, module: str, brief: dict[str, Any], descriptors: Sequence[int]) -> None:
        self.exit_code: Future[int] = Future()
        line = json.dumps(brief | {"parent": os.getpid()}).encode() + b"\n"
        started: Future[int] = Future()
        threading.Thread(
            target=self._keep,
            args=(module, line, descriptors, started),
            name="headrace-keeper",
            daemon=True,
        ).start()
        self.pid = started.result()

    def _keep(
        self, module: str, brief: bytes, descriptors: Sequence[int], started: Future[int]
    ) -> None:
        """Linux ends the child with the thread that started it, so this one outlasts it."""
        try:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
                env=_environment(),
                start_new_session=True,  # Ctrl-C reaches only the parent, which decides
            )
        except OSError as error:
            started.set_exception(error)
            return
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        started.set_result(child.pid)
        assert child.stdin is not None
        with contextlib.suppress(BrokenPipeError), child.stdin:
            child.stdin.write(brief)
            child.stdin.flush()
            child.wait()
        self.exit_code.set_result(child.wait())

    def interrupt(self) -> None:
        """As Ctrl-C would, which does not reach it."""
        if not self.exit_code.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGINT)

    def kill(self) -> None:
        if not self.exit_code.done():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def close(self, grace_s: float = 0.0) -> None:
        """Give the child that long to end by itself, then end it."""
        wait([self.exit_code], grace_s)
        self.kill()
        wait([self.exit_code], 30)


def how_it_ended(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    hint = ", which often means that memory ran out" if exit_code == -signal.SIGKILL else ""
    return f"was killed by signal {-exit_code}{hint}"


def read_brief() -> dict[str, Any]:
    """In the child: what the parent has to say. From here on the child ends with the parent."""
    brief: dict[str, Any] = json.loads(sys.stdin.readline())
    # A service manager signals every process at once, and draining needs them all.
    signal.signal(signal.SIGTERM, lambda *_: None)
    if sys.platform == "linux":
        # The kernel sends this even if a hung step holds the interpreter's lock.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != brief["parent"]:
            os._exit(1)
    else:
        threading.Thread(target=_exit_when_input_closes, daemon=True).start()
    return brief


def _exit_when_input_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
