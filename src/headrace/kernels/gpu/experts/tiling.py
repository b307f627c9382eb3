"""Which kernels run a mixture of experts, and in what tiles. `benchmarks/experts.py` times them."""

from dataclasses import dataclass

import torch
import triton

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu import products


@dataclass(frozen=True)
class Tiles:
    """One program's share of an expert's product, in weight rows, and how it walks the inputs.

    The kernels for vectors take at most 32 outputs, and `inputs` counts those of all slots in the
    second. With fewer than 8 inputs a thread, their weights would pass through shared memory.
    """

    outputs: int
    inputs: int
    warps: int = 4
    stages: int = 4
    described: bool = False  # Hopper's copy engine brings the tiles of a grouped product
    prefetched: int = 0  # inputs of each weight row that the second product asks for early

    def early_lines(self, inputs: int) -> int:
        """The cache lines to ask for, of a row that has this many 16-bit weights to come."""
        lines = triton.cdiv(max(min(self.prefetched, inputs), 0), 64)
        return lines and triton.next_power_of_2(lines)

    @property
    def launch(self) -> dict[str, object]:
        blocks = {"BLOCK_OUT": self.outputs, "BLOCK_IN": self.inputs, "DESCRIBED": self.described}
        return blocks | {"num_warps": self.warps, "num_stages": self.stages}


@dataclass(frozen=True)
class Plan:
    height: int  # an expert's tokens in one block; 1 for the kernels for vectors
    up: Tiles
    down: Tiles


VECTORS = Plan(1, Tiles(16, 512, 2), Tiles(8, 2048, 8, prefetched=1024))
_PORTABLE = Plan(64, Tiles(64, 32, stages=3), Tiles(64, 32, stages=3))
# For half precision on Hopper, by the most tokens that the average expert has.
_GROUPED = {
    8: Plan(16, Tiles(64, 256, stages=3), Tiles(64, 128, stages=3)),
    64: Plan(64, Tiles(128, 64), Tiles(128, 64)),
    torch.inf: Plan(128, Tiles(256, 64, 8), Tiles(128, 64, 8, 3)),
}
# From this height on, every plan adds a token's products in one order, with one instruction.
_EXACT_HEIGHT = 64


def takes_vectors(tokens: int, load: float) -> bool:
    """`load` is the tokens of the average expert. While it is low, few would share a read."""
    return tokens == 1 or (tokens <= 8 and load <= 0.25)


def takes_hopper(load: float) -> bool:
    return load > 64


def grouped(chip: Chip, dtype: torch.dtype, load: float, exact: bool) -> Plan:
    if dtype.itemsize > 2 or not chip.hopper:
        return _PORTABLE
    least = _EXACT_HEIGHT if exact else 0
    return next(plan for most, plan in _GROUPED.items() if load <= most and plan.height >= least)


def router_tiles(tokens: int, dtype: torch.dtype) -> products.Tiles:
    """The product is small and all else waits for it, so it is spread widely."""
    if tokens == 1:
        return products.Tiles(1, 1, 2048)
    if tokens <= 512:
        return products.Tiles(16, 32, 256 // dtype.itemsize, splits=4, prefetched=512)
    return products.Tiles(64, 64, 128 // dtype.itemsize)
