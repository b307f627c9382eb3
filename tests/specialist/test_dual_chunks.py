"""Dual-chunk attention against the paper's table of distances."""

import shutil

import pytest
import torch

from headrace.core.errors import LaunchError
from headrace.core.request import Scoring
from tests.harness import Harness, random_prompts
from tests.models import driver
from tests.specialist.plain import assert_follows, logprobs_with
from tests.tiny import reference_logprobs, tiny_checkpoint

SIZE, LOCAL, TRAINED, THETA = 50, 10, 50, 10_000.0
CHUNKS = {
    "chunk_size": SIZE,
    "local_size": LOCAL,
    "original_max_position_embeddings": TRAINED,
    "sparse_attention_enabled": True,
}


def scores_by_distance(_, queries, keys):
    length, half = SIZE - LOCAL, queries.shape[2] // 2
    positions = torch.arange(queries.shape[1])
    chunks, offsets = positions // length, positions % length
    back, own = chunks[:, None] - chunks, offsets[:, None]
    distances = torch.where(back == 1, (own + length).clamp(max=SIZE), own)
    distances = distances.masked_fill(back > 1, SIZE) - offsets
    angles = distances[..., None] * THETA ** -(torch.arange(half) / half)
    q, k = (torch.complex(*each.split(half, 2)) for each in (queries, keys))
    turns = torch.polar(torch.ones_like(angles), angles)
    scores = (q[:, :, None] * k.conj()[:, None] * turns).real.sum(3)
    return scores * (0.1 * ((positions + 1) / TRAINED).log() + 1).clamp(min=1)[:, None]


def plain(folder, ids):
    return logprobs_with(folder, ids, scores_by_distance, rotated=False)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dual")
    return tiny_checkpoint(folder, "qwen2", dual_chunk_attention_config=CHUNKS)


@pytest.mark.parametrize("drafts", [{}, {"speculative_algorithm": "NGRAM"}], ids=["one", "trees"])
def test_through_chunked_prompts_cache_hits_and_batched_decoding(qwen, drafts):
    prompts = random_prompts([3, 40, 85, 120], shared=32)
    with Harness(qwen, chunked_prefill_size=56, max_running_requests=4, **drafts) as engine:
        answers = engine.generate(prompts, 12, scoring=Scoring())
        prompts.append(prompts[-1] + answers[-1].tokens + [5, 6])
        answers += engine.generate(prompts[-1:], 12, scoring=Scoring())
    assert answers[-1].cached_tokens == 160
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_follows(answer, prompt, plain(qwen, prompt + answer.tokens))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_qwen3_differs_from_plain_rope_only_beyond_the_trained_length(tmp_path, family):
    folder = tiny_checkpoint(tmp_path, family, dual_chunk_attention_config=CHUNKS)
    [ids] = random_prompts([130])
    actual, usual = driver.logprobs(driver.load(folder), ids), reference_logprobs(folder, ids)
    driver.assert_close(actual, plain(folder, ids))
    driver.assert_close(actual[:TRAINED], usual[:TRAINED])
    assert (actual - usual)[-1].abs().max() > 0.1


def test_a_context_within_the_trained_length_keeps_ordinary_attention(qwen):
    assert driver.load(qwen, context_tokens=TRAINED).shares_prefixes
    assert not driver.load(qwen, context_tokens=TRAINED + 1).shares_prefixes


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"dual_chunk_attention_config": CHUNKS | {"local_size": 25}}, "less than half"),
        ({"dual_chunk_attention_config": {"chunk_size": 50}}, "local_size"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "cannot be combined"),
    ],
)
def test_what_cannot_work_is_refused(qwen, tmp_path, fields, words):
    folder = shutil.copytree(qwen, tmp_path / "model")
    driver.edit_config(folder, **fields)
    with pytest.raises(LaunchError, match=words):
        driver.load(folder)
