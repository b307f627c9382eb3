"""Naming a GGUF model, and its text side."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest

from headrace import Engine
from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.gguf import Header, build_tokenizer, open_gguf
from headrace.text.tokenizer import Tokenizer
from tests.drafting.drafts import head_tensors, save_head, speculating
from tests.gguf.files import write_gguf
from tests.harness import Harness
from tests.tiny import END_ID, VOCAB_SIZE, is_greedy, tiny_checkpoint

TEXT = "<|im_start|>user\nHello  world, it's 2024! café 你好 🙂<|im_end|>\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def file(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("alone") / "tiny-F32.gguf"
    return write_gguf(folder, path, metadata={"general.sampling.temp": 0.6})


def test_the_file_alone_gives_tokens_template_ends_and_defaults(folder, file):
    ours, original = (Tokenizer.load(ServerArgs(path)) for path in (file, folder))
    ids = ours.encode(TEXT, add_special_tokens=True)
    assert ids == original.encode(TEXT, add_special_tokens=True)
    assert ours.decode(ids, skip_special_tokens=False) == TEXT
    assert ours.reference.chat_template == original.reference.chat_template
    assert ours.end_ids == {0, END_ID}
    assert ours.chat_defaults(ServerArgs(file))["temperature"] == 0.6


def test_an_unknown_tokenizer_asks_for_the_original(folder, tmp_path):
    path = write_gguf(folder, tmp_path / "m.gguf", metadata={"tokenizer.ggml.pre": "novel"})
    with pytest.raises(LaunchError, match=r"novel.*--tokenizer-path"):
        Tokenizer.load(ServerArgs(path))
    assert Tokenizer.load(ServerArgs(path, tokenizer_path=str(folder))).loaded


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes():
    tokens = ["<unk>", "<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
    stated = {
        "model": "llama",
        "tokens": tokens,
        "token_type": [2, 3, 6, 6, *[1] * 7],
        "scores": [*[0.0] * 8, -2.0, -1.0, -3.0],
        "bos_token_id": 1,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in stated.items()}
    tokenizer = build_tokenizer(Header(Path(), metadata, {}))
    encoded = tokenizer.encode("abc é")
    assert encoded.tokens == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(encoded.ids) == "abc é"


def test_a_type_chooses_among_the_files_of_a_folder_or_a_repository(file, tmp_path, monkeypatch):
    names = ["m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-IQ4_K.gguf", "BF16/m.gguf", "mmproj-Q4_K.gguf"]
    (tmp_path / "BF16").mkdir()
    for name in names:
        shutil.copy(file, tmp_path / name)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: names)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name, **__: tmp_path / name)
    for place in (tmp_path, "owner/model"):
        for tag, name in {"q4_k_m": names[0], "Q4_K": names[1], "BF16": names[3]}.items():
            assert open_gguf(f"{place}:{tag}").path == tmp_path / name
            assert open_gguf(f"{place}/{name}").path == tmp_path / name
        with pytest.raises(LaunchError, match=r"no GGUF models of type Q8_0.*m-Q4_K_M\.gguf"):
            open_gguf(f"{place}:Q8_0")
    with pytest.raises(LaunchError, match="4 GGUF models"):
        open_gguf(str(tmp_path))
    with pytest.raises(LaunchError, match="no file"):
        open_gguf(str(tmp_path / "absent.gguf"))
    assert open_gguf(str(file.parent)).path == file
    assert open_gguf("owner/model") is None


def test_an_engine_serves_the_file_with_grammars(folder, file):
    with Engine(file, max_total_tokens=1024, log_level="warning") as engine:
        greedy = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        reply = engine.generate(input_ids=[5, 6, 7], sampling_params=greedy)
        assert is_greedy(folder, [5, 6, 7], reply["output_ids"])
        assert engine.generate("Hello", {"regex": "yes|no"})["text"] in ("yes", "no")


@pytest.mark.parametrize("algorithm", ["STANDALONE", "EAGLE"])
def test_a_folder_drafts_for_a_file(folder, file, tmp_path, algorithm):
    save_head(tmp_path, head_tensors("EAGLE", VOCAB_SIZE), VOCAB_SIZE)
    draft = speculating(algorithm, tmp_path if algorithm == "EAGLE" else folder)
    with Harness(file, load_format="gguf", **draft) as engine:
        assert is_greedy(folder, [5, 6, 7], engine.generate([[5, 6, 7]])[0].tokens)
