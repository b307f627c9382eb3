"""The operations on logits, as Triton launches. `Ops` says what each does.

Only the vocabulary's size is compiled in, so nothing compiles after an operation's first call.
"""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu import sampling_draw as draw
from headrace.kernels.gpu import sampling_rules as rules
from headrace.kernels.operands import SamplingState


def _layout(logits: Tensor) -> dict[str, Any]:
    assert logits.dtype == torch.float32 and logits.stride(1) == 1
    aligned = logits.stride(0) % 4 == 0 and logits.data_ptr() % 16 == 0
    return {"VOCAB": logits.shape[1], "STRIDE": logits.stride(0), "ALIGNED": aligned}


def _blocks(logits: Tensor, indexes: Tensor) -> tuple[int, int]:
    return cdiv(logits.shape[1], rules.BLOCK.value), len(indexes)


class GpuSampling:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._chip = Chip.of(device)

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self._device)

    def sample(
        self, logits: Tensor, state: SamplingState, rows: Tensor, positions: Tensor, out: Tensor
    ) -> None:
        count, vocab_size = logits.shape
        surveys = cdiv(vocab_size, draw.SURVEY_CELLS.value * draw.CELL.value)
        parts = cdiv(vocab_size, draw.WEIGH_LOGITS.value)
        cell_room = next_power_of_2(surveys) * draw.SURVEY_CELLS.value
        part_room = next_power_of_2(parts)
        cells = self._empty(count, 3, cell_room)
        notes = self._empty(count, draw.NOTES.value)
        above = self._empty(count, part_room, draw.CANDIDATES.value)
        layout = _layout(logits) | self._chip.launch
        heat, seed = state.temperature, state.seed
        operands = logits, rows, positions, out, heat, state.top_p, state.top_k, state.min_p, seed

        draw.survey[surveys, count](
            logits, rows, positions, heat, seed, cells, CELLS=cell_room, **layout
        )
        draw.nominate[(count,)](*operands, cells, notes, CELLS=cell_room, **layout)
        draw.weigh[parts, count](
            logits, rows, heat, notes, above, PARTS=part_room, **layout, num_warps=8
        )
        draw.settle[(count,)](
            *operands, cells, notes, above, CELLS=cell_room, PARTS=part_room, **layout, num_warps=8
        )

    def penalize(
        self,
        logits: Tensor,
        indexes: Tensor,
        rows: Tensor,
        counts: Tensor,
        strengths: Tensor,
        drafts: Tensor | None = None,
    ) -> None:
        paths = (rows, 0) if drafts is None else (drafts.contiguous(), drafts.shape[1])
        rules.penalize[_blocks(logits, indexes)](
            logits, indexes, rows, counts, strengths, *paths, **_layout(logits), num_warps=8
        )

    def mask_logits(self, logits: Tensor, indexes: Tensor, masks: Tensor) -> None:
        rules.mask_logits[_blocks(logits, indexes)](
            logits, indexes, masks, WORDS=masks.stride(0), **_layout(logits), num_warps=8
        )

    def softmax_terms(self, logits: Tensor, indexes: Tensor, temperatures: Tensor) -> Tensor:
        terms = self._empty(len(indexes), 2)
        rules.softmax_terms[(len(indexes),)](
            logits, indexes, temperatures, terms, **_layout(logits), num_warps=32
        )
        return terms
