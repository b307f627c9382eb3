"""Groups with requests of their own meet in their experts, and give the answers of one rank."""

import logging
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec import structs, to_builtins

from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.core.request import Scoring, Span
from headrace.core.updates import FromDisk
from headrace.engine.ranks.team import Team
from headrace.layers.dispatch import Lane, interleave
from headrace.parallel import Mesh
from tests.drafting.drafts import blurred_copy, speculating
from tests.engine.test_speculation import PROMPTS, TREE, answers_of, tokens_of, varied_jobs
from tests.harness import request
from tests.lora.adapters import Tuned
from tests.lora.test_answers import check_mixture
from tests.models.driver import load
from tests.ranks.teams import DPA, EP, EPLB, PP, TBO, team
from tests.ranks.test_same_answers import BUSY, assert_same
from tests.tiny import reference_greedy, tiny_checkpoint

# Prompts then fill steps that are too large to be recorded, and decoding rows those that are.
WIDE = BUSY | {"chunked_prefill_size": 96}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("mixture"), "deepseek_v3", num_hidden_layers=3)


def jobs():
    embeddings = np.random.default_rng(0).normal(size=(20, 128)).astype(np.float32)
    embedded = request(PROMPTS[4][::-1], scoring=Scoring())
    span = Span(start=3, embeddings=embeddings)
    return [*varied_jobs(24), structs.replace(embedded, spans=(span,), salt=b"embedded")]


def experts_of(engine):
    return [block.experts for block in engine.assembly.runner._passes._model.blocks[1:]]


def test_groups_dispatch_overlap_idle_and_rebalance(mixture, monkeypatch, caplog):
    def spy(mesh, ops, x, out, sent=None, received=None):
        transfers.append(sent)
        return swap(mesh, ops, x, out, sent, received)

    wanted, transfers, swap = answers_of(mixture, jobs()), [], Mesh.swap
    monkeypatch.setattr(Mesh, "swap", spy)
    caplog.set_level(logging.INFO, "headrace.engine.features.balancing")
    options = WIDE | speculating("NGRAM") | {"skip_server_warmup": False}
    with team(mixture, TBO | EPLB, depth=2, **options) as engine:
        at_launch = [experts.placement for experts in experts_of(engine)]
        assert_same(engine.run(jobs(), steps_between=1), wanted)
        groups = engine.scheduler.members
        assert all(group.load().cached_tokens for group in groups), "each should have had work"
        assert engine.assembly.ready.rows == 2 * engine.assembly.capacity.rows

        # Each group is idle in turn, and then a prompt follows its prefix out of turn.
        engine.scheduler.flush_cache()
        alone = [engine.run([jobs()[index]])[0] for index in (8, 8, 0, 5, 6)]
        assert_same(alone, [wanted[index] for index in (8, 8, 0, 5, 6)])
        assert alone[-1].cached_tokens >= 128
        assert [experts.placement for experts in experts_of(engine)] != at_launch
        assert engine.most_in_flight == 2

        # A checkpoint that has changed must not leak into the weights.
        os.utime(mixture / "model.safetensors")
        settled = [experts.placement for experts in experts_of(engine)]
        assert_same(engine.run(jobs()), wanted)
        assert [experts.placement for experts in experts_of(engine)] == settled
    assert "Moving experts in" in caplog.text and "Experts stay where they are" in caplog.text
    assert any(sent and sent[0] != sent[1] for sent in transfers), "only routed tokens should go"


