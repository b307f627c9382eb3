"""The routes and `Engine` methods of models that pool, against Transformers."""

import asyncio
from contextlib import closing

import numpy as np
import pytest
import torch
from openai import OpenAI
from torch.nn.functional import normalize
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from headrace import Engine
from headrace.engine.api.link import ENGINE_MODULE
from tests.pooling.checkpoints import save_model
from tests.server.running import Server, check_described, eventually
from tests.server.sweeping import sweep

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Cats sleep a lot.",
    "Berlin has 3,520,031 inhabitants.",
    "",
    "Größe 你好 🙂",
    "word " * 200,
]


@torch.no_grad()
def embeddings(texts, **cut):
    batch = AutoTokenizer.from_pretrained(EMBEDDER)(texts, padding=True, return_tensors="pt", **cut)
    states = AutoModel.from_pretrained(EMBEDDER)(**batch).last_hidden_state
    return normalize((states * batch["attention_mask"][..., None]).sum(1)).numpy()


@torch.no_grad()
def logits(texts, **cut):
    tokenizer = AutoTokenizer.from_pretrained(RANKER)
    batch = tokenizer([QUERY] * len(texts), texts, padding=True, return_tensors="pt", **cut)
    return AutoModelForSequenceClassification.from_pretrained(RANKER)(**batch).logits[:, 0].numpy()


def serve(folder, model, *flags):
    return Server(folder, model, "--device", "cpu", *flags, engine=ENGINE_MODULE)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("embedder"), EMBEDDER) as server:
        yield server.until_ready()
        assert server.call("/health_generate").status == 200
        assert "Traceback" not in server.log


def test_embeddings_are_those_of_the_reference(embedder):
    query, *expected = embeddings([QUERY, *TEXTS])
    with OpenAI(base_url=f"http://127.0.0.1:{embedder.port}/v1", api_key="none") as client:
        reply = client.embeddings.create(model="any", input=TEXTS)
    np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-5)
    ids = AutoTokenizer.from_pretrained(EMBEDDER)(TEXTS)["input_ids"]
    assert reply.usage.prompt_tokens == sum(map(len, ids))

    short = embedder.call("/v1/embeddings", {"input": [{"text": QUERY}], "dimensions": 8}).json
    wanted = query[:8] / np.linalg.norm(query[:8])
    np.testing.assert_allclose(short["data"][0]["embedding"], wanted, atol=1e-4)
    native = embedder.call("/encode", {"input_ids": ids[0], "rid": "mine"}).json
    np.testing.assert_allclose(native["embedding"], expected[0], atol=1e-5)
    assert native["meta_info"]["id"] == "mine"
    assert embedder.call("/model_info").json["is_generation"] is False

    [best] = embedder.call("/v1/rerank", {"query": QUERY, "documents": TEXTS, "top_n": 1}).json
    for path, reply in {"/v1/embeddings": short, "/encode": native, "/v1/rerank": [best]}.items():
        check_described(embedder, path, reply)
    assert (best["index"], best["document"]) == (1, TEXTS[1])
    assert best["score"] == pytest.approx(query @ expected[1], abs=1e-5)


def test_each_document_takes_a_rid(embedder):
    body = {"query": QUERY, "documents": [*TEXTS[:2], TEXTS[0]], "rid": ["cats", "people", "same"]}
    ranked = embedder.call("/v1/rerank", body).json
    assert {each["index"]: each["meta_info"]["id"] for each in ranked} == dict(
        enumerate(body["rid"])
    )
    assert ranked[0]["index"] == 1


def test_an_abort_gives_a_status_that_no_router_tries_again(embedder):
    embedder.call("/pause_generation", {"mode": "in_place"})
    with closing(embedder.open("/v1/embeddings", {"input": "a"})) as waiting:
        eventually(lambda: embedder.call("/v1/loads").json["loads"][0]["num_waiting_reqs"])
        embedder.call("/abort_request", {"abort_all": True})
        embedder.call("/continue_generation", {})
        assert waiting.getresponse().status == 400


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {"input": []}, "input is empty"),
        ("/v1/embeddings", {"input": [[]]}, "input is empty"),
        ("/v1/embeddings", {"input": [30522]}, "30522"),
        ("/v1/embeddings", {"input": [1, "a"]}, "each prompt of input"),
        ("/v1/embeddings", {"input": [{"text": "a", "image": "x"}]}, "each prompt of input"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "at most 384"),
        ("/v1/embeddings", {"input": ["a", "a " * 255]}, "context length is 256 tokens"),
        ("/encode", {"text": "a", "image_data": "x"}, "image_data"),
        ("/encode", {"text": ["a", "b"], "rid": ["x", "x"]}, "rid"),
        ("/v1/classify", {"input": "a"}, "no labels"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "instruct": "c"}, "instruct"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "lora_path": "c"}, "lora_path"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "model": f"{EMBEDDER}:c"}, "adapter"),
        ("/v1/embeddings", {"input": "a", "model": f"{EMBEDDER}:c"}, "adapter"),
        ("/generate", {"text": "a"}, "cannot generate"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "generate"),
    ],
)
def test_bad_input_is_named(embedder, path, body, words):
    reply = embedder.call(path, body)
    assert reply.status == 400 and words in reply.json["message"]


