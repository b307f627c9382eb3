"""Launches `streamed.cu`: few tokens times a matrix, with the norm, gate and residual."""

import struct
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.hopper import nvrtc
from headrace.kernels.gpu.products import Epilogue
from headrace.kernels.operands import Norm

MOST_TOKENS = 384  # cuBLAS is as fast from there on
SMALL_MATRIX_BYTES = 2**24  # starting and ending a product then takes longer than reading it
_GROUP_TOKENS, _MOST_WIDTH, _PANEL_BYTES, _STAGE_ROWS, _MOST_STAGES = 64, 224, 128, 384, 32
_MOST_GAINS, _MOST_SHRINKER_ROWS = 16384, 96
# Programs that left room for a second would crowd onto the first multiprocessors to be free.
_LEAST_BYTES = 116 * 1024
_ARGUMENTS = struct.Struct("128s128s128s6Q8if44x")


class Size(NamedTuple):
    tokens: int
    rows: int
    row_bytes: int
    gated: bool
    slots: int = 0  # for adapters, whose shrinkers get tiles of their own
    shrinker_rows: int = 0

    def tile_slots(self, width: int) -> int:
        """The shrinkers that share a tile, in equal parts of whole eights of rows."""
        parts = range(1, width // max(self.shrinker_rows, 8) + 1)
        return max(count for count in parts if width % (8 * count) == 0)

    def columns(self, width: int) -> int:
        return int(cdiv(self.rows, width) + cdiv(self.slots, self.tile_slots(width)))


class Shape(NamedTuple):
    groups: int  # of 64 tokens in a tile
    width: int  # weight rows in a tile
    depth: int  # panels of inputs in a stage
    splits: int


class Form(NamedTuple):
    """What is compiled in."""

    dtype: torch.dtype
    shape: Shape
    gated: bool
    add: bool
    normed: bool
    biased: bool
    scaled: bool
    adapted: bool


def handles(x: Tensor, gated: bool, end: Epilogue) -> bool:
    fits = 0 < len(x) <= MOST_TOKENS and x.shape[1] * x.itemsize % _PANEL_BYTES == 0
    return fits and end.is_usual(gated) and nvrtc.is_aligned(x) and nvrtc.is_aligned(end.out)


def takes_norm(x: Tensor, norm: Norm) -> bool:
    """In float16, a token times its gains could overflow before it is scaled down."""
    plain = not norm.centered and norm.bias is None and not norm.offset
    fits = x.shape[1] <= _MOST_GAINS and nvrtc.is_aligned(norm.weight[None])
    return plain and fits and x.dtype == norm.weight.dtype == torch.bfloat16


def takes_shrinkers(weight: Tensor, shrinkers: Tensor) -> bool:
    """Those of every slot are read, whether or not the step uses them."""
    slots, rows, _ = shrinkers.shape
    few = rows <= _MOST_SHRINKER_ROWS and 4 * slots * rows <= len(weight)
    return few and shrinkers.stride(0) % 8 == 0 and nvrtc.is_aligned(shrinkers[0])


def shapes(programs: int, size: Size) -> Iterator[Shape]:
    """For each height and split, the narrowest tiles that those programs cover in fewest rounds."""
    unit = 32 if size.gated else 16
    widths = range(
        max(size.shrinker_rows + -size.shrinker_rows % unit, unit), _MOST_WIDTH + 1, unit
    )
    for groups, splits in product((1, 2, 3), (1, 2)):
        heights = cdiv(size.tokens, groups * _GROUP_TOKENS)
        if size.tokens <= heights * (groups - 1) * _GROUP_TOKENS:
            continue
        rounds, width = min((cdiv(heights * splits * size.columns(w), programs), w) for w in widths)
        depth = next((n for n in (4, 2) if n * (groups * _GROUP_TOKENS + width) <= _STAGE_ROWS), 1)
        can_split = rounds == 1 and size.row_bytes > depth * _PANEL_BYTES and groups * width <= 416
        # A stage's weights stand in for the tokens that its tile lacks.
        if depth * width >= _GROUP_TOKENS and (splits == 1 or can_split):
            yield Shape(groups, width, depth, splits)


@cache
def choose_shape(programs: int, size: Size) -> Shape:
    """The cost is fitted to times on an H100. `benchmarks/hopper_products.py` lists such times."""

    def cost(shape: Shape) -> float:
        groups, width, _, splits = shape
        heights = cdiv(size.tokens, groups * _GROUP_TOKENS)
        rounds = cdiv(heights * splits * size.columns(width), programs)
        read = rounds * size.row_bytes / splits * (size.tokens / heights + width * (1 + groups / 4))
        read_again = (heights - 1) * size.rows * size.row_bytes / programs / 4
        dear = size.tokens > 128 and size.rows * size.row_bytes < SMALL_MATRIX_BYTES
        return read + read_again + (splits - 1) * groups * width * (6400 if dear else 160)

    return min(shapes(programs, size), key=cost)


def multiply(
    chip: Chip,
    x: Tensor,
    weight: Tensor,
    norm: Norm | None,
    end: Epilogue,
    scales: tuple[Tensor, Tensor] | None = None,
    shrinkers: Tensor | None = None,
) -> Tensor | None:
    """With `scales`, by token and by row, the operands are fp8.

    With `shrinkers`, it returns their products: [tokens, slots, a shrinker's rows].
    """
    (tokens, outputs), halves = end.out.shape, len(weight) // end.out.shape[1]
    slots, shrinker_rows = (0, 0) if shrinkers is None else shrinkers.shape[:2]
    size = Size(tokens, len(weight), x.shape[1] * x.itemsize, halves == 2, slots, shrinker_rows)
    groups, width, depth, splits = shape = choose_shape(chip.multiprocessors, size)
    height = cdiv(tokens, 8 * cdiv(tokens, groups * _GROUP_TOKENS)) * 8
    stages, shared_bytes = _room(size, shape, height, norm is not None)
    narrow, shrinker_map, tile_slots = None, b"", size.tile_slots(width)
    if shrinkers is not None:
        narrow = x.new_empty(tokens, slots + -slots % tile_slots, width // tile_slots)
        shrinker_map = nvrtc.panel_map(shrinkers, width // tile_slots, depth, tile_slots)
    tensors = end.out, narrow, norm.weight if norm else None, end.bias, *(scales or (None, None))
    arguments = _ARGUMENTS.pack(
        nvrtc.panel_map(x[None], height, depth),
        nvrtc.panel_map(weight.unflatten(0, (halves, outputs)), width // halves, depth),
        shrinker_map,
        *map(nvrtc.address, tensors),
        *(tokens, outputs, size.row_bytes // _PANEL_BYTES, end.out.stride(0), height, stages),
        *(cdiv(slots, tile_slots), tile_slots, norm.eps if norm else 0.0),
    )
    tiles = cdiv(tokens, height) * size.columns(width)
    programs = 2 * tiles if splits > 1 else cdiv(tiles, cdiv(tiles, chip.multiprocessors))
    given = [each is not None for each in (norm, end.bias, scales, shrinkers)]
    form = Form(end.out.dtype, shape, size.gated, end.add, *given)
    _kernel(x.device, form).launch(programs, arguments, shared_bytes)
    return None if narrow is None else narrow[:, :, :shrinker_rows]


def _room(size: Size, shape: Shape, height: int, normed: bool) -> tuple[int, int]:
    """The stages that fit, and the bytes of shared memory that the kernel then takes."""
    steps = cdiv(size.row_bytes, _PANEL_BYTES * shape.depth * shape.splits)
    handed = (shape.splits - 1) * shape.groups * 128 * (shape.width + 16)
    others = handed + 16 + normed * steps * shape.depth * _PANEL_BYTES
    stage_bytes = shape.depth * (height + shape.width) * _PANEL_BYTES + 16
    stages = max(min((nvrtc.RING_BYTES - others) // stage_bytes, steps, _MOST_STAGES), 2)
    return stages, max(others + stages * stage_bytes, _LEAST_BYTES)


def build(form: Form) -> bytes:
    dtype, shape, *fused = form
    names = map(str.upper, Shape._fields + Form._fields[2:])
    constants: dict[str, object] = dict(zip(names, (*shape, *fused), strict=True))
    # One instruction's sums must fit in the registers that a thread has at launch.
    pieces = 2 if shape.groups == 3 and shape.width > 192 else 1
    constants |= {"PIECES": pieces} | nvrtc.product(dtype, shape.width // pieces, form.scaled)
    return nvrtc.build("streamed.cu", dtype, constants)


@cache
def _kernel(device: torch.device, form: Form) -> nvrtc.Kernel:
    threads = 512 if form.shape.groups == 3 else 128 * form.shape.groups + 32
    return nvrtc.Kernel(build(form), "streamed_product", threads, nvrtc.RING_BYTES)
