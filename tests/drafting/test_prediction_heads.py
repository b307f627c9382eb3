"""A checkpoint's own MTP head, against a reference over whole sequences."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import rms_norm
from transformers import AutoModelForCausalLM

from headrace.core.errors import LaunchError
from tests.drafting.drafts import speculating
from tests.drafting.test_heads import SHAPES, VARIED, VOCAB, passes_of
from tests.harness import Harness, random_prompts, request
from tests.models.driver import edit_config, edit_tensors
from tests.ranks.teams import PP, TBO, TP, team
from tests.tiny import HYBRIDS, tiny_checkpoint

HIDDEN = 128
# The published names of the block, the two input norms, the projection and the last norm.
DEEPSEEK = [
    f"model.layers.2.{n}" for n in ("", "enorm.", "hnorm.", "eh_proj.", "shared_head.norm.")
]
QWEN = [
    f"mtp.{n}." for n in ("layers.0", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
]


class Predicting:
    """A tiny checkpoint with a head. The head's block and last norm are a model of one layer."""

    def __init__(self, folder, family, **fields):
        hybrid = family in HYBRIDS
        self.folder = tiny_checkpoint(folder / "model", family, vocab_size=VOCAB, **fields)
        sparse = {"layer_types": ["full_attention"], "mlp_only_layers": []}
        one_layer = {"num_hidden_layers": 1} | (sparse if hybrid else {"first_k_dense_replace": 0})
        donor = tiny_checkpoint(folder / "block", family, seed=1, vocab_size=VOCAB, **one_layer)
        self.model, self.block = map(AutoModelForCausalLM.from_pretrained, (self.folder, donor))
        generator = torch.Generator().manual_seed(0)
        self.gains = 1 + 0.3 * torch.randn(2, HIDDEN, generator=generator)
        self.projection = torch.randn(HIDDEN, 2 * HIDDEN, generator=generator) / 16
        self.states = cache(lambda ids: self.model.model(torch.tensor([ids])).last_hidden_state[0])

        block, *parts = QWEN if hybrid else DEEPSEEK
        stored = load_file(donor / "model.safetensors")
        gains = [gain - float(hybrid) for gain in self.gains]  # Qwen's are stored around 0
        values = *gains, self.projection, stored["model.norm.weight"]
        head = {f"{part}weight": value for part, value in zip(parts, values, strict=True)}
        head |= {n.replace("model.layers.0.", block): x for n, x in stored.items() if "layers" in n}
        if not hybrid:
            head[f"{block}embed_tokens.weight"] = self.model.model.embed_tokens.weight.clone()
            head[f"{block}shared_head.head.weight"] = self.model.lm_head.weight.clone()
            edit_config(self.folder, drop=["num_mtp_layers"], num_nextn_predict_layers=1)
        edit_tensors(self.folder, lambda tensors: tensors.update(head))

    @torch.no_grad()
    def logits(self, tokens, drafts):
        """For the token after `tokens` and `drafts`. The model has not seen `tokens[-1]`."""
        hidden, ids = self.states(tuple(tokens[:-1])), tokens[1:]
        for token in [*drafts, None]:
            sides = self.model.model.embed_tokens.weight[ids], hidden
            eps = self.model.config.rms_norm_eps
            normed = [
                rms_norm(x, (HIDDEN,), g, eps) for x, g in zip(sides, self.gains, strict=True)
            ]
            x = torch.cat(normed, 1) @ self.projection.T
            last = self.block.model(inputs_embeds=x[None]).last_hidden_state[0, -1:]
            ids, hidden = [*ids, token], torch.cat([hidden, last])
        return self.model.lm_head(last)[0]


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return Predicting(tmp_path_factory.mktemp("deepseek"), "deepseek_v3")


@pytest.mark.parametrize(
    ("family", "shape", "fields"),
    [
        ("deepseek_v3", "tree", {}),
        ("glm4_moe", "chain", {}),
        ("qwen3_next", "chain", {}),
        ("qwen3_5", "chain", {"tie_word_embeddings": True}),
    ],
)
def test_every_pass_has_the_logits_of_the_reference(tmp_path, monkeypatch, family, shape, fields):
    reference, [prompt] = Predicting(tmp_path, family, **fields), random_prompts([37], VOCAB)
    options = {"depth": 1, "chunked_prefill_size": 16, "disable_cuda_graph": True}
    with Harness(
        reference.folder, **speculating("NEXTN", None, SHAPES[shape]), **options
    ) as engine:
        _, seen = passes_of(engine, prompt, 6, monkeypatch)
        cached, seen_again = passes_of(engine, prompt, 2, monkeypatch)
    assert cached.cached_tokens == 32
    assert {len(drafts) for _, drafts, _ in seen} == {0, 1, 2} and seen_again
    for tokens, drafts, logits in seen + seen_again:
        torch.testing.assert_close(logits, reference.logits(tokens, drafts), atol=2e-4, rtol=1e-4)


def outcome(engine):
    jobs = [request(prompt, 24, **VARIED) for prompt in random_prompts([1, 16, 50], VOCAB)]
    answers = engine.run(jobs, steps_between=2)
    return [answer.tokens for answer in answers], sum(a.finish.decode_steps for a in answers)


def test_drafts_save_steps_and_change_no_token(deepseek):
    with Harness(deepseek.folder, depth=2) as engine:
        tokens, steps = outcome(engine)
    with Harness(deepseek.folder, depth=2, **speculating("EAGLE", None, SHAPES["tree"])) as engine:
        drafted_tokens, fewer_steps = outcome(engine)
    assert drafted_tokens == tokens and fewer_steps < 0.9 * steps


@pytest.mark.slow
@pytest.mark.parametrize("layout", [TP, PP, TBO], ids=["tp", "pp", "attn-dp"])
def test_several_ranks_draft_as_one_does(deepseek, layout):
    options = speculating("NEXTN", None, SHAPES["tree"]) | {"disable_overlap_schedule": True}
    with Harness(deepseek.folder, **options) as engine:
        wanted = outcome(engine)
    with team(deepseek.folder, layout, **options) as engine:
        assert outcome(engine) == wanted


def test_a_head_that_is_missing_or_elsewhere_is_refused(deepseek, tmp_path):
    with pytest.raises(LaunchError, match="takes no --speculative-draft-model-path"):
        Harness(deepseek.folder, **speculating("NEXTN", str(tmp_path)))
    with pytest.raises(LaunchError, match=r"without its MTP head, model\.layers\.2"):
        Harness(tiny_checkpoint(tmp_path, "deepseek_v3"), **speculating("NEXTN"))
