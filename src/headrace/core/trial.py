"""Hands a grammar or a schema to llguidance in a child process, before a server risks it.

llguidance's limits leave gaps: a long chain of `$ref` overflows its stack, and some regular
expressions take minutes and gigabytes. A thread could be neither stopped nor survived. The child
runs this file by its path, so it imports nothing from Headrace.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

_MEMORY_BYTES = 2 << 30
# Less than any thread that matches in the engine has.
_STACK_BYTES = 1 << 20
_FROZEN_AFTER_S = 30.0  # beyond its time, which it cannot keep while it is starting or stopped


class Trial:
    """One child, which starts on first use, and again after a text has ended it.

    Such a text raises a `ValueError`. The child ends with its parent.
    """

    def __init__(self, timeout_s: float) -> None:
        self._command = [sys.executable, "-P", __file__, str(timeout_s)]
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def check(self, source: str) -> None:
        """Compile a grammar. Mere errors pass."""
        with self._lock:
            self._ask("grammar", source)

    def refusal(self, schema: str) -> str:
        """Why a JSON schema cannot be enforced, or "" if it can."""
        with self._lock:
            return self._ask("schema", schema)

    def _ask(self, kind: str, text: str) -> str:
        if self._child is None or self._child.poll() is not None:
            pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
            self._child = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=nowhere)
        child = self._child
        assert child.stdin is not None and child.stdout is not None
        deadline = threading.Timer(self._timeout_s + _FROZEN_AFTER_S, child.kill)
        deadline.start()
        with suppress(BrokenPipeError):
            child.stdin.write(json.dumps([kind, text]).encode() + b"\n")
            child.stdin.flush()
        answer = child.stdout.readline()
        deadline.cancel()
        if answer:
            return json.loads(answer)
        status = child.wait()
        self.close()
        if status in (-signal.SIGALRM, -signal.SIGKILL):
            raise ValueError("it takes too long to compile")
        if status < 0:
            raise ValueError("it is too large or nested too deeply")
        raise OSError(f"the process that checks grammars ended with status {status}")

    def close(self) -> None:
        if (child := self._child) is not None:
            self._child = None
            with suppress(BrokenPipeError), child:
                child.kill()


def _refusal(schema: str) -> str:
    try:
        grammar = LLMatcher.grammar_from_json_schema(schema)
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    except ValueError as error:
        return str(error)
    return messages[0].partition("\n")[0].partition(" Enable '")[0] if failed else ""


def _compile(source: str, tokenizer: LLTokenizer) -> str:
    LLMatcher.validate_grammar(source)  # this also gets past the names of special tokens
    LLMatcher(tokenizer, source, log_level=0).compute_bitmask()
    return ""


def _serve(timeout_s: float) -> None:
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin.buffer:
        kind, text = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, timeout_s)  # unhandled, so it ends the process
        answer = _refusal(text) if kind == "schema" else _compile(text, tokenizer)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # there is a lower limit already, or none can be set
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    server = threading.Thread(target=_serve, args=(float(sys.argv[1]),))
    server.start()
    server.join()
