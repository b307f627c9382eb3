"""How free memory and options become pools, and the launches that are refused on the way."""

from types import SimpleNamespace

import pytest
import torch

from headrace.core.capacity import KVGroup
from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.engine import rank, wiring
from headrace.engine.fitting import devices, memory, sizing
from headrace.engine.fitting.memory import Memory, cgroup_bounds
from headrace.engine.fitting.sizing import GIB
from headrace.runner import Runner
from tests.harness import Harness

CPU, GPU = torch.device("cpu"), torch.device("cuda")
LLAMA_8B = KVGroup(layers=32, query_heads=32, kv_heads=8, head_dim=128)
TOKEN_BYTES = 128 * 1024  # of that model in 16 bits


def bounds_of(folder, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return cgroup_bounds(folder / "membership", folder)


def version_2(path, limit, used, statistics="anon 1"):
    values = {"max": limit, "current": used, "stat": statistics}
    return {f"{path}/memory.{name}": value for name, value in values.items()}


def test_every_limited_cgroup_above_the_process_counts(tmp_path):
    files = version_2("a", 900, 700) | version_2("a/b", "max", 100) | version_2("a/b/c", 500, 100)
    files |= version_2("other", 10, 5)
    assert bounds_of(tmp_path, "0::/a/b/c", files) == [Memory(400, 500), Memory(200, 900)]


def test_cached_files_are_free_even_if_read_lately(tmp_path):
    """Or a second launch would find no room beside the checkpoint that the first one read."""
    statistics = "anon 50\nfile 650\nshmem 20\ninactive_file 30\nactive_file 600"
    assert bounds_of(tmp_path, "0::/", version_2(".", 1000, 700, statistics)) == [Memory(930, 1000)]


def test_a_version_1_container_sees_its_limit_at_the_root(tmp_path):
    files = {
        "memory/memory.limit_in_bytes": 1000,
        "memory/memory.usage_in_bytes": 700,
        "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 30\ntotal_active_file 70",
    }
    membership = "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f"
    assert bounds_of(tmp_path, membership, files) == [Memory(400, 1000)]


def test_a_limit_counts_without_statistics(tmp_path):
    files = {"memory.max": 1000, "memory.current": 700}
    assert bounds_of(tmp_path, "0::/", files) == [Memory(300, 1000)]


def test_a_system_without_cgroups_has_no_bounds(tmp_path):
    assert cgroup_bounds(tmp_path / "absent", tmp_path) == []


def test_the_tightest_bounds_are_what_a_cpu_has(monkeypatch):
    machine = SimpleNamespace(available=300, total=2000)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(memory, "cgroup_bounds", lambda: [Memory(400, 500), Memory(200, 900)])
    assert memory.measure(CPU) == Memory(200, 500)


def sized(budget_bytes, groups=(LLAMA_8B,), context=131_072, **options):
    args = ServerArgs("model", **options)
    outline = sizing.outline(args, devices.defaults_for(GPU), groups, 1000, context, steps_ahead=2)
    return sizing.with_pools(args, outline, budget_bytes, element_bytes=2)


@pytest.mark.parametrize("page_size", [1, 16, 48])
def test_the_pool_fills_its_budget_to_the_page(page_size):
    budget_bytes = 60 * GIB + 12345
    capacity = sized(budget_bytes, page_size=page_size)
    assert capacity.pages == (budget_bytes // (page_size * TOKEN_BYTES),)


def test_max_total_tokens_only_lowers_the_pool():
    assert sized(GIB, max_total_tokens=100).pages == (6,)
    assert sized(GIB, max_total_tokens=10**9).pages == (GIB // TOKEN_BYTES // 16,)


def test_the_slots_of_a_layer_can_be_counted_in_32_bits():
    group = KVGroup(layers=1, query_heads=4, kv_heads=4, head_dim=16)
    tokens = 16 * sized(2**50, groups=(group,)).pages[0]
    assert 2**29 < 2 * group.kv_heads * tokens < 2**31


def test_windows_leave_their_share_to_full_attention():
    groups = KVGroup(16, 32, 8, 128), KVGroup(16, 32, 8, 128, window=128)
    capacity = sized(60 * GIB, groups)
    full, windowed = (pages * capacity.page_size for pages in capacity.pages)
    assert capacity.rows * 128 + capacity.step_tokens < windowed < full
    assert 59.9 * GIB < (full + windowed) * TOKEN_BYTES // 2 <= 60 * GIB


@pytest.mark.parametrize(("fraction", "expected"), [(None, 55), (0.5, 24), (1.0, 55)])
def test_a_memory_fraction_covers_the_weights_and_never_the_spare(fraction, expected):
    args = ServerArgs("model", mem_fraction_static=fraction)
    found = Memory(free_bytes=60, total_bytes=80)
    assert sizing.pool_budget_bytes(args, found, weight_bytes=16, spare_bytes=5) == expected


@pytest.mark.parametrize(
    ("options", "rows", "step_tokens"),
    [
        ({}, 512, 8192),
        ({"chunked_prefill_size": 1}, 1, 1),
        ({"chunked_prefill_size": -1}, 512, 16384),
        ({"max_prefill_tokens": 100}, 100, 100),
        ({"max_running_requests": 1}, 1, 8192),
        ({"max_running_requests": 64, "chunked_prefill_size": 8}, 64, 64),
    ],
    ids=str,
)
def test_a_step_has_a_token_for_every_row(options, rows, step_tokens):
    capacity = sizing.with_trees(sized(GIB, **options), width=32, extra_nodes=256)
    assert (capacity.rows, capacity.step_tokens) == (rows, step_tokens)
    assert rows <= capacity.nodes <= step_tokens
    assert capacity.mixed_step_tokens <= step_tokens


@pytest.mark.parametrize("budget_bytes", [-GIB, 0, 100 * TOKEN_BYTES])
def test_too_small_a_budget_says_what_to_change(budget_bytes):
    with pytest.raises(LaunchError, match=r"0\.0\d GiB are left.*--mem-fraction-static"):
        sized(budget_bytes)


@pytest.mark.parametrize(
    ("options", "free_bytes", "advice"),
    [
        ({"context_length": 10**6}, GIB, "--context-length 1000000 is more than the model's 1024"),
        ({"device": "cuda:1"}, GIB, "--base-gpu-id picks a GPU"),
        ({"device": "cuda", "base_gpu_id": 999}, GIB, "GPU 999 was asked for"),
        ({"device": "cuda:0", "base_gpu_id": 999}, GIB, "GPU 999 was asked for"),
        ({"device": "cpu"}, 1000, "Choose a smaller model or --dtype"),
        ({"mem_fraction_static": 1e-5}, GIB, "Raise --mem-fraction-static"),
        ({"enable_hicache": True, "hicache_size": 2}, GIB, "Lower --hicache-size"),
        ({"enable_multimodal": True}, GIB, "takes only text"),
        ({"enable_return_routed_experts": True}, GIB, "with experts"),
        ({"enable_pdmux": True, "device": "cpu"}, GIB, "needs an NVIDIA GPU"),
        ({"enable_pdmux": True, "is_embedding": True}, GIB, "not for models that pool"),
    ],
)
def test_a_hopeless_launch_ends_before_weights_load(
    tiny_model, monkeypatch, options, free_bytes, advice
):
    monkeypatch.setattr(rank, "load_weights", lambda *_: pytest.fail("the weights were read"))
    monkeypatch.setattr(memory, "measure", lambda _: Memory(free_bytes, GIB))
    with pytest.raises(LaunchError, match=advice):
        wiring.build(ServerArgs(tiny_model, **options))


def test_a_gpus_pool_leaves_room_for_the_largest_step_and_its_graph(tiny_model, monkeypatch):
    """On any device, with an allocator whose peak is a kilobyte for each token of a step."""

    def watched(runner, plan):
        steps.append(int(plan.counts.sum()))
        return launch(runner, plan)

    steps, launch = [], Runner.launch
    allocator = SimpleNamespace(
        memory_allocated=lambda _: 0,
        max_memory_allocated=lambda _: 1024 * max(steps),
        reset_peak_memory_stats=lambda _: None,
        empty_cache=lambda: None,
    )
    page_bytes = 2 * 2 * 2 * 32 * 16 * 4  # keys and values, layers, heads, channels, slots
    free_bytes = sizing.GPU_SPARE_BYTES + 2 * 1024 * 200 + 100 * page_bytes
    monkeypatch.setattr(Runner, "launch", watched)
    monkeypatch.setattr(rank, "runtime", lambda _: allocator)
    monkeypatch.setattr(rank.Rank, "_room_on_cpu", rank.Rank._room_on_gpu)
    monkeypatch.setattr(memory, "measure", lambda _: Memory(free_bytes, 4 * GIB))
    with Harness(tiny_model, context_length=64, chunked_prefill_size=200) as engine:
        assert (max(steps), engine.assembly.capacity.pages) == (200, (100,))
