"""Programmatic dependent launch: a kernel starts while the one before it is still finishing.

Before `follow`, a kernel may read only what is constant for the whole step (weights, tokens,
page tables, work lists), and may write nothing. At least one program of every chained kernel
must call it, or the next kernel could overtake the previous one.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@dataclass(frozen=True)
class Chip:
    """What kernels need to know about the device."""

    multiprocessors: int
    hopper: bool = False
    chained: bool = False

    @classmethod
    def of(cls, device: torch.device) -> "Chip":
        if device.type != "cuda":  # Triton's interpreter
            return cls(multiprocessors=4)
        found = torch.cuda.get_device_properties(device)
        nvidia = torch.version.hip is None
        return cls(
            found.multi_processor_count, nvidia and found.major == 9, nvidia and found.major >= 9
        )

    @property
    def launch(self) -> dict[str, Any]:
        """Keywords for the launch of a chained kernel."""
        return {"CHAINED": True, "launch_pdl": True} if self.chained else {"CHAINED": False}


@triton.jit
def follow(CHAINED: tl.constexpr, wait=True):
    """Let the next kernel start, then wait until the previous one has ended."""
    if CHAINED:
        gdc_launch_dependents()
        if wait:
            gdc_wait()


@triton.jit
def prefetch(pointers):
    """Ask for the cache lines at these addresses in L2."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;",
        "=r,l",
        [pointers],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
