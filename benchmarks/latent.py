"""Times one layer of latent attention in the steps of the GPU workloads, with several blocks.

Usage: python benchmarks/latent.py [STEP ...] [--heads 16] [--usual]

Prints one JSON line for each candidate, the usual one first: microseconds a layer inside a graph,
the rate at which it reads slots and computes scores, and its distance from the usual one's result.
`choose_tuning` in `kernels/gpu/latent/launches.py` holds the choice.
"""

import argparse
import json
from dataclasses import replace

import numpy as np
import torch
from replayed import replay_us

from headrace.core.plan import SharedPrefix
from headrace.kernels.gpu import GpuOps
from headrace.kernels.gpu.latent.problem import Blocks
from headrace.kernels.operands import Heads, Latent, Layout, Norm, Paging, Rope, Tokens

DEVICE, DTYPE, PAGE = torch.device("cuda"), torch.bfloat16, 16
LATENT, ROTATED, DIM = 512, 64, 128
LAYERS = 8  # each with its own slots, so that L2 holds few of them

NARROW = [
    {"narrow": Blocks(16, 32, 4, 5, ahead=True)},
    {"narrow": Blocks(16, 32, 4, 3)},
    {"narrow": Blocks(16, 64, 8, 5)},
    {"narrow_waves": 4},
]
WIDE = [{"wide": Blocks(64, 64, 8, 3)}, {"wide": Blocks(64, 64, 8, 2, ahead=True)}]
EXPANDED = [{"expanded": Blocks(128, 64, 8, 4)}, {"expanded": Blocks(64, 64, 4, 2)}]
# By name: each row's keys, a row's new tokens, rows under one prefix and its keys, what to try.
STEPS = {
    "single": ([256], 1, (1, 0), NARROW[:3]),
    "chat": (np.linspace(600, 1700, 64), 1, (1, 0), NARROW),
    "batch": (np.linspace(200, 1600, 256), 1, (1, 0), NARROW),
    "agents": ([8192 + 192] * 256, 1, (32, 8192), WIDE),
    "prefill": ([8192], 8192, (1, 0), EXPANDED),
}


class Step:
    def __init__(self, ops, head_count, lengths, count, sharing):
        self.ops, lengths = ops, np.array(lengths, np.int32)
        self.heads = Heads(head_count, 1, LATENT + ROTATED, latent=LATENT)
        rows, (members, shared) = np.arange(len(lengths), dtype=np.int32), sharing
        groups = rows.reshape(-1, members) if shared else ()
        prefixes = [SharedPrefix(0, shared, group) for group in groups]
        self.layout = Layout(rows, np.full_like(rows, count), lengths, count * len(rows), prefixes)

        columns = np.arange(-(-lengths.max() // PAGE))
        owners = np.where(
            columns < shared // PAGE, rows[:, None] // members * members, rows[:, None]
        )
        used, table = np.unique(owners * len(columns) + columns, return_inverse=True)
        table = np.random.default_rng(0).permutation(len(used))[table].reshape(owners.shape)
        self.table = torch.from_numpy(table).int().to(DEVICE)
        self.pools = [ops.pages(self.heads, len(used), PAGE).normal_() for _ in range(LAYERS)]

        places = (lengths[:, None] - count + np.arange(count)).ravel()
        self.tokens = Tokens.zeros(len(places), DEVICE)
        self.tokens.rows.copy_(torch.from_numpy(rows.repeat(count)))
        for column in self.tokens.positions, self.tokens.places, self.tokens.visible:
            column.copy_(torch.from_numpy(places))
        self.tokens.visible.add_(1)
        self.x = self.normal(len(places), head_count * (DIM + ROTATED) + LATENT + ROTATED)
        expansion = self.normal(head_count * 2 * DIM, LATENT) * LATENT**-0.5
        norm = Norm(self.normal(LATENT), 1e-6)
        rope = Rope(torch.rand(int(lengths.max()), ROTATED, device=DEVICE))
        self.latent = Latent(self.heads, DIM, DIM, expansion, norm, rope, True, 0.07)

        slots = lengths.sum() - shared * (len(rows) - len(prefixes))
        self.bytes = slots * self.heads.head_dim * DTYPE.itemsize
        channels = 2 * (LATENT if count == 1 else DIM) + ROTATED
        self.operations = 2 * channels * head_count * int((places + 1).sum())

    def normal(self, *shape):
        return torch.randn(shape, device=DEVICE, dtype=DTYPE)

    def prepare(self):
        work = torch.from_numpy(self.ops.divide_attention(self.heads, self.layout))
        self.paging = Paging(self.table, PAGE, work.to(DEVICE))

    def run(self):
        parts = self.x[:, : -self.heads.head_dim], self.x[:, -self.heads.head_dim :]
        for pool in self.pools:
            out = self.ops.attend_latent(*parts, self.latent, pool, self.paging, self.tokens)
        return out

    def time_us(self):
        return replay_us(self.ops.record(self.run)) / LAYERS


def measure(name, head_count, only_usual):
    *shape, candidates = STEPS[name]
    step = Step(GpuOps(DEVICE, DTYPE), head_count, *shape)
    attention = step.ops.latent_attention(step.heads)
    usual, expected = attention.tuning, None
    for change in [{}] if only_usual else [{}, *candidates]:
        attention.tune(replace(usual, **change))
        step.prepare()
        result = step.run().float()
        expected = result if expected is None else expected
        time_us = step.time_us()
        figures = {
            "us": time_us,
            "TB/s": step.bytes / time_us / 1e6,
            "TFLOP/s": step.operations / time_us / 1e6,
            "distance": ((result - expected).norm() / expected.norm()).item(),
        }
        rounded = {key: round(float(value), 3) for key, value in figures.items()}
        print(json.dumps({"step": name, "change": change} | rounded), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=", ".join(STEPS))
    parser.add_argument("--heads", type=int, default=16, help="on one rank")
    parser.add_argument("--usual", action="store_true", help="try no other blocks")
    args = parser.parse_args()
    if unknown := set(args.steps) - set(STEPS):
        parser.error(f"unknown steps: {', '.join(unknown)}")
    for name in args.steps or STEPS:
        measure(name, args.heads, args.usual)
