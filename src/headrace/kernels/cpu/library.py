"""Finding the kernel library that suits this CPU, and calling it."""

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import TypeAlias

# Loaded before the library, which then binds to torch's libgomp and shares its threads.
import torch
from torch import Tensor

# One eight-byte member of a kernel's argument struct. A tensor stands for its address.
Field: TypeAlias = Tensor | int | float | None

INSTRUCTION_SETS = ("avx512bf16", "avx512vnni", "avx512", "avx2", "neon")  # the fastest first
_OVERRIDE = "HEADRACE_CPU_ISA"
_NUMBERS = {int, float, bool}  # testing for these first is much faster than testing for a tensor


class UnavailableError(RuntimeError):
    """There is no library that this machine can run."""


class _Kernel(ctypes.Structure):
    _fields_ = (("run", ctypes.c_void_p), ("call_bytes", ctypes.c_int64))


def _word(field: Field) -> int | float:
    return field.data_ptr() if isinstance(field, Tensor) else field or 0


class Library:
    """The kernels as compiled for one instruction set."""

    def __init__(self, instruction_set: str, path: Path) -> None:
        self.instruction_set = instruction_set
        self._native = ctypes.CDLL(str(path))
        self._native.headrace_run.argtypes = (ctypes.c_char_p, ctypes.c_int64, ctypes.c_int)
        self._native.headrace_run.restype = None
        self._packers: dict[str, Callable[..., bytes]] = {}
        self.supported = bool(self._native.headrace_supported())

    def encode(self, name: str, fields: Sequence[Field]) -> bytes:
        """One call of a kernel. Calls that are joined together run in that order."""
        pack = self._packers.get(name) or self._packer(name, fields)
        return pack(*[field if type(field) in _NUMBERS else _word(field) for field in fields])

    def _packer(self, name: str, fields: Sequence[Field]) -> Callable[..., bytes]:
        """A kernel's first call shows which of its fields are doubles."""
        kernel = _Kernel.in_dll(self._native, f"headrace_{name}")
        if kernel.call_bytes != 8 * len(fields):
            raise RuntimeError("The CPU kernels are out of date: install Headrace again.")
        formats = "".join("d" if isinstance(field, float) else "q" for field in fields)
        self._packers[name] = partial(struct.Struct("q" + formats).pack, ctypes.addressof(kernel))
        return self._packers[name]

    def run(self, calls: bytes) -> None:
        self._native.headrace_run(calls, len(calls), torch.get_num_threads())


@cache
def describes_cpu(word: str) -> bool:
    """Whether Linux gives this word as the processor's vendor or among its flags."""
    try:
        return word in Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return False


def _folders() -> list[Path]:
    folders = [Path(__file__).parent]
    # An editable install leaves this file in the source tree and the libraries in site-packages.
    for installed in metadata.distributions(name="headrace"):
        folders.append(Path(str(installed.locate_file("headrace/kernels/cpu"))))
    return folders


@cache
def built_libraries() -> dict[str, Library]:
    """Every library that was built, the fastest first."""
    folders, libraries = _folders(), {}
    for name in INSTRUCTION_SETS:
        paths = [folder / f"libheadrace_{name}.so" for folder in folders]
        if path := next(filter(Path.exists, paths), None):
            libraries[name] = Library(name, path)
    return libraries


def load() -> Library:
    try:
        built = built_libraries()
    except OSError as error:
        raise UnavailableError(f"the CPU kernels do not load: {error}") from error
    if not built:
        raise UnavailableError("the CPU kernels were not built (they need GCC 11+ with OpenMP)")
    usable = [name for name, library in built.items() if library.supported]
    if not usable:
        raise UnavailableError("the CPU kernels need AVX2 and FMA, which this CPU lacks")
    wanted = os.environ.get(_OVERRIDE) or usable[0]
    if wanted not in usable:
        raise UnavailableError(f"{_OVERRIDE} is {wanted!r}, but this CPU runs {', '.join(usable)}")
    return built[wanted]


def unavailable() -> str | None:
    """Why the kernels cannot be used here, or None if they can."""
    try:
        load()
    except UnavailableError as error:
        return str(error)
    return None
