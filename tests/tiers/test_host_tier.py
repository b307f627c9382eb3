"""Prefixes come back from host memory, in every KV layout, and change no answer."""

import pytest

from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from tests.drafting.drafts import blurred_copy, speculating
from tests.harness import random_prompts, request
from tests.media.inline import Inline
from tests.media.tiny_media import part, picture, saved, tiny_seer
from tests.tiers.engines import (
    PROMPTS,
    SMALL,
    WHOLE_PAGES,
    assert_plain,
    cached,
    evict,
    jobs,
    tiered,
)
from tests.tiny import is_greedy, reference_greedy, tiny_checkpoint


@pytest.mark.parametrize(
    ("family", "policy"),
    [
        ("llama", "write_back"),
        ("gemma3", "write_through"),
        ("deepseek_v3", "write_through"),
        ("qwen3_5", "write_back"),
    ],
)
def test_an_evicted_prefix_gives_the_same_answer(tmp_path, family, policy):
    model = tiny_checkpoint(tmp_path, family)
    with tiered(model, hicache_write_policy=policy, depth=2) as engine:
        assert_plain(model, engine.run(jobs()))
        evict(engine)
        assert not engine.scheduler._cache.lookup(jobs()[0].tokens, b"").length
        again = engine.run(jobs())
    assert cached(again) == WHOLE_PAGES
    assert_plain(model, again)


@pytest.mark.slow
def test_a_pipeline_saves_a_reply_only_once_its_drafts_are_in_place(tmp_path):
    """Earlier stages move a tree's accepted path when they next hear of it."""
    model = tiny_checkpoint(tmp_path / "model")
    drafts = speculating("STANDALONE", blurred_copy(model, tmp_path / "draft"), (4, 3, 10))
    with tiered(model, pp_size=2, page_size=1, **drafts) as engine:
        turns = []
        for prompt in random_prompts([5] * 24):
            # A reply that ends at its length has only chains in its last steps, so these stop.
            stop = reference_greedy(model, prompt, 6)[-1]
            turns.append(prompt + engine.generate([prompt], 40, stop_token_ids=(stop,))[0].tokens)
        before = engine.run(jobs(turns))
        evict(engine)
        after = engine.run(jobs(turns))
    assert cached(after) == [len(turn) - 1 for turn in turns]
    for turn, one, other in zip(turns, before, after, strict=True):
        assert is_greedy(model, turn, other.tokens)
        assert one.scores.logprobs == pytest.approx(other.scores.logprobs, abs=2e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_hicache": True, "disable_radix_cache": True}, "need the prefix cache"),
        ({"hicache_storage_backend": "file"}, "needs --enable-hierarchical-cache"),
        ({"hicache_storage_backend": "mooncake"}, "choose from file, hf3fs, valkey"),
        ({"disaggregation_mode": "prefill", "dp": 2}, "takes no --dp-size"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(LaunchError, match=message):
        ServerArgs("model", **options)


@pytest.mark.parametrize(
    ("ratio", "policy", "warns"),
    [(0.5, "write_through", True), (0.5, "write_back", False), (2, "write_through", False)],
)
def test_a_tier_that_adds_no_room_is_warned_of(tiny_model, caplog, ratio, policy, warns):
    with tiered(tiny_model, hicache_ratio=ratio, hicache_write_policy=policy):
        assert ("no larger than the KV pool" in caplog.text) == warns


def test_more_than_the_free_memory_is_refused(tiny_model):
    with pytest.raises(LaunchError, match="Lower --hicache-size"):
        tiered(tiny_model, hicache_size=10**6)


@pytest.mark.slow
def test_an_image_comes_back_only_for_the_same_pixels(tmp_path):
    tiny_seer(tmp_path, "qwen3_vl")
    options = SMALL | {"enable_hierarchical_cache": True, "hicache_ratio": 8, "page_size": 4}
    with Inline(tmp_path, **options) as engine:

        def ask(seed):
            parts = [part("image", saved(picture(seed))), {"type": "text", "text": "Look. " * 9}]
            return engine.run([engine.request(parts)])[0]

        first = ask(1)
        evict(engine)
        other, again = ask(2), ask(1)
    assert other.cached_tokens + 16 < again.cached_tokens
    assert again.scores.logprobs == pytest.approx(first.scores.logprobs, abs=2e-4)


@pytest.mark.slow
def test_a_drafter_that_only_one_rank_holds_keeps_its_pages_in_bfloat16(tiny_model):
    options = speculating("STANDALONE", tiny_model, (3, 1, 4)) | {"dtype": "bfloat16"}
    with tiered(tiny_model, tp_size=2, **options) as engine:
        job = [request(PROMPTS[0], 13)]
        engine.run(job)
        [before] = engine.run(job)
        evict(engine)
        assert not engine.scheduler._cache.lookup(job[0].tokens, b"").length
        [after] = engine.run(job)
    assert (after.cached_tokens, after.tokens) == (96, before.tokens)
    assert after.finish.decode_steps == before.finish.decode_steps < 8