def test_halves_take_turns(mixture, monkeypatch):
    """While the first half's tokens travel, the second attends; and so on through the layer."""

    def swap(mesh, ops, x, out, sent=None, received=None):
        out.copy_(x)
        events.append("send")
        return lambda: events.append("wait")

    events = []
    monkeypatch.setattr(Mesh, "swap", swap)
    model = load(mixture, mesh=Mesh(dp_size=2, ep_size=2))
    block, rows = model.blocks[1], torch.zeros(4, dtype=torch.int32)
    lanes = [Lane(model.ops, model.mesh, rows, number) for number in range(2)]
    interleave([block.mlp.phases(torch.ones(4, 128), block.mlp_norm, None, n) for n in lanes])
    assert events == ["send", "send", "wait", "send", "wait", "send", "wait", "wait"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("deepseek_v3", TBO | {"tp_size": 4, "ep_size": 4}),
        ("deepseek_v3", TBO | {"tp_size": 4, "ep_size": 2, "attn_dp_size": 4}),
        ("gpt_oss", TBO | EPLB),  # windows and biases
        ("llama4", TBO),  # chunked attention, and weights on the experts' inputs
        ("qwen2_moe", DPA | {"load_balance_method": "total_tokens"}),
        ("deepseek_v3", EP | EPLB | PP),
    ],
    ids=str,
)
def test_layouts_keep_the_answers_while_trees_are_drafted(tmp_path, family, layout):
    model = tiny_checkpoint(tmp_path / "model", family)
    drafts = speculating("STANDALONE", blurred_copy(model, tmp_path / "draft"), TREE)
    with team(model, layout, depth=2, **WIDE, **drafts) as engine:
        answers = engine.run(varied_jobs(24), steps_between=1)
    assert_same(answers, answers_of(model, varied_jobs(24)))


@pytest.mark.slow
def test_quantized_experts_can_be_moved(mixture):
    options = {"quantization": "w8a8_int8"}
    with team(mixture, EP | EPLB | {"eplb_rebalance_num_iterations": 60}, **options) as engine:
        at_launch = [experts.placement for experts in experts_of(engine)]
        before = engine.run(varied_jobs(12))
        assert [experts.placement for experts in experts_of(engine)] == at_launch
        engine.generate([[5]], 60)
        assert [experts.placement for experts in experts_of(engine)] != at_launch
        engine.scheduler.flush_cache()
        assert_same(engine.run(varied_jobs(12)), before)


@pytest.mark.slow
def test_every_bit_is_the_same_in_any_group_and_company(mixture):
    layout = TBO | {"tp_size": 3, "attn_dp_size": 3, "ep_size": 3}
    options = {"enable_deterministic_inference": True, "disable_radix_cache": True}
    with team(mixture, layout, **options, chunked_prefill_size=96) as engine:
        together = engine.run(varied_jobs(12))
        apart = [engine.run([varied_jobs(12)[4]])[0] for _ in range(3)]
    assert_same(apart, [together[4]] * 3, atol=0)


@pytest.mark.slow
def test_adapters_and_new_weights_reach_every_group(tiny_model, tmp_path):
    tuned = Tuned(tiny_model, tmp_path, first={"r": 4}, second={"r": 8})
    other = tiny_checkpoint(tmp_path / "other", seed=1)
    with team(tiny_model, DPA, lora_paths=tuned.paths) as engine:
        check_mixture(engine, tuned, 1, grammars=True)
        engine.loop.controls["tend"](order=to_builtins(FromDisk(model_path=str(other))))
        answers = engine.generate(PROMPTS)
    assert tokens_of(answers) == [reference_greedy(other, prompt, 8) for prompt in PROMPTS]


def test_the_older_spelling_means_the_same():
    args = ServerArgs("model", tp=4, dp=2, enable_dp_attention=True)
    assert (args.attn_dp_size, args.dp_size, Mesh.of(args, 3).dp_rank) == (2, 1, 1)
    assert replace(args) == args


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attn_dp_size": 2}, "--attn-dp-size must divide --tp-size"),
        (DPA | {"dp_size": 4, "enable_dp_attention": True}, "--dp-size is --attn-dp-size"),
        (DPA | PP, "cannot be combined with --pp-size"),
        (DPA | {"disaggregation_mode": "decode"}, "with --disaggregation-mode"),
        (EP | {"enable_two_batch_overlap": True}, "needs --attn-dp-size above 1"),
        ({"enable_eplb": True}, "needs --ep-size above 1"),
        (EPLB | {"enable_deterministic_inference": True}, "with --enable-deterministic"),
        (EPLB | {"ep_num_redundant_experts": 9}, "can be at most 8"),
        (DPA | {"tp_size": 10}, "--tp-size can be 1 to 4 times 2"),
    ],
)
def test_what_cannot_work_is_refused_before_any_rank_starts(mixture, monkeypatch, options, message):
    monkeypatch.delattr(Team, "starting")
    with pytest.raises(LaunchError, match=message):
        team(mixture, options)


def test_a_dense_model_has_nothing_to_overlap(tiny_model):
    with pytest.raises(LaunchError, match="remove --enable-two-batch-overlap"):
        team(tiny_model, TBO | {"ep_size": 1})
