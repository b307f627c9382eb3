"""What is loaded, what is refused, and who gets a slot."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.cli.flags import parse_flags
from headrace.core.adapters import AdapterSource, parse_sources
from headrace.core.errors import LaunchError, RequestError
from tests.harness import Answer, Harness
from tests.lora.adapters import Tuned, adapted

V = "base_model.model.model.layers.1.self_attn.v_proj"


@pytest.fixture(scope="module")
def engine(tuned):
    sizes = {"max_loras_per_batch": 2, "max_loaded_loras": 2}
    with Harness(tuned.base, lora_paths=tuned.paths, **sizes) as engine:
        yield engine


def load(engine, folder, name="new", pinned=False):
    source = {"lora_name": name, "lora_path": str(folder), "pinned": pinned}
    return engine.loop.controls["load_adapter"](source, str(folder))["identity"]


def unload(engine, identity):
    engine.loop.controls["unload_adapter"](identity)


def altered(tuned, folder, options=(), tensors=()):
    """A copy of the narrow adapter, with other options and tensors. None removes a tensor."""
    folder = Path(shutil.copytree(tuned.paths["narrow"], folder / "altered"))
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | dict(options)))
    changed = load_file(weights) | dict(tensors)
    save_file({name: x.clone() for name, x in changed.items() if x is not None}, weights)
    return folder


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "bias"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"r": 21}, "--max-lora-rank"),
    ],
)
def test_what_peft_can_save_and_we_cannot_serve_is_refused(engine, tuned, tmp_path, options, named):
    paths = Tuned(tuned.base, tmp_path, odd=options).paths
    with pytest.raises(RequestError, match=named):
        load(engine, paths["odd"])


@pytest.mark.parametrize(
    ("options", "tensors", "named"),
    [
        ({"an_option_of_next_year": 3}, {}, "an_option_of_next_year"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"r": 4}, {}, "rank 4"),
        ({"lora_alpha": "much"}, {}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, {}, "not valid"),
        ({}, {f"{V}.lora_B.weight": None}, "both"),
        ({}, {f"{V}.lora_A.weight": torch.ones(3, 7)}, "another model"),
        ({}, {f"{V}.lora_A.weight": torch.full((3, 128), torch.nan)}, "not finite"),
    ],
)
def test_damaged_adapters_are_refused(engine, tuned, tmp_path, options, tensors, named):
    with pytest.raises(RequestError, match=named):
        load(engine, altered(tuned, tmp_path, options, tensors))


def test_files_of_other_editors_and_versions_hold_the_same_adapter(engine, tuned, tmp_path):
    folder = altered(tuned, tmp_path)
    unload(engine, identity := load(engine, folder))
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(config.read_text().replace("LORA", "LoRA"), encoding="utf-8-sig")
    torch.save(load_file(weights), folder / "adapter_model.bin")
    weights.unlink()
    assert load(engine, folder) == identity
    unload(engine, identity)
    weights.write_bytes(b"cut short")
    with pytest.raises(RequestError, match="Cannot read"):
        load(engine, folder)


def test_an_evicted_adapter_whose_files_changed_fails_alone(tuned, tmp_path):
    paths = {"narrow": str(folder := altered(tuned, tmp_path)), "plain": tuned.paths["plain"]}
    with Harness(tuned.base, lora_paths=paths, max_device_loras=1, max_host_loras=1) as engine:
        shutil.copytree(paths["plain"], folder, dirs_exist_ok=True)
        jobs = [adapted(engine, name, [5, 6]) for name in paths]
        changed, other = engine.run(jobs)
    assert (changed.finish.status, "changed" in changed.finish.message) == (400, True)
    tuned.check("plain", jobs[1], other)


def test_busy_adapters_do_not_starve_another(engine):
    answers = {}

    def submit(name):
        engine.scheduler.add(job := adapted(engine, name, [5], 4))
        answers[job.key] = Answer()
        return answers[job.key]

    submit("plain"), submit("narrow")
    latecomer = submit("patterned")
    for _ in range(16):
        submit("plain"), submit("narrow")
        engine.step(answers)
    assert len(latecomer.tokens) == 4
    while not engine.scheduler.idle:
        engine.step(answers)
    assert {answer.finish.reason for answer in answers.values()} == {"length"}


def test_a_pinned_adapter_keeps_its_slot(engine, tuned):
    def most_at_once():
        jobs = [adapted(engine, name, [5]) for name in tuned.paths]
        answers, most = {job.key: Answer() for job in jobs}, 0
        for job in jobs:
            engine.scheduler.add(job)
        while not engine.scheduler.idle:
            engine.step(answers)
            most = max(most, engine.scheduler.load().running)
        return most

    identity = load(engine, tuned.paths["plain"], pinned=True)
    with pytest.raises(RequestError, match="one slot must stay unpinned"):
        load(engine, tuned.paths["plain"], "second", pinned=True)
    assert most_at_once() == 1
    unload(engine, identity)
    assert most_at_once() == 2


def test_the_three_forms_of_lora_paths():
    spelt = '{"lora_name": "c", "lora_path": "x=y", "pinned": true}'
    args = parse_flags("serve", ["model", "--lora-paths", "org/a", "b=/b=1", spelt])
    assert args.enable_lora
    assert parse_sources(args.lora_paths) == [
        AdapterSource("org/a", "org/a"),
        AdapterSource("b", "/b=1"),
        AdapterSource("c", "x=y", True),
    ]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"lora_paths": ["a="]}, "--lora-paths"),
        ({"lora_paths": ["a=/no/such/folder"]}, "no folder"),
        ({"lora_target_modules": ["q_proj"]}, "add that module"),
        ({"lora_target_modules": ["qkv_proj", "lm_head"]}, "lm_head is not supported"),
        ({"max_lora_rank": 4}, "raise --max-lora-rank"),
        ({"max_loaded_loras": 2}, "at least --max-loras-per-batch"),
        ({"is_embedding": True}, "LoRA is not supported"),
    ],
)
def test_launches_that_cannot_work(tuned, monkeypatch, options, named):
    monkeypatch.setattr("headrace.engine.rank.load_weights", lambda *_: pytest.fail("too late"))
    with pytest.raises(LaunchError, match=named):
        Harness(tuned.base, **{"lora_paths": tuned.paths} | options)
