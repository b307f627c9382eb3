"""The frozen model, run by Transformers: what a head is shown, and what it should answer."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from headrace.core.mirror import local_folder
from headrace.training.batches import Batch


@dataclass(frozen=True)
class Lesson:
    features: Tensor  # [answers, length, 3 * hidden]: the inputs of the tapped layers
    final: Tensor  # [scored, hidden]: what the model's own head reads, far smaller than logits

    @property
    def nbytes(self) -> int:
        return self.features.nbytes + self.final.nbytes


def tapped_layers(layers: int) -> tuple[int, int, int]:
    """An early, a middle and a late layer. Below seven, the usual three are out of order."""
    if layers >= 7:
        return 2, layers // 2, layers - 3
    return min(1, layers - 1), layers // 2, layers - 1


class Teacher:
    def __init__(self, model_path: str, device: torch.device) -> None:
        path = local_folder(model_path, None)  # the engine has fetched the weights
        stored = AutoConfig.from_pretrained(path)
        self.config = stored.get_text_config()
        self.stored_dtype: torch.dtype = stored.dtype or torch.float32
        self.taps = tapped_layers(self.config.num_hidden_layers)
        self.device = device
        self.dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        # Only the eager attention of Transformers applies Gemma's softcap.
        attention = "eager" if getattr(self.config, "attn_logit_softcapping", None) else "sdpa"
        model = AutoModelForCausalLM.from_pretrained(
            path, dtype=self.dtype, attn_implementation=attention
        )
        model.requires_grad_(False).to(device)
        self.embedding: Tensor = model.get_input_embeddings().weight.detach()
        self.lm_head: Tensor = model.get_output_embeddings().weight.detach()
        self._decoder = model.base_model
        self._softcap: float | None = getattr(self.config, "final_logit_softcapping", None)

    def lesson(self, batch: Batch) -> Lesson:
        output = self._decoder(
            input_ids=batch.tokens[:, : batch.length], output_hidden_states=True, use_cache=False
        )
        return Lesson(
            features=torch.cat([output.hidden_states[layer] for layer in self.taps], -1),
            final=output.last_hidden_state.flatten(0, 1)[batch.scored],
        )

    def distribution(self, lesson: Lesson, rows: Tensor) -> Tensor:
        """The next token's probabilities among those whose `rows` of `lm_head` are given."""
        logits = lesson.final @ rows.T
        if self._softcap:
            logits = torch.tanh(logits / self._softcap) * self._softcap
        return logits.softmax(-1, dtype=logits.dtype)


class Lessons:
    """Remembers lessons up to a budget, and asks the teacher again for the others."""

    def __init__(self, teacher: Teacher, budget_bytes: int) -> None:
        self._teacher = teacher
        self._spare_bytes = budget_bytes
        self._kept: dict[Tensor, Lesson] = {}  # a tensor hashes by identity

    def of(self, batch: Batch) -> Lesson:
        if batch.tokens in self._kept:
            return self._kept[batch.tokens]
        lesson = self._teacher.lesson(batch)
        if lesson.nbytes <= self._spare_bytes:
            self._spare_bytes -= lesson.nbytes
            self._kept[batch.tokens] = lesson
        return lesson
