"""Times the products in `kernels/gpu/hopper/` against Triton and cuBLAS, and in other tiles.

Usage: python benchmarks/hopper_products.py SHAPE [--coding fp8] [--tokens 64 256 ...] [--tiles]

Prints one JSON line for each number of tokens: microseconds for a layer's four products, as chosen
and without those kernels. `--tiles` adds each width of the gated product, and each shape of each
streamed one.
"""

import argparse
import json
from unittest.mock import patch

from quantized_tiles import CODINGS, Stack
from shapes import SHAPES

from headrace.kernels.gpu import hopper
from headrace.kernels.gpu.hopper import gated, streamed

CHOOSE = streamed.choose_shape


def with_other_tiles(stack, tokens):
    for width in gated.WIDTHS if tokens > 128 else ():
        with patch.object(gated, "choose_width", lambda _, x, m, end, w=width: m.gated and w):
            yield f"gated {width}", stack.layer_us(tokens, {})
    with patch.object(streamed, "choose_shape", wraps=CHOOSE) as asked:
        stack.layer_us(tokens, {})
    for programs, size in dict.fromkeys(call.args for call in asked.call_args_list):
        for shape in streamed.shapes(programs, size):

            def choose(programs, wanted, size=size, shape=shape):
                return shape if wanted == size else CHOOSE(programs, wanted)

            with patch.object(streamed, "choose_shape", choose):
                yield f"{size.rows}x{size.row_bytes} {tuple(shape)}", stack.layer_us(tokens, {})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--coding", choices=CODINGS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[8, 64, 128, 192, 256, 384, 2048])
    parser.add_argument("--tiles", action="store_true")
    args = parser.parse_args()
    stack = Stack(args.shape, args.coding)
    with patch.object(hopper, "usable", lambda *_: False):
        plain = Stack(args.shape, args.coding)
        without = [plain.layer_us(tokens, {}) for tokens in args.tokens]
    for tokens, without_us in zip(args.tokens, without, strict=True):
        figures = {"tokens": tokens, "chosen": stack.layer_us(tokens, {}), "without": without_us}
        figures |= with_other_tiles(stack, tokens) if args.tiles else {}
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
