"""Every tensor is used and every weight is filled, or the load fails and says which."""

import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from headrace.core.errors import LaunchError
from headrace.kernels.reference import Ops
from headrace.models import open_checkpoint, stored, weight_bytes
from headrace.parallel import Mesh
from tests.models.driver import (
    CPU,
    PROMPT,
    assert_close,
    assert_matches_transformers,
    edit_config,
    edit_tensors,
    load,
    logprobs,
)
from tests.tiny import reference_logprobs, tiny_checkpoint

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Tiny tensors are then read in several parts, as real ones are."""
    monkeypatch.setattr(stored, "CHUNK_ELEMENTS", 5000)


def take_tensors(folder):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def shard(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(folder / "sharded", max_shard_size="500KB")
    return folder / "sharded"


def held(weight):
    rows = len(weight.axes[0].own)
    if isinstance(weight.target, torch.Tensor):
        return weight.target[weight.first_row :][:rows]
    return weight.target.read(weight.first_row, rows)


def test_transposed_tensors_load_in_parts(tmp_path):
    assert_matches_transformers(tiny_checkpoint(tmp_path, "gpt2"))


def test_shards_load_and_a_missing_one_is_named(folder):
    sharded = shard(folder)
    assert_matches_transformers(sharded)
    lost = sorted(sharded.glob("*.safetensors"))[1]
    lost.unlink()
    with pytest.raises(LaunchError, match=lost.name):
        load(sharded)


def test_an_index_cannot_point_out_of_its_folder(folder):
    sharded = shard(folder)
    index = {"weight_map": {HEAD: "../model.safetensors"}}
    (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(LaunchError, match="weight_map"):
        load(sharded)


def test_only_one_set_of_weights_is_downloaded(folder, tmp_path, monkeypatch):
    remote, snapshot = shard(folder), tmp_path / "cache" / "c0ffee"
    snapshot.mkdir(parents=True)
    wanted = {path.name for path in remote.glob("model*")} | {"config.json"}
    for other in ("consolidated.safetensors", "pytorch_model.bin"):
        (remote / other).touch()

    def download(repo_id, name, revision, cache_dir):
        assert revision == ("v1" if name == "config.json" else "c0ffee")
        return shutil.copy(remote / name, snapshot)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: os.listdir(remote))
    open_checkpoint("tiny/llama", revision="v1")
    assert os.listdir(snapshot) == ["config.json"]
    model = load("tiny/llama", revision="v1")
    assert set(os.listdir(snapshot)) == wanted
    assert_close(logprobs(model), reference_logprobs(remote, PROMPT))


@pytest.mark.parametrize(
    ("name", "zipped"), [("pytorch_model.bin", True), ("pytorch_model.bin", False), ("a.pt", True)]
)
def test_pickled_tensors_load(tiny_model, folder, name, zipped):
    torch.save(take_tensors(folder), folder / name, _use_new_zipfile_serialization=zipped)
    torch.save({"learning_rate": 0.1}, folder / "optimizer.pt")
    assert_close(logprobs(load(folder)), reference_logprobs(tiny_model, PROMPT))
    with pytest.raises(LaunchError, match="--load-format"):
        load(folder, load_format="safetensors")


def test_a_pickle_cannot_run_code(folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "made"),)

    torch.save(take_tensors(folder) | {"extra": MakesAFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(LaunchError, match="more than tensors"):
        load(folder)
    assert not (folder / "made").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("size", [0, 5, 100_000])
def test_a_truncated_file_is_named(folder, name, size):
    if name.endswith(".bin"):
        torch.save(take_tensors(folder), folder / name)
    os.truncate(folder / name, size)
    with pytest.raises(LaunchError, match=name):
        load(folder)


def test_unused_unfilled_and_misshapen_tensors_are_listed_together(folder):
    def spoil(tensors):
        tensors["model.norm.scale"] = tensors.pop("model.norm.weight")
        tensors[EMBEDDING] = tensors[EMBEDDING][:100]
        del tensors[HEAD]

    edit_tensors(folder, spoil)
    with pytest.raises(LaunchError) as caught:
        load(folder)
    unfilled, unused, misshapen = str(caught.value).splitlines()[1:4]
    assert unfilled.endswith("does not fill: lm_head.weight, model.norm.weight")
    assert unused.endswith("does not use: model.norm.scale")
    assert misshapen.endswith(f"{EMBEDDING} is [100, 128] instead of [384, 128]")


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantized_tensors_are_refused(folder, dtype):
    edit_tensors(folder, lambda tensors: tensors.update({HEAD: tensors[HEAD].to(dtype)}))
    with pytest.raises(LaunchError, match=f"{HEAD} is quantized"):
        load(folder)


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]], ids=str)
def test_a_tied_matrix_is_held_once_under_whatever_name(tmp_path, names):
    expected = reference_logprobs(tiny_checkpoint(tmp_path, tie_word_embeddings=True), PROMPT)

    def rename(tensors):
        matrix = tensors.pop(EMBEDDING)
        tensors.update({name: matrix.clone() for name in names})

    edit_tensors(tmp_path, rename)
    model = load(tmp_path)
    assert model.head.matrix is model.embedding.matrix
    assert_close(logprobs(model), expected)


def test_a_head_may_be_tied_in_the_text_config_alone_and_is_never_left_unfilled(tmp_path):
    expected = reference_logprobs(tiny_checkpoint(tmp_path, tie_word_embeddings=True), PROMPT)
    text = json.loads((tmp_path / "config.json").read_text())
    edit_config(tmp_path, drop=["tie_word_embeddings"], text_config=text)
    assert_close(logprobs(load(tmp_path)), expected)
    edit_config(tmp_path, text_config=text | {"tie_word_embeddings": False})
    with pytest.raises(LaunchError, match=f"does not fill: {HEAD}"):
        load(tmp_path)


def test_a_distinct_head_is_used_although_the_config_ties_it(folder):
    edit_config(folder, tie_word_embeddings=True)
    assert_matches_transformers(folder)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("pickled", [False, True])
def test_no_file_stays_mapped(folder, pickled):
    if pickled:
        torch.save(take_tensors(folder), folder / "pytorch_model.bin")
    model = load(folder)
    assert model.weights and str(folder) not in Path("/proc/self/maps").read_text()


def test_dummy_weights_need_no_file_and_follow_the_seed(folder):
    (folder / "model.safetensors").unlink()
    first, again, other = (load(folder, load_format="dummy", seed=seed) for seed in (1, 1, 2))
    for weight in first.weights:
        values = held(weight)
        if values.ndim == 1:
            assert (values == 1).all()
        else:
            assert values.std() == pytest.approx(0.02, rel=0.05)
            assert len(values.unique(dim=0)) == len(values)
    assert torch.equal(logprobs(first), logprobs(again))
    assert not torch.equal(logprobs(first), logprobs(other))


def test_dummy_weights_do_not_depend_on_the_sharding(tiny_model):
    whole = load(tiny_model, load_format="dummy")
    part = load(tiny_model, load_format="dummy", mesh=Mesh(tp_size=4, pp_size=2, rank=7))
    pairs = [pair for pair in zip(whole.weights, part.weights, strict=True) if pair[1].elements]
    assert len(pairs) == 11  # a block, the norm and the head
    for of_whole, of_part in pairs:
        index = tuple(slice(axis.own.start, axis.own.stop) for axis in of_part.axes)
        assert torch.equal(held(of_part), held(of_whole)[index])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_weight_bytes_are_known_before_allocating(tmp_path, family):
    config = open_checkpoint(tiny_checkpoint(tmp_path, family)).config
    elements = sum(x.numel() for x in load_file(tmp_path / "model.safetensors").values())
    assert weight_bytes(config, torch.bfloat16, Mesh()) == 2 * elements
    mesh = Mesh(tp_size=2, pp_size=2, rank=3)
    model = load(tmp_path, ops=Ops(CPU, torch.float16), mesh=mesh)
    loaded = sum(held(weight).nbytes for weight in model.weights if weight.target is not None)
    assert weight_bytes(config, torch.float16, mesh) == loaded < elements
