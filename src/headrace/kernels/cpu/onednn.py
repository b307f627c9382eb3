"""Finding the oneDNN inside torch, through which `csrc/onednn.h` reaches Intel's AMX."""

import ctypes
import os
from pathlib import Path
from typing import TypeAlias

import torch

from headrace.kernels.cpu.library import describes_cpu

Functions: TypeAlias = tuple[int | None, ...]

ABSENT: Functions = None, None
# With fewer, padding to whole tiles would outgrow a product's scratch.
LEAST_TOKENS = 16
_OVERRIDE = "HEADRACE_CPU_ONEDNN"
# `brgemm` for bfloat16 and `brgemm_release`, of ATen/native/CPUBlas.h. Python has neither.
_SYMBOLS = (
    "_ZN2at6native7cpublas6brgemmEllllllbPKN3c108BFloat16ES5_Pfb",
    "_ZN2at6native7cpublas14brgemm_releaseEb",
)


def functions() -> Functions:
    """Their addresses, if they are wanted and this build of torch can run them."""
    wanted = {"0": False, "1": True}.get(os.environ.get(_OVERRIDE, ""), describes_cpu("amx_bf16"))
    if not (wanted and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return ABSENT
    # They throw where oneDNN is held below AVX-512, which would end the process.
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return ABSENT
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        return tuple(ctypes.cast(library[name], ctypes.c_void_p).value for name in _SYMBOLS)
    except (OSError, AttributeError):
        return ABSENT
