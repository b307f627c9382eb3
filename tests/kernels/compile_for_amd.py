"""Compile the Triton kernels for an AMD MI300, without a GPU, and check that they fit it.

    python -O -m tests.kernels.compile_for_amd [VARIANTS]

The kernels' tests supply the arguments: each launch compiles, and nothing runs. Their results mean
nothing, so -O lets them go on past their assertions. Only the first VARIANTS of a kernel are
compiled, or all with 0.
"""

import os
import re
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "0"

import pytest
import triton
from triton.backends.compiler import GPUTarget

from headrace.kernels import gpu

TARGET, SHARED_BYTES = GPUTarget("hip", "gfx942", 64), 64 * 1024
TESTS = [
    *Path("tests/kernels").glob("test_gpu_*.py"),
    "tests/kernels/test_latent.py",
    "tests/kernels/test_sampling.py",
    "tests/drafting/test_operations.py",
    "tests/lora/test_kernels.py",
    "tests/specialist/test_gpu_kernels.py",
]


def kernels_in_source():
    """The names of all that are launched on a grid."""
    sources = [path.read_text() for path in Path(gpu.__file__).parent.rglob("*.py")]
    jitted = set(re.findall(r"^@triton\.jit.*\ndef (\w+)", "".join(sources), re.MULTILINE))
    return jitted & set(re.findall(r"(?m)^ +(?:\w+\.)?(\w+)\[", "".join(sources)))


def main(most_variants=2):
    variants, faults, launch = defaultdict(set), [], triton.JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **options):
        seen = variants[kernel.__module__, kernel.__name__]
        variant = repr([getattr(each, "dtype", each) for each in (*args, *options.values())])
        if variant in seen or 0 < int(most_variants) <= len(seen):
            return
        seen.add(variant)
        try:
            needed = launch(kernel, *args, grid=grid, warmup=True, **options).metadata.shared
            if needed > SHARED_BYTES:
                raise MemoryError(f"{needed} bytes of shared memory")
        except Exception as error:
            faults.append(f"{kernel.__name__} in {os.environ['PYTEST_CURRENT_TEST']}: {error}")

    triton.JITFunction.run = compile_only
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: TARGET,
        )
    )
    chosen = "not cpu and not across_blocks"  # which changes a constant of a compiled kernel
    pytest.main([*map(str, TESTS), "-k", chosen, "--assert=plain", "-p", "no:terminal"])
    unreached = kernels_in_source() - {name for _, name in variants}
    faults += [f"{name}: no test launches it" for name in sorted(unreached)]
    count = sum(map(len, variants.values()))
    print(f"{count} variants of {len(variants)} kernels for {TARGET.arch}, {len(faults)} faults")
    return "\n".join(faults) or None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
