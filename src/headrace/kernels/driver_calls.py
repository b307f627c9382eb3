"""Calls to NVIDIA's driver and to NVRTC, both of which return a status first."""

from typing import Any


class DriverError(OSError, RuntimeError):
    """A transfer takes it as it takes a broken socket, and an allocation as torch's failure."""


def checked(returned: tuple[Any, ...]) -> Any:
    """The value that follows the status, or all of them if there is not just one."""
    status, *values = returned
    if status.value:
        raise DriverError(f"the GPU's driver answered {status.name}")
    return values[0] if len(values) == 1 else values
