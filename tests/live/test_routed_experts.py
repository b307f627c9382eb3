"""The experts that a reply reports are those that Transformers chooses for its tokens."""

import base64

import numpy as np
import pytest
import torch
from msgspec import structs

from headrace import Engine
from headrace.core.errors import LaunchError
from tests.drafting.drafts import speculating
from tests.harness import Harness, random_prompts, request
from tests.tiny import tiny_checkpoint


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("moe"), "qwen2_moe", mlp_only_layers=[])


@pytest.fixture(scope="module")
def reference(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)

    @torch.no_grad()
    def routes(tokens):
        logits = model(torch.tensor([tokens[:-1]]), output_router_logits=True).router_logits
        return torch.stack(logits, 1).topk(model.config.num_experts_per_tok).indices.numpy()

    return routes


@pytest.mark.parametrize(
    "options",
    [
        {"chunked_prefill_size": 32},
        {"depth": 2, "max_total_tokens": 160, "schedule_conservativeness": 0},
        {"depth": 2, "speculative_algorithm": "NGRAM", "disable_adaptive_speculation": True},
    ],
    ids=["chunks", "preemption", "drafts"],
)
def test_routes_of_cached_computed_and_generated_tokens(folder, reference, options):
    prompts = random_prompts([3, 20, 9, 14], shared=35)
    asked = [request(prompt, 30, logit_bias=((5, 5.0), (6, 5.0))) for prompt in prompts]
    asked[1:] = [structs.replace(each, wants_routes=True) for each in asked[1:]]
    with Harness(folder, enable_return_routed_experts=True, **options) as engine:
        plain, *answers = engine.run(asked)
    assert plain.finish.routes is None and any(each.cached_tokens for each in answers)
    if "max_total_tokens" in options:
        assert any(each.finish.preemptions for each in answers)
    if "speculative_algorithm" in options:
        assert any(each.finish.decode_steps < 29 for each in answers)
    for prompt, answer in zip(prompts[1:], answers, strict=True):
        wanted = reference(prompt + answer.tokens)
        assert np.array_equal(answer.finish.routes[: len(wanted)], wanted)


@pytest.mark.slow
def test_the_replys_field(folder, reference):
    [prompt] = random_prompts([20])
    with Engine(folder, enable_return_routed_experts=True, tp_size=2, gpu_id_step=0) as engine:
        reply = engine.generate(None, {"max_new_tokens": 9}, prompt, return_routed_experts=True)
    given = np.frombuffer(base64.b64decode(reply["meta_info"]["routed_experts"]), np.int32)
    assert np.array_equal(given, reference(prompt + reply["output_ids"]).ravel())


def test_trees_of_drafts_are_refused_before_the_weights_load(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("headrace.engine.rank.load_weights", lambda *_: pytest.fail("too late"))
    model = tiny_checkpoint(tmp_path, "mixtral")
    trees = speculating("STANDALONE", tiny_model, (2, 2, 4))
    with pytest.raises(LaunchError, match="--speculative-eagle-topk 1"):
        Harness(model, enable_return_routed_experts=True, **trees)
