"""The head's arithmetic, against drafting one token at a time from the published tensors."""

import pytest
import torch
from torch.nn import functional

from headrace.models import open_checkpoint
from headrace.training.acceptance import accept_length, agreement, right_drafts
from headrace.training.answers import Answer
from headrace.training.batches import STEPS, make_batches
from headrace.training.head import Head, Shape
from headrace.training.teacher import Lessons, Teacher, tapped_layers
from headrace.training.trainer import commonest_tokens
from tests.tiny import VOCAB_SIZE, reference_logprobs, tiny_checkpoint

CPU = torch.device("cpu")


class Stepper:
    """Takes one token a call, at the position after those that it has taken."""

    def __init__(self, config, tensors):
        self.config, self.tensors, self.keys, self.values = config, tensors, [], []

    def linear(self, name, x):
        return self.tensors[f"{name}.weight"] @ x

    def norm(self, name, x):
        size = (x.square().mean() + self.config["rms_norm_eps"]).sqrt()
        return self.tensors[f"{name}.weight"] * x / size

    def heads(self, name, x, position):
        width = self.config["head_dim"]
        first, second = self.linear(f"midlayer.self_attn.{name}", x).view(-1, width).chunk(2, 1)
        angles = position / self.config["rope_theta"] ** (torch.arange(0, width, 2) / width)
        turned = torch.complex(first, second) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], 1)

    def step(self, hidden, embedding):
        token = self.norm("midlayer.input_layernorm", embedding)
        x, position = torch.cat([token, self.norm("midlayer.hidden_norm", hidden)]), len(self.keys)
        self.keys.append(self.heads("k_proj", x, position))
        self.values.append(self.heads("v_proj", x, 0))
        keys, values, mixed = torch.stack(self.keys, 1), torch.stack(self.values, 1), []
        queries = self.heads("q_proj", x, position)
        for head, query in enumerate(queries):
            shared = head * len(keys) // len(queries)
            mixed.append((keys[shared] @ query / len(query) ** 0.5).softmax(0) @ values[shared])
        hidden = hidden + self.linear("midlayer.self_attn.o_proj", torch.cat(mixed))
        x = self.norm("midlayer.post_attention_layernorm", hidden)
        gate, up = (self.linear(f"midlayer.mlp.{name}_proj", x) for name in ("gate", "up"))
        return hidden + self.linear("midlayer.mlp.down_proj", functional.silu(gate) * up)


@torch.no_grad()
def test_unrolling_equals_drafting_step_by_step():
    torch.manual_seed(0)
    head, length = Head(Shape(50, 24, 40, 4, 2, 8, 64), torch.arange(0, 50, 5), (1, 2, 3)), 7
    for weight in (*head.parameters(), head.feature_scale):
        weight.normal_(std=0.2 if weight.ndim == 2 else 1.0)
    features, embeddings = torch.randn(2, length, 72), torch.randn(2, length + STEPS - 1, 24)
    outputs = head.unroll(features, embeddings)
    assert len(outputs) == STEPS
    for start in range(length):
        stepper = Stepper(*head.published(torch.float32))
        for position in range(start + 1):
            condensed = stepper.linear("fc", features[1, position])
            hidden = stepper.step(condensed, embeddings[1, position])
        for step, output in enumerate(outputs):
            if step:
                hidden = stepper.step(hidden, embeddings[1, start + step])
            logits = stepper.linear("lm_head", stepper.norm("norm", hidden))
            torch.testing.assert_close(head.logits(output[1, start]), logits)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_the_teacher_gives_the_models_distribution_at_reply_tokens(tmp_path, family):
    model = tiny_checkpoint(tmp_path, family)
    teacher = Teacher(str(model), CPU)
    answers = [Answer(list(range(10, 19)), 5), Answer(list(range(50, 90)), 30)]
    [batch] = make_batches(answers, 1000, CPU)
    lesson = teacher.lesson(batch)
    wanted = [reference_logprobs(model, each.tokens)[each.prompt_tokens : -1] for each in answers]
    torch.testing.assert_close(
        teacher.distribution(lesson, teacher.lm_head), torch.cat(wanted).exp()
    )
    head = Head(Shape.like(teacher.config), torch.arange(VOCAB_SIZE), teacher.taps)
    assert len(head.unroll(lesson.features, teacher.embedding[batch.tokens[:, 1:]])) == STEPS


def test_lessons_beyond_the_budget_are_made_again(tiny_model):
    teacher = Teacher(str(tiny_model), CPU)
    first, second = make_batches([Answer([5] * 12, 4), Answer([6] * 12, 4)], 16, CPU)
    lessons = Lessons(teacher, teacher.lesson(first).nbytes)
    assert lessons.of(first) is lessons.of(first)
    assert lessons.of(second) is not lessons.of(second)
    assert torch.equal(lessons.of(second).features, teacher.lesson(second).features)


def test_taps_are_the_usual_layers_where_a_model_has_them():
    taps = [tapped_layers(layers) for layers in (32, 7, 4, 2)]
    assert taps == [(2, 16, 29), (2, 3, 4), (1, 2, 3), (1, 1, 1)]


def test_the_vocabulary_is_the_commonest_reply_tokens_and_then_the_lowest():
    answers = [Answer([8, 8, 8, 9, 9, 4], 3), Answer([8, 7, 7], 1)]
    assert commonest_tokens(answers, 10, 2).tolist() == [7, 9]
    assert commonest_tokens(answers, 10, 5).tolist() == [0, 1, 4, 7, 9]


def test_acceptance_counts_only_chains_that_decoding_would_begin():
    answer = Answer([0, 1, 2, 3, 4, 5, 6], 1)
    chains = [[2, 3], [3, 4], [4, 9], [9, 6], [6, 7]]
    runs = right_drafts(answer, chains)
    assert runs == [2, 2, 1, 0, 1]
    assert agreement([runs]) == 4 / 5
    assert accept_length([runs]) == 5 / 3


def test_the_teacher_reads_the_copy_of_a_remote_model(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    address = f"file://{tiny_model}"
    open_checkpoint(address).weight_files()  # as the engine does
    assert torch.equal(Teacher(address, CPU).lm_head, Teacher(str(tiny_model), CPU).lm_head)
