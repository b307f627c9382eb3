"""New weights in a running engine: what is served afterwards, and what is refused."""

import json
import os
import pickle
import shutil
import sys
from dataclasses import dataclass
from types import ModuleType

import pytest
import torch

from headrace.core import updates
from headrace.core.errors import RequestError
from headrace.layers.weights import Weight
from tests.drafting.drafts import speculating
from tests.gguf.files import write_gguf
from tests.harness import Answer, random_prompts, request
from tests.live.tending import Tended, tensors_of
from tests.lora.adapters import Tuned, adapted
from tests.tiny import is_greedy, tiny_checkpoint

[PROMPT] = random_prompts([40])
NORM, QUERIES = "model.norm.weight", "model.layers.0.self_attn.q_proj.weight"


def serves(engine, folder):
    return is_greedy(folder, PROMPT, engine.generate([PROMPT])[0].tokens)


@pytest.fixture(scope="module")
def shared(tiny_model):
    with Tended(tiny_model, enable_memory_saver=True, chunked_prefill_size=32, depth=2) as engine:
        yield engine


@pytest.fixture
def engine(shared, tiny_model):
    shared.load(tiny_model)
    return shared


def begin(engine, steps):
    asked = request(PROMPT, 40)
    answers = {asked.key: Answer()}
    engine.scheduler.add(asked)
    for _ in range(steps):
        engine.step(answers)
    return answers, answers[asked.key]


def test_an_update_changes_the_answer_and_no_old_page_is_used(engine, tiny_model, other_model):
    assert serves(engine, tiny_model) and not serves(engine, other_model)
    assert engine.generate([PROMPT])[0].cached_tokens == 32
    engine.load(other_model)
    [cold], [warm] = engine.generate([PROMPT]), engine.generate([PROMPT])
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 32)
    assert is_greedy(other_model, PROMPT, cold.tokens) and warm.tokens == cold.tokens


def test_a_stored_page_of_other_weights_is_a_miss(tiny_model, other_model, tmp_path):
    options = {"hicache_storage_backend": "file", "hicache_storage_dir": str(tmp_path)}
    options |= {"enable_hicache": True, "hicache_storage_prefetch_policy": "wait_complete"}
    with Tended(tiny_model, **options) as engine:
        engine.generate([PROMPT])
    with Tended(tiny_model, **options) as engine:
        assert engine.generate([PROMPT])[0].cached_tokens == 32
        engine.load(other_model)
        [answer] = engine.generate([PROMPT])
    assert answer.cached_tokens == 0 and is_greedy(other_model, PROMPT, answer.tokens)


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "glm4", "deepseek_v3", "gpt_oss", "qwen3_5"])
def test_tensors_sent_one_by_one_are_served_and_read_back(family, tmp_path):
    old, new = (tiny_checkpoint(tmp_path / str(seed), family, seed=seed) for seed in (0, 1))
    with Tended(old, enable_memory_saver=True) as engine:
        engine.generate([PROMPT])
        engine.tend(updates.ReleaseMemory())
        engine.tend(updates.ResumeMemory())
        for name, tensor in tensors_of(new).items():
            engine.send({name: tensor})
        assert serves(engine, new)
        for name, tensor in tensors_of(new).items():
            if ".experts." not in name:  # fused ones are read by expert
                assert torch.equal(engine.read(name, 1, 70), tensor[1:70]), name


def test_a_trainers_own_state_dict_fits_a_tied_model_with_fused_experts(tmp_path):
    from transformers import AutoModelForCausalLM

    old, new = (
        tiny_checkpoint(tmp_path / str(seed), "qwen3_moe", seed=seed, tie_word_embeddings=True)
        for seed in (0, 1)
    )
    state = {
        n: t.clone() for n, t in AutoModelForCausalLM.from_pretrained(new).state_dict().items()
    }
    with Tended(old) as engine:
        engine.send(state)
        with pytest.raises(RequestError, match="The head is tied"):
            engine.send(state | {"lm_head.weight": -state["lm_head.weight"]})
        assert serves(engine, new)


def test_quantized_weights_are_quantized_again(tiny_model, other_model):
    with Tended(tiny_model, quantization="fp8") as engine:
        engine.send(tensors_of(other_model))
        [updated] = engine.generate([PROMPT])
    with Tended(other_model, quantization="fp8") as fresh:
        assert updated.tokens == fresh.generate([PROMPT])[0].tokens


