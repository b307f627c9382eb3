"""A quantized checkpoint gives the answers of its dequantized twin, and stays packed."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.core.errors import LaunchError
from headrace.parallel import Mesh
from tests.models.driver import PROMPT, assert_close, edit_config, edit_tensors, load, logprobs
from tests.quantization import writers
from tests.quantization.writers import compressed_tensors, convert, fp8, gptq
from tests.tiny import reference_logprobs, tiny_checkpoint

BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
FORMATS = {
    "fp8 by tensor": lambda: (
        fp8(input_scale=0.1),
        {"quant_method": "fp8", "activation_scheme": "static"},
    ),
    "fp8 by block": lambda: (fp8((128, 128), "weight_scale_inv"), BLOCKS),
    "fbgemm": lambda: (fp8((1, 0), input_scale_ub=1200.0), {"quant_method": "fbgemm_fp8"}),
    "awq": lambda: writers.awq(64),
    "gptq": lambda: gptq(4, 128, sym=True),
    "gptq by row": lambda: gptq(8, -1, checkpoint_format="gptq_v2"),
    "gptq act-order": lambda: gptq(4, 32, desc_act=True),
    "modelopt": lambda: (
        writers.modelopt_nvfp4,
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    ),
    "w4afp8": lambda: (writers.w4afp8, {"quant_method": "w4afp8"}),
}
PRESETS = "FP8 FP8_DYNAMIC FP8_BLOCK W8A8 W8A16 W4A16 W4A16_ASYM W4AFP8 NVFP4 MXFP4 MXFP8".split()  # noqa: SIM905
FORMATS |= {preset: lambda preset=preset: compressed_tensors(preset) for preset in PRESETS}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), intermediate_size=384)


def packed(model):
    return {w.name for w in model.weights if getattr(w.target, "coding", None)}


def projections(model):
    return {w.name for w in model.weights if writers.PROJECTION.search(w.name)}


def assert_same_weights(quantized, dequantized, mesh):
    for ours, theirs in zip(
        *(load(x, mesh=mesh).weights for x in (quantized, dequantized)), strict=True
    ):
        if ours.target is not None and not isinstance(ours.target, torch.Tensor):
            rows = ours.first_row, len(ours.axes[0].own)
            torch.testing.assert_close(
                ours.target.read(*rows), theirs.target.read(*rows), atol=1e-6, rtol=0
            )


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_matches_its_dequantized_twin_whole_and_divided(llama, tmp_path, name):
    quantized, dequantized = convert(llama, tmp_path, *FORMATS[name]())
    model = load(quantized)
    assert packed(model) == projections(model)
    assert_close(logprobs(model), logprobs(load(dequantized)))
    assert_same_weights(quantized, dequantized, Mesh(2, 1, 1))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen2_moe", "fp8 by block"),
        ("deepseek_v3", "fp8 by block"),
        ("mixtral", "awq"),
        ("phi3", "awq"),
        ("phi3", "fp8 by tensor"),
    ],
)
def test_experts_latents_and_fused_tensors_match_transformers(tmp_path, family, name):
    source = tiny_checkpoint(tmp_path / "source", family)
    quantized, dequantized = convert(source, tmp_path, *FORMATS[name]())
    model = load(quantized)
    assert packed(model) == {x for x in projections(model) if "kv_b_proj" not in x}
    assert_close(logprobs(model), reference_logprobs(dequantized, PROMPT))
    assert_same_weights(quantized, dequantized, Mesh(2, 1, 1))


@pytest.mark.parametrize("mesh", [Mesh(), Mesh(2, 1, 0), Mesh(2, 1, 1)], ids=["whole", "0", "1"])
def test_projections_in_one_matrix_keep_their_own_scales(llama, tmp_path, mesh):
    folder, _ = convert(llama, tmp_path, *FORMATS["fp8 by tensor"]())
    scales = {f"model.layers.0.self_attn.{x}_proj.weight": 2.0**n for n, x in enumerate("qkv")}
    stored = {name: x.clone() for name, x in load_file(folder / "part-1.safetensors").items()}
    stored |= {f"{name}_scale": torch.tensor(scale) for name, scale in scales.items()}
    save_file(stored, folder / "part-1.safetensors")
    codes = load_file(folder / "part-0.safetensors")
    weights = {weight.name: weight for weight in load(folder, mesh=mesh).weights}
    assert len({id(weights[name].target) for name in scales}) == 1
    for name, scale in scales.items():
        weight, rows = weights[name], weights[name].axes[0].own
        held = weight.target.read(weight.first_row, len(rows))
        assert torch.equal(held, codes[name].float()[rows.start : rows.stop] * scale)


def test_gpt_oss_reads_mxfp4_as_transformers_does(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder, packs = tiny_checkpoint(tmp_path, "gpt_oss", intermediate_size=64), {}

    def round_experts(tensors):
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            experts, inputs, outputs = tensors[name].shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
            tensors[name] = convert_moe_packed_tensors(blocks, scales).float().contiguous()
            packs[name] = blocks, scales

    def pack_experts(tensors):
        for name, (blocks, scales) in packs.items():
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}

    edit_tensors(folder, round_experts)
    expected = logprobs(load(folder))
    edit_tensors(folder, pack_experts)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    model = load(folder, quantization="mxfp4")
    assert packed(model) == {x for x in projections(model) if "experts" in x}
    assert_close(logprobs(model), expected)


@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        ((*writers.awq(64), re.compile(r"(gate|down)_proj\.weight")), {"down_proj"}),
        (gptq(4, 32, desc_act=True, one_order=False), {"down_proj", "o_proj"}),
    ],
    ids=["half of a fused matrix", "an order for each projection"],
)
def test_weights_that_cannot_share_a_matrix_are_decoded(llama, tmp_path, arguments, kept):
    quantized, dequantized = convert(llama, tmp_path, *arguments)
    model = load(quantized)
    assert {name.split(".")[-2] for name in packed(model)} == kept
    assert_close(logprobs(model), logprobs(load(dequantized)))


def test_modelopt_may_describe_itself_in_its_own_file(llama, tmp_path):
    quantized, dequantized = convert(llama, tmp_path, fp8(k_scale=0.1), None)
    (quantized / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "FP8"}})
    )
    assert_close(
        logprobs(load(quantized, quantization="modelopt_fp8")), logprobs(load(dequantized))
    )


@pytest.mark.parametrize(
    ("leaf", "values", "complaint"),
    [
        ("weight_scales", torch.ones(1, 1), r"does not use: .*o_proj\.weight_scales"),
        ("weight_scale_inv", torch.ones(3, 5), r"o_proj are not those of fp8: \[3, 5\] scales"),
        ("input_scale", torch.ones(1), r"o_proj\.weight is quantized .* has no scales"),
    ],
)
def test_a_misnamed_misshapen_or_missing_scale_is_named(llama, tmp_path, leaf, values, complaint):
    folder, _ = convert(llama, tmp_path, *FORMATS["fp8 by block"]())
    scales = load_file(path := folder / "part-1.safetensors")
    scales = {name: x.clone() for name, x in scales.items() if "0.self_attn.o_proj" not in name}
    save_file(scales | {f"model.layers.0.self_attn.o_proj.{leaf}": values}, path)
    with pytest.raises(LaunchError, match=complaint):
        load(folder)


@pytest.mark.parametrize(
    ("config", "options", "complaint"),
    [
        ({"quant_method": "bitsandbytes"}, {}, "'bitsandbytes', which is not supported"),
        ({"quant_method": "gptq", "bits": 3}, {}, r"gptq is not supported: .*3.*bits"),
        ({"quant_method": "awq", "version": "gemv"}, {}, "gemv"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, {}, "marlin-24"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, {}, "transform"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, {}, "W4A8_AWQ"),
        ({"quant_method": "awq"}, {"quantization": "fp8"}, "quantized with awq"),
        ({"quant_method": "awq"}, {"torchao_config": "int8wo"}, "needs an unquantized"),
        (None, {"quantization": "awq"}, "needs a checkpoint in that format"),
        (None, {"torchao_config": "int4wo-48"}, "not 'int4wo-48'"),
        (None, {"quantization": "fp8", "model_impl": "transformers"}, "cannot be quantized"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(llama, config, options, complaint):
    with pytest.raises(LaunchError, match=complaint):
        load(llama, overrides={"quantization_config": config}, **options)


@pytest.mark.parametrize(
    ("options", "kind", "group"),
    [
        ({"quantization": "fp8"}, "fp8", 0),
        ({"quantization": "w8a8_int8"}, "int8", 0),
        ({"quantization": "int4"}, "int4", 128),
        ({"torchao_config": "int4wo-64"}, "int4", 64),
        ({"torchao_config": "gemlite-32-8-32"}, "int8", 32),
        ({"torchao_config": "gemlite-4-None"}, "int4", 0),
    ],
)
def test_options_round_the_projections_alone(llama, options, kind, group):
    model = load(llama, **options)
    assert packed(model) == projections(model)
    codings = {w.target.coding for w in model.weights if w.name in packed(model)}
    assert {(coding.kind, coding.group) for coding in codings} == {(kind, group)}


def test_random_weights_take_the_checkpoints_format(llama):
    model = load(llama, load_format="dummy", overrides={"quantization_config": BLOCKS})
    assert packed(model) == projections(model)
    assert logprobs(model).isfinite().all()
