import gc

import pytest
import torch

from headrace.kernels.cpu import CpuOps, library, unavailable
from headrace.kernels.cpu.memory import Pool
from headrace.kernels.reference import Ops
from tests.kernels.cpu_cases import CPU, filled, needs_kernels, random_norm, threads

pytestmark = needs_kernels


class Stack:
    """Residual blocks between two long-lived tensors."""

    def __init__(self):
        torch.manual_seed(0)
        self.ops = ops = CpuOps(CPU, torch.bfloat16)
        self.up = filled(ops, torch.randn(400, 96) / 10, gated=True)
        self.down = filled(ops, torch.randn(96, 200) / 50)
        self.norm = random_norm(96)
        self.x, self.out = torch.randn(9, 96), torch.zeros(9, 96)

    def run(self, layers=20):
        hidden = self.ops.normalize(self.x, self.norm)
        for _ in range(layers):
            wide = self.ops.linear(hidden, self.up, norm=self.norm, activation="silu")
            self.ops.linear(wide, self.down, add_to=hidden)
        self.ops.copy_rows(hidden, self.out)


@pytest.mark.parametrize("count", [1, 2, 9])
def test_a_replay_reads_new_inputs_on_any_number_of_threads(count):
    stack = Stack()
    replay = stack.ops.record(stack.run)
    for _ in range(10):
        stack.x.normal_()
        stack.run()
        expected = stack.out.clone()
        stack.out.zero_()
        with threads(count):
            replay()
        assert torch.equal(stack.out, expected)


def test_foreign_code_runs_in_its_place_at_each_replay():
    ops, x, out = CpuOps(CPU, torch.float32), torch.zeros(1, 2), torch.zeros(1, 2)
    doubling = filled(ops, 2 * torch.eye(2))

    def step():
        y = ops.linear(x, doubling)
        ops.foreign(lambda: y.add_(ops.linear(y, doubling)))
        ops.copy_rows(ops.linear(y, doubling), out)

    replay = ops.record(step)
    for value in (1, 5):
        x.fill_(value)
        replay()
        assert out.tolist() == [[12 * value] * 2]


def test_a_recording_keeps_its_operands_and_spares_eager_results():
    stack = Stack()
    stack.run()
    ops, out, expected = stack.ops, stack.out, stack.out.clone()
    replay = ops.record(stack.run)
    held = ops.normalize(stack.x, stack.norm)
    before = held.clone()
    del stack
    gc.collect()
    litter = [torch.full((size,), torch.nan) for size in (96, 9 * 96) * 50]
    replay()
    assert torch.equal(out, expected)
    assert torch.equal(held, before)
    assert all(each.isnan().all() for each in litter)


def test_temporaries_grow_with_neither_layers_nor_recordings():
    stack = Stack()
    replays = [stack.ops.record(lambda: stack.run(layers=2))]
    reserved = stack.ops._recorded_pool.reserved_bytes
    replays += [stack.ops.record(stack.run) for _ in range(5)]
    assert stack.ops._recorded_pool.reserved_bytes == reserved


def test_a_block_is_reused_only_after_its_last_view():
    pool = Pool()
    view = pool.empty(4, 8)[:, :2]
    address = view.data_ptr()
    assert pool.empty(4, 8).data_ptr() != address
    del view
    assert pool.empty(3, 9).data_ptr() == address


def test_a_failed_recording_leaves_the_ops_eager():
    stack = Stack()
    with pytest.raises(ValueError, match="needs an activation"):
        stack.ops.record(lambda: stack.ops.linear(stack.x, stack.up))
    stack.run()
    assert stack.out.any()


def test_no_recordable_operation_is_left_to_torch():
    """Plain torch calls would run once, while recording, and never in a replay."""
    inherited = {name for name in vars(Ops).keys() - vars(CpuOps).keys() if name[0] != "_"}
    never_recorded = {
        "within",
        "zeros",
        "pages",
        "penalize",
        "mask_logits",
        "softmax_terms",
        "top_tokens",
    }
    through_foreign = {"keep_paths", "look_up", "plant_beams", "grow_beams"}
    through_foreign |= {"delta_rule", "gate", "keep_states", "mixture"}
    through_foreign |= {"attend_dual_chunks", "attend_sparsely"}
    composed = {"join", "linear_and_shrink"}
    assert inherited <= {"name", *never_recorded, *through_foreign, *composed}


def test_every_set_that_the_processor_has_is_offered():
    flags = {
        "avx2": "avx2",
        "avx512": "avx512bw",
        "avx512vnni": "avx512_vnni",
        "avx512bf16": "avx512_bf16",
        "neon": "asimd",
    }
    for name, built in library.built_libraries().items():
        assert built.supported == library.describes_cpu(flags[name]), name


def test_a_call_has_more_items_than_one_phase_counts():
    x = torch.ones(2**22 + 5, 1)
    with threads(1):
        CpuOps(CPU, torch.float32).multiply(x, torch.tensor([3.0]))
    assert (x == 3).all()


def test_reasons_for_being_unavailable(monkeypatch):
    monkeypatch.setenv("HEADRACE_CPU_ISA", "mmx")
    assert "HEADRACE_CPU_ISA is 'mmx'" in unavailable()
    monkeypatch.setattr(library, "built_libraries", dict)
    assert "not built" in unavailable()
