"""How much memory a device has, and how much of it this process may still take."""

from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from headrace.kernels.accelerator import runtime

# A memory cgroup of version 2 and then 1: the files of its limit and its use, and how the names
# of its statistics begin.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


@dataclass(frozen=True)
class Memory:
    free_bytes: int
    total_bytes: int


def measure(device: torch.device) -> Memory:
    if device.type != "cpu":
        runtime(device).empty_cache()
        return Memory(*runtime(device).mem_get_info(device))
    machine = psutil.virtual_memory()
    bounds = [Memory(machine.available, machine.total), *cgroup_bounds()]
    return Memory(min(b.free_bytes for b in bounds), min(b.total_bytes for b in bounds))


def cgroup_bounds(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> list[Memory]:
    """The limits of this process's cgroup and of those above it."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    paths = {line.split(":", 2)[1]: Path(line.split(":", 2)[2].lstrip("/")) for line in lines}
    bounds = []
    for controller, limit_file, use_file, prefix in _CGROUP_FILES:
        own = paths.get(controller, Path())
        for folder in (root / controller / level for level in (own, *own.parents)):
            try:
                limit = int((folder / limit_file).read_text())
                used = int((folder / use_file).read_text())
            except (OSError, ValueError):  # no such cgroup, or its limit is "max"
                continue
            cached = _cached_bytes(folder / "memory.stat", prefix)
            bounds.append(Memory(limit - used + cached, limit))
    return bounds


def _cached_bytes(path: Path, prefix: str) -> int:
    """File pages, which the kernel can take back. A checkpoint that was read twice is active."""
    lines = path.read_text().splitlines() if path.exists() else []
    statistics = dict(map(str.split, lines))
    return sum(int(statistics.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
