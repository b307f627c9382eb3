"""Finds the fastest tiles for each product of a layer, which `kernels/gpu/tiling.py` sums up.

Usage: python benchmarks/tiles.py SHAPE [--tokens 1 16 ...] [--compile I/N]

Kernels overlap their neighbours, so each candidate is timed inside a graph of whole layers, with
the best tiles so far for the other products. Prints one JSON line for each product and number of
tokens: microseconds a layer by candidate, fastest first. `--compile` only fills Triton's cache
with the I-th of N shares, so that several processes can prepare a run.
"""

import argparse
import json
from dataclasses import astuple, replace
from itertools import product

import numpy as np
import torch
import triton
from replayed import replay_us
from shapes import SHAPES

from headrace.kernels.gpu import GpuOps, hopper, tiling
from headrace.kernels.gpu.products import Tiles
from headrace.kernels.operands import Heads, Layout, Norm, Paging, Rope, Tokens

DEVICE, DTYPE, PAGE = torch.device("cuda"), torch.bfloat16, 16
STACK_BYTES = 300e6  # well beyond the L2 cache
SHARED_BYTES = 220_000
BLOCKS = {
    16: [(16, 256), (32, 128), (32, 256), (64, 128), (128, 128)],
    32: [(16, 256), (32, 128), (64, 128), (128, 128)],
    64: [(16, 256), (32, 128), (64, 64), (64, 128), (128, 64), (256, 64)],
    128: [(32, 128), (64, 64), (128, 64), (256, 64)],
}


def vector_candidates(matrix):
    for outputs, inputs, warps in (
        (2, 1024, 4), (2, 1024, 2), (2, 2048, 4), (4, 512, 4), (4, 1024, 4), (4, 1024, 2),
        (4, 2048, 8), (8, 512, 4), (8, 1024, 4), (8, 1024, 8), (16, 1024, 8),
    ):  # fmt: skip
        if inputs <= matrix.inputs:
            yield Tiles(1, outputs, inputs, warps=warps)
        if inputs < matrix.inputs and outputs <= 4:
            yield Tiles(1, outputs, inputs, warps=warps, prefetched=4096)


