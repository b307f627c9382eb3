"""Several ranks, as real processes, give the answers of one."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from headrace.core.errors import LaunchError
from headrace.kernels.reference import Ops
from headrace.models import open_checkpoint, weight_bytes
from headrace.parallel import Mesh
from tests.models.driver import CPU, assert_close, edit_config, load, logprobs
from tests.tiny import tiny_checkpoint

# Biases, heads, a vocabulary and a stack that divide unevenly, fewer KV heads than ranks, tied
# heads, fused and transposed tensors, and KV groups that a stage lacks.
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "vocab_size": 387, "num_hidden_layers": 3},
    "qwen3": {"num_key_value_heads": 1},
    "mistral": {"hidden_size": 160, "num_attention_heads": 10, "num_key_value_heads": 5},
    "qwen2": {"hidden_size": 288, "num_attention_heads": 9, "num_key_value_heads": 3},
    "gpt2": {},
    "gemma2": {},
    "deepseek_v2": {},
    "deepseek_v3": {},
    "gpt_oss": {},
    "llama4": {},
    "glm4": {},
    "gemma4_unified": {},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = [tiny_checkpoint(tmp_path_factory.mktemp(f), f, **c) for f, c in MODELS.items()]
    own_head = tiny_checkpoint(tmp_path_factory.mktemp("own-head"))
    edit_config(own_head, tie_word_embeddings=True)
    return [*made, own_head]


@pytest.fixture(scope="module")
def processes():
    # Each rank is forked from one server, which imports torch once for all.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(4, context) as pool:
        yield pool


def run_rank(rendezvous, rank, tp_size, pp_size, ep_size, folders):
    torch.set_num_threads(1)
    mesh = Mesh(tp_size, pp_size, rank, ep_size=ep_size).connect(rendezvous, CPU, timeout_s=60)
    outputs = [logprobs(load(folder, mesh=mesh)) for folder in folders]
    leader = torch.tensor([rank])
    mesh.broadcast(Ops(CPU, torch.float32), leader)
    mesh.close()
    return int(leader), [None if output is None else output.numpy() for output in outputs]


@pytest.mark.parametrize(
    ("tp_size", "pp_size", "ep_size"),
    [
        (2, 1, 1),
        (1, 2, 1),
        (2, 2, 1),
        (4, 1, 1),
        (4, 1, 2),
        *(pytest.param(*sizes, marks=pytest.mark.slow) for sizes in [(2, 2, 2), (4, 1, 4)]),
    ],
)
def test_ranks_agree_with_one_process(processes, folders, tmp_path, tp_size, pp_size, ep_size):
    sizes = tp_size, pp_size, ep_size
    ranks = [
        processes.submit(run_rank, tmp_path / "rendezvous", rank, *sizes, folders)
        for rank in range(tp_size * pp_size)
    ]
    expected = [logprobs(load(folder)) for folder in folders]
    leaders, outputs = zip(*(rank.result() for rank in ranks), strict=True)
    assert leaders == tuple(stage * tp_size for stage in range(pp_size) for _ in range(tp_size))
    for of_rank in outputs[-tp_size:]:
        for actual, wanted in zip(of_rank, expected, strict=True):
            assert_close(torch.from_numpy(actual), wanted)


def test_each_expert_is_held_whole_by_one_rank(folders):
    def held(mesh):
        weights = load(folders[list(MODELS).index("deepseek_v3")], mesh=mesh).weights
        return {w.name: w.elements for w in weights if ".experts." in w.name and w.elements}

    first, second = (held(Mesh(tp_size=2, rank=rank, ep_size=2)) for rank in range(2))
    assert first | second == held(Mesh())
    assert len(first) == len(second) and first.keys().isdisjoint(second)


@pytest.mark.parametrize("quantization", [None, "fp8", "int4"])
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_what_the_groups_yield_adds_up_to_the_layer(folders, monkeypatch, family, quantization):
    def run(mesh):
        model = load(folders[list(MODELS).index(family)], mesh=mesh, quantization=quantization)
        x = torch.randn(9, model.hidden_size, generator=torch.Generator().manual_seed(0))
        block = model.blocks[-1]
        return block.mlp(x, block.mlp_norm, add_to=x)

    monkeypatch.setattr(Mesh, "all_reduce", lambda *_: None)
    parts = [run(Mesh(tp_size=2, rank=rank, ep_size=2)) for rank in range(2)]
    assert_close(sum(parts), run(Mesh()))


def test_stages_list_the_same_groups(folders):
    stages = [
        load(folders[list(MODELS).index("gemma2")], mesh=Mesh(pp_size=2, rank=rank))
        for rank in range(2)
    ]
    groups = [[(group.window, group.layers) for group in stage.kv_groups] for stage in stages]
    assert groups == [[(None, 0), (24, 1)], [(None, 1), (24, 0)]]


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        (Mesh(tp_size=13), "--tp-size can be 1 to 12"),
        (Mesh(pp_size=3), "--pp-size can be 1 to 2"),
    ],
)
def test_a_layout_that_cannot_work_names_those_that_would(tiny_model, mesh, message):
    overrides = {"num_attention_heads": 12, "num_key_value_heads": 3}
    config = open_checkpoint(tiny_model, overrides=overrides).config
    with pytest.raises(LaunchError, match=message):
        weight_bytes(config, torch.float32, mesh)
