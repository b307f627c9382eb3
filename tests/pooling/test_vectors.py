"""An engine that pools gives the vectors of Transformers, however its steps are cut."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.nn.functional import normalize

from headrace.core.errors import LaunchError, RequestError
from headrace.kernels.reference import Ops
from tests.harness import Harness, random_prompts, request
from tests.live.tending import Tended
from tests.models.driver import CPU, edit_config, edit_tensors
from tests.pooling.checkpoints import save_dense, save_model, save_modules, write_json
from tests.tiny import VOCAB_SIZE

PROMPTS = random_prompts([1, 17, 40]) + random_prompts([3, 30], shared=48, seed=1)
MODES = {
    "cls": lambda x: x[0],
    "max": lambda x: x.amax(0),
    "mean": lambda x: x.mean(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x: torch.tensor(np.average(x, 0, range(1, len(x) + 1))).float(),
    "lasttoken": lambda x: x[-1],
}


def pool(engine, prompts=PROMPTS):
    whole = engine.assembly.ready.pooling.bidirectional
    jobs = [replace(request(p, 0), bidirectional=((0, len(p)),) * whole) for p in prompts]
    return engine.run(jobs)


def assert_vectors(answers, expected):
    vectors = [answer.finish.pooled for answer in answers]
    np.testing.assert_allclose(vectors, torch.stack(expected), atol=2e-4)


def states(model, prompt):
    return model(torch.tensor([prompt])).last_hidden_state[0]


@pytest.mark.parametrize(
    ("model_type", "step_tokens"),
    [("bert", 90), ("roberta", 90), ("xlm-roberta", 90), ("llama", 24)],
)
def test_every_mode_then_a_dense_layer_and_a_norm(tmp_path, model_type, step_tokens):
    model = save_model(tmp_path, model_type)
    save_modules(tmp_path, {"pooling_mode": list(MODES)}, "Dense", "Normalize")
    dense = save_dense(tmp_path / "2_Dense", 64 * len(MODES), 20)
    joined = [torch.cat([mode(states(model, p)) for mode in MODES.values()]) for p in PROMPTS]
    with Harness(tmp_path, depth=2, chunked_prefill_size=step_tokens) as engine:
        for _ in range(2):
            assert_vectors(pool(engine), [normalize(dense(x).tanh(), dim=0) for x in joined])


def test_an_update_replaces_the_dense_layer_but_cannot_change_the_mode(tmp_path):
    for name, mode in ("old", "mean"), ("other", "cls"), ("new", "mean"):
        model = save_model(tmp_path / name, "bert")
        save_modules(tmp_path / name, {"pooling_mode": mode}, "Dense")
        dense = save_dense(tmp_path / name / "2_Dense", 64, 8)
    with Tended(tmp_path / "old") as engine:
        engine.load(tmp_path / "new")
        with pytest.raises(RequestError, match="differs in pooling"):
            engine.load(tmp_path / "other")
        assert_vectors(pool(engine), [dense(states(model, p).mean(0)).tanh() for p in PROMPTS])


def test_older_files_and_names_on_pytorch_kernels(tmp_path):
    model = save_model(tmp_path, "bert")
    save_modules(tmp_path, {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True})
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 80})
    edit_config(tmp_path, architectures=["BertForMaskedLM"])

    def as_first_published(tensors):
        for name in list(tensors):
            tensors["bert." + name.replace("Norm.weight", "Norm.gamma")] = tensors.pop(name)
        tensors["cls.predictions.bias"] = torch.zeros(VOCAB_SIZE)

    edit_tensors(tmp_path, as_first_published)
    expected = [torch.cat([x.amax(0), x.mean(0)]) for x in (states(model, p) for p in PROMPTS)]
    with Harness(tmp_path, ops=Ops(CPU, torch.float32)) as engine:
        assert engine.assembly.ready.context_tokens == 80
        assert_vectors(pool(engine), expected)


def test_a_generator_embeds_its_last_token_and_reuses_prefixes(tiny_model):
    from transformers import AutoModel

    model = AutoModel.from_pretrained(tiny_model).requires_grad_(False)
    with Harness(tiny_model, is_embedding=True, chunked_prefill_size=24) as engine:
        answers = pool(engine)
    assert_vectors(answers, [normalize(states(model, p)[-1], dim=0) for p in PROMPTS])
    assert answers[-1].cached_tokens == 48


def test_a_decoder_that_is_not_causal_sees_ahead(tmp_path):
    model = save_model(tmp_path, "llama", is_causal=False)
    save_modules(tmp_path, {"pooling_mode": "cls"})
    with Harness(tmp_path) as engine:
        assert_vectors(pool(engine), [states(model, prompt)[0] for prompt in PROMPTS])


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta", "llama", "gpt2"])
def test_classifiers_give_the_logits_of_transformers(tmp_path, model_type):
    model = save_model(tmp_path, model_type, labels="abc")
    with Harness(tmp_path, enable_deterministic_inference=True) as engine:
        answers, [alone] = pool(engine), pool(engine, PROMPTS[2:3])
    assert_vectors(answers, [model(torch.tensor([prompt])).logits[0] for prompt in PROMPTS])
    assert alone.finish.pooled.tolist() == answers[2].finish.pooled.tolist()


def test_qwen_rewards_come_from_two_layers(tmp_path):
    model = save_model(tmp_path, "qwen2", num_key_value_heads=2)
    head = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    edit_config(tmp_path, architectures=["Qwen2ForRewardModel"])
    edit_tensors(tmp_path, lambda tensors: tensors.update(head.state_dict(prefix="score.")))
    with Harness(tmp_path) as engine:
        assert_vectors(pool(engine), [head(states(model, p)[-1]).detach() for p in PROMPTS])


def test_a_vector_that_is_not_finite_fails_alone(tmp_path):
    model = save_model(tmp_path, "bert")
    edit_tensors(tmp_path, lambda t: t["embeddings.word_embeddings.weight"][2].fill_(torch.nan))
    with Harness(tmp_path) as engine:
        broken, *others = pool(engine, [[5, 2, 5], *PROMPTS])
    assert (broken.finish.status, broken.finish.pooled) == (500, None)
    assert_vectors(others, [normalize(states(model, p)[0], dim=0) for p in PROMPTS])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [{"tp_size": 2}, {"pp_size": 2}], ids=str)
def test_several_ranks_give_the_same_logits(tmp_path, ranks):
    model = save_model(tmp_path, "bert", labels="abc")
    with Harness(tmp_path, **ranks) as engine:
        assert_vectors(pool(engine), [model(torch.tensor([p])).logits[0] for p in PROMPTS])


def test_what_cannot_be_honoured_is_refused_by_name(tmp_path):
    def refused(words, **options):
        with pytest.raises(LaunchError, match=words):
            Harness(tmp_path, **options)

    save_model(tmp_path, "bert")
    refused("--speculative-algorithm", speculative_algorithm="NGRAM")
    refused("position_embedding_type", json_model_override_args={"position_embedding_type": "x"})
    save_modules(tmp_path, {}, "LSTM")
    refused("LSTM")
    save_modules(tmp_path, {"pooling_mode": "median"}, "Dense")
    refused("pooling_mode")
    save_modules(tmp_path, {}, "Dense")
    save_dense(tmp_path / "2_Dense", 64, 8, activation="own.Function")
    refused("activation_function")
