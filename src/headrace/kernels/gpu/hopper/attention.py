"""Launches `wide.cu`, which does what the Triton kernel does for wide items."""

import struct

import torch

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu import work
from headrace.kernels.gpu.attention import Problem
from headrace.kernels.gpu.hopper import nvrtc
from headrace.kernels.operands import Heads

_THREADS, _STAGES, _TILE_KEYS, _BOX_KEYS = 384, 3, 128, 16
_ARGUMENTS = struct.Struct("128s11Q4if20x")
_WORK_NAMES = "WIDE_COUNT MEMBERS_START HEADER FIRST COUNT ROW LOW HIGH PART FIELDS"


def build(dtype: torch.dtype, heads: Heads) -> bytes:
    constants = {
        "DIM": heads.head_dim,
        "KV_HEADS": heads.kv_heads,
        "GROUP": heads.query_heads // heads.kv_heads,
        "STAGES": _STAGES,
    } | {name: getattr(work, name) for name in _WORK_NAMES.split()}
    return nvrtc.build("wide.cu", dtype, constants)


class Attention:
    def __init__(self, chip: Chip, dtype: torch.dtype, heads: Heads) -> None:
        shared_bytes = 2 * _STAGES * _TILE_KEYS * heads.head_dim * dtype.itemsize + 2048
        self._kernel = nvrtc.Kernel(build(dtype, heads), "attend_wide", _THREADS, shared_bytes)
        self._programs = chip.multiprocessors

    def handles(self, problem: Problem) -> bool:
        alike = problem.pages.dtype == problem.queries.dtype
        return alike and problem.softcap is None and problem.paging.page_size % _BOX_KEYS == 0

    def __call__(self, problem: Problem) -> None:
        paging, tokens = problem.paging, problem.tokens
        slots = problem.pages.view(-1, problem.heads.head_dim)
        tensors = (
            problem.queries, slots, paging.table, paging.work,
            tokens.places, tokens.visible, tokens.ancestors,
            problem.out, problem.lse, problem.parts, problem.part_lse,
        )  # fmt: skip
        arguments = _ARGUMENTS.pack(
            nvrtc.tensor_map(slots, _BOX_KEYS),
            *map(nvrtc.address, tensors),
            problem.queries.stride(0), paging.table.stride(0), paging.page_size, len(slots),
            problem.scale_log2,
        )  # fmt: skip
        self._kernel.launch(self._programs, arguments)


def load_attention(chip: Chip, dtype: torch.dtype, heads: Heads) -> Attention | None:
    """The kernel for these heads' wide items, or None where Triton has to do."""
    if not nvrtc.usable(chip, dtype) or heads.head_dim not in (64, 128) or heads.window:
        return None
    return Attention(chip, dtype, heads)
