"""A tiny Whisper against Transformers: on each set of kernels, and through its route."""

import json

import openai
import pytest
import torch

from headrace.kernels.reference import Ops
from headrace.media.decode import split_at_pauses
from headrace.text.marks import Attachment
from tests.media.inline import Inline
from tests.media.older import skip_if_older
from tests.media.tiny_media import RATE, assert_greedy, noise, recording, tiny_whisper
from tests.server.running import Server

START = [384, 385, 387, 389]


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    model, processor = tiny_whisper(folder)

    def features(samples):
        return processor(samples, sampling_rate=RATE, return_tensors="pt")["input_features"]

    return folder, model, processor, features


def run_and_compare(whisper, engine, new_tokens):
    _, model, _, features = whisper
    cases = [(noise(1, 0.9), START), (noise(2, 0.3), START), (noise(1, 0.9), [388, 9, 8, *START])]
    heard = [[Attachment("audio", recording(samples), "audio_data")] for samples, _ in cases]
    requests = [
        engine.request(prompt, new_tokens, attachments=clip)
        for (_, prompt), clip in zip(cases, heard, strict=True)
    ]
    answers = engine.run(requests, steps_between=1)
    for (samples, prompt), answer in zip(cases, answers, strict=True):
        ids = torch.tensor([prompt + answer.tokens[:-1]])
        with torch.no_grad():
            logits = model(features(samples), decoder_input_ids=ids).logits
        assert_greedy(answer, logits[0, -new_tokens:].log_softmax(-1))
    return answers


@pytest.mark.parametrize(
    "options",
    [{"depth": 2}, {"ops": Ops(torch.device("cpu"), torch.float32), "page_size": 1}],
    ids=["tuned", "reference"],
)
def test_clips_match_transformers_in_chunks_in_a_batch_and_from_the_cache(whisper, options):
    with Inline(whisper[0], chunked_prefill_size=23, max_running_requests=4, **options) as engine:
        run_and_compare(whisper, engine, 30)
        assert all(answer.cached_tokens >= 48 for answer in run_and_compare(whisper, engine, 30))
        assert engine.encodings.runs == 2


@pytest.mark.slow
def test_clips_match_transformers_on_the_triton_kernels(whisper):
    from tests.kernels.gpu_cases import DEVICE, GpuOps

    plain = {"disable_cuda_graph": DEVICE.type == "cpu", "max_running_requests": 4}
    with Inline(whisper[0], ops=GpuOps(DEVICE, torch.float32), **plain) as engine:
        run_and_compare(whisper, engine, 4)


@pytest.fixture(scope="module")
def server(whisper, tmp_path_factory):
    skip_if_older()
    flags = "--max-total-tokens", "4096", "--mm-workers", "1"
    folder = tmp_path_factory.mktemp("transcriber")
    with Server(folder, whisper[0], *flags, engine="headrace.engine.process") as server:
        yield server.until_ready()


@pytest.fixture(scope="module")
def transcribe(server):
    url = f"http://127.0.0.1:{server.port}/v1"
    with openai.OpenAI(base_url=url, api_key="-", max_retries=0) as client:
        yield lambda file, **form: client.audio.transcriptions.create(model="-", file=file, **form)


def test_a_long_recording_is_transcribed_clip_by_clip(whisper, transcribe):
    _, model, processor, features = whisper
    data = recording(samples := noise(5, 2.2))
    clips = [features(samples[clip]) for clip in split_at_pauses(samples, RATE, RATE)]
    language = {385: "en", 386: "fr"}[int(model.detect_language(clips[0]))]
    texts = [
        processor.decode(model.generate(clip, language=language, task="transcribe")[0])
        for clip in clips
    ]
    text = "".join(texts).strip()

    reply = transcribe(data, response_format="verbose_json")
    assert (reply.text, reply.language, reply.duration) == (text, language, 2.2)
    assert [segment.text for segment in reply.segments] == texts and len(set(texts)) == 3
    assert transcribe(data).usage.seconds == 3
    assert transcribe(data, response_format="text") == text
    *deltas, done = transcribe(data, stream=True)
    assert "".join(event.delta for event in deltas) == done.text == text
    assert transcribe(data, language="fr").text != transcribe(data, language="en").text
    assert transcribe(data, prompt="Hello").text != text


@pytest.mark.parametrize(
    ("file", "form", "complaint"),
    [
        (b"no sound at all", {}, "file: it is not one of WAV"),
        (recording(noise(0, 0.1)), {"language": "xx"}, "language can be en, fr"),
        (recording(noise(0, 0.1)), {"response_format": "srt"}, "response_format"),
        (recording(noise(0, 0.1)), {"timestamp_granularities": ["word"]}, "no timestamps"),
    ],
    ids=["file", "language", "format", "words"],
)
def test_a_bad_form_is_refused(transcribe, file, form, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        transcribe(file, **form)


def test_other_bodies_and_routes_say_what_is_needed(server):
    route, form = "/v1/audio/transcriptions", {"content-type": "multipart/form-data; boundary=x"}
    replies = {
        "multipart/form-data": server.call(route, {"file": "a.wav"}),
        "not a valid form": server.call(route, b"rubbish", headers=form),
        "needs one recording": server.call("/generate", {"text": "Hi"}),
    }
    for complaint, reply in replies.items():
        assert reply.status == 400 and complaint in json.dumps(reply.json)
    assert "Traceback" not in server.log
