"""Launches `wide.cu` and `narrow.cu`, which do what the Triton kernel does for their items."""

import struct
from functools import cache

import torch
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu import work
from headrace.kernels.gpu.attention import Problem
from headrace.kernels.gpu.hopper import nvrtc
from headrace.kernels.operands import Heads

_WIDE_THREADS, _WIDE_STAGES, _TILE_KEYS, _BOX_KEYS = 384, 3, 128, 16
_RING_BYTES, _BOX_PARTS = 192 * 1024, 1  # of the narrow kernel
_ARGUMENTS = struct.Struct("128s11Q4ifiQ8x")
_WORK_NAMES = """WIDE_COUNT NARROW_COUNT MEMBERS_START RUN_COUNT HEADER
    FIRST COUNT ROW LOW HIGH PART FIRST_PART PARTS SPLITS NEXT FIELDS"""


def constants(heads: Heads) -> dict[str, object]:
    """Those of the heads and of the work list."""
    group = heads.query_heads // heads.kv_heads
    own: dict[str, object] = {"DIM": heads.head_dim, "KV_HEADS": heads.kv_heads, "GROUP": group}
    return own | {name: getattr(work, name) for name in _WORK_NAMES.split()}


def build_wide(dtype: torch.dtype, heads: Heads) -> bytes:
    return nvrtc.build("attention.cuh wide.cu", dtype, constants(heads) | {"STAGES": _WIDE_STAGES})


def build_narrow(dtype: torch.dtype, heads: Heads) -> bytes:
    stages = _RING_BYTES // (2 * heads.kv_heads * _BOX_KEYS * heads.head_dim * dtype.itemsize)
    own = {"STAGES": stages, "BOX_PARTS": _BOX_PARTS}
    return nvrtc.build("attention.cuh ring.cuh narrow.cu", dtype, constants(heads) | own)


def takes_runs(heads: Heads) -> bool:
    """The narrow kernel has a warp for each KV head, and fewer than four could not keep up."""
    return 4 <= heads.kv_heads <= 8 and heads.query_heads <= 16 * heads.kv_heads


@cache
def _narrow_kernel(device: torch.device, dtype: torch.dtype, heads: Heads) -> nvrtc.Kernel:
    threads = 32 * (heads.kv_heads + 1)
    return nvrtc.Kernel(build_narrow(dtype, heads), "attend_narrow", threads, _RING_BYTES + 1024)


class Attention:
    def __init__(self, chip: Chip, dtype: torch.dtype, heads: Heads) -> None:
        shared_bytes = 2 * _WIDE_STAGES * _TILE_KEYS * heads.head_dim * dtype.itemsize + 2048
        cubin = build_wide(dtype, heads)
        self._wide = nvrtc.Kernel(cubin, "attend_wide", _WIDE_THREADS, shared_bytes)
        self._programs = chip.multiprocessors

    def handles(self, problem: Problem) -> bool:
        alike = problem.pages.dtype == problem.queries.dtype
        return alike and problem.softcap is None and problem.paging.page_size % _BOX_KEYS == 0

    def attend_wide(self, problem: Problem) -> None:
        slot_map = nvrtc.tensor_map(problem.pages.view(-1, problem.heads.head_dim), _BOX_KEYS)
        self._wide.launch(self._programs, _arguments(problem, slot_map, None))

    def attend_runs(self, problem: Problem, arrivals: Tensor) -> None:
        """`arrivals` holds zeros, before and after."""
        pages, heads = problem.pages, problem.heads
        slot_map = nvrtc.panel_map(pages.flatten(0, 2), _BOX_KEYS, heads.head_dim // 64, _BOX_PARTS)
        kernel = _narrow_kernel(pages.device, pages.dtype, heads)
        kernel.launch(self._programs, _arguments(problem, slot_map, arrivals))


def _arguments(problem: Problem, slot_map: bytes, arrivals: Tensor | None) -> bytes:
    queries, paging, tokens = problem.queries, problem.paging, problem.tokens
    tensors = (
        queries, problem.pages, paging.table, paging.work,
        tokens.places, tokens.visible, tokens.ancestors,
        problem.out, problem.lse, problem.parts, problem.part_lse,
    )  # fmt: skip
    slots = problem.pages.numel() // problem.heads.head_dim
    return _ARGUMENTS.pack(
        slot_map, *map(nvrtc.address, tensors),
        queries.stride(0), paging.table.stride(0), paging.page_size, slots,
        problem.scale_log2, len(queries), nvrtc.address(arrivals),
    )  # fmt: skip


def load_attention(chip: Chip, dtype: torch.dtype, heads: Heads) -> Attention | None:
    """The kernels for these heads, or None where Triton has to do."""
    if not nvrtc.usable(chip, dtype) or heads.head_dim not in (64, 128) or heads.window:
        return None
    return Attention(chip, dtype, heads)
