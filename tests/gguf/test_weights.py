"""A GGUF file gives the model that it was converted from."""

import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch

from headrace.core.errors import LaunchError
from headrace.gguf import Header, open_gguf
from headrace.gguf.header import Entry
from headrace.kernels.coding import Coded
from headrace.models.gguf import GgufTensors
from headrace.models.gguf.blocks import BLOCK_TYPES
from tests.gguf.files import write_gguf
from tests.models.driver import PROMPT, assert_close, load, logprobs
from tests.tiny import reference_logprobs, tiny_checkpoint

# What a file cannot state is left as the real models have it.
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "smollm3": {"no_rope_layer_interval": 4, "num_hidden_layers": 4},
    "phi3": {},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3": {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "layer_types": None},
    "mixtral": {},
    "qwen2_moe": {},
    "qwen3_moe": {},
}
TYPES = [kind.name for kind in gguf.quants._type_traits]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


def decoded_copy(path, target):
    """The same file in float32, by the `gguf` package."""
    source = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(target, source.fields["general.architecture"].contents())
    for key, field in source.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in source.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


@pytest.mark.parametrize("name", TYPES)
def test_any_blocks_decode_as_in_the_gguf_package(llama, tmp_path, name):
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (4096, size), np.uint8)
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(gguf.dequantize(blocks, kind)).all(1)
    data = blocks[is_finite][: 6 * 512 // weights].reshape(6, -1)
    (path := tmp_path / "blocks").write_bytes(data.tobytes())
    table = {"token_embd.weight": Entry(path, 0, kind.value, (6, 512))}
    tensors = GgufTensors(Header(path, {"general.architecture": "qwen2"}, table))

    values = tensors.read("model.embed_tokens.weight", (slice(1, 5), slice(144, 400)))
    assert isinstance(values, Coded) == (name in BLOCK_TYPES)
    expected = torch.from_numpy(gguf.dequantize(data, kind))[1:5, 144:400]
    if not isinstance(values, Coded):
        assert torch.equal(values.float(), expected)
        return
    limit = 2 ** (BLOCK_TYPES[name].coding.used_bits - 1)
    assert -limit <= int(values.codes.min()) <= int(values.codes.max()) < limit
    # Moving an offset to the middle of the codes' range costs one rounding of float32.
    slack = 0 if values.offsets is None else 2**-22 * expected.abs().amax(1, keepdim=True)
    assert ((values.decode() - expected).abs() <= slack).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers(tmp_path, family):
    folder = tiny_checkpoint(tmp_path, family, **FAMILIES[family])
    model = load(write_gguf(folder, tmp_path / "model.gguf"))
    assert_close(logprobs(model), reference_logprobs(folder, PROMPT))


def test_rope_is_scaled_as_the_file_says(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    folder = tiny_checkpoint(tmp_path / "yarn", rope_parameters=yarn | {"rope_theta": 1e4})
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 256}
    metadata = {f"llama.rope.scaling.{key}": value for key, value in keys.items()}
    path = write_gguf(folder, tmp_path / "yarn.gguf", metadata=metadata)
    assert_close(logprobs(load(path)), reference_logprobs(folder, PROMPT))

    linear = {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4}
    folder = tiny_checkpoint(tmp_path / "linear", rope_parameters=linear)
    divisors = {"rope_freqs.weight": torch.full((16,), 3.0)}
    path = write_gguf(folder, tmp_path / "divided.gguf", tensors=divisors)
    assert_close(logprobs(load(path)), reference_logprobs(folder, PROMPT))


def test_types_that_share_a_matrix_stay_packed(llama, tmp_path):
    by_role = {"attn_q": "Q4_0", "attn_k": "Q5_1", "attn_v": "Q8_0", "ffn_up": "Q4_1"}
    path = write_gguf(llama, tmp_path / "a.gguf", lambda x: by_role.get(x.split(".")[-2], "Q5_0"))
    model = load(path)
    assert all(weight.target.coding for weight in model.weights if len(weight.axes) == 2)
    assert_close(logprobs(model), logprobs(load(decoded_copy(path, tmp_path / "b.gguf"))))


def test_q4_k_beside_q6_k_and_no_output_tensor(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256}
    folder = tiny_checkpoint(tmp_path, tie_word_embeddings=True, **sizes)
    finer = ("attn_v", "ffn_down", "token_embd")
    path = write_gguf(
        folder, tmp_path / "a.gguf", lambda x: "Q6_K" if x.split(".")[-2] in finer else "Q4_K"
    )
    assert "output.weight" not in open_gguf(str(path)).tensors
    assert_close(logprobs(load(path)), logprobs(load(decoded_copy(path, tmp_path / "b.gguf"))))


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp's llama-quantize")
@pytest.mark.parametrize("mix", ["Q8_0", "Q4_0", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "IQ4_XS"])
def test_files_of_llama_cpp_match_their_decoded_weights(tmp_path, mix):
    folder = tiny_checkpoint(tmp_path, hidden_size=256, intermediate_size=512)
    whole, path = write_gguf(folder, tmp_path / "whole.gguf"), tmp_path / "mix.gguf"
    subprocess.run(["llama-quantize", whole, path, mix, "1"], check=True, capture_output=True)
    assert_close(logprobs(load(path)), logprobs(load(decoded_copy(path, tmp_path / "b.gguf"))))


def test_a_split_model_is_found_from_any_part_and_needs_them_all(llama, tmp_path):
    write_gguf(llama, tmp_path / "m.gguf", parts=8)
    first, second, last = sorted(tmp_path.iterdir())
    assert_close(logprobs(load(second)), reference_logprobs(llama, PROMPT))
    with pytest.raises(LaunchError, match="Keep all parts together"):
        open_gguf(str(shutil.copy(first, tmp_path / "alone.gguf")))
    last.unlink()
    with pytest.raises(LaunchError, match=last.name):
        open_gguf(str(first))


def test_faulty_files_and_options_are_refused_by_name(llama, tmp_path):
    extra = {"blk.0.attn_sinks.weight": torch.ones(4)}
    with pytest.raises(LaunchError, match=r"does not use: blk\.0\.attn_sinks"):
        load(write_gguf(llama, tmp_path / "extra.gguf", tensors=extra))
    with pytest.raises(LaunchError, match=r"llama\.block_count"):
        load(write_gguf(llama, tmp_path / "bare.gguf", metadata={"llama.block_count": None}))
    path = write_gguf(llama, tmp_path / "m.gguf")
    with pytest.raises(LaunchError, match="--quantization fp8"):
        load(path, quantization="fp8")
    with pytest.raises(LaunchError, match=r"needs a \.gguf file"):
        load(llama, load_format="gguf")
    whole = path.read_bytes()
    damaged = {
        "does not hold all": whole[:-100],
        "as GGUF": whole[:900],
        "version 2 or 3": b"GGML" + whole[4:],
        "'mamba'": whole.replace(b"llama", b"mamba"),
    }
    for words, content in damaged.items():
        path.write_bytes(content)
        with pytest.raises(LaunchError, match=words):
            load(path)
