import json
from collections import Counter

import pytest

from headrace.bench import loogle, report
from headrace.bench.datasets import draw_samples
from headrace.bench.options import Workload
from headrace.bench.records import read_records
from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.text.tokenizer import Tokenizer

RECORDS = [{"text": "café\u2028你好"}, {"text": "two"}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
PAIRS = [{"Q": "Who's there?", "A": "A fox", "S": ["..."]}, {"Q": "How many?", "A": 3}]


@pytest.fixture(scope="module")
def words(tiny_model):
    return Tokenizer.load(ServerArgs(tiny_model))


@pytest.fixture
def draw(tiny_model, words):
    return lambda **options: draw_samples(Workload(**options), words, ServerArgs(tiny_model))


@pytest.fixture
def saved(tmp_path):
    def save(content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (path := tmp_path / "data.json").write_bytes(data)
        return str(path)

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    ["\n".join(LINES), "\r\n{}\r\n \r\n\ufeff{}\r\n".format(*LINES), json.dumps(RECORDS, indent=1)],
)
def test_a_file_reads_the_same_however_it_was_saved(saved, text, encoding):
    assert read_records(saved(text.encode(encoding))) == RECORDS


@pytest.mark.parametrize(
    ("dataset", "content", "message"),
    [
        ("sharegpt", b'{"a": 1}\n\n{"a": \n', "line 4"),
        ("sharegpt", b'{"a": "caf\xe9"}', "not UTF-8"),
        ("sharegpt", [{"messages": []}], "record 1, is not in ShareGPT's format"),
        ("loogle", [{"input": "text", "qa_pairs": "exit()"}], "not in LooGLE's format"),
        ("loogle", [{"input": "text", "qa_pairs": "none"}], "no questions"),
    ],
)
def test_a_wrong_file_is_explained(draw, saved, dataset, content, message):
    with pytest.raises(LaunchError, match=message):
        draw(dataset_name=dataset, dataset_path=saved(content))


def test_an_unreachable_hub_names_the_alternatives(draw, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(LaunchError, match=r"--dataset-path.*--dataset-name random"):
        draw()


def test_sharegpt_asks_for_as_many_tokens_as_the_reply_has(draw, saved, words):
    turns = [["Hello world!", "The quick brown fox"], ["alone"], ["a", "too short a prompt"]]
    path = saved([{"conversations": [{"value": text} for text in texts]} for texts in turns])
    (sample,) = draw(dataset_path=path)
    assert sample.prompt == "Hello world!"
    assert sample.output_tokens == len(words.reference.encode("The quick brown fox"))


@pytest.mark.parametrize("dataset", ["random", "random-ids"])
def test_random_lengths_span_the_range_and_follow_the_seed(draw, words, dataset):
    options = {"random_input_len": 20, "random_output_len": 8, "random_range_ratio": 0.5}
    samples = draw(dataset_name=dataset, num_prompts=200, **options)
    tokens = words.reference.encode if dataset == "random" else list
    assert {len(tokens(sample.prompt)) for sample in samples} == set(range(10, 21))
    assert {sample.output_tokens for sample in samples} == set(range(4, 9))
    assert samples == draw(dataset_name=dataset, num_prompts=200, **options)
    assert samples != draw(dataset_name=dataset, num_prompts=200, seed=2, **options)


def test_groups_share_a_prefix(draw):
    samples = draw(dataset_name="generated-shared-prefix", gsp_num_groups=3)
    assert list(Counter(s.prompt.partition("\n\n")[0] for s in samples).values()) == [16] * 3
    assert len({sample.prompt for sample in samples}) == 48


@pytest.mark.parametrize(
    "records",
    [
        *([{"input": "Text", "qa_pairs": form(PAIRS)}] for form in (list, repr, json.dumps)),
        [{"context": "Text", "question": pair["Q"], "answer": pair["A"]} for pair in PAIRS],
    ],
)
def test_every_form_of_loogle_gives_the_same_questions(saved, records):
    assert loogle.read_questions(saved(records)) == [
        loogle.Question("Text", "Who's there?", "A fox"),
        loogle.Question("Text", "How many?", "3"),
    ]


def test_figures_by_hand():
    outcomes = [
        report.Outcome("a fox", None, "The Fox!", 10, 4, 3, 0.1, 0.5, [0.1, 0.3]),
        report.Outcome("lazy dog", None, "one lazy cat", 20, 0, 1, 0.3, 0.3),
        report.Outcome("fox", "HTTP 503", "fox", 99, 0, 99, 9.0, 9.0, [9.0]),
    ]
    figures = report.totals(outcomes, 2.0) | report.latencies(outcomes, 2.0)
    expected = {
        "completed": 2,
        "failed": 1,
        "input_throughput": 15,
        "output_throughput": 2,
        "concurrency": 0.4,
        "mean_ttft_ms": 200,
        "mean_tpot_ms": 200,
        "p99_itl_ms": 298,
        "median_e2e_latency_ms": 400,
        "f1": (1 + 0.4 + 0) / 3,
        "exact_match": 1 / 3,
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
