"""Every family computes what Transformers does."""

from collections import Counter
from functools import partial

import pytest
import torch
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    Gemma3ForConditionalGeneration,
)

from headrace.core.capacity import KVGroup
from headrace.core.errors import LaunchError
from headrace.kernels.reference import Ops
from headrace.models import open_checkpoint
from headrace.models.registry import ARCHITECTURES, parse_config
from tests.models.driver import (
    CPU,
    PROMPT,
    assert_close,
    assert_matches_transformers,
    batches,
    edit_config,
    edit_tensors,
    load,
    logprobs,
)
from tests.tiny import (
    _CONFIGS,
    CONTEXT_TOKENS,
    FAMILIES,
    WINDOW,
    reference_logprobs,
    tiny_checkpoint,
)

WINDOWED = {"use_sliding_window": True, "sliding_window": WINDOW}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 32}
# In tests/media, tests/pooling, test_experts.py and test_gemma4.py.
COMPARED_ELSEWHERE = {
    "bert",
    "deepseek",
    "deepseek_vl_v2",
    "gemma4",
    "gemma4_unified",
    "internlm2",
    "llama4",
    "mllama_text_model",
    "qwen3_vl_moe_text",
    "roberta",
    "whisper",
    "xlm-roberta",
}
VARIANTS = [
    ("gemma4", {"rms_norm_eps": 0.1, "attention_k_eq_v": True, "attention_bias": True}),
    ("gemma4", {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 1}),
    ("glm4", {"partial_rotary_factor": 0.25, "attention_bias": False}),
    ("deepseek_v2", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}}),
    ("deepseek_v2", {"topk_method": "group_limited_greedy", "routed_scaling_factor": 2.0}),
    ("deepseek_v3", {"rope_scaling": YARN, "rope_interleave": False, "rms_norm_eps": 0.1}),
    ("glm4_moe", {"use_qk_norm": False, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}),
    (
        "llama4",
        {"rope_scaling": YARN, "attention_bias": True, "moe_layers": [0], "attn_scale": 1.0},
    ),
    ("llama4", {"use_qk_norm": False, "attn_temperature_tuning": False, "num_experts_per_tok": 2}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "head_dim": 16}),
    ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1, "rms_norm_eps": 0.1}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}),
    ("qwen3", WINDOWED | {"max_window_layers": 1, "attention_bias": True}),
    ("phi3", {"sliding_window": WINDOW, "tie_word_embeddings": True}),
    ("smollm3", WINDOWED | {"no_rope_layers": [0, 1]}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 96}),
    ("gpt2", {"scale_attn_weights": False, "n_head": 16, "tie_word_embeddings": False}),
]
CASES = [(name, {}) for name in FAMILIES] + VARIANTS


@pytest.mark.parametrize(("family", "config"), CASES, ids=str)
def test_logprobs_match_transformers(tmp_path, family, config):
    assert_matches_transformers(tiny_checkpoint(tmp_path, family, **config))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "config"), CASES, ids=str)
def test_logprobs_match_transformers_to_the_end_of_the_context(tmp_path, family, config):
    ids = (PROMPT * CONTEXT_TOKENS)[:CONTEXT_TOKENS]
    assert_matches_transformers(tiny_checkpoint(tmp_path, family, **config), ids)


def test_no_architecture_goes_without_a_comparison():
    """A new one needs a tiny shape in tests/tiny.py, or else a test of its own and a place here."""
    shaped = {model_type for model_type, _ in _CONFIGS.values()}
    assert {each.model_type for each in ARCHITECTURES.values()} - shaped == COMPARED_ELSEWHERE


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_checkpoints_match_transformers(name):
    ids = [464, 3139, 286, 4881, 318, 6342, 13]
    actual = logprobs(load(name, context_tokens=64), ids)
    # GPT-2's logits are near -100, where a float32 is a hundred times coarser than near 1.
    torch.testing.assert_close(actual, reference_logprobs(name, ids), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3"])
def test_half_precision_errs_no_more_than_transformers(tmp_path, family, dtype):
    exact = reference_logprobs(tiny_checkpoint(tmp_path, family), PROMPT)
    with torch.no_grad():
        peer = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)(torch.tensor([PROMPT]))
    theirs = (peer.logits[0].float().log_softmax(-1) - exact).abs().mean()
    ours = (logprobs(load(tmp_path, ops=Ops(CPU, dtype))) - exact).abs().mean()
    assert 0 < ours < 1.5 * theirs


