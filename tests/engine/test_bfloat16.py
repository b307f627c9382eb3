"""Every architecture errs in bfloat16 about as little as Transformers does, on a GPU if any.

Each case goes through chunks, a cache hit and batched decoding. Errors are against float32, and
their medians are compared, since a rounding may send a token to another expert.
"""

import numpy as np
import pytest
import torch

from headrace.core.request import Scoring
from headrace.engine.fitting import devices
from headrace.kernels.reference import Ops
from headrace.kernels.replay import Buckets
from headrace.text.intake import Logprobs
from headrace.text.marks import Attachment
from tests.engine.test_fallback import MODELS as FALLBACKS
from tests.harness import Harness, random_prompts
from tests.media import tiny_media
from tests.media.inline import Inline
from tests.media.test_originals import as_parts, contents
from tests.media.test_seers import conversations, reference_inputs
from tests.media.test_whisper import START
from tests.media.tiny_originals import ORIGINALS, tiny_original
from tests.pooling.checkpoints import save_model, save_modules
from tests.pooling.test_vectors import pool
from tests.tiny import FAMILIES, HYBRIDS, reference_model, tiny_checkpoint

pytestmark = pytest.mark.slow

OPTIONS = {
    "dtype": "bfloat16",
    "depth": 2,
    "chunked_prefill_size": 48,
    "max_running_requests": 16,
    "max_total_tokens": 4096,
}
TOP = 8
DECODERS = {name: (name, {}, {}) for name in (*FAMILIES, *HYBRIDS)}
DECODERS["gemma4-wide-heads"] = "gemma4_unified", {"head_dim": 256, "global_head_dim": 512}, {}
DECODERS |= {
    f"fallback-{name}": (name, config, {"model_impl": "transformers"})
    for name, config in FALLBACKS.items()
}


@pytest.fixture(autouse=True)
def _few_graphs(monkeypatch):
    """Each size has kernels of its own to compile."""

    def choose(args, *_):
        return Buckets(() if args.disable_decode_cuda_graph else (1, 16, 48))

    monkeypatch.setattr(devices, "choose_buckets", choose)


@pytest.fixture
def hearing():
    """Options for a model with encoders, which a CPU's own kernels would run in float32."""
    if torch.cuda.is_available():
        return OPTIONS
    return OPTIONS | {"ops": Ops(torch.device("cpu"), torch.bfloat16), "disable_cuda_graph": True}


def assert_errs_no_more(ours, theirs, exact):
    ours, theirs, exact = (torch.cat([x.flatten() for x in xs]) for xs in (ours, theirs, exact))
    ratio = float((ours - exact).abs().median() / (theirs - exact).abs().median())
    print(f"{ratio:.2f} times the error of Transformers")
    assert ours.isfinite().all() and 0 < ratio < 1.5


@torch.no_grad()
def assert_scores(answers, logits_of, models):
    """`logits_of(model, index)` ends with the logits of the last token of that answer."""
    ours, exact, theirs = [], [], []
    for index, answer in enumerate(answers):
        assert answer.finish.reason == "length", answer.finish
        parts = answer.prompt_score_parts + answer.score_parts
        ids = torch.from_numpy(np.concatenate([part.top_ids for part in parts])).long()
        ours.append(torch.from_numpy(np.concatenate([part.top_logprobs for part in parts])))
        for found, model in zip((exact, theirs), models, strict=True):
            logits = logits_of(model, index)[0, -len(ids) :].float()
            found.append(logits.log_softmax(1).gather(1, ids))
    assert_errs_no_more(ours, theirs, exact)


def cold_and_warm(engine, jobs):
    scored = {"new_tokens": 24, "logprobs": Logprobs(top=TOP)}
    cold, warm = (engine.run([engine.request(**job, **scored) for job in jobs]) for _ in range(2))
    assert warm[0].cached_tokens
    return cold + warm


def with_rounded(model, folder):
    return model, tiny_media.as_published(type(model).from_pretrained(folder, dtype=torch.bfloat16))


