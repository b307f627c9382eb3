"""Kernels on the two shares of a GPU keep to multiprocessors of their own, in graphs too."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import smid

from tests.kernels.gpu_cases import DEVICE, HALF, GpuOps, assert_near, both_ops, needs_gpu, randn
from tests.kernels.test_gpu_dense import matrices


@triton.jit
def _note_multiprocessor(out):
    tl.store(out + tl.program_id(0), smid())


@needs_gpu
def test_the_shares_are_apart_and_the_usual_stream_has_both():
    from headrace.kernels.gpu.green import GreenShares

    ops, out = GpuOps(DEVICE, HALF), torch.zeros(2**16, dtype=torch.int32, device=DEVICE)
    shares = GreenShares(ops, None)

    def note():
        _note_multiprocessor[(len(out),)](out)

    def used():
        return set(out.tolist())

    note()
    step = ops.record(note)
    with shares.prompts():
        prompt = ops.record(note)
    shares.launch(prompt).synchronize()
    of_prompts = used()
    with shares.decoding():
        step()
    of_decoding = used()
    step()
    assert (len(of_prompts), len(of_decoding)) == shares.sizes
    assert of_prompts.isdisjoint(of_decoding) and of_prompts | of_decoding == used()


@needs_gpu
def test_a_product_of_paired_programs_runs_on_the_share_for_decoding():
    from headrace.kernels.gpu.green import GreenShares

    ops, twin = both_ops(HALF)
    shares = GreenShares(ops, None)
    ours, theirs = matrices(ops, twin, 4096, 4096)
    x, out = randn(2, 40, 4096, dtype=HALF)
    expected = twin.linear(x.float(), theirs, add_to=out.float())
    step = ops.record(lambda: ops.linear(x, ours, add_to=out))
    with shares.decoding():
        step()
    assert_near(out, expected, HALF)
