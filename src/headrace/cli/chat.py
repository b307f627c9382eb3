"""`headrace chat`: a conversation in the terminal."""

import asyncio
import contextlib
import re
import signal
import sys
import time
import uuid
from typing import Any

from headrace.core.errors import LaunchError, RequestError
from headrace.core.options import ServerArgs, refuse_replicas
from headrace.engine.api.client import Client
from headrace.engine.api.generation import Sequence
from headrace.engine.api.link import ENGINE_MODULE, Link
from headrace.engine.logs import show_logs
from headrace.engine.reports.status import model_name
from headrace.server.conversation import conversation_job
from headrace.text.conversation import Conversation
from headrace.text.parsers import Content, Event, Reasoning, join
from headrace.text.tokenizer import keep_torch_out

_HELP = """\
/system TEXT   set the system prompt and start over
/clear         start over
/retry         answer the last message again
/exit          leave (or Ctrl-D)
End a line with \\ to go on in the next. Ctrl-C stops an answer."""

# A model's text must not be able to move the cursor or retitle the window.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(args: ServerArgs, engine_module: str = ENGINE_MODULE) -> int:
    refuse_replicas(args)
    show_logs(args.log_level)
    _note(f"Loading {model_name(args)} ...")
    with contextlib.closing(Link(args, engine_module)) as link, asyncio.Runner() as runner:
        if not args.trust_remote_code:
            keep_torch_out()
        client = Client(args, link)
        if not client.template.exists:
            raise LaunchError("this model has no chat template; give --chat-template FILE")
        runner.run(client.start())
        try:
            _note(f"Ready on {client.ready.device}. /help lists the commands.")
            return _Terminal(client, runner).hold()
        finally:
            client.stop()


class _Terminal:
    """The event loop runs only during an answer, so that `input` has the terminal to itself."""

    def __init__(self, client: Client, runner: asyncio.Runner) -> None:
        self._client = client
        self._runner = runner
        self._system: list[dict[str, Any]] = []
        self._turns: list[dict[str, Any]] = []

    def hold(self) -> int:
        while (line := _read_message()) not in (None, "/exit", "/quit"):
            command, _, rest = line.partition(" ")
            if command in ("/system", "/clear"):
                if command == "/system":
                    self._system = [{"role": "system", "content": rest}] if rest else []
                self._turns = []
                _note("Starting over.")
            elif command == "/retry" and self._turns:
                self._answer(self._turns[:-1])
            elif re.fullmatch(r"/[a-z?]+", line):
                _note(_HELP)
            elif line:
                self._answer([*self._turns, {"role": "user", "content": line}])
            if self._client.ended.done():
                return 1
        return 0

    def _answer(self, turns: list[dict[str, Any]]) -> None:
        try:
            text = self._runner.run(self._stream(turns))
        except RequestError as error:
            hint = " (/clear starts over)" if "context length" in str(error) else ""
            _note(f"Error: {error}{hint}")
        else:
            self._turns = [*turns, {"role": "assistant", "content": text}]

    async def _stream(self, turns: list[dict[str, Any]]) -> str:
        client, loop = self._client, asyncio.get_running_loop()
        conversation = Conversation(messages=self._system + turns)
        fields = {"field": "the conversation", "rid": uuid.uuid4().hex}
        job = conversation_job(client, conversation, {"n": 1}, **fields)
        events: list[Event] = []
        first_s = None
        with await client.generate([job], streamed=True) as generation:
            (sequence,) = generation.sequences
            loop.add_signal_handler(signal.SIGINT, generation.abort)
            try:
                while await generation.changes():
                    first_s = first_s or time.monotonic()
                    for event in sequence.read_events(sequence.read()):
                        _show(event, after=events[-1] if events else None)
                        events.append(event)
            finally:
                loop.remove_signal_handler(signal.SIGINT)
                print()
        _note(_figures(sequence, first_s or generation.began_s))
        return join(events).content


def _show(event: Event, after: Event | None) -> None:
    match event:
        case Reasoning(text):
            _note(_CONTROL.sub("", text), end="")
        case Content(text):
            if isinstance(after, Reasoning):
                _note("\n")
            print(_CONTROL.sub("", text), end="", flush=True)


def _figures(sequence: Sequence, first_s: float) -> str:
    count = sequence.completion_tokens
    rate = max(count - 1, 0) / max(time.monotonic() - first_s, 1e-9)
    return (
        f"{count} tokens, {rate:.1f} tokens/s, first after "
        f"{1e3 * (first_s - sequence.generation.began_s):.0f} ms, "
        f"{sequence.cached_tokens} of {sequence.prompt_tokens} prompt tokens cached"
    )


def _read_message() -> str | None:
    """None at the end of input. Ctrl-C drops what was typed."""
    interactive = sys.stdin.isatty()
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives `input` editing and history)
    lines: list[str] = []
    try:
        while not lines or lines[-1].endswith("\\"):
            prompt = "  " if lines else "\n> "
            lines[-1:] = [line[:-1] for line in lines[-1:]]
            lines.append(input(prompt * interactive).removeprefix("\ufeff").removesuffix("\r"))
    except EOFError:
        if not lines:
            return None
    except KeyboardInterrupt:
        _note("\nCtrl-D or /exit leaves.")
        return ""
    return "\n".join(lines).strip()


def _note(text: str, end: str = "\n") -> None:
    """Everything but the model's answer goes to standard error, dimmed on a terminal."""
    shown = f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text
    print(shown, end=end, file=sys.stderr, flush=True)