@pytest.mark.parametrize("name", DECODERS)
def test_decoders(tmp_path, name):
    family, config, options = DECODERS[name]
    folder = tiny_checkpoint(tmp_path, family, **config)
    prompts = random_prompts(range(69, 129, 5))
    with Harness(folder, **OPTIONS | options) as engine:
        engine.generate([prompt[:65] for prompt in prompts], 1)
        answers = engine.generate(prompts, 24, scoring=Scoring(prompt_from=66, top=TOP))
    assert all(answer.cached_tokens == 64 for answer in answers)

    def logits_of(model, index):
        ids = torch.tensor([prompts[index] + answers[index].tokens[:-1]])
        return model(ids, use_cache=False).logits

    models = [reference_model(str(folder), dtype) for dtype in (torch.float32, torch.bfloat16)]
    assert_scores(answers, logits_of, models)


@pytest.mark.parametrize("family", tiny_media.CONFIGS)
def test_families_that_see_or_hear(tmp_path, family, hearing):
    model, processor = tiny_media.tiny_seer(tmp_path, family)
    cases = [case for case in conversations(family) if case[1]]
    with Inline(tmp_path, **hearing) as engine:
        answers = cold_and_warm(engine, [{"prompt": parts} for parts, _ in cases])

    def logits_of(model, index):
        inputs = reference_inputs(processor, *cases[index % len(cases)]).to(model.dtype)
        return model(**tiny_media.continued(inputs, answers[index].tokens), use_cache=False).logits

    assert_scores(answers, logits_of, with_rounded(model, tmp_path))


@pytest.mark.parametrize("name", ORIGINALS)
def test_original_layouts(tmp_path, name, hearing):
    """A plain forward pass stands in for Transformers."""
    plain, cases = tiny_original(tmp_path, name), list(contents(name))
    with Inline(tmp_path / "model", **hearing) as engine:
        answers = cold_and_warm(engine, [{"prompt": as_parts(content)} for content in cases])

    def logits_of(dtype, index):
        return plain.run(cases[index % len(cases)], answers[index].tokens, dtype)[1][None]

    assert_scores(answers, logits_of, (torch.float32, torch.bfloat16))


def test_whisper(tmp_path, hearing):
    model, processor = tiny_media.tiny_whisper(tmp_path)
    clips = [tiny_media.noise(seed, 0.3 * seed) for seed in (1, 2, 3)]
    heard = [[Attachment("audio", tiny_media.recording(clip), "audio_data")] for clip in clips]
    with Inline(tmp_path, **hearing) as engine:
        answers = cold_and_warm(engine, [{"prompt": START, "attachments": x} for x in heard])

    def logits_of(model, index):
        inputs = processor(clips[index % 3], sampling_rate=tiny_media.RATE, return_tensors="pt")
        ids = torch.tensor([START + answers[index].tokens[:-1]])
        return model(**inputs.to(model.dtype), decoder_input_ids=ids).logits

    assert_scores(answers, logits_of, with_rounded(model, tmp_path))


@pytest.mark.parametrize("classifies", [False, True], ids=["mean", "classifier"])
@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta", "llama"])
@torch.no_grad()
def test_models_that_pool(tmp_path, model_type, classifies):
    model = save_model(tmp_path, model_type, labels="abcdefghijklmnop" * classifies)
    if not classifies:
        save_modules(tmp_path, {"pooling_mode": "mean"})
    prompts = random_prompts(range(1, 70 if model_type == "llama" else 48, 3))
    with Harness(tmp_path, **OPTIONS) as engine:
        ours = [torch.tensor(answer.finish.pooled) for answer in pool(engine, prompts)]

    def vector(model, prompt):
        output = model(torch.tensor([prompt]))
        return (output.logits if classifies else output.last_hidden_state[0]).float().mean(0)

    exact, theirs = ([vector(each, p) for p in prompts] for each in with_rounded(model, tmp_path))
    assert_errs_no_more(ours, theirs, exact)
