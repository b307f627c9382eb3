"""Keys and values of eight bits: the answers of a model that rounds them so, in half the memory."""

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from headrace.core.errors import LaunchError
from headrace.engine.fitting import memory
from headrace.parallel import Mesh
from tests.drafting.drafts import blurred_copy, speculating
from tests.harness import Harness
from tests.models.driver import PROMPT, edit_config, edit_tensors, load, logprobs
from tests.quantization.writers import calibrated_kv
from tests.tiers.engines import PROMPTS, WHOLE_PAGES
from tests.tiers.test_storage import afresh, on_folder
from tests.tiny import tiny_checkpoint

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
LAYER = "model.layers.1.self_attn."


@pytest.fixture(scope="module")
def scaled(tiny_model, tmp_path_factory):
    return calibrated_kv(tiny_model, tmp_path_factory.mktemp("kv"), [PROMPT], "attn_head")


def rounding_logprobs(folder, ids, kept, scales):
    """Those of Transformers, if attention gets keys and values that were rounded."""

    def attention(module, queries, *rest, **options):
        most, halves = torch.finfo(kept).max, []
        for x, half in zip(rest, "kv", strict=False):
            scale = scales.get(f"model.layers.{module.layer_idx}.self_attn.{half}_scale", 1.0)
            halves.append((x / scale).clamp(-most, most).to(kept).float() * scale)
        return sdpa_attention_forward(module, queries, *halves, *rest[2:], **options)

    AttentionInterface.register("rounding", attention)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="rounding")
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def distance(actual, expected):
    """A value on the edge between two codes may go either way, and move the tokens after it."""
    return (actual - expected).abs().amax(1).median()


@pytest.mark.parametrize("kept", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("with_scales", [False, True])
def test_answers_are_those_of_transformers_with_rounded_kv(tiny_model, scaled, kept, with_scales):
    folder, scales = scaled
    actual = logprobs(load(folder, kv_scales=with_scales), page_dtype=kept)
    right, wrong = (scales, {}) if with_scales else ({}, scales)
    assert distance(actual, rounding_logprobs(tiny_model, PROMPT, kept, right)) < 2e-3
    assert distance(actual, rounding_logprobs(tiny_model, PROMPT, kept, wrong)) > 5e-2


def test_each_rank_takes_the_scales_of_its_own_heads(scaled):
    folder, scales = scaled
    units = load(folder, kv_scales=True, mesh=Mesh(2, 1, 1)).blocks[1].attention.units
    assert units.tolist() == [[scales[f"{LAYER}{half}_scale"][1].item()] for half in "kv"]


def with_scales(source, folder, scales):
    blurred_copy(source, folder)
    added = {name: torch.tensor(value) for name, value in scales.items()}
    edit_tensors(folder, lambda tensors: tensors.update(added))
    edit_config(folder, quantization_config={"quant_method": "fp8"})
    return folder


@pytest.mark.parametrize(
    ("stored", "meant"),
    [
        ({"k_proj.k_scale": 2.0, "v_proj.v_scale": 3.0}, [2, 3]),
        ({"k_proj.output_scale": [2.0], "v_proj.output_scale": [3.0]}, [2, 3]),
        ({"attn.k_scale": 2.0, "attn.v_scale": 3.0}, [2, 3]),
        ({"kv_scale": 5.0}, [5, 5]),
        ({"k_scale": 2.0}, "only one of .*1.self_attn.k_scale and v_scale"),
        ({"k_scale": 2.0, "v_scale": 0.0}, "1.self_attn.v_scale must be positive"),
        ({"kv_scale": [1.0] * 3}, "need 1 or 2 values"),
    ],
)
def test_other_spellings_are_read_and_unsound_scales_named(tiny_model, tmp_path, stored, meant):
    folder = with_scales(tiny_model, tmp_path / "m", {LAYER + x: y for x, y in stored.items()})
    if isinstance(meant, str):
        with pytest.raises(LaunchError, match=meant):
            load(folder, kv_scales=True)
        return
    first, second = (block.attention.units for block in load(folder, kv_scales=True).blocks)
    assert first is None and second.T.tolist() == [meant] * 2


def test_a_layer_that_borrows_pages_reads_them_with_their_scales(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", "gemma4")
    # Powers of two move no value to another code, since E5M2 has range to spare.
    scales = {f"model.layers.{n}.self_attn.kv_scale": 0.5 ** (n + 1) for n in range(8)}
    folder = with_scales(source, tmp_path / "m", scales)
    models = load(folder, kv_scales=True), load(folder)
    assert models[0].blocks[-1].attention._units is not None
    assert distance(*(logprobs(model, page_dtype=E5M2) for model in models)) < 2e-3


def test_the_engine_keeps_those_answers_with_a_tree_and_a_cache(tiny_model, scaled, tmp_path):
    (folder, scales), prompt = scaled, PROMPT[:40]
    draft = speculating("STANDALONE", blurred_copy(tiny_model, tmp_path / "draft"), (4, 3, 10))
    with Harness(folder, kv_cache_dtype="fp8_e4m3", **draft) as engine:
        [cold], [warm] = engine.generate([prompt], 24), engine.generate([prompt], 24)
    assert warm.cached_tokens == 32 and cold.finish.decode_steps < 20
    for answer in (cold, warm):
        expected = rounding_logprobs(tiny_model, prompt + answer.tokens[:-1], E4M3, scales)[-24:]
        chosen = expected[range(24), answer.tokens]
        assert (expected.amax(1) - chosen).max() < 0.02


def test_stored_pages_are_shared_only_with_the_same_type_and_scales(tiny_model, tmp_path):
    def hits(scale, kind):
        folder = with_scales(tiny_model, tmp_path / "m", {f"{LAYER}kv_scale": scale})
        with on_folder(folder, tmp_path, kv_cache_dtype=kind) as engine:
            [answer] = afresh(engine, PROMPTS[:1])
        return answer.cached_tokens, answer.tokens

    count, tokens = hits(0.1, "fp8_e4m3")
    assert (count, hits(0.1, "fp8_e5m2")[0], hits(0.3, "fp8_e4m3")[0]) == (0, 0, 0)
    assert hits(0.1, "fp8_e4m3") == (WHOLE_PAGES[0], tokens)


def test_the_same_memory_holds_twice_the_pages(tiny_model, monkeypatch):
    monkeypatch.setattr(memory, "measure", lambda _: memory.Memory(2**36, 2**36))
    pages = []
    for kind in ("bf16", "fp8_e5m2"):
        options = {"max_total_tokens": None, "mem_fraction_static": 2**-13}
        with Harness(tiny_model, kv_cache_dtype=kind, **options) as engine:
            pages += engine.assembly.capacity.pages
    assert pages[1] // 2 == pages[0]


def test_latent_attention_refuses(tmp_path):
    with pytest.raises(LaunchError, match="remove --kv-cache-dtype"):
        Harness(tiny_checkpoint(tmp_path, "deepseek_v3"), kv_cache_dtype="fp8_e4m3")
