"""Times `hopper/paired.cu` against cuBLAS, for `paired_width` in `kernels/gpu/tiling.py`.

Usage: python benchmarks/paired.py SHAPE [--fp8] [--tokens 256 8192 ...]

Prints one JSON line for each number of tokens: microseconds for a layer's four products with
cuBLAS and as chosen, and what each width of tile gains over cuBLAS in one of them.
"""

import argparse
import json

from quantized_tiles import Stack
from shapes import SHAPES

from headrace.kernels.gpu import tiling

WIDTHS = {False: (64, 96, 128, 192), True: (192, 224, 256)}  # by whether the product is gated
CHOOSE = tiling.paired_width


def layer_us(stack, tokens, size=None, width=None):
    tiling.paired_width = lambda chip, x, matrix, end: (
        width if (matrix.outputs, matrix.inputs, matrix.gated) == size else None
    )
    return stack.layer_us(tokens, {})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--fp8", action="store_true")
    parser.add_argument("--tokens", nargs="+", type=int, default=[160, 256, 384, 512, 2048, 8192])
    args = parser.parse_args()
    stack = Stack(args.shape, "fp8" if args.fp8 else None)
    for tokens in args.tokens:
        tiling.paired_width = CHOOSE
        figures = {"tokens": tokens, "chosen": stack.layer_us(tokens, {})}
        for name, size in stack.sizes.items():
            figures["cublas"] = usual = layer_us(stack, tokens)
            times = {width: layer_us(stack, tokens, size, width) for width in WIDTHS[size[2]]}
            figures[name] = {width: round(usual - us, 1) for width, us in times.items()}
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
