"""The model code of Transformers gives its own answers over our pages, or is refused."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from headrace.core.errors import LaunchError
from headrace.core.request import Scoring
from headrace.engine.api.link import ENGINE_MODULE
from headrace.models import open_checkpoint
from tests.drafting.drafts import speculating
from tests.harness import Harness, random_prompts
from tests.models.driver import PROMPT, assert_close, batches, edit_config, edit_tensors, load
from tests.server.running import Server
from tests.tiny import WINDOW, is_greedy, reference_greedy, reference_logprobs, tiny_checkpoint

PROMPTS = random_prompts([1, 40]) + random_prompts([3, 30], shared=48, seed=1)
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
# Each has something that the fallback must not lose.
MODELS = {
    "cohere2": SLIDING | {"logit_scale": 0.5},
    "phimoe": {"sliding_window": WINDOW, "num_local_experts": 4},  # only its mask has the window
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 128},  # learned positions
    "gemma2": {},  # both softcaps
    "gpt_oss": {"swiglu_limit": 7.0},  # sinks; Transformers 5.17 knows no other limit
    "deepseek_v3": {},  # values narrower than keys
}


def assert_serves(model, expected=None, prompts=PROMPTS, **options):
    """Through chunks, batched decoding and a cache hit."""
    expected, options = expected or model, {"chunked_prefill_size": 24, "depth": 2} | options
    with Harness(model, **options) as engine:
        first = engine.generate(prompts, 12, scoring=Scoring())
        again = engine.generate(prompts, 12)
    for prompt, answer, repeated in zip(prompts, first, again, strict=True):
        assert answer.tokens == repeated.tokens and is_greedy(expected, prompt, answer.tokens)
        wanted = reference_logprobs(expected, prompt + answer.tokens)[len(prompt) - 1 : -1].amax(1)
        assert_close(torch.tensor(answer.scores.logprobs), wanted)
    assert again[-1].cached_tokens >= 48
    return engine.assembly.ready, again


@pytest.mark.parametrize("family", MODELS)
def test_answers_are_those_of_transformers(tmp_path, family):
    model = tiny_checkpoint(tmp_path, family, **MODELS[family])
    ready, _ = assert_serves(model, model_impl="transformers")
    assert ready.model_impl == "transformers"


def test_an_unknown_architecture_falls_back_unless_that_is_forbidden(tmp_path, tiny_model, caplog):
    model = tiny_checkpoint(tmp_path, "granite", logits_scaling=2.0, residual_multiplier=0.5)
    prompts = [prompt + reference_greedy(model, prompt, 6) + prompt[-4:] for prompt in PROMPTS]
    with caplog.at_level(logging.WARNING, "headrace"):
        ready, answers = assert_serves(model, prompts=prompts, **speculating("NGRAM"))
    assert ready.model_impl == "transformers" and "GraniteForCausalLM runs on" in caplog.text
    assert any(answer.finish.drafted_tokens for answer in answers)
    with pytest.raises(LaunchError, match=r"GraniteForCausalLM.*not supported"):
        Harness(model, model_impl="sglang")
    with Harness(tiny_model) as engine:
        assert engine.assembly.ready.model_impl == "headrace"


@pytest.mark.parametrize("model_impl", ["headrace", "transformers"])
def test_an_override_adds_yarn_and_lengthens_the_context(tmp_path, model_impl):
    base = {"rope_type": "default", "rope_theta": 500.0}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    model = tiny_checkpoint(tmp_path / "a", max_position_embeddings=32, rope_parameters=base)
    expected = shutil.copytree(model, tmp_path / "b")
    edit_config(expected, rope_parameters=base | yarn, max_position_embeddings=128)
    patch = {"rope_scaling": yarn}
    ready, _ = assert_serves(model, expected, json_model_override_args=patch, model_impl=model_impl)
    assert ready.context_tokens == 128


def test_rope_does_not_follow_the_longest_row_of_a_step(tmp_path):
    factors = {"short_factor": [1.0] * 16, "long_factor": [3.0] * 16}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 32, "factor": 32.0}
    model = tiny_checkpoint(tmp_path / "a", rope_parameters=rope | factors)
    expected = shutil.copytree(model, tmp_path / "b")
    edit_config(expected, rope_parameters=rope | dict.fromkeys(factors, factors["long_factor"]))
    assert_serves(model, expected, model_impl="transformers")


def test_given_embeddings_stand_for_tokens(tiny_model):
    states = []
    for model_impl in ("headrace", "transformers"):
        model = load(tiny_model, model_impl=model_impl)
        [batch] = batches(model, PROMPT[:9])
        given = torch.tensor([2, 5]), torch.linspace(-1, 1, 2 * model.hidden_size).view(2, -1)
        states.append(model.final_states(model.forward(batch, given=given), torch.arange(9)))
    assert_close(*states)


def test_half_precision_and_random_weights(tiny_model):
    options = {"model_impl": "transformers", "dtype": "bfloat16", "load_format": "dummy"}
    with Harness(tiny_model, **options) as engine:
        [answer] = engine.generate(PROMPTS[:1], 4, scoring=Scoring())
    assert len(answer.tokens) == 4 and np.isfinite(answer.scores.logprobs).all()


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class MillConfig(LlamaConfig):
    model_type = "mill"

class MillForCausalLM(LlamaForCausalLM):
    config_class = MillConfig
"""


