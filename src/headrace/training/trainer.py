"""Fits a head to its teacher, with the training-time test of the EAGLE-3 paper."""

import itertools
import logging
import math
import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from headrace.core.errors import LaunchError
from headrace.engine.fitting import memory
from headrace.training.acceptance import accept_length, agreement, right_drafts
from headrace.training.answers import Answer, Answers
from headrace.training.batches import STEPS, Batch, make_batches
from headrace.training.head import Head, Shape
from headrace.training.teacher import Lessons, Teacher

log = logging.getLogger(__name__)

# cuDNN's attention is left out, since it plans anew for every shape.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 2048, 8192
_LEAST_BATCHES = 32  # few answers get smaller batches, so that an epoch still takes some steps
_LESSON_SHARE = 1 / 3  # of the memory that the teacher leaves free
_STEP_WEIGHTS = [0.8**step for step in range(STEPS)]  # a draft counts only after those before it
_LAYER_RATE, _LAYER_DECAY = 0.02, 0.1
_NORM_RATE = 3e-3
_LM_HEAD_RATE = 1e-3  # times its entries' size: rows of rare tokens should stay the model's
_WARM_UP_SHARE = 0.03


@dataclass(frozen=True)
class Score:
    """How a head does on the held-out answers."""

    loss: float
    agreement: float  # the share of first drafts that are right
    accept_length: float  # tokens a step when decoding greedily with a chain of `STEPS` drafts


