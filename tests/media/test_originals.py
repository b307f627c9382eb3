"""InternVLChat and DeepSeek-VL2 in their makers' layouts, against plain forward passes."""

import pytest

from headrace.core.errors import LaunchError, RequestError
from tests.media.inline import Inline
from tests.media.test_seers import OPENING, QUESTION
from tests.media.tiny_media import assert_greedy, film, part, picture, saved
from tests.media.tiny_originals import ORIGINALS, tiny_original
from tests.models.driver import edit_config, edit_tensors
from tests.ranks.teams import placed


def contents(name):
    """What a user says: texts, pictures and lists of frames."""
    opening, question = OPENING["text"], QUESTION["text"]
    wide, tall, small = picture(1, 75, 48), picture(2, 30, 64), picture(3, 20, 20)
    yield [opening, wide, question]
    yield [tall, question, small, question]
    yield [wide, tall, small, question]
    yield [question]
    if name.startswith("intern"):
        yield [[small, picture(4, 20, 20)], question, small]


def as_parts(content):
    def as_part(each):
        if isinstance(each, list):
            return part("video", film(each)[0])
        return (
            {"type": "text", "text": each} if isinstance(each, str) else part("image", saved(each))
        )

    return list(map(as_part, content))


def check(engine, plain, name):
    requests = [engine.request(as_parts(content)) for content in contents(name)]
    answers = engine.run(requests)
    for content, request, answer in zip(contents(name), requests, answers, strict=True):
        ids, logits = plain.run(content, answer.tokens)
        assert request.tokens.tolist() == ids
        assert_greedy(answer, logits.log_softmax(-1))
    return answers


@pytest.mark.parametrize("name", ORIGINALS)
def test_answers_match_in_chunks_in_a_batch_and_from_the_cache(tmp_path, name):
    plain = tiny_original(tmp_path, name)
    options = {"chunked_prefill_size": 23, "max_running_requests": 6, "depth": 2}
    with Inline(tmp_path / "model", **options) as engine:
        check(engine, plain, name)
        runs = engine.encodings.runs
        assert check(engine, plain, name)[0].cached_tokens > 48
        assert engine.encodings.runs == runs


@pytest.mark.slow
@pytest.mark.parametrize("tp_size", [2, 4])
def test_internlm2s_grouped_heads_are_divided_among_ranks(tmp_path, tp_size):
    plain = tiny_original(tmp_path, name := "internvl-internlm2")
    with Inline(tmp_path / "model", **placed({"tp_size": tp_size})) as engine:
        check(engine, plain, name)


def test_options_limit_the_tiles_or_are_refused(tmp_path):
    parts, options = as_parts([picture(1, 75, 48)]), {"image": {"max_patches": 1}}
    for name in ("internvl-qwen2", "deepseek-vl2-tiny"):
        tiny_original(tmp_path / name, name)
    with Inline(tmp_path / "internvl-qwen2/model", mm_process_config=options) as engine:
        assert len(engine.request(parts).media[0].places) == 9
    with (
        Inline(tmp_path / "deepseek-vl2-tiny/model", mm_process_config=options) as engine,
        pytest.raises(RequestError, match="max_patches"),
    ):
        engine.request(parts)


def test_a_tower_that_does_not_fit_stops_the_launch(tmp_path):
    tiny_original(tmp_path, "internvl-internlm2")
    model = tmp_path / "model"
    edit_tensors(model, lambda t: t.update({"mlp1.2.bias": t.pop("mlp1.1.bias")}))
    with pytest.raises(LaunchError, match=r"mlp1\.1\.bias, mlp1\.2\.bias"):
        Inline(model)
    with Inline(model, load_format="dummy") as engine:
        [answer] = engine.run([engine.request(as_parts([picture(1)]))])
        assert answer.finish.reason == "length"
    edit_config(model, ps_version="v1")
    with pytest.raises(LaunchError, match="ps_version"):
        Inline(model)
