"""Kernels in CUDA C++ for what Triton cannot reach on Hopper chips (H100, H200)."""

from headrace.kernels.gpu.hopper import gated, grouped, nibble_tiles, nibbles, streamed
from headrace.kernels.gpu.hopper.attention import Attention, load_attention
from headrace.kernels.gpu.hopper.lone import LoneAttention
from headrace.kernels.gpu.hopper.nvrtc import usable

__all__ = [
    "Attention",
    "LoneAttention",
    "gated",
    "grouped",
    "load_attention",
    "nibble_tiles",
    "nibbles",
    "streamed",
    "usable",
]
