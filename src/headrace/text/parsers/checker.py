"""Asks llguidance, in a child process, whether it can enforce a schema.

A long chain of `$ref` overflows its stack, which would end the server. The child runs this file
by its path, so it imports nothing from Headrace, and it ends when its parent closes the pipe.
"""

import json
import resource
import signal
import sys
import threading
from contextlib import suppress
from subprocess import DEVNULL, PIPE, Popen

from llguidance import LLMatcher

_TIMEOUT_S = 2.0
_FROZEN_AFTER_S = 30.0  # the child cannot time itself while it is starting or stopped


class Checker:
    """The child starts on first use, and again after a schema has ended it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: Popen[bytes] | None = None

    def refusal(self, schema: str) -> str | None:
        """Why a line of JSON cannot be enforced, or "". None if the child did not live to say."""
        with self._lock:
            if self._child is None or self._child.poll() is not None:
                command = [sys.executable, "-P", __file__]
                self._child = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
            child = self._child
            assert child.stdin and child.stdout
            deadline, line = threading.Timer(_FROZEN_AFTER_S, child.kill), b""
            deadline.start()
            with suppress(BrokenPipeError):
                child.stdin.write(schema.encode() + b"\n")
                child.stdin.flush()
                line = child.stdout.readline()
            deadline.cancel()
            if line:
                return json.loads(line)
            child.wait()
            return None


def _refusal(schema: str) -> str:
    try:
        grammar = LLMatcher.grammar_from_json_schema(schema)
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    except ValueError as error:
        return str(error)
    return messages[0].partition("\n")[0].partition(" Enable '")[0] if failed else ""


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_REAL, _TIMEOUT_S)  # unhandled, so it ends the process
        print(json.dumps(_refusal(line)), flush=True)
        signal.setitimer(signal.ITIMER_REAL, 0)
