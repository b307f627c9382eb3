"""Log-probabilities. The device picks logits and sums each row; the host does the rest."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from headrace.core.arrays import Floats, Keys
from headrace.core.plan import Scores
from headrace.core.request import Scoring
from headrace.decoding.transfer import Download, upload
from headrace.kernels.reference import Ops

# From indexes into the logits to the float32 hidden states that gave those rows.
States: TypeAlias = Callable[[Tensor], Tensor]


class Scorer:
    """Starts to score rows `indexes` of the logits, each with its own token and settings."""

    def __init__(
        self,
        ops: Ops,
        logits: Tensor,
        indexes: Keys,
        tokens: Tensor,
        temperatures: Floats,
        scorings: Sequence[Scoring],
        states: States | None = None,
    ) -> None:
        self._temperatures = temperatures
        self._scorings = scorings
        columns = np.zeros((2, len(indexes)), np.int32)
        columns[0], columns[1] = indexes, temperatures.view(np.int32)
        picked, bits = upload(columns, logits.device)
        terms = ops.softmax_terms(logits, picked, bits.view(torch.float32))
        own = logits[picked, tokens[picked].clamp(min=0)]
        top = min(max(scoring.top for scoring in scorings), logits.shape[1])
        top_ids = ops.top_tokens(logits, picked, top)
        # Each distinct token is read for every row, which keeps the upload small.
        distinct = {token for scoring in set(scorings) for token in scoring.token_ids}
        self._asked = np.array(sorted(distinct), np.int32)
        asked = terms[:, :0]
        if distinct:
            asked = logits[picked[:, None], upload(self._asked, logits.device)]
        chosen = torch.cat([own[:, None], logits[picked[:, None], top_ids], asked], 1)
        hidden = [states(picked)] if states and any(each.hidden for each in scorings) else []
        self._download = Download(terms, chosen, top_ids, *hidden)

    def collect(self, groups: Sequence[Keys]) -> list[Scores]:
        """The scores of each group of entries, which have the same settings within a group."""
        terms, chosen, top_ids, *hidden = self._download.wait()
        with np.errstate(all="ignore"):  # a row without a finite logit fails elsewhere
            logprobs = (chosen - terms[:, :1]) / self._temperatures[:, None] - terms[:, 1:]
        own, top, asked = np.split(logprobs, [1, 1 + top_ids.shape[1]], axis=1)
        scores = []
        for entries in groups:
            scoring = self._scorings[entries[0]]
            likeliest = entries, slice(scoring.top)
            named = entries[:, None], self._asked.searchsorted(scoring.token_ids)
            columns = own[entries, 0], top_ids[likeliest], top[likeliest], asked[named]
            scores.append(Scores(*columns, hidden[0][entries] if scoring.hidden else None))
        return scores


class PendingScores:
    def __init__(self, scorer: Scorer, count: int) -> None:
        self._scorer = scorer
        self._count = count

    def collect(self) -> Scores:
        return self._scorer.collect([np.arange(self._count)])[0]


def score_prompt(
    ops: Ops, logits: Tensor, targets: Tensor, scoring: Scoring, states: States | None = None
) -> PendingScores:
    """Start to score one slice of a prompt, unscaled. The logits may be overwritten at once."""
    count = len(logits)
    unscaled = np.ones(count, np.float32)
    scorer = Scorer(ops, logits, np.arange(count), targets, unscaled, [scoring] * count, states)
    return PendingScores(scorer, count)
