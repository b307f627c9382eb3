"""The prompts file as people save it, and the folder that a head goes to."""

import pytest
import torch

from headrace.cli import main
from headrace.core.errors import LaunchError
from headrace.training import folder
from headrace.training.prompts import read_prompts
from tests.gguf.files import write_gguf

USER = {"role": "user", "content": "Hi"}


def read(tmp_path, raw, name="prompts.txt"):
    (tmp_path / name).write_bytes(raw)
    return [(prompt.line, prompt.content) for prompt in read_prompts(tmp_path / name)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "lines", [("café", "a\u2028b"), ('{"prompt": "café"}', '{"text": "a\u2028b", "id": 7}')]
)
def test_every_way_of_saving_gives_the_same_prompts(tmp_path, encoding, end, lines):
    raw = end.join([lines[0], "", " \t", lines[1], ""]).encode(encoding)
    assert read(tmp_path, raw) == [(1, "café"), (4, "a\u2028b")]


def test_plain_lines_may_hold_braces(tmp_path):
    assert read(tmp_path, b'{x} is a set\n{"a": 1}') == [(1, "{x} is a set"), (2, '{"a": 1}')]


def test_a_conversation_loses_its_last_reply(tmp_path):
    raw = b'{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant"}]}'
    assert read(tmp_path, raw) == [(1, [USER])]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"prompt": "cut', "whole JSON object"),
        (b"plain words", "whole JSON object"),
        (b'{"question": "Why?"}', '"prompt", "text" or "messages"'),
        (b'{"prompt": 3}', "must be a string"),
        (b'{"text": " "}', "not empty"),
        (b'{"messages": "Hi"}', "list of objects"),
        (b'{"messages": [{"role": "assistant"}]}', "nothing to answer"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, problem):
    with pytest.raises(LaunchError, match=f"line 3: .*{problem}"):
        read(tmp_path, b'{"prompt": "fine"}\r\n\r\n' + line)


def test_an_empty_or_missing_file_is_refused(tmp_path):
    with pytest.raises(LaunchError, match="holds no prompts"):
        read(tmp_path, b"\xef\xbb\xbf\n\n")
    with pytest.raises(LaunchError, match="cannot read"):
        read_prompts(tmp_path / "absent")


@pytest.mark.parametrize("out", ["", "kept", "kept/below"])
def test_an_unusable_out_is_refused_before_anything_is_read(tmp_path, monkeypatch, out):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (tmp_path / "kept").write_text("mine")
    with pytest.raises(SystemExit, match="--out"):
        main(["train-draft", "no-model", "--prompts", "no-file", "--out", str(tmp_path / out)])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_failed_save_leaves_nothing(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(LaunchError, match="No space"):
        folder.save(tmp_path / "head", {}, {"w": torch.ones(1)})
    assert not list(tmp_path.iterdir())


def test_a_folder_filled_during_training_is_kept_and_so_is_the_head(tmp_path):
    out = tmp_path / "head"
    out.mkdir()
    folder.check_free(out)
    (out / "config.json").write_text("mine")
    with pytest.raises(LaunchError, match="The head is in") as refusal:
        folder.save(out, {}, {"w": torch.ones(1)})
    [weights] = tmp_path.glob("*/model.safetensors")
    assert str(weights.parent) in str(refusal.value)
    assert (out / "config.json").read_text() == "mine"


def test_a_gguf_model_is_refused_before_it_answers(tiny_model, tmp_path):
    model = write_gguf(tiny_model, tmp_path / "model.gguf")
    (tmp_path / "prompts").write_text("one\ntwo")
    flags = "--prompts", tmp_path / "prompts", "--out", tmp_path / "head"
    with pytest.raises(SystemExit, match="cannot be trained on a GGUF file"):
        main(["train-draft", *map(str, (model, *flags))])
