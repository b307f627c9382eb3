"""From logits to tokens: rules, grammars, sampling and log-probabilities."""

from headrace.decoding.grammar import Grammars
from headrace.decoding.rule import Nodes, Outcome, Rule
from headrace.decoding.sampler import Pending, Sampler
from headrace.decoding.scores import PendingScores, score_prompt

__all__ = [
    "Grammars",
    "Nodes",
    "Outcome",
    "Pending",
    "PendingScores",
    "Rule",
    "Sampler",
    "score_prompt",
]
