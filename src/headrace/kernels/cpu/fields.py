"""Operands as the fields of the structs in `csrc/`. Kernels trust what these checks let by."""

from typing import TypeAlias

import torch
from torch import Tensor

from headrace.kernels.cpu.library import Field
from headrace.kernels.operands import Heads, Latent, Norm, Paging, RowState, SamplingState, Tokens

Fields: TypeAlias = tuple[Field, ...]

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
PAGE_TYPES = DTYPES | {torch.float8_e4m3fn: 3, torch.float8_e5m2: 4}
ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "gelu_tanh": 3}
MAX_HEAD_DIM = 576


def _refusal(tensor: Tensor, wanted: str) -> ValueError:
    found = f"{tensor.dtype} of shape {tuple(tensor.shape)} and strides {tensor.stride()}"
    return ValueError(f"A CPU kernel needs {wanted}, but got {found}.")


def column(tensor: Tensor | None, dtype: torch.dtype = torch.int32) -> Fields:
    if tensor is None:
        return None, 0
    if tensor.dtype != dtype or tensor.ndim != 1:
        raise _refusal(tensor, f"one dimension of {dtype}")
    return tensor, tensor.stride(0)


def rows(
    tensor: Tensor | None,
    shape: tuple[int, int] | None = None,
    dtype: torch.dtype = torch.float32,
) -> Fields:
    if tensor is None:
        return None, 0
    strides = tensor.stride()
    if tensor.dtype != dtype or len(strides) != 2 or (strides[1] != 1 and tensor.shape[1] > 1):
        raise _refusal(tensor, f"contiguous rows of {dtype}")
    if shape is not None and tensor.shape != shape:
        raise _refusal(tensor, f"the shape {shape}")
    return tensor, strides[0]


def vector(tensor: Tensor | None, size: int) -> Field:
    if tensor is not None and not (
        tensor.dtype == torch.float32 and tensor.shape == (size,) and tensor.is_contiguous()
    ):
        raise _refusal(tensor, f"{size} contiguous float32 values")
    return tensor


def norm(operand: Norm | None, width: int) -> Fields:
    if operand is None:
        return None, None, 0.0, 0.0, 0
    weight, bias = vector(operand.weight, width), vector(operand.bias, width)
    return weight, bias, float(operand.eps), float(operand.offset), operand.centered


def tokens(operand: Tokens) -> Fields:
    return (
        *column(operand.ids),
        *column(operand.rows),
        *column(operand.positions),
        *column(operand.places),
        *column(operand.visible),
        *column(operand.ancestors, torch.int64),
    )


def pages(pool: Tensor, heads: Heads, paging: Paging, units: Tensor | None = None) -> Fields:
    if heads.head_dim > MAX_HEAD_DIM:
        raise ValueError(f"The CPU kernels take heads of up to {MAX_HEAD_DIM} channels.")
    page = (heads.halves, heads.kv_heads, paging.page_size, heads.head_dim)
    if (heads.kv_heads and pool.shape[1:] != page) or not pool.is_contiguous():
        raise _refusal(pool, f"contiguous pages of shape {page}")
    sizes = paging.page_size, heads.query_heads, heads.kv_heads, heads.head_dim, heads.halves
    if units is not None and pool.itemsize > 1:
        raise _refusal(pool, "pages of eight bits beside their units")
    table = rows(paging.table, dtype=torch.int32)
    return pool, PAGE_TYPES[pool.dtype], *table, *sizes, *rows(units, (2, heads.kv_heads))


def latent(operand: Latent, dtype: torch.dtype) -> Fields:
    heads, dims, table = operand.heads, (operand.key_dim, operand.value_dim), operand.rope.table
    return (
        *rows(operand.expansion, (heads.query_heads * sum(dims), heads.latent), dtype),
        *(DTYPES[dtype], heads.query_heads, heads.latent, operand.rotated, *dims),
        *rows(table, (len(table), operand.rotated)),
        *(len(table), operand.interleaved),
        *norm(operand.norm, heads.latent),
    )


def work(paging: Paging) -> Field:
    tensor = paging.work
    if tensor.dtype != torch.int32 or not tensor.numel() or not tensor.is_contiguous():
        raise _refusal(tensor, "the work that `divide_attention` returned")
    return tensor


def row_state(state: RowState) -> Fields:
    return (
        *column(state.computed),
        *rows(state.drafts, dtype=torch.int32),
        *rows(state.ancestors, dtype=torch.int64),
    )


def sampling_state(state: SamplingState) -> Fields:
    return (
        *column(state.temperature, torch.float32),
        *column(state.top_p, torch.float32),
        *column(state.top_k),
        *column(state.min_p, torch.float32),
        *column(state.seed, torch.int64),
    )
