"""What JSON grammars add to a step of many streams: `python benchmarks/grammar_masks.py`.

There is no model. Each stream follows a document of its own, one token a step, and only the
grammar's part of the step is timed. On a GPU the host's time runs beside the forward pass.
"""

import argparse
import json
import random
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from headrace.core.capacity import Capacity
from headrace.core.options import ServerArgs
from headrace.core.plan import Arrival
from headrace.core.request import Grammar, Request, Sampling
from headrace.decoding import Grammars, Nodes, Outcome
from headrace.engine.fitting.devices import choose_ops
from headrace.kernels.operands import Accepted, RowState, Trees

WORDS = ("water", "wheel", "channel", "mill", "stone", "river", "grain", "upper", "lower", "gate")
ITEM = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "description": {"type": "string"},
        "quantity": {"type": "integer"},
        "condition": {"enum": ["new", "used"]},
    },
    "required": ["name", "description", "quantity", "condition"],
    "additionalProperties": False,
}
GRAMMAR = Grammar(kind="json_schema", source=json.dumps({"type": "array", "items": ITEM}))
WIDTH = 32


def document(rng):
    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    rows = (
        (words(3), words(20), rng.randrange(500), rng.choice(["new", "used"])) for _ in range(40)
    )
    return json.dumps([dict(zip(ITEM["required"], row, strict=True)) for row in rows])


def seat_streams(grammars, streams):
    prompt, sampling = np.zeros(1, np.int32), Sampling(max_new_tokens=1000)
    for row in range(streams):
        request = Request(key=row, tokens=prompt, sampling=sampling, grammar=GRAMMAR)
        while not grammars.acquire(request):
            time.sleep(0.01)
        grammars.admit([Arrival(row=row, request=request, tokens=prompt, computed=0)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokenizer", default="HuggingFaceTB/SmolLM3-3B", help="folder or Hub name"
    )
    parser.add_argument("--streams", type=int, default=64)
    args = parser.parse_args()
    folder = args.tokenizer
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["tokenizer*.json"])
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    streams, vocab_size, steps = args.streams, tokenizer.get_vocab_size(), 300
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    ops = choose_ops(device, torch.float32, deterministic=False)
    capacity = Capacity((), (), 16, streams, 4096, vocab_size, 256, 256, max_width=WIDTH)
    zeros, drafts = ops.zeros((streams,), torch.int32), ops.zeros((streams, WIDTH), torch.int32)
    state = RowState(zeros, drafts, drafts.long())
    grammars = Grammars(ops, capacity, state, ServerArgs(folder))
    start = time.perf_counter()
    seat_streams(grammars, streams)
    print(f"{vocab_size} tokens on {device}; first grammar in {time.perf_counter() - start:.1f} s")

    texts = [document(random.Random(row)) for row in range(streams)]
    encodings = tokenizer.encode_batch(texts, add_special_tokens=False)
    tokens = torch.tensor(
        [each.ids[:steps] for each in encodings], dtype=torch.int32, device=device
    )
    rows, trees = np.arange(streams, dtype=np.int32), np.arange(streams)
    nodes = Nodes(zeros, zeros, zeros, zeros, Trees(*[zeros] * 4), rows, np.ones_like(rows))
    logits, outcome = ops.zeros((streams, vocab_size), torch.float32), Outcome()
    applying_ms, host_ms = [], []
    mask_logits = ops.mask_logits

    def timed_mask_logits(*operands):
        start = time.perf_counter()
        mask_logits(*operands)
        applying_ms.append(1000 * (time.perf_counter() - start))

    ops.mask_logits = timed_mask_logits
    for gained in tokens.T.contiguous():
        accepted = Accepted(zeros + 1, gained[:, None], drafts)
        start = time.perf_counter()
        grammars.prepare(rows)
        grammars.adjust(logits, nodes, trees)
        grammars.observe(nodes, trees, accepted)(outcome)
        host_ms.append(1000 * (time.perf_counter() - start) - applying_ms[-1])
    grammars.close()
    assert not outcome.failures, outcome.failures
    for name, times in (("matching and filling masks", host_ms), ("mask_logits", applying_ms)):
        median, mean = statistics.median(times), statistics.mean(times)
        print(
            f"{name}: host ms a step: median {median:.2f}, mean {mean:.2f}, most {max(times):.1f}"
        )


if __name__ == "__main__":
    main()
