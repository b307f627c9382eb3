"""Opening a checkpoint reads its configuration, or says what is wrong with it."""

import codecs
import subprocess
import sys

import pytest
import torch

from headrace.core.errors import LaunchError
from headrace.models import open_checkpoint
from tests.models.driver import edit_config


def test_a_byte_order_mark_changes_nothing(folder):
    plain = open_checkpoint(folder).config
    path = folder / "config.json"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert open_checkpoint(folder).config == plain


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_the_stored_type_is_read_in_either_spelling(folder, key):
    edit_config(folder, drop=["dtype"], **{key: "bfloat16"})
    assert open_checkpoint(folder).config.dtype == torch.bfloat16


def test_overrides_reach_into_a_text_config(folder):
    edit_config(folder, text_config={"num_hidden_layers": 5, "tie_word_embeddings": True})
    for overrides in ({"num_hidden_layers": 7}, {"text_config": {"num_hidden_layers": 7}}):
        config = open_checkpoint(folder, overrides=overrides).config
        assert (config.layers, config.tie_word_embeddings) == (7, True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"architectures": ["BertModel"]}, "BertModel.*LlamaForCausalLM"),
        ({"architectures": None, "model_type": "t5"}, "t5.*LlamaForCausalLM"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with 'hqq'"),
        ({"rope_scaling": {"type": "spiral"}}, "spiral.*llama3"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}, "16"),
        ({"rope_parameters": "yarn"}, "rope_parameters"),
        ({"hidden_act": "relu"}, "relu.*hidden_act"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "multiple"),
        ({"dtype": "int8"}, "int8"),
        ({"architectures": ["Qwen2ForCausalLM"], "layer_types": ["full_attention"]}, "layer_types"),
        ({"architectures": ["GPT2LMHeadModel"], "add_cross_attention": True}, "encoder"),
        ({"architectures": ["Gemma3ForCausalLM"], "use_bidirectional_attention": True}, "embed"),
    ],
    ids=str,
)
def test_an_unsupported_config_is_refused_by_name(folder, fields, message):
    edit_config(folder, **fields)
    with pytest.raises(LaunchError, match=message):
        open_checkpoint(folder)


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff\xff\xff", b"[" * 10**5], ids=range(5))
def test_a_broken_config_is_named(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(LaunchError, match=r"config\.json"):
        open_checkpoint(tmp_path)


def test_a_wrong_path_or_format_says_what_would_do(tiny_model, tmp_path):
    for path, message in [
        (tmp_path / "absent", "no folder"),
        (tmp_path, "no config.json"),
        (tiny_model / "config.json", "is a file"),
    ]:
        with pytest.raises(LaunchError, match=message):
            open_checkpoint(path)
    with pytest.raises(LaunchError, match="safetensors, pt, gguf, remote_instance, dummy"):
        open_checkpoint(tiny_model, load_format="npy")


@pytest.mark.parametrize("trusted", [False, True])
def test_a_checkpoints_own_code_never_runs(folder, trusted, caplog):
    (folder / "custom.py").write_text("raise SystemExit('it ran')")
    edit_config(folder, auto_map={"AutoConfig": "custom.Config"})
    checkpoint = open_checkpoint(folder, trust_remote_code=trusted)
    assert checkpoint.config.architecture == "LlamaForCausalLM"
    assert ("is not run" in caplog.text) == trusted


def test_loading_a_folder_imports_no_slow_library(tiny_model):
    script = (
        "import sys, torch; from headrace import kernels, models, parallel;"
        "found = models.open_checkpoint(sys.argv[1], model_impl='auto');"
        "ops = kernels.reference.Ops(torch.device('cpu'), torch.float32);"
        "models.load_weights(models.build_model(found.config, ops, parallel.Mesh(), 8), found);"
        "print(*{'transformers', 'huggingface_hub', 'torch._dynamo', 'sympy'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, tiny_model]
    assert subprocess.check_output(command, text=True).split() == []
