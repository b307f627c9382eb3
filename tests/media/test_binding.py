"""Each medium reaches its own place in a prompt, and no cache gives one another's answer."""

import numpy as np
import pytest
import torch
from PIL import Image

from headrace.core.errors import LaunchError, RequestError
from headrace.text.marks import MARKS, Attachment
from tests.media.inline import Inline
from tests.media.older import skip_if_older
from tests.media.tiny_media import IMAGE, film, part, picture, saved, tiny_seer

ONE, TWO = (part("image", saved(picture(seed))) for seed in (1, 2))
FRAMED = "<|vision_start|><image><|vision_end|>"


def text(words):
    return {"type": "text", "text": words}


def images(*sources):
    return [Attachment("image", source, "image_data") for source in sources]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_seer(folder := tmp_path_factory.mktemp("seer"), "qwen3_vl")
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    with Inline(folder, limit_mm_data_per_request={"image": 2}) as engine:
        yield engine


def test_other_pixels_another_shape_or_another_salt_miss_the_cache(engine):
    wide = picture(7, 64, 32)
    tall = Image.frombytes("RGB", (32, 64), wide.tobytes())
    prompt, runs = f"{FRAMED} What is it?", engine.encodings.runs
    requests = [
        engine.request(prompt, attachments=images(image), namespace=(salt, None))
        for image, salt in [(wide, None), (picture(8, 64, 32), None), (tall, None), (wide, "a")]
    ]
    assert len({request.tokens.tobytes() for request in requests}) == 1
    answers = [engine.run([request])[0] for request in requests]
    assert [answer.cached_tokens for answer in answers] == [0] * 4
    assert len({answer.scores.logprobs[0] for answer in answers[:3]}) == 3
    [moved] = engine.run([engine.request(f"Look: {prompt}", attachments=images(wide))])
    assert (moved.cached_tokens, engine.encodings.runs) == (0, runs + 4)


def test_text_and_token_ids_with_or_without_grown_placeholders_are_one_prompt(engine):
    video = Attachment("video", film([picture(seed, 32, 32) for seed in range(4)])[0], "video_data")
    given = {"attachments": [*images(picture(1)), video]}
    prompt = f"<|vision_start|><video><|vision_end|> and {FRAMED}?"
    wanted = engine.request(prompt, **given)
    for ids in (engine.intake._tokenizer.reference.encode(prompt), wanted.tokens.tolist()):
        request = engine.request(ids, **given)
        assert np.array_equal(request.tokens, wanted.tokens)
        assert np.array_equal(request.positions, wanted.positions)


@pytest.mark.parametrize(
    ("prompt", "given", "complaint"),
    [
        ([ONE, text("and <image>")], [], "cannot also have <image>"),
        ([ONE, text(MARKS["image"])], [], "cannot also have"),
        (FRAMED * 2, images(picture(1)), "has 1 of kind image, but its prompt has 2"),
        ("Nothing", images(picture(1)), "has 1 of kind image, but its prompt has 0"),
        ([5, IMAGE, IMAGE], images(picture(1)), "but its prompt has 2"),
        ([IMAGE, [5]], images(picture(1)), "token ids run from 0"),
        ([ONE, TWO, ONE], [], "may have 2 of kind image"),
        ([part("audio", b"RIFF")], [], "takes no audio"),
        ([ONE, part("image", b"rubbish")], [], r"content\[1\]: it is not one of JPEG"),
        ([{"type": "image_url", "image_url": {}}], [], "needs a URL"),
    ],
)
def test_a_mismatch_is_refused(engine, prompt, given, complaint):
    with pytest.raises(RequestError, match=complaint):
        engine.request(prompt, attachments=given)


def test_a_mark_typed_without_media_stays_text(engine):
    request = engine.request([text(MARKS["image"])])
    assert MARKS["image"] in engine.intake._tokenizer.reference.decode(request.tokens.tolist())


def test_the_smallest_media_are_served(engine):
    sizes = [(1, 1), (3, 3), (1, 90)]
    parts = [part("image", saved(picture(0, *size))) for size in sizes]
    parts += [part("video", film([picture(0, 32, 32)] * frames)[0]) for frames in (1, 3)]
    answers = engine.run([engine.request([each]) for each in parts])
    assert [answer.finish.reason for answer in answers] == ["length"] * 5


def test_a_failing_encoder_costs_only_its_request_and_is_tried_again(engine, monkeypatch):
    good, bad = ([part("image", saved(picture(30, width)))] for width in (32, 64))
    encode = engine.encodings._encode
    with monkeypatch.context() as patch:
        patch.setattr(engine.encodings, "_encode", lambda *given: encode(*given)[:16])
        answers = engine.run([engine.request(bad), engine.request(good)])
    assert [answer.finish.reason for answer in answers] == ["error", "length"]
    assert engine.run([engine.request(bad)])[0].finish.reason == "length"


def test_a_medium_that_exhausts_the_encoders_memory_gets_a_413_alone(engine, monkeypatch):
    large, small = ([part("image", saved(picture(31, width)))] for width in (64, 32))
    encode = engine.encodings._encode

    def within_memory(kind, inputs):
        if inputs["count"] > 16:
            raise torch.OutOfMemoryError
        return encode(kind, inputs)

    monkeypatch.setattr(engine.encodings, "_encode", within_memory)
    refused, served = (x.finish for x in engine.run([engine.request(large), engine.request(small)]))
    assert (refused.status, served.reason) == (413, "length")
    assert "ran out of memory on this image" in refused.message


def test_without_room_requests_take_turns_and_truncation_spares_media(engine, folder):
    prompts = [[ONE], [TWO, ONE], [text("Hi")], [TWO]]
    wanted = engine.run([engine.request(prompt) for prompt in prompts])
    with Inline(folder, mm_cache_mb=0, allow_auto_truncate=True, context_length=96) as small:
        answers = small.run([small.request(prompt) for prompt in prompts])
        assert [each.tokens for each in answers] == [each.tokens for each in wanted]
        runs = small.encodings.runs
        for prompt in ([ONE], [TWO], [ONE]):
            small.run([small.request(prompt)])
        assert small.encodings.runs >= runs + 2
        with pytest.raises(RequestError, match="media cannot be cut"):
            small.request([ONE, TWO, ONE, TWO])


def test_processor_options_set_the_size_of_images_and_the_frames_of_videos(engine, folder):
    video = part("video", film([picture(seed, 32, 32) for seed in range(8)])[0])
    smaller = {"size": {"shortest_edge": 64, "longest_edge": 384}}
    options = {"image": smaller, "video": {"fps": 1, "max_frames": 2}}
    with Inline(folder, mm_process_config=options) as reduced:
        requests = [each.request([ONE, video]) for each in (engine, reduced)]
    assert [[len(each.places) for each in one.media] for one in requests] == [[24, 16], [6, 16]]


def test_without_the_extra_text_is_served_and_media_name_it(engine, folder, monkeypatch):
    skip_if_older()
    [wanted] = engine.run([engine.request([text("Hi")])])
    monkeypatch.setattr("headrace.core.media.version", lambda _: "5.17.0")
    with Inline(folder) as blind:
        assert blind.run([blind.request([text("Hi")])])[0].tokens == wanted.tokens
        with pytest.raises(RequestError, match=r"headrace\[media\] \(transformers 5.27"):
            blind.request([ONE])
    with pytest.raises(LaunchError, match="Cannot serve media"):
        Inline(folder, enable_multimodal=True)
