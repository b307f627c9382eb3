"""The kernels of each device against plain sums, token by token."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from headrace.kernels.low_rank import LowRank, TileLayout
from headrace.kernels.reference.dense import activate
from tests.kernels import cpu_cases, gpu_cases
from tests.kernels.test_gpu_dense import matrices, random_norm

SLOTS = 3
# Inputs, the bounds of the parts, the rank, the activation, and whether it is gated.
FORMS = {
    "qkv": (1100, (0, 272, 304, 336), 16, None, False),
    "odd": (75, (0, 21, 50), 128, "gelu", False),
    "gated": (96, (0, 136, 272), 64, "silu", True),
}
LLAMA_8B = {
    "qkv": (4096, (0, 4096, 5120, 6144), 16, None, False),
    "up": (4096, (0, 14336, 28672), 16, "silu", True),
    "down": (14336, (0, 4096), 64, None, False),
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def check(ops, form, token_slots, shrink=None):
    inputs, bounds, rank, activation, gated = form
    tokens, device = len(token_slots), ops.device
    torch.manual_seed(0)

    def randn(*shape, dtype=ops.dtype, scale=1.0):
        return (torch.randn(*shape, device=device) * scale).to(dtype)

    shrinkers = randn(SLOTS, (len(bounds) - 1) * rank, inputs, scale=inputs**-0.5)
    expanders = randn(SLOTS, rank, bounds[-1], scale=0.5 * rank**-0.5)
    device_bounds = torch.tensor(bounds, dtype=torch.int32, device=device)
    bank = LowRank(shrinkers, expanders, bounds, device_bounds, gated)
    x, y = (randn(tokens, width, dtype=ops.activations) for width in (inputs, bounds[-1]))
    layout = TileLayout(tokens, SLOTS, ops.adapter_tile_height(tokens))
    layout.write(buffer := np.zeros(layout.size, np.int32), np.array(token_slots, np.int16))
    tiles = layout.view(torch.from_numpy(buffer).to(device))

    wanted = y.float().clone()
    for token, slot in enumerate(token_slots):
        narrow = (shrinkers[slot].float() @ x[token].float()).split(rank)
        for part, (begin, end) in enumerate(pairwise(bounds) if slot >= 0 else ()):
            wanted[token, begin:end] += narrow[part] @ expanders[slot, :, begin:end].float()
    wanted = activate(wanted, activation, gated) if activation else wanted
    found = ops.expand((shrink or ops.shrink)(x, bank, tiles), bank, tiles, y, activation)
    gpu_cases.assert_near(found, wanted, ops.activations)


def mixed(tokens):
    """Slot 1 is busy, slot 2 is rare, and slot 0 is idle."""
    return np.random.default_rng(tokens).choice([-1, 1, 2], tokens, p=[0.2, 0.7, 0.1]).tolist()


@cpu_cases.needs_kernels
@cpu_cases.each_instruction_set
@cpu_cases.each_dtype
@each_form
def test_cpu(isa, dtype, form):
    with cpu_cases.threads(2):
        for token_slots in ([0], [-1, -1], mixed(23)):
            check(cpu_cases.cpu_ops(isa, dtype), form, token_slots)


@gpu_cases.each_dtype
@each_form
@pytest.mark.parametrize("deterministic", [False, True], ids=["few", "many"])
def test_gpu(dtype, form, deterministic):
    ops, _ = gpu_cases.both_ops(dtype, deterministic)
    check(ops, form, mixed(30))
    check(ops, form, [-1])


@each_form
def test_gpu_picks_each_tokens_slot_among_the_products_of_all(form):
    def shrink(x, bank, _):
        narrow = torch.einsum("ti,sri->tsr", x.float(), bank.shrinkers.float()).to(x.dtype)
        return torch.nn.functional.pad(narrow, (0, 8), value=torch.nan).contiguous()[:, :, :-8]

    check(gpu_cases.both_ops(gpu_cases.HALF)[0], form, mixed(30), shrink)


@gpu_cases.needs_gpu
@pytest.mark.parametrize("form", LLAMA_8B.values(), ids=LLAMA_8B)
@pytest.mark.parametrize("tokens", [1, 64, 700])
def test_gpu_at_full_size(form, tokens):
    check(gpu_cases.both_ops(gpu_cases.HALF)[0], form, [*mixed(tokens - 1), 0])


@gpu_cases.needs_gpu
@pytest.mark.parametrize(
    ("tokens", "bounds", "rank", "add"),
    [
        (1, (0, 1024, 1280, 1544), 16, False),
        (61, (0, 4096), 16, True),
        (251, (0, 1024, 1280, 1544), 32, False),
        (380, (0, 14336, 28672), 16, False),
    ],
    ids=str,
)
def test_a_base_product_on_hopper_shrinks_for_every_slot(tokens, bounds, rank, add):
    dtype, device, inputs = gpu_cases.HALF, gpu_cases.DEVICE, 1088
    slots = 9 if add else SLOTS
    both = gpu_cases.both_ops(dtype)
    pair = matrices(*both, bounds[-1], inputs)
    shrinkers = gpu_cases.randn(slots, (len(bounds) - 1) * rank, inputs, dtype=dtype) / 32
    expanders = gpu_cases.randn(slots, rank, bounds[-1], dtype=dtype) / 8
    x, residual = (gpu_cases.randn(tokens, size, dtype=dtype) for size in (inputs, bounds[-1]))
    norm, bias = None if add else random_norm(inputs, dtype, offset=0.0), residual[0]
    found = []
    for ops, matrix in zip(both, pair, strict=True):
        own = shrinkers.to(ops.dtype), expanders.to(ops.dtype)
        bank = LowRank(*own, bounds, gpu_cases.ints(bounds), gated=False)
        layout = TileLayout(tokens, slots, ops.adapter_tile_height(tokens))
        token_slots = np.arange(tokens, 0, -1, dtype=np.int16) % (slots + 1) - 1
        layout.write(buffer := np.zeros(layout.size, np.int32), token_slots)
        tiles = layout.view(torch.from_numpy(buffer).to(device))
        add_to = residual.to(ops.dtype, copy=True) if add else None
        operands = x.to(ops.dtype), matrix, bank, tiles, norm, bias.to(ops.dtype), add_to
        y, narrow = ops.linear_and_shrink(*operands)
        found.append((ops.expand(narrow, bank, tiles, y), narrow))
    gpu_cases.assert_near(found[0][0], found[1][0], dtype)
    assert found[0][1].dim() == (3 if both[0].dense._tuned else 4)
