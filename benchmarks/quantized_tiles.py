"""Times the tiles of quantized products, which `kernels/gpu/quantized/tiling.py` chooses among.

Usage: python benchmarks/quantized_tiles.py SHAPE [--codings fp8 int4] [--tokens 1 16 ...]

Each product is timed inside a graph of whole layers without attention, with the best plans so far
for the others. Prints one JSON line for each product: microseconds a layer by plan, fastest first.
`total_ms` compares all layers with the chosen plans, the best ones, and unquantized. Kernels are
compiled on every core first; `--seconds` then bounds the timing.
"""

import argparse
import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple
from functools import cache
from itertools import product

import torch
import triton
from replayed import replay_us
from shapes import SHAPES

from headrace.kernels.coding import Coding
from headrace.kernels.gpu import GpuOps, hopper
from headrace.kernels.gpu.products import Tiles
from headrace.kernels.gpu.quantized import tiling
from headrace.kernels.gpu.quantized.tiling import Plan
from headrace.kernels.operands import Norm

DEVICE, DTYPE = torch.device("cuda"), torch.bfloat16
STACK_WEIGHTS = 600e6  # beyond the L2 cache even at 4 bits
CODINGS = {
    "fp8": Coding("fp8", rounds_inputs=True),
    "fp8-block": Coding("fp8", 128, rounds_inputs=True),
    "int8": Coding("int8", rounds_inputs=True),
    "int4": Coding("int4", 128, offsets=True, precision="float16"),
    "mxfp4": Coding("fp4", 32, precision="bfloat16"),
}
CHOOSE = tiling.product


def candidates(tokens, coding):
    if tokens == 1:
        for rows, warps in (4, 4), (8, 2), (8, 4), (16, 2), (16, 4):
            yield Plan(Tiles(1, rows, 128, warps=warps, prefetched=4096))
    height = min(max(triton.next_power_of_2(tokens), 16), 128)
    rounds = coding.rounds_inputs and tokens > 1
    shapes = [(64, 1, 2), (64, 2, 1), (64, 2, 2), (64, 4, 2), (128, 1, 2), (128, 4, 1)]
    for outputs, splits, neighbours in shapes if tokens <= 128 else [(128, 1, 1), (256, 1, 1)]:
        stage_bytes = 128 * (height * (2 - rounds) + outputs * coding.bytes_per_weight)
        stages = min(int(210_000 / neighbours / stage_bytes), 10)
        yield Plan(Tiles(height, outputs, 128, splits, outputs // 16, stages, 1024), rounds)
    if tokens > 16:
        yield Plan(None, rounds and not coding.group)


class Stack:
    def __init__(self, shape, coding, filled=True):
        config, self.ops = SHAPES[shape], GpuOps(DEVICE, DTYPE)
        self.hidden, inner = config["hidden_size"], config["intermediate_size"]
        heads, keys = config["num_attention_heads"], config["num_key_value_heads"]
        dim = config.get("head_dim", self.hidden // heads)
        self.sizes = {
            "qkv": ((heads + 2 * keys) * dim, self.hidden, False),
            "output": (self.hidden, heads * dim, False),
            "up": (2 * inner, self.hidden, True),
            "down": (self.hidden, inner, False),
        }
        count = max(int(STACK_WEIGHTS / sum(a * b for a, b, _ in self.sizes.values())), 3)
        self.layers = [
            [self.ops.matrix(*size, CODINGS.get(coding)) for size in self.sizes.values()]
            for _ in range(count if filled else 1)
        ]
        for layer, index in product(self.layers if filled else [], range(4)):
            outputs, inputs = layer[index].outputs, layer[index].inputs
            layer[index].write(0, torch.randn(outputs, inputs, device=DEVICE) * 0.01)
        self.norm = Norm(torch.ones(self.hidden, dtype=DTYPE, device=DEVICE), 1e-6)

    def run(self, x, plans):
        by_size = {self.sizes[name][:2]: plan for name, plan in plans.items()}
        tiling.product = lambda chip, tokens, matrix, *rest: (
            by_size.get((matrix.outputs, matrix.inputs)) or CHOOSE(chip, tokens, matrix, *rest)
        )
        for qkv, output, up, down in self.layers:
            mixed = self.ops.linear(x, qkv, norm=self.norm)[:, : output.inputs]
            self.ops.linear(mixed, output, add_to=x)
            inner = self.ops.linear(x, up, norm=self.norm, activation="silu")
            self.ops.linear(inner, down, add_to=x)

    def layer_us(self, tokens, plans):
        x = torch.randn(tokens, self.hidden, device=DEVICE, dtype=DTYPE)
        try:
            replay = self.ops.record(lambda: self.run(x.clone(), plans))
        except triton.OutOfResources:
            return float("inf")
        return round(replay_us(replay) / len(self.layers), 1)


@cache
def empty_stack(shape, coding):
    return Stack(shape, coding, filled=False)


def compile_plan(shape, coding, tokens, plan):
    stack = empty_stack(shape, coding)
    stack.layer_us(tokens, dict.fromkeys(stack.sizes, plan))


def label(plan):
    return f"{astuple(plan.tiles) if plan.tiles else 'library'}{' rounded' * plan.rounds}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--codings", nargs="+", choices=CODINGS, default=["fp8", "int4"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 64, 2048])
    parser.add_argument("--seconds", type=float, default=25)
    args = parser.parse_args()
    hopper.usable = lambda *_: False  # its kernels would be taken in place of these tiles
    cases = list(product(args.codings, args.tokens))
    jobs = [
        (args.shape, c, t, plan) for c, t in cases for plan in (None, *candidates(t, CODINGS[c]))
    ]
    with ProcessPoolExecutor(min(os.cpu_count(), 16), multiprocessing.get_context("fork")) as pool:
        list(pool.map(compile_plan, *zip(*jobs, strict=True)))

    stacks = {coding: Stack(args.shape, coding) for coding in (None, *args.codings)}
    deadline = time.monotonic() + args.seconds
    for coding, tokens in cases:
        stack, best = stacks[coding], {}
        for name in stack.sizes if time.monotonic() < deadline else ():
            plans = [None, *candidates(tokens, CODINGS[coding])]
            times = sorted(
                ((stack.layer_us(tokens, best | {name: p}), p) for p in plans), key=lambda x: x[0]
            )
            best[name] = times[0][1]
            found = {label(plan) if plan else "chosen": us for us, plan in times}
            print(json.dumps({"coding": coding, "tokens": tokens, name: found}), flush=True)
        runs = {"chosen": (stack, {}), "best": (stack, best), "unquantized": (stacks[None], {})}
        layers = SHAPES[args.shape]["num_hidden_layers"]
        total_ms = {
            k: round(s.layer_us(tokens, p) * layers / 1000, 3) for k, (s, p) in runs.items()
        }
        print(json.dumps({"coding": coding, "tokens": tokens, "total_ms": total_ms}), flush=True)


if __name__ == "__main__":
    main()
