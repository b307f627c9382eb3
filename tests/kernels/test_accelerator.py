"""Other makers' GPUs, played by torch's answers about them."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import headrace
from headrace.core.options import ServerArgs
from headrace.engine.fitting import devices
from headrace.kernels import accelerator, arenas
from headrace.kernels.accelerator import Chip

CUDA = torch.device("cuda", 0)
# The interface, and the NVIDIA halves of what has a portable twin or is refused elsewhere.
MAY_NAME_NVIDIA = {
    "engine/live/keeper.py",
    "engine/tiers/cuda_ipc.py",
    "kernels/accelerator.py",
    "kernels/device_memory.py",
    "kernels/device_regions.py",
    "kernels/gpu/chain.py",
    "kernels/gpu/graphs.py",
    "kernels/gpu/green.py",
    "kernels/gpu/hopper/nvrtc.py",
    "kernels/gpu/ops.py",
    "models/serialized.py",
    "parallel/trainer.py",
}


@pytest.fixture(autouse=True)
def _played(monkeypatch):
    """An MI300 reports 9.4, which on NVIDIA's scale would be Hopper."""
    monkeypatch.delenv("HEADRACE_PORTABLE_GPU", raising=False)
    found = SimpleNamespace(multi_processor_count=304, major=9, minor=4)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)


def test_the_rest_of_the_source_names_no_maker():
    root = Path(headrace.__file__).parent
    nvidia = re.compile(r"torch\.cuda\.|version\.hip|cuda\.bindings|extra\.cuda")
    naming = {str(p.relative_to(root)) for p in root.rglob("*.py") if nvidia.search(p.read_text())}
    assert naming <= MAY_NAME_NVIDIA


@pytest.mark.parametrize("how", ["rocm", "forced"])
def test_only_nvidia_leaves_the_portable_path(monkeypatch, how):
    saving = ServerArgs("model", enable_memory_saver=True)
    assert Chip.of(CUDA) == Chip(304, ada=True, chained=True, hopper=True)
    assert devices.choose_buckets(saving, CUDA, 8, 1).sizes
    if how == "rocm":
        monkeypatch.setattr(torch.version, "hip", "7.0")
    else:
        monkeypatch.setenv("HEADRACE_PORTABLE_GPU", "1")
    assert Chip.of(CUDA) == Chip(304)
    assert accelerator.graph_type(CUDA) is torch.cuda.CUDAGraph
    assert not devices.choose_buckets(saving, CUDA, 8, 1).sizes  # released memory would move


def test_an_xpu_is_found_and_chosen(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 2)
    monkeypatch.setattr(torch.xpu, "set_device", chosen.append)
    found = SimpleNamespace(gpu_subslice_count=20)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: found)
    device = devices.choose_device(ServerArgs("model", base_gpu_id=1))
    assert [device] == chosen == [torch.device("xpu", 1)]
    assert Chip.of(device) == Chip(20)


def test_views_of_a_moving_region_follow_it():
    region = arenas._MovingRegion(64, torch.device("cpu"))
    view = region.cells[16:].view(torch.float32).view(3, 4).fill_(1)
    region.unmap()
    assert view.untyped_storage().nbytes() == 0
    region.map()
    assert not view.any()
    view.fill_(2)
    region.map()
    assert region.cells.view(torch.float32).tolist() == [0] * 4 + [2] * 12
