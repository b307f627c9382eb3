"""Times the products of a layer with adapters, for several `Blocks` of `kernels/gpu/low_rank.py`.

Usage: python benchmarks/lora_tiles.py SHAPE [--tokens 64 1088] [--adapters 8] [--rank 16]

Kernels overlap their neighbours, so a graph of whole layers is timed, without their attention.
Prints one JSON line for each number of tokens: microseconds a layer without LoRA, with the usual
blocks, and with one of their fields changed.
"""

import argparse
import json
from dataclasses import replace

import numpy as np
import torch
from lora import DENSE, projections
from replayed import replay_us
from shapes import SHAPES
from triton.runtime.errors import OutOfResources

from headrace.kernels.gpu import GpuOps, low_rank
from headrace.layers.linear import ColumnLinear, RowLinear
from headrace.layers.lora import AdapterSlots
from headrace.layers.mlp import MLP
from headrace.layers.sharding import Share
from headrace.layers.weights import Scope
from headrace.parallel import Mesh

OTHER_VALUES = {
    "tokens": (16, 32, 64),
    "ranks": (16, 64),
    "inputs": (64, 128, 256),
    "splits": (2, 4, 8, 16),
    "stages": (2, 3, 5),
    "outputs": (64, 128, 256, 512),
    "warps": (4, 8),
}
STACK_BYTES = 1.5e9  # so that the adapters too come from memory, and not from the L2 cache
DECODING_ROWS = 64


class Stack:
    def __init__(self, ops, config, slots=None):
        sizes = {name.rpartition(".")[2]: size for name, size in projections(config).items()}
        (self.hidden, self.queries), inner = sizes["o_proj"], config["intermediate_size"]
        qkv = [(name, Share.whole(sizes[name][0])) for name in ("q_proj", "k_proj", "v_proj")]
        self.ops, self.slots, self.layers = ops, slots, []
        scope = Scope(ops, Mesh(), 1, adapters=slots)
        layer_bytes = sum(2 * outputs * inputs for outputs, inputs in sizes.values())
        for layer in range(min(int(STACK_BYTES / layer_bytes) + 1, config["num_hidden_layers"])):
            at = scope / layer
            output = RowLinear(at / "o_proj", Share.whole(self.queries), self.hidden)
            mlp = MLP(at, self.hidden, inner, "silu")
            self.layers.append((ColumnLinear(at, self.hidden, qkv), output, mlp))
        for weight in scope.weights:
            weight.target.weight.normal_(0, 0.02)
        self.norm = scope.rms_norm(self.hidden, 1e-6)
        self.norm.weight.fill_(1)
        if slots:
            slots.allocate()
            slots.storage.normal_(0, 0.02)

    def choose_adapters(self, tokens):
        """Decoding rows with adapters at random, and any more tokens as one prompt."""
        token_slots = np.zeros(tokens, np.int16)
        rows = tokens if tokens <= 4 * DECODING_ROWS else DECODING_ROWS
        token_slots[:rows] = np.random.default_rng(0).integers(self.slots.count, size=rows)
        layout = self.slots.layout(tokens)
        layout.write(buffer := np.empty(layout.size, np.int32), token_slots)
        self.slots.read_tiles_from(torch.from_numpy(buffer).to(self.ops.device))

    def time_us(self, tokens):
        given = torch.randn(tokens, self.hidden, device=self.ops.device, dtype=self.ops.dtype)
        if self.slots:
            self.choose_adapters(tokens)

        def run():
            x = given.clone()
            for qkv, output, mlp in self.layers:
                output(qkv(x, self.norm)[:, : self.queries], add_to=x)
                mlp(x, self.norm, add_to=x)

        run()
        return round(replay_us(self.ops.record(run), 20) / len(self.layers), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=DENSE)
    parser.add_argument("--tokens", type=int, nargs="+", default=[64, 1088])
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    args = parser.parse_args()
    ops, config = GpuOps(torch.device("cuda"), torch.bfloat16), SHAPES[args.shape]
    base = Stack(ops, config)
    adapted = Stack(ops, config, AdapterSlots(ops, args.adapters, args.rank, None))
    choose_usual = low_rank.choose_blocks
    for tokens in args.tokens:
        usual = choose_usual(tokens, False)
        candidates = {"usual": usual} | {
            f"{field}={value}": replace(usual, **{field: value})
            for field, values in OTHER_VALUES.items()
            for value in values
            if value != getattr(usual, field)
        }
        times = {"base": base.time_us(tokens)}
        for name, blocks in candidates.items():
            low_rank.choose_blocks = lambda *_, blocks=blocks: blocks
            try:
                times[name] = adapted.time_us(tokens)
            except OutOfResources:
                times[name] = None
        print(json.dumps({"tokens": tokens, "us": times}), flush=True)


if __name__ == "__main__":
    main()
