"""A step in flight, and how its downloads become a result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from headrace.core.arrays import Ints
from headrace.core.plan import Result, Scores
from headrace.decoding import Outcome, Pending, PendingScores
from headrace.decoding.drafting import Widths

_NOT_FINITE = "the model produced logits that are not finite"


@dataclass(frozen=True, eq=False)
class StepInFlight:
    rows: int
    sampled: Ints  # each tree's index among the plan's rows
    counts: Ints  # by tree; like `tokens`, filled by the download
    tokens: Ints
    decoding: Pending | None
    drafted: Widths | None
    prompt_scores: Mapping[int, Sequence[PendingScores]]
    arrived: Callable[[], None]

    def wait(self) -> Result:
        self.arrived()
        counts = np.zeros(self.rows, np.int32)
        tokens = np.zeros((self.rows, self.tokens.shape[1]), np.int32)
        counts[self.sampled], tokens[self.sampled] = self.counts, self.tokens
        failures = self._failures(counts, tokens)
        prompt_scores = {
            index: Scores.join([part.collect() for part in parts])
            for index, parts in self.prompt_scores.items()
        }
        if self.decoding is None and self.drafted is None:
            return Result(
                counts=counts, tokens=tokens, prompt_scores=prompt_scores, failures=failures
            )
        outcome = self.decoding.collect() if self.decoding else Outcome()
        indexes = self.sampled.tolist()
        return Result(
            counts=counts,
            tokens=tokens,
            widths=self._widths(outcome),
            scores={indexes[tree]: scores for tree, scores in outcome.scores.items()},
            prompt_scores=prompt_scores,
            failures=failures | {indexes[tree]: text for tree, text in outcome.failures.items()},
        )

    def _widths(self, outcome: Outcome) -> Ints:
        """The larger of what the drafter and the rules ask for."""
        widths = np.ones(self.rows, np.int32)
        if self.drafted is not None:
            widths[self.sampled] = self.drafted(self.counts)
        asking = self.sampled[list(outcome.widths)]
        widths[asking] = np.maximum(widths[asking], list(outcome.widths.values()))
        return widths

    @staticmethod
    def _failures(counts: Ints, tokens: Ints) -> dict[int, str]:
        if tokens.min() >= 0:
            return {}
        broken = (tokens < 0) & (np.arange(tokens.shape[1]) < counts[:, None])
        return dict.fromkeys(np.flatnonzero(broken.any(1)).tolist(), _NOT_FINITE)
