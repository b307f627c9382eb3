"""The commands other than `serve`."""

import io
import subprocess
import sys

from headrace import ServerArgs, __version__
from headrace.cli.chat import chat
from tests.server.acting import cued


def test_version_and_an_unknown_command():
    def run(word):
        command = [sys.executable, "-m", "headrace", word]
        return subprocess.run(command, capture_output=True, text=True)

    assert run("version").stdout == f"headrace {__version__}\n"
    unknown = run("sevre")
    assert unknown.returncode == 2 and "serve" in unknown.stderr


def test_a_conversation_keeps_its_history_and_survives_an_error(tiny_model, monkeypatch, capsys):
    """The engine repeats its prompt, so each answer is the conversation's first message."""
    typed = ["one\\", "two", "three", "/clear", "x" * 999, "\x1b[2Jfour", "/system Hi", "five"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join([*typed, "/retry", "/exit", "six"])))
    args = ServerArgs(tiny_model, context_length=256, log_level="error")
    assert chat(args, "tests.parrot") == 0
    said, notes = capsys.readouterr()
    assert said == "user\none\ntwo\n" * 2 + "user\n[2Jfour\n" + "system\nHi\n" * 2
    assert "maximum context length" in notes and "tokens/s" in notes


def test_a_piped_file_may_be_saved_as_windows_saves_it(tiny_model, monkeypatch, capsys):
    saved = "\ufeff/clear\r\none\\\r\ntwo\\\r\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(saved, newline=""))
    assert chat(ServerArgs(tiny_model, log_level="error"), "tests.parrot") == 0
    assert capsys.readouterr().out == "user\none\ntwo\n"


def test_an_answer_ends_with_its_turn_and_has_no_reasoning(tiny_model, monkeypatch, capsys):
    lines = "<think>Hmm.</think>Yes.<end_of_turn>More."
    monkeypatch.setattr(sys, "stdin", io.StringIO(cued(lines)))
    options = {"chat_template": "gemma-it", "reasoning_parser": "qwen3", "log_level": "error"}
    assert chat(ServerArgs(tiny_model, **options), "tests.actor") == 0
    said, notes = capsys.readouterr()
    assert said == "Yes.\n" and "Hmm." in notes
