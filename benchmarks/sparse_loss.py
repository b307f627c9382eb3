"""Measures what double sparsity costs in perplexity.

Usage: python -m benchmarks.sparse_loss [MODEL] [--cases CHANNELS:KEYS:RECENT ...]

The text is the reference manual that comes with Python: one part calibrates the channels, and
others are scored. Of each, the start is a prompt with dense attention. The last 512 tokens
attend as they would in decoding, each to its own keys. It runs the PyTorch twins in float32.
"""

import argparse
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer
from tqdm import tqdm

from headrace.kernels.long_context import Sparsity
from headrace.kernels.reference import sparse
from headrace.layers.attention import mix_plainly
from headrace.layers.sparsity import full_layers
from headrace.models import open_checkpoint
from headrace.training.channels import calibrate, steps
from tests.models.driver import load

CASES = ["32:256:32", "16:256:32", "16:512:64", "16:256:0"]
CALIBRATED, SCORED = "specialnames", ("compound", "types", "string-methods")


def each_token_sparsely(sparsity):
    def mix(layer, queries, pages, paging, tokens):
        # On copies, so that the pages stay in the order in which the prompt left them.
        keys, values = pages.unbind(1)
        order = sparsity.order.long()
        keys = keys.take_along_dim(order[None, :, None], 3)
        queries = queries.view(len(queries), len(order), -1, order.shape[1])
        queries = queries.take_along_dim(order[None, :, None], 3).flatten(1)
        rest = sparsity, (keys, values), paging.table[0], layer.scale
        pieces = zip(queries.split(32), (tokens.places + 1).split(32), strict=True)
        return torch.cat([sparse.attend_heavy(*piece, *rest) for piece in pieces])

    return mix


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--tokens", type=int, default=4608, help="a multiple of 512")
    args = parser.parse_args()
    [words] = open_checkpoint(args.model).repository.fetch(["tokenizer.json"])
    encode = Tokenizer.from_file(str(words)).encode
    model = load(args.model, context_tokens=args.tokens)
    layers = full_layers(model)
    found = calibrate(model, [encode(topics[CALIBRATED]).ids[: args.tokens]])

    mixes = {"dense": dict.fromkeys(layers, mix_plainly)}
    for case in args.cases:
        sizes = [*map(int, case.split(":"))]
        mixes[case] = {n: each_token_sparsely(Sparsity(found[n, "qk"], *sizes)) for n in layers}

    def predict(name, batch):
        for number, layer in layers.items():
            layer.mix = mixes[name][number]
        return model.forward(batch)

    losses, agreed = {name: [] for name in mixes}, {name: [] for name in mixes}
    for topic in tqdm(SCORED, "Scoring", unit=" texts"):
        ids = encode(topics[topic]).ids[: args.tokens + 1]
        assert len(ids) > args.tokens, f"{topic} is too short"
        *prompt, last = steps(model, ids[:-1])
        for batch in prompt:
            predict("dense", batch)
        targets, firsts = torch.tensor(ids[-len(last.tokens.ids) :]), {}
        logits = torch.empty(len(targets), model.vocab_size)
        for name in mixes:
            model.logits(predict(name, last), logits)
            losses[name].append(torch.nn.functional.cross_entropy(logits, targets))
            firsts[name] = logits.argmax(1)
            agreed[name].append((firsts[name] == firsts["dense"]).float().mean())
    for name in mixes:
        perplexity, same = torch.stack(losses[name]).mean().exp(), torch.stack(agreed[name]).mean()
        print(f"{name:10} perplexity {perplexity:.3f}  same first choice {same:.1%}")


if __name__ == "__main__":
    main()