def test_a_gguf_file_is_released_and_replaced(tiny_model, other_model, tmp_path):
    old, new = (tmp_path / f"{name}.gguf" for name in ("old", "new"))
    for folder, path in ((tiny_model, old), (other_model, new)):
        write_gguf(folder, path, lambda name: "Q8_0" if "attn_q" in name else "F32")
    with Tended(old, enable_memory_saver=True) as engine:
        engine.tend(updates.ReleaseMemory())
        engine.tend(updates.ResumeMemory())
        engine.load(new)
        with pytest.raises(RequestError, match="quantization_config"):
            engine.load(other_model)
        [updated] = engine.generate([PROMPT])
    with Tended(new) as fresh:
        assert updated.tokens == fresh.generate([PROMPT])[0].tokens


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({QUERIES: torch.zeros(3, 3)}, r"q_proj.weight is \[3, 3\]"),
        ({"model.nothing": torch.zeros(3)}, "does not use: model.nothing"),
        ({NORM: torch.zeros(128, dtype=torch.int32)}, "torch.int32"),
    ],
)
def test_one_bad_tensor_refuses_the_whole_update(engine, tiny_model, other_model, bad, message):
    with pytest.raises(RequestError, match=message):
        engine.send(tensors_of(other_model) | bad)
    assert serves(engine, tiny_model)


