"""Times `kernels/gpu/hopper/gated.cu` against cuBLAS and a kernel for the activation.

Usage: python benchmarks/gated.py SHAPE [--fp8] [--tokens 256 8192 ...]

Prints one JSON line for each number of tokens: microseconds for a layer's four products as
chosen, with cuBLAS, and with each width of tile.
"""

import argparse
import json

from quantized_tiles import Stack
from shapes import SHAPES

from headrace.kernels.gpu.hopper import gated

CHOOSE = gated.choose_width


def always(width):
    return lambda chip, x, matrix, end: width if matrix.gated else None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--fp8", action="store_true")
    parser.add_argument("--tokens", nargs="+", type=int, default=[192, 256, 384, 512, 2048, 8192])
    args = parser.parse_args()
    stack = Stack(args.shape, "fp8" if args.fp8 else None)
    choices = {"chosen": CHOOSE, "cublas": always(None)} | {w: always(w) for w in gated.WIDTHS}
    for tokens in args.tokens:
        figures = {"tokens": tokens}
        for name, choose in choices.items():
            gated.choose_width = choose
            figures[name] = stack.layer_us(tokens, {})
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
