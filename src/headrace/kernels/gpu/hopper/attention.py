"""Launches `wide.cu` and `narrow.cu`, which do what the Triton kernel does for those items."""

import struct

import torch

from headrace.kernels.gpu import work
from headrace.kernels.gpu.attention import Problem
from headrace.kernels.gpu.chain import Chip
from headrace.kernels.gpu.hopper import nvrtc
from headrace.kernels.operands import Heads

_BOX_KEYS = 16
_ARGUMENTS = struct.Struct("128s12Q4if12x")
_WORK_NAMES = (
    "WIDE_COUNT NARROW_COUNT MEMBERS_START HEADER "
    "FIRST COUNT ROW LOW HIGH PART FIRST_PART PARTS SPLITS FIELDS"
)


class Attention:
    """The kernel for `kind` of items, with room for `stages` times `keys` keys and values."""

    def __init__(
        self,
        chip: Chip,
        dtype: torch.dtype,
        heads: Heads,
        kind: str,
        *,
        warps: int,
        stages: int,
        keys: int,
    ) -> None:
        constants = {
            "DIM": heads.head_dim,
            "KV_HEADS": heads.kv_heads,
            "GROUP": heads.query_heads // heads.kv_heads,
            "WARPS": warps,
            "STAGES": stages,
        } | {name: getattr(work, name) for name in _WORK_NAMES.split()}
        cubin = nvrtc.build(["attention.cuh", f"{kind}.cu"], dtype, constants)
        tiles_bytes = 2 * stages * keys * heads.head_dim * dtype.itemsize
        self._kernel = nvrtc.Kernel(cubin, f"attend_{kind}", 32 * warps, tiles_bytes + 2048)
        self._programs = chip.multiprocessors

    def handles(self, problem: Problem) -> bool:
        return problem.softcap is None and problem.paging.page_size % _BOX_KEYS == 0

    def __call__(self, problem: Problem, arrivals: torch.Tensor) -> None:
        paging, tokens = problem.paging, problem.tokens
        slots = problem.pages.view(-1, problem.heads.head_dim)
        tensors = (
            problem.queries, slots, paging.table, paging.work,
            tokens.places, tokens.visible, tokens.ancestors,
            problem.out, problem.lse, problem.parts, problem.part_lse, arrivals,
        )  # fmt: skip
        arguments = _ARGUMENTS.pack(
            nvrtc.tensor_map(slots, _BOX_KEYS),
            *(0 if tensor is None else tensor.data_ptr() for tensor in tensors),
            problem.queries.stride(0), paging.table.stride(0), paging.page_size, len(slots),
            problem.scale_log2,
        )  # fmt: skip
        self._kernel.launch(self._programs, arguments)


def load_attention(chip: Chip, dtype: torch.dtype, heads: Heads) -> Attention | None:
    """The kernel for these heads' wide items, or None where Triton has to do."""
    if not nvrtc.usable(chip, dtype) or heads.head_dim not in (64, 128) or heads.window:
        return None
    return Attention(chip, dtype, heads, "wide", warps=12, stages=3, keys=128)


def narrow_attention(
    chip: Chip, dtype: torch.dtype, heads: Heads, warps: int, stages: int
) -> Attention:
    """For heads that have the wide kernel, and at most 16 query heads for each KV head."""
    keys = warps * _BOX_KEYS
    return Attention(chip, dtype, heads, "narrow", warps=warps, stages=stages, keys=keys)
