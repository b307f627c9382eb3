"""The C heap, which keeps what was freed for later use."""

import ctypes


def give_back_free_memory() -> None:
    """Resident memory is then what is in use. Only glibc has this call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