class Trainer:
    def __init__(
        self, teacher: Teacher, answers: Answers, draft_vocab_size: int, seed: int
    ) -> None:
        self._teacher = teacher
        self._random = random.Random(seed)
        device, shape = teacher.device, Shape.like(teacher.config)
        tokens = sum(len(answer.tokens) for answer in answers.training)
        most = _CPU_BATCH_TOKENS if device.type == "cpu" else _GPU_BATCH_TOKENS
        batch_tokens = min(most, tokens // _LEAST_BATCHES)
        self._training = make_batches(answers.training, batch_tokens, device)
        self._held_out = make_batches(answers.held_out, most, device)
        if not self._training or not self._held_out:
            raise LaunchError("the answers are too short to learn from; give more, other prompts")
        self._lessons = Lessons(teacher, int(_LESSON_SHARE * memory.measure(device).free_bytes))
        vocabulary = commonest_tokens(answers.training, shape.vocab_size, draft_vocab_size)
        self._teacher_rows = teacher.lm_head[vocabulary.to(device)]
        torch.manual_seed(seed)
        with device:
            self.head = Head(shape, vocabulary.to(device), teacher.taps)
        self._calibrate()

    @sdpa_kernel(_ATTENTION)
    def fit(self, epochs: int) -> Score:
        """The host waits for the device only once an epoch, to report."""
        steps = epochs * len(self._training)
        optimizers = self._optimizers()
        schedules = [
            torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _rate_factor(step / steps))
            for optimizer in optimizers
        ]
        bar = tqdm(total=steps, desc="Training", unit="batch", disable=None)
        with bar, logging_redirect_tqdm([logging.getLogger("headrace")]):
            for epoch in range(1, epochs + 1):
                losses = []
                for batch in self._random.sample(self._training, len(self._training)):
                    loss = self._forward(batch)[0]
                    loss.backward()
                    losses.append(loss.detach())
                    for optimizer, schedule in zip(optimizers, schedules, strict=True):
                        optimizer.step()
                        optimizer.zero_grad()
                        schedule.step()
                    bar.update()
                score = self._report(epoch, torch.stack(losses).mean().item())
        return score

    @torch.no_grad()
    @sdpa_kernel(_ATTENTION)
    def score(self) -> Score:
        loss = 0.0
        runs: list[list[int]] = []
        for batch in self._held_out:
            mean, outputs = self._forward(batch)
            loss += mean.item() * len(batch.scored)
            with self._autocast():
                drafted = torch.stack([self.head.logits(each).argmax(-1) for each in outputs], -1)
            chains = self.head.vocabulary[drafted].tolist()
            runs += map(right_drafts, batch.answers, chains)
        scored = sum(len(batch.scored) for batch in self._held_out)
        return Score(loss / scored, agreement(runs), accept_length(runs))

    @torch.no_grad()
    @sdpa_kernel(_ATTENTION)
    def _calibrate(self) -> None:
        """Start from the model's own head, scaled by the sizes of its inputs and outputs."""
        sample = self._random.sample(self._training, min(len(self._training), 4))
        lessons = [(self._lessons.of(batch), batch.scored) for batch in sample]
        features = torch.cat([lesson.features.flatten(0, 1)[scored] for lesson, scored in lessons])
        self.head.feature_scale.copy_(1 / _channel_sizes(features))
        final = torch.cat([lesson.final for lesson, _ in lessons])
        # At full size a new head is confidently wrong, and spends its first steps undoing that.
        self.head.norm.weight.copy_(_channel_sizes(final) / 2)
        self.head.lm_head.weight.copy_(self._teacher_rows)

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        """Muon for the layer, since it needs fewer steps, and AdamW for what it cannot take."""
        lm_head = self.head.lm_head.weight
        others = [weight for weight in self.head.parameters() if weight is not lm_head]
        matrices = [weight for weight in others if weight.ndim == 2]
        groups = [
            {"params": [weight for weight in others if weight.ndim == 1], "lr": _NORM_RATE},
            {"params": [lm_head], "lr": _LM_HEAD_RATE * lm_head.std().item()},
        ]
        return [
            torch.optim.Muon(matrices, lr=_LAYER_RATE, weight_decay=_LAYER_DECAY),
            torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.0, fused=True),
        ]

    def _autocast(self) -> torch.autocast:
        device, dtype = self._teacher.device, self._teacher.dtype
        return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)

    def _forward(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """The cross-entropy with the teacher, and the head's outputs at each step."""
        teacher, lesson = self._teacher, self._lessons.of(batch)
        with self._autocast():
            outputs = self.head.unroll(lesson.features, teacher.embedding[batch.tokens[:, 1:]])
        wanted = teacher.distribution(lesson, self._teacher_rows)
        terms = []
        for step, (weight, hidden) in enumerate(zip(_STEP_WEIGHTS, outputs, strict=True)):
            with self._autocast():
                began = batch.scored - (step + 1)
                logits = self.head.logits(hidden.flatten(0, 1).index_select(0, began))
            # Outside autocast, which would double these, the largest tensors, to float32.
            terms.append(-weight * (wanted * logits.log_softmax(-1)).sum(-1).float().mean())
        return torch.stack(terms).sum() / sum(_STEP_WEIGHTS), outputs

    def _report(self, epoch: int, loss: float) -> Score:
        if not math.isfinite(loss):
            raise LaunchError(f"training diverged in epoch {epoch}; try another --seed")
        score = self.score()
        log.info(
            "Epoch %d: loss %.3f; held out: loss %.3f, %.1f%% of first drafts right, "
            "%.2f tokens a step",
            *(epoch, loss, score.loss, 100 * score.agreement, score.accept_length),
        )
        return score


def commonest_tokens(answers: list[Answer], vocab_size: int, count: int) -> Tensor:
    """In ascending order. Ties go to low ids, which tokenizers give to common pieces."""
    replies = np.fromiter(itertools.chain.from_iterable(each.reply for each in answers), np.int64)
    ranked = np.argsort(-np.bincount(replies, minlength=vocab_size), kind="stable")
    return torch.from_numpy(np.sort(ranked[:count]))


def _channel_sizes(rows: Tensor) -> Tensor:
    sizes = rows.float().square().mean(0).sqrt()
    return sizes.clamp(min=sizes.median() / 100)


def _rate_factor(done: float) -> float:
    return min(0.1 + done / _WARM_UP_SHARE, 1 - done)
