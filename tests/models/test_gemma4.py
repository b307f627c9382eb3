"""What only Gemma 4 has: published spellings, borrowed pages, and experts beside an MLP."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from headrace.core.errors import LaunchError
from headrace.parallel import Mesh
from tests.drafting.drafts import blurred_copy, speculating
from tests.harness import Harness, random_prompts
from tests.models.driver import PROMPT, assert_close, edit_config, edit_tensors, load, logprobs
from tests.ranks.teams import placed
from tests.tiny import WINDOW, is_greedy, reference_logprobs, tiny_checkpoint


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("gemma4"), "gemma4")


def with_vision(text_folder, folder):
    text = AutoModelForCausalLM.from_pretrained(text_folder)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"position_embedding_size": 8}
    config = AutoConfig.for_model("gemma4", text_config=text.config.to_dict(), vision_config=vision)
    whole = AutoModelForCausalLM.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(folder)
    return folder


def test_a_published_checkpoint_has_towers_and_unused_keys(small, tmp_path):
    unused = {"model.language_model.layers.4.self_attn.k_proj.weight": torch.ones(128, 128)}
    edit_tensors(with_vision(small, tmp_path), lambda tensors: tensors.update(unused))
    assert_close(logprobs(load(tmp_path)), reference_logprobs(small, PROMPT))


def test_the_heads_of_full_attention_in_their_first_spelling(tmp_path):
    expected = reference_logprobs(tiny_checkpoint(tmp_path, "gemma4_unified"), PROMPT)
    heads = {"global_head_dim": 64, "num_global_key_value_heads": 1}
    edit_config(tmp_path, drop=["per_layer_config"], **heads)
    assert_close(logprobs(load(tmp_path)), expected)


def test_layers_that_borrow_take_no_pages_and_stay_in_one_stage(small):
    groups = [(group.window, group.layers, group.head_dim) for group in load(small).kv_groups]
    assert groups == [(None, 1, 64), (WINDOW, 2, 32)]
    with pytest.raises(LaunchError, match="--pp-size must be 1"):
        load(small, mesh=Mesh(pp_size=2))
    with pytest.raises(LaunchError, match="num_kv_shared_layers"):
        load(small, overrides={"num_kv_shared_layers": 3})


@pytest.mark.parametrize("tp_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_trees_of_drafts_keep_greedy_output(small, tmp_path, tp_size):
    prompts = random_prompts([5, 40], shared=20)
    drafts = speculating("STANDALONE", blurred_copy(small, tmp_path), (3, 3, 8))
    with Harness(small, depth=2, tp_size=tp_size, **drafts) as engine:
        answers = engine.generate(prompts, 30)
    assert all(is_greedy(small, p, a.tokens) for p, a in zip(prompts, answers, strict=True))
    assert all(answer.finish.decode_steps < 29 for answer in answers)


def test_experts_load_beside_towers_and_need_their_sizes(tmp_path):
    text = tiny_checkpoint(tmp_path / "text", "gemma4_moe", rms_norm_eps=0.1)
    whole = with_vision(text, tmp_path / "whole")
    assert_close(logprobs(load(whole)), reference_logprobs(text, PROMPT))
    with pytest.raises(LaunchError, match="top_k_experts"):
        load(whole, overrides={"top_k_experts": None})


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [{}, {"ep_size": 2}, {"dp_size": 2, "enable_dp_attention": True}], ids=str
)
def test_experts_on_two_ranks_keep_greedy_output(tmp_path, layout):
    model, prompts = tiny_checkpoint(tmp_path, "gemma4_moe"), random_prompts([5, 40])
    with Harness(model, **placed({"tp_size": 2} | layout)) as engine:
        answers = engine.generate(prompts, 12)
    assert all(is_greedy(model, p, a.tokens) for p, a in zip(prompts, answers, strict=True))
