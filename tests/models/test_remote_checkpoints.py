"""Models at `s3://` addresses, from an S3 server that these tests start on loopback."""

import os
from itertools import count

import pytest

from headrace.core.errors import LaunchError
from headrace.core.mirror import Mirror
from headrace.core.options import ServerArgs
from headrace.models import open_checkpoint
from headrace.text.tokenizer import Tokenizer
from tests.drafting.drafts import blurred_copy
from tests.gguf.files import write_gguf
from tests.harness import random_prompts
from tests.live.tending import Tended
from tests.ranks.teams import TP, flags_of, placed
from tests.server.running import Server
from tests.tiny import is_greedy, reference_model

[PROMPT] = random_prompts([20])
NUMBERS = count()


@pytest.fixture(scope="module")
def s3():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("AWS_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "dummy")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            patch.setenv(name, os.devnull)
        from moto.server import ThreadedMotoServer
        from s3fs import S3FileSystem

        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        store = S3FileSystem(skip_instance_cache=True)
        store.mkdir("models")
        yield store
        S3FileSystem.clear_instance_cache()
        server.stop()


def uploaded(s3, folder, url=None):
    url = url or f"s3://models/team/model-{next(NUMBERS)}"
    for path in folder.iterdir():
        s3.pipe_file(f"{url}/{path.name}", path.read_bytes())
    return url


def test_only_what_is_needed_is_fetched_once_and_a_new_upload_is_noticed(
    s3, tiny_model, tmp_path, caplog
):
    caplog.set_level("INFO", "headrace")
    url, cache = uploaded(s3, tiny_model), str(tmp_path / "cache")
    for name in ("pytorch_model.bin", "optimizer.pt", "original/consolidated.pth"):
        s3.pipe_file(f"{url}/{name}", b"not needed")
    tokenizer = Tokenizer.load(ServerArgs(url + "/", download_dir=cache))
    assert tokenizer.encode("Hi", add_special_tokens=False) and "Fetching" not in caplog.text
    with Tended(url, download_dir=cache) as engine:
        assert is_greedy(tiny_model, PROMPT, engine.generate([PROMPT])[0].tokens)
        s3.pipe_file(f"{url}/README.md", b"changes no weights")
        engine.load(url)
        assert caplog.text.count("Fetching") == 1

        newer = blurred_copy(tiny_model, tmp_path / "newer")
        engine.load(uploaded(s3, newer, url))
        [answer] = engine.generate([PROMPT], 30)
    assert is_greedy(newer, PROMPT, answer.tokens)
    assert not is_greedy(tiny_model, PROMPT, answer.tokens)


def test_a_gguf_model_comes_with_all_its_parts(s3, tiny_model, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    write_gguf(tiny_model, folder / "tiny.gguf", parts=2)
    first, *others = sorted(path.name for path in folder.iterdir())
    checkpoint = open_checkpoint(f"{uploaded(s3, folder)}/{first}", download_dir=str(tmp_path))
    assert others and [path.read_bytes() for path in checkpoint.weight_files()] == [
        (folder / name).read_bytes() for name in (first, *others)
    ]


def test_a_file_that_changes_while_it_is_fetched_is_not_kept(s3, tiny_model, tmp_path):
    mirror = Mirror(url := uploaded(s3, tiny_model), str(tmp_path))
    s3.pipe_file(f"{url}/model.safetensors", b"another upload")
    with pytest.raises(LaunchError, match="changed meanwhile"):
        mirror.fetch("model.safetensors")
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} <= {".lock"}


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://models/nothing", "no files at s3://models/nothing"),
        ("s3://absent/model", "s3://absent/model"),
        ("s3://models/bare", "s3://models/bare lacks config.json"),
        ("s3://models/bare/model.gguf", "s3://models/bare lacks model.gguf"),
        ("s3://key:marker@models/bare", "must hold no password"),
        ("abacus://models/bare", "Protocol not known"),
    ],
)
def test_a_wrong_address_is_explained(s3, tmp_path, url, message):
    s3.pipe_file("models/bare/notes.txt", b"Hi")
    with pytest.raises(LaunchError, match=message) as error:
        Tended(url, download_dir=str(tmp_path))
    assert "marker" not in str(error.value)


@pytest.mark.slow
def test_a_server_of_two_ranks_answers_from_shards_under_its_address(s3, tiny_model, tmp_path):
    reference_model(tiny_model).save_pretrained(
        folder := tmp_path / "shards", max_shard_size="200KB"
    )
    url = uploaded(s3, tiny_model)
    s3.rm(f"{url}/model.safetensors")
    uploaded(s3, folder, url)
    flags = flags_of(placed(TP) | {"download_dir": tmp_path / "cache", "max_total_tokens": 2048})
    with Server(tmp_path, url, *flags, command=("-m", "headrace", "serve")) as server:
        greedy = {"temperature": 0, "max_new_tokens": 8}
        reply = server.until_ready().generate(None, greedy, input_ids=PROMPT)
        assert is_greedy(tiny_model, PROMPT, reply["output_ids"])
        assert server.generate("Hi", {"regex": "[0-9]{4}"})["text"].isdigit()
        assert server.call("/v1/models").json["data"][0]["id"] == url
    assert server.log.count("Fetching") == len(list(folder.glob("*.safetensors"))) > 1