@pytest.mark.parametrize(
    "name", [n for n, a in ARCHITECTURES.items() if a.model_type in CONFIG_MAPPING]
)
@pytest.mark.parametrize("fields", [{}, WINDOWED], ids=["bare", "windowed"])
def test_defaults_are_those_of_transformers(name, fields):
    model_type = ARCHITECTURES[name].model_type
    if model_type == "glm4_moe":  # its defaults alone would rotate an odd number of channels
        fields = fields | {"head_dim": 128}
    ours = parse_config({"model_type": model_type}, fields)
    text_type = AutoConfig.for_model(model_type).get_text_config().model_type
    stated = AutoConfig.for_model(text_type, **fields).to_dict()
    theirs = parse_config(stated | {"architectures": [name]}, {})

    # Transformers writes out what we derive on demand.
    derived = {"head_dim", "num_key_value_heads", "layer_types", "sliding_window"}
    derived |= {"no_rope_layers", "moe_layers"}
    if model_type.startswith("gemma4"):
        derived |= {"per_layer_config", "partial_rotary_factor"}
    for field in set(ours.__struct_fields__) - derived:
        assert getattr(ours, field) == getattr(theirs, field), field
    layers = range(ours.layers)
    assert [ours.heads(i) for i in layers] == [theirs.heads(i) for i in layers]


def test_gpt2_loads_without_its_prefix_and_with_saved_masks(tmp_path):
    expected = reference_logprobs(tiny_checkpoint(tmp_path, "gpt2"), PROMPT)

    def as_first_published(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool)
        tensors["h.0.attn.masked_bias"] = torch.tensor(-1e4)

    edit_tensors(tmp_path, as_first_published)
    assert_close(logprobs(load(tmp_path)), expected)


def test_gpt2_refuses_positions_that_it_has_not_learned(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_positions": 64}')
    with pytest.raises(LaunchError, match="--context-length to 64"):
        load(tmp_path, context_tokens=65)


def test_gemma3_serves_the_text_model_of_a_vision_checkpoint(tmp_path):
    text = AutoModelForCausalLM.from_pretrained(tiny_checkpoint(tmp_path / "text", "gemma3"))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3", text_config=text.config.to_dict(), vision_config=vision | {"num_hidden_layers": 1}
    )
    whole = Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    edit_config(tmp_path / "whole", drop=["tie_word_embeddings"])
    assert_close(logprobs(load(tmp_path / "whole")), reference_logprobs(tmp_path / "text", PROMPT))


def test_each_window_has_a_group_unless_the_context_fits_in_it(tmp_path):
    tiny_checkpoint(tmp_path, "gemma2", num_hidden_layers=3)
    group = partial(KVGroup, query_heads=4, kv_heads=2, head_dim=32, all_kv_heads=2)
    assert load(tmp_path).kv_groups == (group(1), group(2, window=WINDOW))
    assert load(tmp_path, context_tokens=WINDOW).kv_groups == (group(3),)
    assert_matches_transformers(tmp_path)


def test_taps_are_the_inputs_of_their_layers(tmp_path):
    model = load(tiny_checkpoint(tmp_path, num_hidden_layers=3))
    [batch] = batches(model, PROMPT[:20])
    out = torch.empty(20, 2 * model.hidden_size)
    model.forward(batch, taps=((2, 0), out))
    peer = AutoModelForCausalLM.from_pretrained(tmp_path)
    with torch.no_grad():
        inputs = peer(torch.tensor([PROMPT[:20]]), output_hidden_states=True).hidden_states
    assert_close(out, torch.cat([inputs[2][0], inputs[0][0]], 1))


class Uncomputable(torch.Tensor):
    """What `CountingOps` hands out. It can only be measured and viewed."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        assert function.__name__ in {"__len__", "__getitem__", "__get__", "narrow", "view"}
        return super().__torch_function__(function, types, args, kwargs)


class CountingOps(Ops):
    def __init__(self):
        super().__init__(CPU, torch.float32)
        self.calls = Counter()
        for name in ("embed", "normalize", "linear", "store_kv", "attend", "logits", "foreign"):
            setattr(self, name, lambda *_, name=name, **__: self.count(name))

    def count(self, name):
        self.calls[name] += 1
        return torch.empty(1, 1).as_subclass(Uncomputable)


@pytest.mark.parametrize(
    ("family", "calls"),
    [("qwen3", {"embed": 1}), ("gpt2", {"embed": 2}), ("gemma3", {"embed": 1, "normalize": 4})],
)
def test_a_pass_is_nothing_but_fused_operations(tmp_path, family, calls):
    model = load(tiny_checkpoint(tmp_path, family), ops=CountingOps())
    [batch] = batches(model, [5])
    model.logits(model.forward(batch), model.ops.count("out"))
    layers = open_checkpoint(tmp_path).config.layers
    blocks = {"linear": 4 * layers, "store_kv": layers, "attend": layers}
    assert model.ops.calls == calls | blocks | {"logits": 1, "out": 1}
