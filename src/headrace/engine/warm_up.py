"""Trial requests, run before the first real one, so that none waits for a compiler."""

from collections.abc import Sequence

import numpy as np

from headrace.core.capacity import Capacity
from headrace.core.request import Request, Sampling, Scoring
from headrace.engine.loop import Loop

# Enough for a step that verifies drafts, which with overlap is the third.
_NEW_TOKENS = 6
_GREEDY = Sampling(max_new_tokens=_NEW_TOKENS, temperature=0)
_EVERYTHING = Sampling(
    max_new_tokens=_NEW_TOKENS,
    min_new_tokens=1,
    top_k=2,
    top_p=0.9,
    repetition_penalty=1.1,
    logit_bias=((0, 1.0),),
    stop_token_ids=(0,),
)


def try_largest_step(loop: Loop, capacity: Capacity, generates: bool, groups: int) -> None:
    """Fill each attention group's step with prompts, which takes the most memory."""
    length = _longest_prompt(loop, capacity)
    prompts = -(-capacity.step_tokens // length)
    sampling = _GREEDY if generates else Sampling(max_new_tokens=0)
    _run(loop, capacity, [(length, sampling, None)] * prompts * groups)


def try_features(loop: Loop, capacity: Capacity, groups: int) -> None:
    """Use every sampling rule and every kind of score, in each attention group."""
    length = min(_longest_prompt(loop, capacity), 5)
    scoring = Scoring(prompt_from=1, top=2, token_ids=(0,))
    ruled, scored = (length, _EVERYTHING, scoring), (length, _GREEDY, Scoring())
    _run(loop, capacity, [ruled] * groups + [scored] * groups)
    _run(loop, capacity, [(length, _GREEDY, None)] * groups)


def _longest_prompt(loop: Loop, capacity: Capacity) -> int:
    return max(min(capacity.step_tokens, loop.scheduler.pool_tokens - _NEW_TOKENS), 1)


def _run(
    loop: Loop, capacity: Capacity, jobs: Sequence[tuple[int, Sampling, Scoring | None]]
) -> None:
    random = np.random.default_rng(0)
    for index, (length, sampling, scoring) in enumerate(jobs):
        tokens = random.integers(capacity.vocab_size, size=length, dtype=np.int32)
        loop.scheduler.add(
            Request(key=-1 - index, tokens=tokens, sampling=sampling, scoring=scoring)
        )
    while loop.step() or not loop.scheduler.idle:
        pass
    loop.scheduler.take_outputs()
    loop.scheduler.flush_cache()
