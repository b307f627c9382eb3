"""CUDA C++ kernels, compiled by the NVRTC library that comes with torch, and cached on disk."""

import ctypes
import hashlib
import logging
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import resources
from pathlib import Path

import torch

from headrace.kernels.accelerator import Chip
from headrace.kernels.driver_calls import checked

with suppress(ImportError):  # only torch's builds for CUDA bring it
    from cuda.bindings import driver, nvrtc

log = logging.getLogger(__name__)

# Of a multiprocessor's 227 KiB. The rest lets the small kernel that comes next start early.
RING_BYTES = 220 * 1024


def usable(chip: Chip, dtype: torch.dtype) -> bool:
    return chip.hopper and dtype.itemsize == 2 and _compiles()


@cache
def _compiles() -> bool:
    try:
        return bool(build("", torch.bfloat16, {}))
    except (NameError, RuntimeError) as error:
        log.warning("Prompts use slower kernels, since NVRTC failed: %s", error)
        return False


def build(names: str, dtype: torch.dtype, constants: Mapping[str, object]) -> bytes:
    """A kernel from these files of this package, for a 16-bit type."""
    files = resources.files(__package__)
    source = "".join((files / each).read_text() for each in ("instructions.cuh", *names.split()))
    return _compile(source, "sm_90a", {"ELEMENT": f'"{element(dtype)}"', **constants})


def element(dtype: torch.dtype) -> str:
    return "bf16" if dtype == torch.bfloat16 else "f16"


def product(dtype: torch.dtype, width: int, fp8: bool) -> dict[str, object]:
    """The constants with which `multiply_wide` takes that many rows of weights."""
    operands = "k32.f32.e4m3.e4m3" if fp8 else f"k16.f32.{element(dtype)}.{element(dtype)}"
    sums = ",".join(f"%{index}" for index in range(width // 2))
    return {"PRODUCT": f'"m64n{width}{operands} {{{sums}}}"', "UPRIGHT": '""' if fp8 else '", 0"'}


def _compile(source: str, architecture: str, constants: Mapping[str, object]) -> bytes:
    options = [f"--gpu-architecture={architecture}", "--std=c++17"]
    options += [
        f"-D{name}={int(value) if type(value) is bool else value}"
        for name, value in constants.items()
    ]
    identity = repr((source, options, checked(nvrtc.nvrtcVersion())))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "headrace", "kernels")
    cached = folder / f"{hashlib.sha256(identity.encode()).hexdigest()}.cubin"
    if cached.is_file():
        return cached.read_bytes()

    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    if status.value:
        report = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, report))
        raise RuntimeError(report.decode().rstrip("\0"))
    cubin = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
    checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    checked(nvrtc.nvrtcDestroyProgram(program))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            draft.write(cubin)
        os.replace(draft.name, cached)
    except OSError:
        pass  # a read-only home only costs the next start a compile
    return cubin


class Kernel:
    """A chained kernel that takes one structure of arguments."""

    def __init__(self, cubin: bytes, name: str, threads: int, shared_bytes: int) -> None:
        self._module = checked(driver.cuModuleLoadData(cubin))
        self._function = checked(driver.cuModuleGetFunction(self._module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))
        chained = driver.CUlaunchAttribute()
        chained.id = (
            driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        )
        chained.value.programmaticStreamSerializationAllowed = 1
        config = self._config = driver.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX, config.sharedMemBytes = threads, shared_bytes
        config.attrs, config.numAttrs = [chained], 1

    def launch(self, programs: int, arguments: bytes, shared_bytes: int | None = None) -> None:
        if shared_bytes is not None:
            self._config.sharedMemBytes = shared_bytes
        self._config.gridDimX = programs
        self._config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        pointer = ctypes.c_char_p(arguments)
        checked(driver.cuLaunchKernelEx(self._config, self._function, ctypes.addressof(pointer), 0))


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def is_aligned(rows: torch.Tensor) -> bool:
    """As the copy engine needs them."""
    return not (rows.data_ptr() % 16 or rows.stride(0) * rows.itemsize % 16 or rows.shape[1] % 8)


def tensor_map(matrix: torch.Tensor, box_rows: int, box_columns: int = 64) -> bytes:
    """Describe a 16-bit matrix to the copy engine, in swizzled boxes of 16, 32 or 64 columns."""
    return _describe(matrix, (box_rows, box_columns))


def panel_map(
    matrices: torch.Tensor, box_rows: int, box_panels: int, box_matrices: int | None = None
) -> bytes:
    """Boxes [panels of 128 bytes, matrices, rows], by default across all the matrices."""
    panels = matrices.view(torch.int16).unflatten(2, (-1, 64)).permute(2, 0, 1, 3)
    return _describe(panels, (box_panels, box_matrices or len(matrices), box_rows, 64))


def _describe(words: torch.Tensor, box: tuple[int, ...]) -> bytes:
    descriptor = checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(box),
            words.data_ptr(),
            [driver.cuuint64_t(size) for size in reversed(words.shape)],
            [driver.cuuint64_t(2 * stride) for stride in reversed(words.stride()[:-1])],
            [driver.cuuint32_t(size) for size in reversed(box)],
            [driver.cuuint32_t(1) for _ in box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * box[-1]}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(descriptor.getPtr(), 128)
