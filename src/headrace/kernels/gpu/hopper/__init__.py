"""Kernels in CUDA C++ for what Triton cannot reach on Hopper chips (H100, H200)."""

from headrace.kernels.gpu.hopper import nibbles, paired
from headrace.kernels.gpu.hopper.attention import Attention, load_attention
from headrace.kernels.gpu.hopper.nvrtc import usable

__all__ = ["Attention", "load_attention", "nibbles", "paired", "usable"]
