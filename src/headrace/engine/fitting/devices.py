"""Chooses the device, the precision and the kernels, and what suits them by default."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from headrace.core.capacity import KVGroup
from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs, node_ranks
from headrace.kernels import accelerator
from headrace.kernels.arenas import keeps_addresses
from headrace.kernels.reference import Ops
from headrace.kernels.replay import Buckets

log = logging.getLogger(__name__)

_DTYPES = {"half": torch.float16, "float": torch.float32}
_FP8_PAGES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
# Spaced so that padding adds little to a step's time.
_GRAPH_SIZES = (
    *(1, 2, 4),
    *range(8, 64, 8),
    *range(64, 256, 16),
    *range(256, 1024, 32),
    *range(1024, 2048, 64),
    *range(2048, 4096, 128),
    *range(4096, 8193, 256),
)


@dataclass(frozen=True)
class Defaults:
    rows: int
    step_tokens: int
    mixed_step_tokens: int
    light_step_tokens: int
    depth: int
    token_cost: float  # what a token adds to a step, as a share of the time to read the weights


_GPU_DEFAULTS = Defaults(
    rows=512,
    step_tokens=8192,
    mixed_step_tokens=2048,
    light_step_tokens=256,
    depth=2,
    token_cost=0.004,
)
# A CPU does its own steps, so there is nothing to overlap; small steps stay in its caches.
_CPU_DEFAULTS = Defaults(
    rows=64, step_tokens=512, mixed_step_tokens=512, light_step_tokens=0, depth=1, token_cost=0.12
)


def defaults_for(device: torch.device) -> Defaults:
    return _CPU_DEFAULTS if device.type == "cpu" else _GPU_DEFAULTS


def choose_depth(args: ServerArgs, device: torch.device) -> int:
    """The steps in flight: one for each stage to work on, and one that is being planned."""
    if args.disable_overlap_schedule:
        return args.pp_size
    return args.pp_size + 1 if args.pp_size > 1 else defaults_for(device).depth


def choose_device(args: ServerArgs, rank: int = 0) -> torch.device:
    kind = args.device or accelerator.detected()
    if kind == "cpu":
        return torch.device("cpu")
    if kind not in accelerator.KINDS:
        raise LaunchError(
            f"--device can be cuda, xpu or cpu, not {kind!r}; --base-gpu-id picks a GPU"
        )
    last = args.base_gpu_id + (node_ranks(args) - 1) * args.gpu_id_step
    if last >= (found := accelerator.runtime(kind).device_count()):
        fewer = "use fewer ranks, " if last > args.base_gpu_id else ""
        raise LaunchError(
            f"GPU {last} was asked for, but torch finds {found}. "
            f"Change --base-gpu-id, {fewer}or use --device cpu"
        )
    device = torch.device(kind, args.base_gpu_id + rank % node_ranks(args) * args.gpu_id_step)
    accelerator.runtime(kind).set_device(device)
    return device


def choose_dtype(args: ServerArgs, stored: torch.dtype) -> torch.dtype:
    return stored if args.dtype == "auto" else _DTYPES.get(args.dtype) or getattr(torch, args.dtype)


def choose_page_dtype(args: ServerArgs, dtype: torch.dtype) -> torch.dtype:
    """For a model that computes in `dtype`."""
    if args.kv_cache_dtype == "auto":
        return dtype
    return _FP8_PAGES.get(args.kv_cache_dtype, torch.bfloat16)


def check_page_dtype(dtype: torch.dtype, ops: Ops, groups: Sequence[KVGroup]) -> None:
    if dtype != ops.dtype and any(group.latent for group in groups):
        raise LaunchError("Latent attention keeps the model's precision: remove --kv-cache-dtype")
    if dtype == torch.float8_e4m3fn and not accelerator.holds_e4m3(ops.device):
        raise LaunchError("--kv-cache-dtype fp8_e4m3 needs Ada or a later GPU: use fp8_e5m2")


def choose_ops(
    device: torch.device, dtype: torch.dtype, deterministic: bool, offload_bytes: int = 0
) -> Ops:
    if offload_bytes and device.type == "cpu":
        raise LaunchError("On a CPU all weights are in host memory: remove --cpu-offload-gb")
    if device.type == "cpu":
        from headrace.kernels import cpu

        if (reason := cpu.unavailable()) is None:
            return cpu.CpuOps(device, dtype, deterministic)
    elif find_spec("triton") is None:
        reason = "Triton is not installed"
    else:
        from headrace.kernels import gpu

        if (reason := gpu.unavailable()) is None:
            if offload_bytes:
                return gpu.OffloadingOps(device, dtype, deterministic, offload_bytes)
            return gpu.GpuOps(device, dtype, deterministic)
    if deterministic or offload_bytes:
        flag = "--cpu-offload-gb" if offload_bytes else "--enable-deterministic-inference"
        raise LaunchError(f"{flag} needs the tuned kernels: {reason}")
    log.warning("Running on the slower PyTorch kernels: %s.", reason)
    return Ops(device, dtype)


def choose_buckets(args: ServerArgs, device: torch.device, rows: int, width: int) -> Buckets:
    """The step sizes to record, for rows that decode up to `width` tokens each.

    On a CPU padding costs its full share, so there is none. Even a size that never recurs gains
    there, since Python runs several times slower between kernels, which empty the caches.
    """
    if args.disable_decode_cuda_graph:
        return Buckets()
    if args.enable_memory_saver and not keeps_addresses(device):
        log.warning("With --enable-memory-saver this GPU runs without graphs, and so more slowly.")
        return Buckets()
    on_cpu = device.type == "cpu"
    buckets = Buckets(range(1, _CPU_DEFAULTS.step_tokens + 1) if on_cpu else _GRAPH_SIZES)
    if args.disable_prefill_cuda_graph:
        return buckets.up_to((args.cuda_graph_max_bs_decode or rows) * width)
    return buckets
