"""What a JSON grammar on every stream costs a whole engine.

Usage: python benchmarks/grammar_cost.py FOLDER [--tokenizer HuggingFaceTB/SmolLM3-3B]

FOLDER is a shape from `shapes.py`, served with dummy weights. The same 64 streams decode without a
grammar and with two schemas that cannot end in time. Jump-forward is off, so all take the same
steps. Random weights would never close a string, so each schema has a way to make them:

- `plain`: a logit bias favours the closing tokens. Its cost counts against the grammar.
- `bounded`: every string runs into a `maxLength`, near which masks cost the most.
"""

import argparse
import json
import statistics
import time
from itertools import count

import numpy as np
from grammar_masks import ITEM
from transformers import AutoTokenizer

from headrace.core.options import ServerArgs
from headrace.core.request import Grammar, Request, Sampling
from headrace.engine.wiring import build

STREAMS, PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 64, 128, 256, 3
SHORT_TEXT = {"type": "string", "maxLength": 60}
SHORT_ITEM = ITEM | {
    "properties": ITEM["properties"] | {"name": SHORT_TEXT, "description": SHORT_TEXT}
}
CLOSING_BIASES = {'",': 8.0, ",": 5.0}
KEYS = count()


def list_of(item):
    schema = {"type": "array", "items": item, "minItems": NEW_TOKENS}
    return Grammar(kind="json_schema", source=json.dumps(schema))


def step_ms(loop, grammar, biases, new_tokens):
    """The mean of the steps in which every stream decodes."""
    for _ in range(STREAMS):
        key = next(KEYS)
        prompt = np.random.default_rng(key).integers(30_000, size=PROMPT_TOKENS, dtype=np.int32)
        sampling = Sampling(
            max_new_tokens=new_tokens, temperature=0.7, top_p=0.9, seed=key, logit_bias=biases
        )
        loop.scheduler.add(Request(key=key, tokens=prompt, sampling=sampling, grammar=grammar))
    times = []
    while not loop.scheduler.idle:
        loop.step()
        if (outputs := loop.scheduler.take_outputs()) is None:
            continue
        assert all(finish.reason == "length" for finish in outputs.finishes), outputs.finishes
        if len(outputs.keys) == STREAMS:
            times.append(time.perf_counter())
    return 1000 * (times[-1] - times[0]) / (len(times) - 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM3-3B")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    options = {
        "tokenizer_path": args.tokenizer,
        "disable_jump_forward": True,
        # The shape's own end token may be text in this tokenizer, such as a quote that JSON needs.
        "json_model_override_args": {"eos_token_id": tokenizer.eos_token_id},
    }
    assembly = build(ServerArgs(args.folder, load_format="dummy", **options))
    ids = tokenizer.convert_tokens_to_ids(list(CLOSING_BIASES))
    kinds = {
        "no grammar": (None, ()),
        "plain": (list_of(ITEM), tuple(zip(ids, CLOSING_BIASES.values(), strict=True))),
        "bounded": (list_of(SHORT_ITEM), ()),
    }
    for grammar, biases in kinds.values():  # compiles the grammar and the kernels
        step_ms(assembly.loop, grammar, biases, 32)
    rounds = []
    for _ in range(ROUNDS):
        rounds.append([step_ms(assembly.loop, *each, NEW_TOKENS) for each in kinds.values()])
        print("round:", *(f"{time_ms:.3f}" for time_ms in rounds[-1]), flush=True)
    assembly.close()
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for name, time_ms in zip(kinds, medians, strict=True):
        print(f"{name}: {time_ms:.3f} ms a step; ratio {time_ms / medians[0]:.3f}")


if __name__ == "__main__":
    main()
