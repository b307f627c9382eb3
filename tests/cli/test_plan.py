"""`headrace plan`, against sums worked out from public models' dimensions."""

import json
import re

import pytest

from headrace.cli.plan import plan
from headrace.core.errors import LaunchError

GIB, SPEED = 2**30, 3350e9
COMMON = {"torch_dtype": "bfloat16", "max_position_embeddings": 32768, "rms_norm_eps": 1e-5}
LLAMA_8B = COMMON | {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
}
MISTRAL_7B = LLAMA_8B | {"model_type": "mistral", "vocab_size": 32000, "sliding_window": 4096}
MIXTRAL = MISTRAL_7B | {"model_type": "mixtral", "sliding_window": None}
MIXTRAL |= {"num_local_experts": 8, "num_experts_per_tok": 2}
TOKEN_BYTES = 32 * 2 * 8 * 128 * 2  # of KV, in all three


@pytest.fixture
def planned(tmp_path, capsys):
    def run(config, line):
        """The figures of each layout that fits, and all that was printed."""
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert plan([str(tmp_path), *line.split()]) == 0
        text = capsys.readouterr().out
        rows = (re.split(" {2,}", row) for row in text.splitlines() if row.startswith("--"))
        return {name: [float(c.replace(",", "")) for c in cells] for name, *cells in rows}, text

    return run


def test_a_dense_model_on_one_gpu_and_on_two(planned):
    weight_bytes = 2 * 8_030_261_248
    read_bytes = weight_bytes - 2 * 128256 * 4096
    pool = (76 * GIB - weight_bytes) // (16 * TOKEN_BYTES) * 16
    rows, kv_bytes = pool // 4096, 4096 * TOKEN_BYTES
    alone, together = (round(n * SPEED / (read_bytes + n * kv_bytes)) for n in (1, rows))
    found, text = planned(LLAMA_8B, "--gpus 1 --gpu-memory 80")
    assert found == {"--tp 1": [15.0, pool, rows, alone, together]}
    assert text.startswith("Estimates") and "Nothing here was measured" in text

    found, _ = planned(LLAMA_8B, "--gpus 2 --gpu-memory 80")
    assert found["--dp 2"] == pytest.approx([15.0, pool, 2 * rows, alone, 2 * together], abs=1)
    halved = (76 * GIB - weight_bytes / 2) / (TOKEN_BYTES / 2)
    for layout, speed in (("--tp 2", 2 * alone), ("--pp 2", alone)):
        weights, tokens, _, stream, _ = found[layout]
        assert (weights, tokens) == (7.5, pytest.approx(halved, abs=32))
        assert stream == pytest.approx(speed, abs=1)


def test_a_servers_flags_count(planned):
    line = "--gpus 1 --gpu-memory 80 --dtype float32 --mem-fraction 0.5 --max-running-requests 3"
    weights, tokens, rows, *_ = planned(LLAMA_8B, line)[0]["--tp 1"]
    assert (weights, rows) == (29.9, 3)
    assert tokens == (40 * GIB - 4 * 8_030_261_248) // (32 * TOKEN_BYTES) * 16


def test_a_token_reads_only_its_experts_and_its_window(planned):
    found, text = planned(MIXTRAL, "--gpus 2 --gpu-memory 80 --request-tokens 16")
    active_bytes = 2 * (12_879_925_248 - 32000 * 4096)
    assert found["--pp 2"][3] == round(SPEED / (active_bytes + 16 * TOKEN_BYTES))
    all_bytes = 2 * (46_702_792_704 - 32000 * 4096)
    assert found["--pp 2"][4] == round(512 * SPEED / (all_bytes + 512 * 16 * TOKEN_BYTES))
    assert "--dp 2" not in found and "--dp 2: The weights take 87.0 GiB" in text
    # Each group has its own rows and all but the experts, of which it has half.
    own_bytes = all_bytes - 32 * 4 * 3 * 4096 * 14336 * 2
    _, _, requests, _, speed = found["--tp 2 --attn-dp-size 2 --ep 2"]
    assert (requests, speed) == (1024, round(1024 * SPEED / (own_bytes + 512 * 16 * TOKEN_BYTES)))

    short, long = (
        planned(MISTRAL_7B, f"--gpus 1 --gpu-memory 80 --request-tokens {tokens}")[0]["--tp 1"]
        for tokens in (5000, 30000)
    )
    assert short == long


def test_layouts_that_cannot_work_are_named_with_the_reason(planned):
    found, text = planned(LLAMA_8B, "--gpus 37 --gpu-memory 80")
    assert list(found) == ["--dp 37"] and "--tp 37: 32 query heads" in text


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--gpus 1 --gpu-memory 16", "(?s)no layout fits.*take 15.0 GiB"),
        ("--gpus 1 --gpu-memory 19.2", "cannot hold one request of 4,096"),
        ("--gpus 0 --gpu-memory 80", "--gpus '0' is not valid"),
        ("--gpus 1 --gpu-memory nan", "--gpu-memory 'nan' is not valid"),
        ("--gpus 1 --gpu-memory 80 --request-tokens 40000", "more than the context"),
        ("--gpus 2 --gpu-memory 80 --tp 2", "tries every --tp-size"),
        ("--gpus 1 --gpu-memory 80 --speculative-algorithm NGRAM", "does not count a drafter"),
    ],
)
def test_what_cannot_be_planned_is_refused(planned, line, words):
    with pytest.raises(LaunchError, match=words):
        planned(LLAMA_8B, line)
