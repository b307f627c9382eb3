"""What one GPU can show of several: ranks that share it over Gloo, and NCCL inside a graph."""

import gc
from contextlib import closing
from functools import cache

import pytest
import torch
from torch import distributed

from headrace.engine.fitting.devices import choose_ops
from headrace.engine.ranks import pace
from headrace.parallel import Mesh
from headrace.parallel.symmetric import SymmetricSum
from tests.engine.test_speculation import answers_of, varied_jobs
from tests.harness import Harness
from tests.kernels.gpu_cases import needs_gpu
from tests.ranks.teams import EP, EPLB, PP, TBO, TP
from tests.ranks.test_same_answers import assert_same
from tests.tiny import tiny_checkpoint

# Two transfers in a row leave an empty piece of a recording between them.
pytestmark = [needs_gpu, pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")]
GPU = torch.device("cuda", 0)
SMALL = {"chunked_prefill_size": 48, "max_running_requests": 8}  # few graphs and kernel variants


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    @cache
    def model_and_answers(family):
        model = tiny_checkpoint(tmp_path_factory.mktemp(family), family)
        return model, answers_of(model, varied_jobs(24), **SMALL)

    return model_and_answers


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param("llama", TP, id="dense-tp"),
        pytest.param("llama", PP, id="dense-pp"),
        pytest.param("deepseek_v3", TP, id="mixture-tp"),
        pytest.param("deepseek_v3", EP, id="mixture-ep"),
        pytest.param("deepseek_v3", TBO | EPLB, id="mixture-groups"),
        pytest.param("deepseek_v3", TBO | {"disable_cuda_graph": True}, id="mixture-unrecorded"),
    ],
)
def test_ranks_that_share_the_card_match_one_rank(alone, family, layout):
    model, wanted = alone(family)
    with Harness(model, **layout, **SMALL, gpu_id_step=0) as engine:
        assert (engine.assembly.team.mesh.backend, engine.assembly.ready.device) == ("gloo", "cuda")
        assert_same(engine.run(varied_jobs(24), steps_between=1), wanted)


def test_a_gpu_can_be_probed():
    assert pace.probe(GPU) > 0


@pytest.fixture(scope="module")
def nccl(tmp_path_factory):
    """For the last tests, since a process has one mesh at a time."""
    with closing(Mesh().connect(tmp_path_factory.mktemp("nccl") / "rendezvous", GPU)) as mesh:
        assert mesh.backend == "nccl"
        yield mesh
        gc.collect()  # NCCL does not close while a graph holds its kernels


def check_replays(step, x, *outs):
    """With one rank, every transfer is a copy."""
    ops, calls = choose_ops(GPU, torch.float32, deterministic=False), []
    step(ops)
    replay = ops.record(lambda: calls.append(step(ops)))
    for value in (1.0, 2.0):
        x.copy_(wanted := value + torch.arange(64.0).view(x.shape))
        replay()
        assert all(out.cpu().view(x.shape).equal(wanted) for out in outs)
    assert len(calls) == 1


def test_nccl_runs_inside_a_graph(nccl, monkeypatch):
    def step(ops):
        monkeypatch.setattr(ops, "foreign", None)  # nothing may break the graph
        nccl.enqueue(ops, lambda: distributed.all_reduce(x, group=nccl.tp_group))
        arrive = nccl.swap(ops, x, swapped)
        nccl.all_gather(ops, x, gathered)
        arrive()

    x, swapped, gathered = (
        torch.zeros(shape, device=GPU) for shape in [(4, 16)] * 2 + [(1, 4, 16)]
    )
    check_replays(step, x, swapped, gathered)
    monkeypatch.undo()  # lets go of the graph


def test_a_symmetric_sum_runs_inside_a_graph(nccl):
    def step(_):
        total.copy_(x)
        add_up(total)
        # The sum is in place, so only its term shows that the graph holds it.
        term.copy_(add_up._term[: x.nbytes].view(x.dtype))

    add_up = SymmetricSum(nccl.tp_group, GPU)
    x, total, term = (torch.zeros(64, device=GPU) for _ in range(3))
    assert add_up.takes(x) and not add_up.takes(x.half())
    check_replays(step, x, total, term)