def test_a_checkpoint_that_does_not_fit_is_refused(engine, tiny_model, other_model, tmp_path):
    changed = shutil.copytree(other_model, tmp_path / "changed")
    config = json.loads((changed / "config.json").read_text())
    (changed / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    cut = shutil.copytree(other_model, tmp_path / "cut")
    os.truncate(cut / "model.safetensors", 10_000)
    for folder, message in ((changed, "differs in .*eps"), (cut, "Cannot read")):
        with pytest.raises(RequestError, match=message):
            engine.load(folder)
    assert serves(engine, tiny_model)


def test_half_an_update_never_serves(engine, other_model, monkeypatch):
    write, written = Weight.write, []

    def failing(weight, rows, values):
        if len(written) >= 3:  # for a GPU, several threads write
            raise OSError("the disk is gone")
        written.append(write(weight, rows, values))

    answers, running = begin(engine, 5)
    engine.control("pause", mode="in_place")
    with monkeypatch.context() as patched, pytest.raises(RequestError, match="the disk is gone"):
        patched.setattr(Weight, "write", failing)
        engine.load(other_model)
    engine.control("continue")
    engine.finish(answers)
    for finish in (running.finish, engine.generate([PROMPT])[0].finish):
        assert finish.status == 503 and "must be updated" in finish.message
    engine.load(other_model)
    assert serves(engine, other_model)


@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
def test_pause_modes(engine, tiny_model, other_model, mode):
    answers, answer = begin(engine, 6)
    engine.control("pause", mode=mode)
    engine.step(answers)
    before = answer.tokens.copy()
    assert before and is_greedy(tiny_model, PROMPT, before)
    assert (engine.scheduler.load().used_tokens > 0) == (mode == "in_place")
    assert engine.control("flush_cache") == (mode != "in_place")
    engine.load(other_model)
    assert not engine.loop.step()
    engine.control("continue")
    engine.finish(answers)
    after = answer.tokens[len(before) :]
    assert len(answer.tokens) == (len(before) if mode == "abort" else 40)
    if mode != "abort":  # only KV that was kept makes it differ from the new weights' answer
        assert is_greedy(other_model, PROMPT + before, after) == (mode == "retract")
    if mode == "in_place":  # pages that two sets of weights made enter the cache under no salt
        assert engine.scheduler.load().cached_tokens == 32
        assert engine.generate([PROMPT + answer.tokens])[0].cached_tokens == 0


def test_a_prompt_that_an_update_interrupts_starts_again(engine, other_model):
    answers, answer = begin(engine, 1)
    engine.control("pause", mode="in_place")
    engine.load(other_model)
    engine.control("continue")
    engine.finish(answers)
    assert answer.finish.preemptions == 1 and is_greedy(other_model, PROMPT, answer.tokens)


def test_a_hold_lets_running_requests_end_and_keeps_new_ones(engine, tiny_model, other_model):
    answers, first = begin(engine, 3)
    assert not engine.control("hold", holder="a")
    later = request(PROMPT)
    answers[later.key] = Answer()
    engine.scheduler.add(later)
    while not engine.control("hold", holder="a"):
        engine.step(answers)
    engine.load(other_model)
    engine.control("let_go", holder="a")
    engine.finish(answers)
    assert len(first.tokens) == 40 and is_greedy(tiny_model, PROMPT, first.tokens)
    assert is_greedy(other_model, PROMPT, answers[later.key].tokens)


@dataclass
class FlattenedTensorMetadata:
    name: str
    shape: torch.Size
    dtype: torch.dtype
    start_idx: int
    end_idx: int


@pytest.mark.parametrize("form", ["pairs", "bytes", "elements"])
def test_sglangs_pickles(engine, other_model, form, monkeypatch):
    module = ModuleType("sglang.srt.weight_sync.tensor_bucket")
    module.FlattenedTensorMetadata = FlattenedTensorMetadata
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(sys.modules, "sglang", ModuleType("sglang"))
    monkeypatch.setattr(FlattenedTensorMetadata, "__module__", module.__name__)
    contents = [(name, tensor.clone()) for name, tensor in tensors_of(other_model).items()]
    if form != "pairs":
        unit = torch.uint8 if form == "bytes" else torch.float32
        flat, metadata, at = [tensor.flatten().view(unit) for _, tensor in contents], [], 0
        for (name, tensor), part in zip(contents, flat, strict=True):
            end = at + len(part)
            metadata.append(FlattenedTensorMetadata(name, tensor.shape, tensor.dtype, at, end))
            at = end
        contents = {"flattened_tensor": torch.cat(flat), "metadata": metadata}
    engine.tend(updates.FromBytes([pickle.dumps(contents)]))
    assert serves(engine, other_model)


def test_a_pickle_can_call_nothing(engine, tiny_model, tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for data in (pickle.dumps([(NORM, Maker())]), b"", b"nonsense", pickle.dumps([(NORM, 3)])):
        with pytest.raises(RequestError, match="cannot be read"):
            engine.tend(updates.FromBytes([data]))
    assert not (tmp_path / "made").exists() and serves(engine, tiny_model)


def test_released_memory_is_refused_until_it_is_resumed_and_filled(engine, tiny_model):
    answers, _ = begin(engine, 1)
    with pytest.raises(RequestError, match="while requests are running"):
        engine.tend(updates.ReleaseMemory())
    engine.finish(answers)
    engine.tend(updates.ReleaseMemory())
    with pytest.raises(RequestError, match="resume it first"):
        engine.load(tiny_model)
    engine.tend(updates.ResumeMemory(["weights"]))
    assert "kv_cache is released" in engine.generate([PROMPT])[0].finish.message
    engine.tend(updates.ResumeMemory(["kv_cache", "cuda_graph"]))
    tensors = tensors_of(tiny_model)
    last = {QUERIES: tensors.pop(QUERIES)}
    engine.send(tensors)
    assert engine.generate([PROMPT])[0].finish.message.endswith(f"first: {QUERIES}")
    engine.send(last)
    assert serves(engine, tiny_model)


@pytest.mark.parametrize("feature", ["adapter", "drafter", "rounded"])
def test_other_features_answer_as_before_after_a_release(tiny_model, tmp_path, feature):
    options = {
        "adapter": lambda: {"lora_paths": Tuned(tiny_model, tmp_path, own={"r": 4}).paths},
        "drafter": lambda: speculating("STANDALONE", tiny_model),
        "rounded": lambda: {"quantization": "int4", "kv_cache_dtype": "fp8_e4m3"},
    }[feature]()
    with Tended(tiny_model, enable_memory_saver=True, **options) as engine:

        def ask():
            [answer] = engine.run([adapted(engine, "own" * (feature == "adapter") or None, PROMPT)])
            return answer.tokens, answer.scores.logprobs.tolist(), answer.finish.decode_steps

        before = ask()
        engine.tend(updates.ReleaseMemory())
        engine.tend(updates.ResumeMemory())
        engine.load(tiny_model)
        assert ask() == before


def test_a_backup_needs_no_update_and_a_release_needs_its_flag(tiny_model):
    options = {"enable_weights_cpu_backup": True, "speculative_algorithm": "NGRAM"}
    with Tended(tiny_model, enable_memory_saver=True, **options) as engine:
        engine.generate([PROMPT])
        for order in (updates.ReleaseMemory(), updates.ResumeMemory()):
            engine.tend(order)
            engine.tend(order)
        [answer] = engine.generate([PROMPT])
    assert answer.cached_tokens == 0 and is_greedy(tiny_model, PROMPT, answer.tokens)
    with Tended(tiny_model) as engine, pytest.raises(RequestError, match="--enable-memory-saver"):
        engine.tend(updates.ReleaseMemory())


@pytest.mark.parametrize("layout", ["tp_size", pytest.param("pp_size", marks=pytest.mark.slow)])
def test_several_ranks_change_together(tiny_model, other_model, layout):
    options = {layout: 2, "gpu_id_step": 0, "enable_memory_saver": True}
    with Tended(tiny_model, **options) as engine:
        assert serves(engine, tiny_model)
        engine.tend(updates.ReleaseMemory())
        engine.tend(updates.ResumeMemory())
        tensors = tensors_of(other_model)
        engine.send(tensors)
        if layout == "tp_size":  # only the second rank's part is bad
            parts = [pickle.dumps([(NORM, torch.zeros(size))]) for size in (128, 1)]
            with pytest.raises(RequestError, match="wrong shape"):
                engine.tend(updates.FromBytes(parts))
        assert serves(engine, other_model)
        assert all(torch.equal(engine.read(name), tensor) for name, tensor in tensors.items())
