"""Kernels in CUDA C++ for what Triton cannot reach on Hopper chips (H100, H200)."""

from headrace.kernels.gpu.hopper import gated, nibbles
from headrace.kernels.gpu.hopper.attention import Attention, load_attention
from headrace.kernels.gpu.hopper.nvrtc import usable

__all__ = ["Attention", "gated", "load_attention", "nibbles", "usable"]
