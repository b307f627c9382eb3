"""Programmatic dependent launch: a kernel starts while the one before it is still finishing.

Before `follow`, a kernel may read only what is constant for the whole step (weights, tokens,
page tables, work lists), and may write nothing. At least one program of every chained kernel
must call it, or the next kernel could overtake the previous one.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow(CHAINED: tl.constexpr, wait=True):
    """Let the next kernel start, then wait until the previous one has ended."""
    if CHAINED:
        gdc_launch_dependents()
        if wait:
            gdc_wait()


@triton.jit
def follow_strictly(CHAINED: tl.constexpr):
    """Let the next kernel start only once the previous one has ended.

    It may then read what the previous one wrote, such as experts' routes, while this one runs.
    """
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers):
    """Ask for the cache lines at these addresses in L2. It is PTX, so only for a chained kernel."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;",
        "=r,l",
        [pointers],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
