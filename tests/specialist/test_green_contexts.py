"""Kernels on the two shares of a GPU keep to multiprocessors of their own, in graphs too."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import smid

from tests.kernels.gpu_cases import DEVICE, HALF, GpuOps, needs_gpu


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
