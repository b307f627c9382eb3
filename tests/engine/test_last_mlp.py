"""The last MLP runs only for tokens whose logits are read."""

import numpy as np
import pytest

from headrace.core.request import Scoring
from headrace.layers.mlp import MLP
from tests.harness import Harness, random_prompts, request
from tests.tiny import is_greedy, reference_logprobs, tiny_checkpoint

[PROMPT] = random_prompts([50])


@pytest.fixture
def heights(monkeypatch):
    """The tokens of each call to an MLP."""
    seen, call = [], MLP.__call__

    def counting(self, x, norm, add_to):
        seen.append(len(x))
        return call(self, x, norm, add_to)

    monkeypatch.setattr(MLP, "__call__", counting)
    return seen


def run(folder, heights, **options):
    tiny_checkpoint(folder, num_hidden_layers=2)
    with Harness(folder, disable_cuda_graph=True, chunked_prefill_size=32) as harness:
        heights.clear()
        [answer] = harness.run([request(PROMPT, 1, **options)])
    assert is_greedy(folder, PROMPT, answer.tokens)
    return answer


def test_a_prompt_takes_it_for_its_last_token(tmp_path, heights):
    run(tmp_path, heights)
    assert heights == [32, 18, 1]


def test_a_scored_prompt_takes_it_once_for_each_score(tmp_path, heights):
    answer = run(tmp_path, heights, scoring=Scoring(prompt_from=40))
    assert heights == [32, 18, 10, 1]
    expected = reference_logprobs(tmp_path, PROMPT)[np.arange(39, 49), PROMPT[40:]]
    np.testing.assert_allclose(answer.prompt_scores.logprobs, expected, atol=2e-4)
