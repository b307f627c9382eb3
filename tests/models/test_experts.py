"""Mixtures of experts as their makers publish them, and on the engine's other paths."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Llama4ForConditionalGeneration

from headrace.core.errors import LaunchError
from headrace.models import stored
from headrace.models.registry import parse_config
from tests.drafting.drafts import blurred_copy, speculating
from tests.harness import Harness, random_prompts
from tests.models.driver import (
    PROMPT,
    assert_close,
    assert_matches_transformers,
    edit_config,
    edit_tensors,
    load,
    logprobs,
)
from tests.tiny import is_greedy, reference_logprobs, tiny_checkpoint


@pytest.mark.parametrize("family", ["gpt_oss", "llama4", "glm4"])
def test_loading_may_cut_through_heads_and_experts(tmp_path, monkeypatch, family):
    monkeypatch.setattr(stored, "CHUNK_ELEMENTS", 11 * 128)
    assert_matches_transformers(tiny_checkpoint(tmp_path, family))


def test_experts_load_from_one_tensor_as_from_their_own(tmp_path):
    peer = AutoModelForCausalLM.from_pretrained(tiny_checkpoint(tmp_path / "apart", "qwen3_moe"))
    peer.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "fused/model.safetensors").read_bytes()
    assert torch.equal(*(logprobs(load(tmp_path / each)) for each in ("apart", "fused")))


def test_a_missing_or_misshapen_expert_is_named(tmp_path):
    def damage(tensors):
        name = "model.layers.1.mlp.experts.down_proj"
        tensors[name] = tensors[name][:-1].clone()
        tensors["model.layers.0.mlp.experts.gate_up_proj_bias"] = torch.zeros(5, 95)

    edit_tensors(tiny_checkpoint(tmp_path, "gpt_oss"), damage)
    with pytest.raises(LaunchError, match=r"(?s)does not fill.*does not use.*gate_up_proj_bias"):
        load(tmp_path)


def test_glm_skips_the_layer_that_drafts(tmp_path):
    expected = reference_logprobs(tiny_checkpoint(tmp_path, "glm4_moe"), PROMPT)
    extra = {"model.layers.2.eh_proj.weight": torch.zeros(128, 256)}
    edit_tensors(tmp_path, lambda tensors: tensors.update(extra))
    edit_config(tmp_path, drop=["num_mtp_layers"], num_nextn_predict_layers=1)
    assert_close(logprobs(load(tmp_path)), expected)


def test_llama4_serves_the_text_model_of_a_vision_checkpoint(tmp_path):
    text = AutoModelForCausalLM.from_pretrained(tiny_checkpoint(tmp_path / "text", "llama4"))
    sizes = "hidden_size", "intermediate_size", "vision_output_dim"
    vision = dict.fromkeys([*sizes, "projector_input_dim", "projector_output_dim"], 16)
    vision |= {"num_attention_heads": 2, "num_hidden_layers": 1}
    config = AutoConfig.for_model("llama4", text_config=text.config.to_dict(), vision_config=vision)
    whole = Llama4ForConditionalGeneration(config)
    whole.language_model.load_state_dict(text.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    edit_config(tmp_path / "whole", no_rope_layers=[], attn_temperature_tuning=4)
    assert_close(logprobs(load(tmp_path / "whole")), reference_logprobs(tmp_path / "text", PROMPT))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gpt_oss", "num_experts_per_tok": 129}, "between 1 and 128"),
        ({"model_type": "glm4_moe", "n_group": 3}, "n_group must divide"),
        ({"model_type": "llama4", "no_rope_layers": [1]}, "each of 48 layers"),
    ],
)
def test_what_cannot_be_served_is_refused(fields, message):
    with pytest.raises(LaunchError, match=message):
        parse_config(fields, {})


def test_a_tree_of_drafts_may_cross_the_end_of_a_chunk(tmp_path):
    model = tiny_checkpoint(tmp_path / "model", "llama4", attention_chunk_size=11)
    options = speculating("STANDALONE", blurred_copy(model, tmp_path / "draft"), (4, 3, 10))
    prompts = random_prompts([3, 9, 20])
    with Harness(model, depth=2, **options) as engine:
        answers = engine.generate(prompts, 40)
    assert all(map(is_greedy, [model] * 3, prompts, [answer.tokens for answer in answers]))
    assert sum(answer.finish.decode_steps for answer in answers) < 90
