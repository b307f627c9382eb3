"""Times a model's layers in a decoding step on a GPU, with dense attention and double sparsity.

Usage: python benchmarks/sparse_gain.py SHAPE [--tokens 32000] [--rows 1 4 16]

Prints one JSON line for each number of rows: milliseconds inside a graph, for all layers and for
their attention alone. Weights, keys and channels are random, so the chosen keys are scattered. To
save memory the layers take turns at three pools, each of which is larger than the L2 cache.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from replayed import replay_us
from shapes import SHAPES, write_shape

from headrace.kernels.gpu import GpuOps
from headrace.kernels.operands import Layout, Paging, Tokens
from headrace.layers.batch import Batch, GroupPages
from headrace.layers.sparsity import full_layers, sparsify
from headrace.models import build_model, load_weights, open_checkpoint
from headrace.parallel import Mesh

PAGE, POOLS = 16, 3


def time_ms(ops, run):
    run()
    return round(replay_us(ops.record(run)) / 1000, 3)


def measure(model, pools, count, length):
    ops, layers = model.ops, [block.attention for block in model.blocks]
    heads, rows = layers[0].heads, np.arange(count, dtype=np.int32)
    layout = Layout(rows, np.ones_like(rows), np.full_like(rows, length), count)
    work = torch.from_numpy(ops.divide_attention(heads, layout)).to(ops.device)
    table = torch.randperm(count * -(-length // PAGE), device=ops.device).int().view(count, -1)
    paging, tokens = Paging(table, PAGE, work), Tokens.zeros(count, ops.device)
    tokens.rows.copy_(torch.from_numpy(rows))
    for column in tokens.positions, tokens.places, tokens.visible:
        column.fill_(length - 1)
    tokens.ancestors.fill_(1)
    own = [pools[number % POOLS] for number in range(len(layers))]
    queries = ops.zeros((count, heads.query_heads * heads.head_dim), ops.dtype).normal_()

    def attend():
        for layer, pages in zip(layers, own, strict=True):
            layer.mix(layer, queries, pages, paging, tokens)

    batch = Batch(tokens, [GroupPages(own, paging)])
    return {"layers": time_ms(ops, lambda: model.forward(batch)), "attention": time_ms(ops, attend)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--tokens", type=int, default=32000)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--channels", type=int, default=32)
    parser.add_argument("--keys", type=int, default=256)
    args = parser.parse_args()
    ops = GpuOps(torch.device("cuda"), torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder:
        write_shape(args.shape, Path(folder))
        checkpoint = open_checkpoint(folder, load_format="dummy")
        model = build_model(checkpoint.config, ops, Mesh(), args.tokens)
        load_weights(model, checkpoint)
    layers = full_layers(model)
    heads, pages = layers[0].heads, max(args.rows) * -(-args.tokens // PAGE)
    pools = [ops.pages(heads, pages, PAGE).normal_() for _ in range(POOLS)]
    dense = {count: measure(model, pools, count, args.tokens) for count in args.rows}
    order = torch.rand(heads.kv_heads, heads.head_dim).argsort(1).int()
    sparsify(model, dict.fromkeys(layers, order), args.channels, args.keys, args.keys + 1)
    for count, before in dense.items():
        after = measure(model, pools, count, args.tokens)
        gains = {name: round(before[name] / after[name], 2) for name in before}
        figures = {"rows": count, "dense_ms": before, "sparse_ms": after, "gain": gains}
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
