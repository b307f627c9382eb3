"""What differs among GPUs. Only this module asks who made the device.

Kernels are Triton and streams are torch's, on every GPU. What only NVIDIA's have is a fact of
`Chip`, and has a portable twin. `HEADRACE_PORTABLE_GPU=1` takes the twins on those too.
"""

import os
from dataclasses import dataclass
from typing import Any

import torch

KINDS = ("cuda", "xpu")  # torch's builds for ROCm call an AMD GPU "cuda" too
_GRAPH_TYPES = {"cuda": "CUDAGraph", "xpu": "XPUGraph"}


def detected() -> str:
    """The kind of device to use when none is asked for."""
    return next((kind for kind in KINDS if runtime(kind).is_available()), "cpu")


def runtime(device: torch.device | str) -> Any:
    """`torch.cuda` or its like, for streams, events and memory."""
    return torch.get_device_module(device)


def side_stream(device: torch.device, urgent: bool = False) -> Any:
    """A new stream, or None on a CPU."""
    return None if device.type == "cpu" else runtime(device).Stream(device, priority=-int(urgent))


def graph_type(device: torch.device) -> Any:
    """None if the device cannot record its kernels, which are then launched one by one."""
    return getattr(runtime(device), _GRAPH_TYPES.get(device.type, ""), None)


def capture_mode(device: torch.device) -> dict[str, str]:
    """Relaxed, so that a kernel met for the first time can be compiled and loaded."""
    return {"capture_error_mode": "relaxed"} if device.type == "cuda" else {}


def is_nvidia(device: torch.device) -> bool:
    """Whether NVIDIA's driver may be called: for fixed addresses, pinning and green contexts."""
    forced = os.environ.get("HEADRACE_PORTABLE_GPU") == "1"
    return device.type == "cuda" and torch.version.hip is None and not forced


def holds_e4m3(device: torch.device) -> bool:
    """Triton refuses the type on NVIDIA's chips before Ada."""
    return not is_nvidia(device) or Chip.of(device).ada


@dataclass(frozen=True)
class Chip:
    """What kernels need to know about the device. With the defaults they are portable."""

    multiprocessors: int
    ada: bool = False  # or later: it converts and multiplies fp8
    chained: bool = False  # it has dependent launch
    hopper: bool = False  # tuned tiles, and the kernels in CUDA C++

    @classmethod
    def of(cls, device: torch.device) -> "Chip":
        if device.type == "cpu":  # Triton's interpreter
            return cls(multiprocessors=4)
        found = runtime(device).get_device_properties(device)
        count = found.gpu_subslice_count if device.type == "xpu" else found.multi_processor_count
        if not is_nvidia(device):
            return cls(count)
        ada = (found.major, found.minor) >= (8, 9)
        return cls(count, ada, chained=found.major >= 9, hopper=found.major == 9)

    @property
    def launch(self) -> dict[str, Any]:
        """Keywords for the launch of a chained kernel."""
        return {"CHAINED": True, "launch_pdl": True} if self.chained else {"CHAINED": False}