def test_any_value_in_any_field_is_served_or_refused(embedder):
    sweep(embedder, "/v1/embeddings", {"input": "a"})
    sweep(embedder, "/encode", {"text": "a"})
    sweep(embedder, "/v1/rerank", {"query": "a", "documents": ["b"]})


def test_a_cross_encoder_scores_pairs_and_cuts_the_longer_text(tmp_path):
    with serve(tmp_path, RANKER, "--context-length", "64", "--allow-auto-truncate") as server:
        expected = logits(TEXTS, truncation=True, max_length=64)
        body = {"query": QUERY, "documents": TEXTS, "return_documents": False}
        ranked = server.until_ready().call("/v1/rerank", body).json
        pairs = [[QUERY, text] for text in TEXTS[:2]]
        raw = server.call("/classify", {"text": pairs}).json
        classified = server.call("/v1/classify", {"input": pairs}).json
        check_described(server, "/v1/classify", classified)
        named = classified["data"][1]
        sweep(server, "/v1/classify", {"input": "a"})
    assert [each["index"] for each in ranked] == np.argsort(-expected).tolist()
    np.testing.assert_allclose([each["score"] for each in ranked], -np.sort(-expected), atol=1e-4)
    assert "document" not in ranked[0]
    np.testing.assert_allclose([each["embedding"][0] for each in raw], expected[:2], atol=1e-4)
    chance = pytest.approx([1 / (1 + np.exp(-expected[1]))], abs=1e-5)
    assert named == {"index": 1, "label": "LABEL_0", "probs": chance, "num_classes": 1}


def test_engine_gives_rewards_at_the_last_token_that_is_not_padding(tmp_path, tiny_model):
    model = save_model(tmp_path, "llama", labels=["reward"], pad_token_id=2)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    texts = ["Hello world", "Hello world<|im_end|>", "one two"]
    expected = [model(**tokenizer(text, return_tensors="pt")).logits.item() for text in texts]
    with Engine(tmp_path, tokenizer_path=tiny_model, device="cpu") as engine:
        rewards = [reply["embedding"][0] for reply in engine.encode(texts)]
        [one] = asyncio.run(engine.async_encode(texts[0]))["embedding"]
        [pair] = engine.rerank([["one", " two"]])
        with pytest.raises(ValueError, match="pairs of texts"):
            engine.rerank(["one", "two"])
    assert [*rewards, one, pair["embedding"]] == pytest.approx(
        [*expected, expected[0], expected[2]], abs=2e-4
    )


@pytest.mark.slow
def test_qwen3_ranks_by_its_chance_of_saying_yes(tmp_path):
    from headrace.server.rerank import _ANSWER, _QUESTION
    from tests.tiny import reference_logprobs, tiny_checkpoint

    model = tiny_checkpoint(tmp_path / "model", "qwen3")
    with serve(tmp_path, model) as server:
        body = {"query": "{q}", "documents": TEXTS[:2], "instruct": "Find it"}
        ranked = server.until_ready().call("/v1/rerank", body).json
        assert "--is-embedding" in server.call("/encode", {"text": "a"}).json["message"]
    tokenizer = AutoTokenizer.from_pretrained(model)
    labels = [tokenizer.encode(word)[0] for word in ("yes", "no")]
    for each in ranked:
        ids = tokenizer.encode(_QUESTION.format("Find it", "{q}") + each["document"] + _ANSWER)
        chance = reference_logprobs(model, ids)[-1, labels].softmax(0)[0].item()
        assert each["score"] == pytest.approx(chance, abs=1e-4)
    assert len(ranked) == 2
