"""Finds the fastest plans for a mixture of experts, which `kernels/gpu/experts/tiling.py` sums up.

Usage: python benchmarks/experts.py SHAPE [--tokens 1 64 ...] [--skew 0.5] [--all]

Times whole mixtures, from the norm to the residual, in a graph of several with routers of their
own. Each block height gets its best first product, then its best second; the winner gets its best
router. Prints one JSON line for each number of tokens. Times are microseconds a mixture, and tiles
are the arguments of `Tiles`. `wrong` lists candidates that disagree with the PyTorch twin.
"""

import argparse
import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, dataclass, replace
from functools import cache, partial

import torch
from replayed import replay_us
from shapes import COMMON, SHAPES

from headrace.kernels.gpu import GpuOps, hopper, products
from headrace.kernels.gpu.experts import tiling
from headrace.kernels.gpu.experts.tiling import Plan, Tiles
from headrace.kernels.reference import Ops
from headrace.layers.weights import Scope
from headrace.models.registry import parse_config
from headrace.parallel import Mesh

DEVICE, DTYPE = torch.device("cuda"), torch.bfloat16
LAYERS = 8  # one token's experts in all of them are well beyond the L2 cache
TOKENS = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192]
USUAL = tiling.takes_vectors, tiling.grouped, tiling.VECTORS, tiling.router_tiles

VECTOR_UPS = [
    (4, 1024, 4), (4, 2048, 8), (4, 512, 2), (8, 256, 1), (8, 512, 2), (8, 1024, 4), (8, 2048, 8),
    (16, 512, 2), (16, 1024, 4), (16, 2048, 8),
]  # fmt: skip
VECTOR_DOWNS = [
    (1, 2048, 4), (1, 8192, 4), (2, 1024, 4), (2, 2048, 4), (2, 2048, 8), (2, 8192, 8),
    (4, 1024, 4), (4, 2048, 4), (4, 2048, 8), (4, 8192, 8), (8, 2048, 8),
]  # fmt: skip
# By height: outputs, inputs, warps and stages.
GROUPED = {
    16: [
        (64, 128, 4, 4), (64, 128, 4, 3), (64, 128, 4, 6), (64, 256, 4, 3), (64, 64, 4, 5),
        (32, 128, 4, 5), (32, 256, 4, 3), (128, 128, 4, 3), (128, 128, 8, 4),
    ],
    32: [(64, 128, 4, 4), (64, 128, 4, 3), (64, 256, 4, 3), (128, 128, 4, 3), (128, 64, 4, 4)],
    64: [
        (128, 64, 4, 4), (128, 64, 4, 3), (128, 128, 4, 3), (128, 128, 4, 4), (64, 128, 4, 3),
        (256, 64, 8, 4), (256, 64, 4, 3),
    ],
    128: [(256, 64, 8, 4), (256, 64, 8, 3), (128, 64, 8, 3), (128, 64, 4, 3), (128, 128, 8, 3)],
}  # fmt: skip
# The tokens of the average expert at which a height is worth trying.
LOADS = {1: (0, 1), 16: (0, 16), 32: (4, 48), 64: (8, 256), 128: (32, torch.inf)}


@dataclass(frozen=True)
class Choice:
    plan: Plan
    router: products.Tiles

    def with_part(self, part, tiles):
        if part == "router":
            return replace(self, router=tiles)
        return replace(self, plan=replace(self.plan, **{part: tiles}))

    def install(self):
        tiling.takes_vectors = lambda *_: self.plan.height == 1
        tiling.grouped = lambda *_: self.plan
        tiling.VECTORS = self.plan
        tiling.router_tiles = lambda *_: self.router

    def __str__(self):
        up, down, router = map(astuple, (self.plan.up, self.plan.down, self.router))
        return f"height {self.plan.height} up {up} down {down} router {router}"


def product_tiles(height, part):
    if height == 1 and part == "up":
        return [Tiles(*each) for each in VECTOR_UPS]
    if height == 1:
        return [Tiles(*each, prefetched=early) for each in VECTOR_DOWNS for early in (1024, 0)]
    ways = [{}, {"described": True}]
    if part == "down" and height < 128:
        ways.append({"prefetched": 256})
    return [Tiles(*each, **way) for each in GROUPED[height] for way in ways]


def router_tiles(tokens):
    if tokens == 1:
        return [products.Tiles(1, rows, 2048, warps=warps) for rows in (1, 2) for warps in (4, 8)]
    if tokens > 512:
        return [products.Tiles(*each) for each in ((64, 128, 64), (32, 64, 128), (64, 32, 128))]
    sizes = (16, 16, 256, 1), (16, 16, 256, 4), (16, 16, 128, 8), (32, 32, 128, 4)
    return [products.Tiles(*each, prefetched=512) for each in sizes]


def starts(tokens, rule):
    """A first choice for each height that may suit this many tokens."""
    load = tokens * rule.chosen / rule.experts
    for height, (least, most) in LOADS.items():
        if least <= load <= most and (height == 1 or tokens > 1):
            up, down = (product_tiles(height, part)[0] for part in ("up", "down"))
            yield Choice(Plan(height, up, down), USUAL[3](tokens, DTYPE))


