"""Times one layer of paged attention on a GPU.

Usage: python benchmarks/attention.py SHAPE [float8_e4m3fn | float8_e5m2]

Prints one JSON line for each step: microseconds a layer inside a graph, and the rates at which it
reads keys and values and computes.
"""

import json
import sys

import numpy as np
import torch
from replayed import replay_us
from shapes import SHAPES

from headrace.kernels.gpu import GpuOps
from headrace.kernels.operands import Heads, Layout, Paging, Tokens

DEVICE, DTYPE, PAGE = torch.device("cuda"), torch.bfloat16, 16
POOL_BYTES = 200e6  # well beyond the L2 cache
RANDOM = np.random.default_rng(0)
STEPS = {  # new tokens a row, and the rows' lengths
    "prompt of 1,024": (1024, [1024]),
    "prompt of 8,192": (8192, [8192]),
    "1 x 256": (1, [256]),
    "1 x 8,192": (1, [8192]),
    "16 rows": (1, RANDOM.integers(1000, 2000, 16)),
    "64 rows": (1, RANDOM.integers(512, 1800, 64)),
    "200 rows": (1, RANDOM.integers(200, 1600, 200)),
    "256 x 200": (1, [200] * 256),
}


class Step:
    def __init__(self, ops, heads, count, lengths, kept):
        self.ops, self.heads = ops, heads
        rows, lengths = np.arange(len(lengths), dtype=np.int32), np.array(lengths, np.int32)
        self.layout = Layout(rows, np.full_like(rows, count), lengths, count * len(rows))
        pages = len(rows) * (int(lengths.max()) // PAGE + 1)
        self.table = torch.randperm(pages, device=DEVICE).int().view(len(rows), -1)
        self.bytes = int(lengths.sum()) * 2 * heads.kv_heads * heads.head_dim * kept.itemsize
        layers = int(np.clip(POOL_BYTES / self.bytes, 2, 32))
        self.pools = [ops.pages(heads, pages, PAGE).normal_().to(kept) for _ in range(layers)]
        places = torch.from_numpy((lengths[:, None] + np.arange(-count, 0)).ravel()).to(DEVICE)
        self.tokens = Tokens.zeros(len(places), DEVICE)
        self.tokens.rows.copy_(torch.from_numpy(rows.repeat(count)))
        for column in self.tokens.positions, self.tokens.places, self.tokens.visible:
            column.copy_(places)
        self.tokens.ancestors.fill_(1)
        self.queries = ops.zeros((len(places), heads.query_heads * heads.head_dim), DTYPE).normal_()

    def time_us(self):
        ops, heads = self.ops, self.heads
        work = torch.from_numpy(ops.divide_attention(heads, self.layout)).to(DEVICE)
        rest = Paging(self.table, PAGE, work), self.tokens, heads.head_dim**-0.5
        replay = ops.record(lambda: [ops.attend(self.queries, heads, p, *rest) for p in self.pools])
        return replay_us(replay) / len(self.pools)


def main(shape, kept="bfloat16"):
    config, ops = SHAPES[shape], GpuOps(DEVICE, DTYPE)
    queries = config["num_attention_heads"]
    dim = config.get("head_dim", config["hidden_size"] // queries)
    heads = Heads(queries, config["num_key_value_heads"], dim)
    ops.attention(heads)
    for name, (count, lengths) in STEPS.items():
        step = Step(ops, heads, count, lengths, getattr(torch, kept))
        time_us, seen = step.time_us(), int(step.tokens.visible.sum()) + len(step.queries)
        rates = {"TB/s": step.bytes / 1e6, "TFLOP/s": 4 * seen * queries * dim / 1e6}
        figures = {unit: round(amount / time_us, 2) for unit, amount in rates.items()}
        print(json.dumps({"step": name, "us": round(time_us, 1)} | figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
