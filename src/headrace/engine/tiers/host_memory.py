"""Sizes the host memory beneath the pools, and has every rank map and pin it."""

import logging
import mmap
import os
from contextlib import suppress
from dataclasses import dataclass

import torch
from msgspec import Struct
from torch import Tensor

from headrace.core.capacity import Capacity, KVGroup
from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs, uses_host_memory
from headrace.engine.fitting import memory
from headrace.engine.ranks.participant import Participant
from headrace.engine.tiers import cuda_ipc
from headrace.layers.sharding import share_kv_heads
from headrace.parallel import Mesh
from headrace.runner import DeviceState
from headrace.runner.copier import Copier
from headrace.tiers.memory import PROGRESS_BYTES, HostMemory, Layout, Piece

log = logging.getLogger(__name__)

GB = 10**9
_RATIO = 2.0
_FREE_SHARE = 0.6  # the most that is taken without being asked for
_TRANSFER_BYTES = 8 * GB  # without a host tier, it holds only what is on its way


@dataclass(frozen=True)
class HostSide:
    memory: HostMemory
    copier: Copier
    device: torch.device
    dtypes: list[str]  # of the pools


class _Pieces(Struct, frozen=True):
    pieces: list[Piece]


class _Frames(Struct, frozen=True):
    counts: list[int]


def map_host_memory(
    participant: Participant, capacity: Capacity, state: DeviceState
) -> HostSide | None:
    """Every rank calls this."""
    args, mesh, pools = participant.args, participant.mesh, state.pools
    if not uses_host_memory(args):
        return None
    own = [_piece(group, pool, mesh) for group, pool in zip(capacity.groups, pools, strict=True)]
    layout = Layout([each.pieces for each in participant.exchange(_Pieces(own))])
    device, cells = pools[0].device, None
    frames = _count_frames(args, capacity, layout, device) if mesh.rank == 0 else []
    frames = participant.exchange(_Frames(frames))[0].counts
    nbytes = layout.size_bytes(frames)
    if cuda_ipc.staging_bytes(args, device):
        cells = cuda_ipc.share_staging(participant, device, nbytes - PROGRESS_BYTES)
    buffer = _map(participant, nbytes if cells is None else PROGRESS_BYTES)
    host = HostMemory(layout, frames, buffer, cells)
    copier = Copier(state, host.cells, host.share_of(mesh.rank), host.progress[mesh.rank])
    if mesh.rank == 0:
        kind, tokens = "Host" if cells is None else "Staging", max(frames) * capacity.page_size
        log.info("%s memory for the KV of %s tokens: %.1f GB", kind, f"{tokens:,}", nbytes / GB)
    return HostSide(host, copier, device, [str(pool.dtype) for pool in pools])


def _piece(group: KVGroup, pool: Tensor, mesh: Mesh) -> Piece:
    layers, _, *page = pool.shape
    halves, heads = (1, 1) if group.state_size else page[:2]
    width = pool.shape[2:].numel() * pool.element_size() // (halves * heads)
    first_head = share_kv_heads(group.all_kv_heads, mesh).own.start
    return Piece(mesh.stage, first_head, (layers, halves, heads, width))


def check_fits(size_bytes: float, free_bytes: int) -> None:
    if size_bytes > max(free_bytes, 0):
        raise LaunchError(
            f"The host tier would take {size_bytes / GB:.1f} GB, but {max(free_bytes, 0) / GB:.1f} "
            "GB are free. Lower --hicache-size or --hicache-ratio"
        )


def _count_frames(
    args: ServerArgs, capacity: Capacity, layout: Layout, device: torch.device
) -> list[int]:
    pool_bytes = sum(n * size for n, size in zip(capacity.pages, layout.page_bytes, strict=True))
    free_bytes = memory.measure(torch.device("cpu")).free_bytes
    if device.type == "cpu":  # its pools take memory only as they fill
        free_bytes -= pool_bytes * args.dp_size
    if staging_bytes := cuda_ipc.staging_bytes(args, device):
        size = min(
            staging_bytes, args.hicache_size * GB or (args.hicache_ratio or _RATIO) * pool_bytes
        )
    elif args.hicache_size or args.hicache_ratio:
        size = args.hicache_size * GB or (args.hicache_ratio or 0) * pool_bytes
        check_fits(size, free_bytes)
    else:
        size = min(_RATIO * pool_bytes, _FREE_SHARE * free_bytes / args.dp_size)
        size = size if args.enable_hierarchical_cache else min(size, _TRANSFER_BYTES)
    repeats = args.enable_hierarchical_cache and args.hicache_write_policy != "write_back"
    if repeats and size <= pool_bytes:
        log.warning(
            "The host tier (%.3g GB) is no larger than the KV pool (%.3g GB), so it will mostly "
            "repeat the pool's pages. Raise --hicache-size or --hicache-ratio, or use "
            "--hicache-write-policy write_back",
            size / GB,
            pool_bytes / GB,
        )
    return [max(int(pages * size / pool_bytes), 1) for pages in capacity.pages]


def _map(participant: Participant, nbytes: int) -> mmap.mmap:
    """Ranks share a file without a name, which no crash leaves behind and no /dev/shm limits."""
    if participant.mesh.size == 1:
        buffer = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):
            buffer.madvise(mmap.MADV_HUGEPAGE)  # far quicker to pin
        return buffer
    if not hasattr(os, "memfd_create"):
        raise LaunchError("With several ranks, cache tiers and disaggregation need Linux")
    with open(os.memfd_create("headrace-host"), "r+b") as file:
        file.truncate(nbytes)
        path = participant.exchange(f"/proc/{os.getpid()}/fd/{file.fileno()}")[0]
        with open(path, "r+b") as shared:
            buffer = mmap.mmap(shared.fileno(), 0)
        participant.wait_for_all()
    return buffer