class Stack:
    """One layer's experts behind several routers."""

    def __init__(self, config):
        self.ops = ops = GpuOps(DEVICE, DTYPE)
        scope = Scope(ops, Mesh(), context_tokens=1)
        layer = config.feed_forward(scope, config.layers - 1)
        self.weights, self.norm = layer.weights, config.norm(scope)
        self.norm.weight.fill_(1)
        shape = layer.router.matrix.weight.shape
        self.routers = [replace(layer.router, matrix=ops.matrix(*shape)) for _ in range(LAYERS)]
        torch.manual_seed(0)
        for matrix in self.weights.up, self.weights.down, *(r.matrix for r in self.routers):
            matrix.weight.normal_(0, 0.02)

    def prepare(self, tokens, skew):
        """Tokens have a part in common, of relative size `skew`, which favours some experts."""
        x = torch.randn(tokens + 1, self.weights.up.inputs, device=DEVICE)
        self.x = (x[1:] + skew * x[0]).to(DTYPE)
        self.outs = self.x.new_zeros(LAYERS, *self.x.shape)

    def usual(self):
        takes_vectors, grouped, vectors, router = USUAL
        tokens, rule, slots = len(self.x), self.routers[0].rule, self.routers[0].slots
        plan = grouped(self.ops._chip, DTYPE, tokens * slots / self.weights.count, False)
        if takes_vectors(tokens, tokens * rule.chosen / rule.experts):
            plan = vectors
        return Choice(plan, router(tokens, DTYPE))

    def run(self, ops):
        for router, out in zip(self.routers, self.outs, strict=True):
            ops.mixture(self.x, self.norm, router, self.weights, out)

    def expect(self):
        """Runs the twin, and returns how many experts a mixture reads."""
        twin = Ops(DEVICE, DTYPE)
        self.outs.zero_()
        self.run(twin)
        self.expected = self.outs.float()
        x = twin.normalize(self.x, self.norm)
        return sum(len(twin.route(x, r).experts.unique()) for r in self.routers) / LAYERS

    def time_us(self, choice):
        """Infinite if it is wrong. Rounding alone sends a few tokens to another expert."""
        choice.install()
        replay = self.ops.record(partial(self.run, self.ops))
        self.outs.zero_()
        replay()
        errors = (self.outs - self.expected).norm(dim=-1) / self.expected.norm(dim=-1)
        if (errors < 0.03).float().mean() < 0.7:
            return torch.inf
        return round(replay_us(replay) / LAYERS, 1)


def compile_share(config, jobs):
    """Fills Triton's cache, and returns the tiles that cannot run, with the reasons."""
    stack, refused = Stack(config), {}
    for tokens, start, part, tiles in jobs:
        stack.prepare(tokens, 0)
        start.with_part(part, tiles).install()
        try:
            stack.run(stack.ops)
        except Exception as error:  # mostly more shared memory than the chip has
            refused[start.plan.height, part, tiles] = repr(error)[:200]
    return refused


def compile_all(config, token_counts, workers):
    jobs = {}
    for tokens in token_counts:
        for start in starts(tokens, config.routing()):
            height = start.plan.height
            for part in ("up", "down"):
                for tiles in product_tiles(height, part):
                    jobs.setdefault(
                        (height, part, tiles, tokens == 1), (tokens, start, part, tiles)
                    )
            for tiles in router_tiles(tokens):
                jobs.setdefault(tiles, (tokens, start, "router", tiles))
    shares = [list(jobs.values())[worker::workers] for worker in range(workers)]
    # Forked before this process touches the GPU, they need not import anything again.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        found = pool.map(partial(compile_share, config), shares)
        return {key: reason for refused in found for key, reason in refused.items()}


def sweep(stack, refused, shows_all):
    tokens, weights, router = len(stack.x), stack.weights, stack.routers[0]
    experts_read, times = stack.expect(), {}

    @cache
    def time_us(choice):
        times[str(choice)] = stack.time_us(choice)
        return times[str(choice)]

    def improve(choice, part, candidates):
        allowed = [
            tiles for tiles in candidates if (choice.plan.height, part, tiles) not in refused
        ]
        return min([choice, *(choice.with_part(part, tiles) for tiles in allowed)], key=time_us)

    usual, by_height = stack.usual(), []
    for choice in starts(tokens, router.rule):
        for part in ("up", "down"):
            choice = improve(choice, part, product_tiles(choice.plan.height, part))
        by_height.append(choice)
    best = improve(min([usual, *by_height], key=time_us), "router", router_tiles(tokens))
    expert_size = 3 * weights.inner_size * weights.up.inputs
    report = {
        "tokens": tokens,
        "experts_read": experts_read,
        "usual_us": time_us(usual),
        "best_us": time_us(best),
        "tb_per_s": round(2 * expert_size * experts_read / time_us(best) / 1e6, 2),
        "tflop_per_s": round(2 * expert_size * tokens * router.slots / time_us(best) / 1e6),
        "best": str(best),
        "by_height": {str(choice): time_us(choice) for choice in by_height},
        "wrong": [choice for choice, us in times.items() if us == torch.inf],
    }
    return report | {"all": times} if shows_all else report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--skew", type=float, default=0.5, help="0 spreads tokens evenly")
    parser.add_argument("--all", action="store_true", help="print every candidate's time")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count(), 12), help="to compile")
    args = parser.parse_args()
    hopper.usable = lambda *_: False  # its kernels would be taken in place of these tiles
    config = parse_config(COMMON | SHAPES[args.shape], {})
    if config.routing() is None:
        parser.error(f"{args.shape} has no experts")
    start = time.perf_counter()
    refused = compile_all(config, args.tokens, args.workers)
    reasons = {f"{h} {part} {astuple(tiles)}": why for (h, part, tiles), why in refused.items()}
    print(json.dumps({"compile_s": round(time.perf_counter() - start), "refused": reasons}))
    stack = Stack(config)
    for tokens in args.tokens:
        stack.prepare(tokens, args.skew)
        print(json.dumps(sweep(stack, refused, args.all)), flush=True)


if __name__ == "__main__":
    main()
