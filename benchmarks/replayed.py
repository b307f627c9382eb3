"""Times GPU work as the engine runs it: inside a graph."""

from itertools import pairwise
from statistics import median

import torch


def replay_us(replay, count=8):
    """The median of `count` replays."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    replay()
    for mark in marks:
        replay()
        mark.record()
    marks[-1].synchronize()
    return 1000 * median(a.elapsed_time(b) for a, b in pairwise(marks))