def candidates(tokens, matrix):
    if tokens == 1:
        yield from vector_candidates(matrix)
        return
    yield None  # cuBLAS
    tallest = min(max(triton.next_power_of_2(tokens), 16), 128)
    for height in {tallest, 64 if 32 <= tokens <= 512 else tallest}:
        for (outputs, inputs), splits in product(BLOCKS[height], (1, 2, 4)):
            programs = triton.cdiv(tokens, height) * triton.cdiv(matrix.outputs, outputs) * splits
            few = programs < 60 or (splits > 1 and (programs > 600 or matrix.gated))
            if few or (programs > 1500 and outputs < 128):
                continue
            stage_bytes = 2 * inputs * (height + outputs)
            warps = 8 if height * outputs >= 128 * 128 else 4
            for room in (SHARED_BYTES // 2, SHARED_BYTES):
                if (stages := min(room // stage_bytes, 6)) >= 3:
                    early = 512 if tokens <= 512 else 0
                    yield Tiles(height, outputs, inputs, splits, warps, stages, early)


class Stack:
    """Layers of one shape, and the model's head."""

    def __init__(self, config, layers=None):
        self.ops = ops = GpuOps(DEVICE, DTYPE)
        self.hidden, inner = config["hidden_size"], config["intermediate_size"]
        queries, keys = config["num_attention_heads"], config["num_key_value_heads"]
        dim = config.get("head_dim", self.hidden // queries)
        self.heads = Heads(queries, keys, dim)
        sizes = {
            "qkv": ((queries + 2 * keys) * dim, self.hidden, False),
            "output": (self.hidden, queries * dim, False),
            "up": (2 * inner, self.hidden, True),
            "down": (self.hidden, inner, False),
        }
        layer_bytes = sum(2 * outputs * inputs for outputs, inputs, _ in sizes.values())
        layers = layers or max(int(STACK_BYTES / layer_bytes), 3)
        self.layers = [{n: self.matrix(*s) for n, s in sizes.items()} for _ in range(layers)]
        self.head = self.matrix(config["vocab_size"], self.hidden, False)
        self.norm = Norm(ops.zeros((self.hidden,), DTYPE) + 1, 1e-6)
        self.rope = Rope(torch.rand(1024, dim, device=DEVICE))
        self.chosen = {}
        names = {size[:2]: name for name, size in sizes.items()}

        def choose(matrix):
            return self.chosen[names.get((matrix.outputs, matrix.inputs), "head")]

        self.defaults = tiling.vector_tiles, tiling.fast_tiles
        tiling.vector_tiles = choose
        tiling.fast_tiles = lambda chip, tokens, matrix: choose(matrix)

    def matrix(self, outputs, inputs, gated):
        matrix = self.ops.matrix(outputs, inputs, gated)
        matrix.weight.normal_(0, 0.02)
        return matrix

    def prepare(self, count):
        """Decoding rows, with few enough keys that the products show."""
        ops, keys = self.ops, 256 if count <= 16 else 16
        rows = np.arange(count, dtype=np.int32)
        layout = Layout(rows, np.ones_like(rows), np.full_like(rows, keys), count)
        work = torch.from_numpy(ops.divide_attention(self.heads, layout)).to(DEVICE)
        table = torch.arange(count * keys // PAGE, device=DEVICE).int().view(count, -1)
        self.paging = Paging(table, PAGE, work)
        self.pages = ops.pages(self.heads, table.numel(), PAGE).normal_()
        self.tokens = replace(Tokens.zeros(count, DEVICE), rows=torch.from_numpy(rows).to(DEVICE))
        for column in self.tokens.positions, self.tokens.places, self.tokens.visible:
            column.fill_(keys - 1)
        self.tokens.ancestors.fill_(1)
        self.x = torch.randn(count, self.hidden, device=DEVICE, dtype=DTYPE)
        self.products = dict(self.layers[0])
        if count <= 512:
            self.products["head"] = self.head
            self.logits = ops.zeros((count, self.head.outputs), torch.float32)
        vector, fast = self.defaults
        for name, matrix in self.products.items():
            self.chosen[name] = vector(matrix) if count == 1 else fast(ops._chip, count, matrix)

    def run(self, name):
        ops, x, place = self.ops, self.x.clone(), (self.heads, self.pages, self.paging, self.tokens)
        if name == "head":
            ops.logits(x, self.head, self.norm, self.logits)
            return
        for layer in self.layers:
            queries = ops.store_kv(ops.linear(x, layer["qkv"], norm=self.norm), *place, self.rope)
            ops.linear(ops.attend(queries, *place, 0.1), layer["output"], add_to=x)
            inner = ops.linear(x, layer["up"], norm=self.norm, activation="silu")
            ops.linear(inner, layer["down"], add_to=x)

    def time_us(self, name):
        time_us = replay_us(self.ops.record(lambda: self.run(name)))
        return round(time_us / (1 if name == "head" else len(self.layers)), 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 32, 64, 128, 256, 2048])
    parser.add_argument("--compile", type=lambda text: tuple(map(int, text.split("/"))))
    args = parser.parse_args()
    hopper.usable = lambda *_: False  # its kernels would be taken in place of these tiles
    stack = Stack(SHAPES[args.shape], layers=args.compile and 1)
    for tokens in args.tokens:
        stack.prepare(tokens)
        for name, matrix in stack.products.items():
            times, usual = {}, stack.chosen[name]
            for tiles in dict.fromkeys([usual, *candidates(tokens, matrix)]):
                if args.compile and tiles and hash(tiles) % args.compile[1] != args.compile[0]:
                    continue
                stack.chosen[name] = tiles
                stack.run(name)
                times[tiles] = 0 if args.compile else stack.time_us(name)
            ranked = sorted(times, key=times.get)
            stack.chosen[name] = usual if args.compile else ranked[0]
            found = {str(tiles and astuple(tiles)): times[tiles] for tiles in ranked}
            print(json.dumps({"tokens": tokens, "product": name, "us": found}), flush=True)


if __name__ == "__main__":
    main()
