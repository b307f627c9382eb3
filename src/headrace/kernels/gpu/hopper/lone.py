"""Launches `lone.cu`, which does what the Triton kernel does for a step of one token."""

import struct
from functools import cache

import torch

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu import work
from headrace.kernels.gpu.attention import Problem
from headrace.kernels.gpu.hopper import nvrtc
from headrace.kernels.operands import Heads

_THREADS, _MOST_GROUP, _MOST_SPLITS = 256, 8, 32
_ARGUMENTS = struct.Struct("9Qif")
_WORK_NAMES = "NARROW_COUNT HEADER ROW HIGH"


class LoneAttention:
    def __init__(self, chip: Chip, device: torch.device, heads: Heads) -> None:
        self._splits = min(max(chip.multiprocessors // heads.kv_heads, 1), _MOST_SPLITS)
        slots = self._splits, heads.query_heads, 2 * heads.head_dim
        self._parts = torch.full(slots, -1, dtype=torch.int32, device=device)  # all vacant

    def handles(self, problem: Problem) -> bool:
        fits = problem.heads.query_heads <= _MOST_GROUP * problem.heads.kv_heads
        return len(problem.queries) == 1 and fits and problem.lse is None

    def __call__(self, problem: Problem) -> None:
        queries, paging, tokens = problem.queries, problem.paging, problem.tokens
        tensors = (
            queries, problem.pages, paging.table, paging.work,
            tokens.places, tokens.visible, tokens.ancestors, problem.out, self._parts,
        )  # fmt: skip
        arguments = _ARGUMENTS.pack(
            *map(nvrtc.address, tensors), paging.table.stride(0), problem.scale_log2
        )
        kernel = _kernel(queries.device, queries.dtype, problem.heads, paging.page_size)
        kernel.launch(self._splits * problem.heads.kv_heads, arguments)


def build(dtype: torch.dtype, heads: Heads, page_size: int) -> bytes:
    constants = {
        "DIM": heads.head_dim,
        "KV_HEADS": heads.kv_heads,
        "GROUP": heads.query_heads // heads.kv_heads,
        "PAGE": page_size,
    } | {name: getattr(work, name) for name in _WORK_NAMES.split()}
    return nvrtc.build("lone.cu", dtype, constants)


@cache
def _kernel(device: torch.device, dtype: torch.dtype, heads: Heads, page_size: int) -> nvrtc.Kernel:
    return nvrtc.Kernel(build(dtype, heads, page_size), "attend_lone", _THREADS, 0)
