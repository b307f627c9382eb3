"""Weights packed in panels, as `csrc/matrix.h` and `csrc/coded.h` describe."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from headrace.kernels.coding import Coded, Coding, encode
from headrace.kernels.cpu import fields
from headrace.kernels.cpu.launch import Eager
from headrace.kernels.cpu.library import Field, describes_cpu
from headrace.kernels.cpu.memory import Storage

_PANEL_WIDTH = 32
_BLOCK_INPUTS = 32
_CELL_WEIGHTS = 2 * _PANEL_WIDTH
_STREAMS = 16
# Streams begin this far past a multiple of 4 KiB, so that they fall in different cache sets.
_STAGGER_BYTES = 4096 + 256


def prefers_one_stream() -> bool:
    """Whether this processor reads weights faster in order: see `csrc/matrix.h`."""
    return describes_cpu("AuthenticAMD")


class PackedMatrix(ABC):
    fields: tuple[Field, ...]
    order: Tensor | None = None

    def __init__(
        self, outputs: int, inputs: int, gated: bool, dtype: torch.dtype, eager: Eager
    ) -> None:
        self.outputs, self.inputs, self.gated, self.dtype = outputs, inputs, gated, dtype
        self.channels = outputs // 2 if gated else outputs
        self.padded_inputs = inputs + -inputs % _BLOCK_INPUTS
        self._panels = -(-outputs // _PANEL_WIDTH)
        self._eager = eager

    @abstractmethod
    def write(self, first_row: int, values: Tensor) -> None: ...

    def read(self, first_row: int, count: int) -> Tensor:
        ids = torch.arange(self.outputs, dtype=torch.int32)[first_row : first_row + count]
        out = torch.empty(len(ids), self.inputs, dtype=torch.float32)
        self._eager.call(
            "embed", *self.fields, *fields.column(ids), *fields.rows(out), len(ids), False, 1.0
        )
        return out.to(self.dtype)

    def _cells(self, streams: int, dtype: torch.dtype, arena: Storage) -> tuple[Tensor, int]:
        """Room for that many cells a block, and the stride from each to the next."""
        size = self._panels * _PANEL_WIDTH * self.padded_inputs // _STREAMS
        if prefers_one_stream():
            return arena.zeros(streams * size, dtype), _CELL_WEIGHTS
        size += (-size * dtype.itemsize % 4096 + _STAGGER_BYTES) // dtype.itemsize
        return arena.zeros(streams * size, dtype), size

    def _check_fit(self, first_row: int, values: Tensor) -> None:
        if values.shape[1:] != (self.inputs,) or not 0 <= first_row <= self.outputs - len(values):
            raise ValueError(
                f"Values of shape {tuple(values.shape)} do not fit at row {first_row} "
                f"of a matrix of shape {(self.outputs, self.inputs)}."
            )


class FloatMatrix(PackedMatrix):
    def __init__(
        self,
        outputs: int,
        inputs: int,
        gated: bool,
        dtype: torch.dtype,
        arena: Storage,
        eager: Eager,
    ) -> None:
        super().__init__(outputs, inputs, gated, dtype, eager)
        cells, stride = self._cells(_STREAMS, dtype, arena)
        no_codes = 0, 0, None, None, None, None
        self.fields = cells, fields.DTYPES[dtype], outputs, inputs, gated, stride, *no_codes

    def write(self, first_row: int, values: Tensor) -> None:
        self._check_fit(first_row, values)
        values = values.to("cpu", self.dtype).contiguous()
        self._eager.call("pack", *self.fields, values, first_row, len(values))


class IntegerMatrix(PackedMatrix):
    def __init__(
        self,
        outputs: int,
        inputs: int,
        gated: bool,
        coding: Coding,
        dtype: torch.dtype,
        arena: Storage,
        eager: Eager,
    ) -> None:
        super().__init__(outputs, inputs, gated, dtype, eager)
        self.coding = coding
        group = coding.group or 1 << self.padded_inputs.bit_length()
        self._stored = replace(coding, group=group)
        # The kernels have 5 bits only for groups of a block or more, and no 7.
        widths = (4, 6, 8) if group < _BLOCK_INPUTS else (4, 5, 6, 8)
        bits = next(width for width in widths if width >= coding.used_bits)

        def by_panel(groups: int, dtype: torch.dtype) -> Tensor:
            shape = self._panels, groups, _PANEL_WIDTH
            return arena.zeros(self._panels * groups * _PANEL_WIDTH, dtype).view(shape)

        cells, stride = self._cells(bits, torch.int16, arena)
        groups = -(-self.padded_inputs // group)
        self._by_row = (
            by_panel(groups, coding.scale_dtype),
            by_panel(groups, torch.float32) if coding.offsets else None,
            by_panel(1, torch.float32),
        )
        if coding.order:
            self.order = arena.zeros(inputs, torch.int32).copy_(torch.arange(inputs))
        shape = fields.DTYPES[coding.scale_dtype], outputs, inputs, gated, stride, bits, group
        self.fields = cells, *shape, *self._by_row, self.order

    def write(self, first_row: int, values: Tensor) -> None:
        self._check_fit(first_row, values)
        ordered = values if self.order is None else values[:, self.order]
        self.write_codes(first_row, encode(ordered, self.coding))

    def write_codes(self, first_row: int, coded: Coded) -> None:
        coded = coded.to(torch.device("cpu")).fitted(self._stored, self.padded_inputs)
        self._check_fit(first_row, coded.codes[:, : self.inputs])
        codes = coded.codes.contiguous()
        self._eager.call("pack_codes", *self.fields, codes, first_row, len(coded))
        rows, width = torch.arange(len(coded)) + first_row, _PANEL_WIDTH // (1 + self.gated)
        channels, halves = rows % self.channels, rows // self.channels
        panels, columns = channels // width, channels % width + halves * width
        given = coded.scales, coded.offsets, coded.factors
        for target, values in zip(self._by_row, given, strict=True):
            if target is not None and values is not None:
                target[panels, :, columns] = values.reshape(len(coded), -1).to(target.dtype)
        if self.order is not None and coded.order is not None:
            self.order.copy_(coded.order)