def test_a_checkpoints_own_code_runs_only_when_trusted(tiny_model, tmp_path, monkeypatch):
    from transformers import dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "mill.py").write_text(OWN_CODE)
    code = {"AutoConfig": "mill.MillConfig", "AutoModelForCausalLM": "mill.MillForCausalLM"}
    edit_config(model, model_type="mill", architectures=["MillForCausalLM"], auto_map=code)
    with pytest.raises(LaunchError, match="--trust-remote-code"):
        Harness(model)
    assert not list(Path(tmp_path / "modules").rglob("mill.py"))
    assert_serves(model, tiny_model, trust_remote_code=True)


@pytest.mark.parametrize(
    ("family", "config", "words"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of the type conv"),
        ("bloom", {}, "attention cannot be replaced"),
        ("electra", {}, "see ahead"),
        # It counts positions by itself.
        ("marian", {"decoder_layers": 1, "decoder_ffn_dim": 8}, "depend on their neighbours"),
    ],
)
def test_a_model_that_would_answer_wrongly_is_refused(tmp_path, family, config, words):
    with pytest.raises(LaunchError, match=words):
        Harness(tiny_checkpoint(tmp_path, family, **config))


def test_what_cannot_be_honoured_is_refused_by_name(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")

    def refused(words, **options):
        with pytest.raises(LaunchError, match=words):
            Harness(model, **{"model_impl": "transformers"} | options)

    refused("one rank", tp_size=2, device="cpu")
    refused("can be NGRAM", **speculating("STANDALONE", model))
    refused("--enable-deterministic-inference", enable_deterministic_inference=True)
    refused("only generates", is_embedding=True)
    refused("quantized", json_model_override_args={"quantization_config": {"bits": 4}})
    refused("Transformers has Llama", json_model_override_args={"architectures": ["Other"]})
    edit_tensors(model, lambda tensors: tensors.update(stray=torch.ones(1)))
    refused("no use for.*stray")
    edit_tensors(model, lambda tensors: tensors.pop("model.norm.weight"))
    refused("lacks.*model.norm.weight")
    edit_config(model, model_type="mill", architectures=["MillForCausalLM"])
    refused("MillForCausalLM: neither", model_impl="auto")


def test_a_fault_in_a_known_family_is_not_passed_on(tiny_model):
    with pytest.raises(LaunchError, match="hidden_act"):
        open_checkpoint(tiny_model, overrides={"hidden_act": "relu"}, model_impl="auto")


@pytest.mark.slow
def test_compiled_code_gives_the_same_answers(tiny_model):
    from torch._dynamo.utils import counters

    assert_serves(tiny_model, model_impl="transformers", enable_torch_compile=True)
    assert counters["stats"]["unique_graphs"]


@pytest.mark.slow
def test_smollm2_chats_as_transformers_does(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    flags = "--model-impl", "transformers", "--dtype", "float32", "--max-total-tokens", "1024"
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 7}
    with Server(tmp_path, name, *flags, engine=ENGINE_MODULE) as server:
        replies = [server.until_ready().call("/v1/chat/completions", body).json for _ in range(2)]
        assert server.call("/server_info").json["model_impl"] == "transformers"
        assert "model code of Transformers: KV" in server.log
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = tokenizer.decode(reference_greedy(name, prompt, 7))
    assert [reply["choices"][0]["message"]["content"] for reply in replies] == [expected] * 2
    assert "Paris" in expected and replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"]
