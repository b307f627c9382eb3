"""Double sparsity: its command, its file, and decoding against a plain reference."""

import json
from pydoc_data.topics import topics

import pytest
import torch

from headrace.cli.calibrate import calibrate_channels
from headrace.core.errors import LaunchError
from headrace.core.request import Scoring
from headrace.training.channels import calibrate
from tests.harness import Harness, random_prompts
from tests.models import driver
from tests.specialist.plain import assert_follows, logprobs_with
from tests.tiny import reference_greedy, tiny_checkpoint

CHANNELS, KEYS, RECENT, THRESHOLD = 8, 16, 2, 40


@pytest.fixture(scope="module")
def channels(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("channels")
    (folder / "text").write_text(topics["assignment"])
    flags = ["--text", folder / "text", "--out", folder / "out.json", "--tokens", 600]
    assert calibrate_channels([*map(str, [tiny_model, *flags, "--length", 300])]) == 0
    return folder / "out.json"


def sparse(path, **changes):
    return {
        "enable_double_sparsity": True,
        "ds_channel_config_path": path,
        "ds_heavy_channel_num": CHANNELS,
        "ds_heavy_token_num": KEYS,
        "ds_sparse_decode_threshold": THRESHOLD,
    } | changes


def plain(folder, path, prompt, tokens):
    stored = json.loads(path.read_text())

    def scores_of(layer, queries, keys):
        heavy = torch.tensor(stored[f"model.layers.{layer}.self_attn.qk_proj"])[:, :CHANNELS]
        heavy = heavy.repeat_interleave(len(queries) // len(heavy), 0)[:, None]
        scores = queries @ keys.mT
        rough = queries.take_along_dim(heavy, 2) @ keys.take_along_dim(heavy, 2).mT
        rough = (rough * queries.shape[2] ** -0.5).half()
        for position in range(max(len(prompt), THRESHOLD - 1), scores.shape[1]):
            older = rough[:, position, : position + 1 - RECENT].argsort(stable=True)
            scores[:, position].scatter_(1, older[:, : RECENT - KEYS], -torch.inf)
        return scores

    return logprobs_with(folder, prompt + tokens, scores_of)


def test_long_rows_decode_from_their_heavy_keys_and_the_rest_exactly(tiny_model, channels):
    prompts = random_prompts([3, 18, 60, 100], shared=16)
    with Harness(tiny_model, chunked_prefill_size=56, **sparse(channels)) as engine:
        answers = engine.generate(prompts, 12, scoring=Scoring())
        [again] = engine.generate(prompts[-1:], 12, scoring=Scoring())
    assert again.cached_tokens == 112
    for prompt, answer in zip([*prompts, prompts[-1]], [*answers, again], strict=True):
        assert_follows(answer, prompt, plain(tiny_model, channels, prompt, answer.tokens))
    assert answers[0].tokens == reference_greedy(tiny_model, prompts[0], 12)
    assert answers[-1].tokens != reference_greedy(tiny_model, prompts[-1], 12)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["two ranks", "the GPU's kernels"])
def test_elsewhere_too(tiny_model, channels, where):
    from tests.kernels.gpu_cases import DEVICE, GpuOps

    options = {"tp_size": 2, "device": "cpu"}
    if where != "two ranks":
        options = {"ops": GpuOps(DEVICE, torch.float32), "max_running_requests": 2}
    prompts = random_prompts([5, 45])
    with Harness(tiny_model, chunked_prefill_size=56, **sparse(channels) | options) as engine:
        answers = engine.generate(prompts, 3, scoring=Scoring())
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_follows(answer, prompt, plain(tiny_model, channels, prompt, answer.tokens))


def test_calibration_finds_the_channels_that_carry_the_scores(tmp_path):
    def amplify(tensors):
        # RoPE turns channel c together with c + 16.
        tensors["model.layers.0.self_attn.k_proj.weight"][[3, 19, 32 + 9, 32 + 25]] *= 4
        tensors["model.layers.0.self_attn.q_proj.weight"][[5, 21, 32 + 5, 32 + 21]] *= 20

    driver.edit_tensors(tiny_checkpoint(tmp_path), amplify)
    orders = calibrate(driver.load(tmp_path), random_prompts([200]))
    assert orders[0, "k"][:, :2].sort().values.tolist() == [[3, 19], [9, 25]]
    assert set(orders[0, "q"][0, :2].tolist()) == {5, 21}
    assert orders[0, "qk"][0, :4].view(2, 2).sort().values.tolist() == [[5, 21], [3, 19]]


def test_the_file_has_a_version_and_one_without_is_read_as_sglangs(tiny_model, channels, tmp_path):
    stored = json.loads(channels.read_text())
    assert stored.pop("version") == 1
    (tmp_path / "theirs.json").write_text(json.dumps(stored))
    [prompt] = random_prompts([50])
    with Harness(tiny_model, **sparse(tmp_path / "theirs.json")) as engine:
        [answer] = engine.generate([prompt], 3, scoring=Scoring())
    assert_follows(answer, prompt, plain(tiny_model, channels, prompt, answer.tokens))


@pytest.mark.parametrize(
    ("text", "changes", "words"),
    [
        ("[1,", {}, "no JSON object"),
        ('{"version": 2}', {}, "not of version 1"),
        ('{"model.layers.0.self_attn.qk_proj": [[0, 0], [1]]}', {}, "does not fit this model"),
        ("", {"ds_channel_config_path": "missing.json"}, "cannot read the channels"),
        ("", {"ds_channel_config_path": None}, "needs --ds-channel-config-path"),
        ("", {"ds_heavy_channel_num": 33}, "at most a head's 32"),
        ("", {"speculative_algorithm": "NGRAM"}, "combined with --speculative-algorithm"),
        ("", {"kv_cache_dtype": "fp8_e4m3"}, "combined with --kv-cache-dtype"),
    ],
)
def test_bad_files_and_flags_are_refused(tiny_model, tmp_path, text, changes, words):
    (path := tmp_path / "channels.json").write_text(text)
    with pytest.raises(LaunchError, match=words):
        Harness(tiny_model, **sparse(path, **changes))


def test_unusual_attention_is_refused(tmp_path, channels):
    with pytest.raises(LaunchError, match="ordinary full attention"):
        Harness(tiny_checkpoint(tmp_path, "gemma2"), **sparse(channels))


def test_the_command_overwrites_nothing_and_needs_enough_text(tiny_model, channels, tmp_path):
    (text := tmp_path / "text").write_text("Too short.")
    for out, words in (channels, "must be a new file"), (tmp_path / "new.json", "at least 256"):
        with pytest.raises(LaunchError, match=words):
            calibrate_channels([str(tiny_model), "--text", str(text), "--out", str(out)])
