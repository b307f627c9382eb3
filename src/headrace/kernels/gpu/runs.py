"""Narrow items for programs that stay on their multiprocessors: one equal *run* of keys for each.

The tiles' keys are laid end to end and cut into runs. Run i begins with narrow item i, and an
item's `NEXT` is the one after it, or 0. A kernel that ignores the links gives the same result.
"""

from dataclasses import dataclass

import numpy as np

from headrace.kernels.gpu.work import FIELDS, Divider, Ints, Pieces, ceil, spread

BLOCK_KEYS = 16


@dataclass
class RunDivider(Divider):
    sizes: range = range(0)  # the padded tokens of the steps that have runs
    least_blocks: int = 2  # in a run

    def part_limit(self, padded_tokens: int) -> int:
        at_cuts = 2 * self.multiprocessors * min(padded_tokens, self.narrow_tokens)
        return max(super().part_limit(padded_tokens), at_cuts * (padded_tokens in self.sizes))

    def size_limit(self, rows: int, padded_tokens: int) -> int:
        return super().size_limit(rows, padded_tokens) + FIELDS * self.multiprocessors

    def _cut(self, spans: Ints, max_splits: int, padded_tokens: int) -> Pieces:
        if padded_tokens not in self.sizes:
            return super()._cut(spans, max_splits, padded_tokens)
        blocks = ceil(spans, BLOCK_KEYS)
        stops = blocks.cumsum(dtype=np.int32)
        starts = stops - blocks
        share = max(-(-int(blocks.sum()) // self.multiprocessors), self.least_blocks)
        first_runs = starts // share
        splits = ceil(stops, share) - first_runs if max_splits > 1 else np.ones_like(spans)
        tiles, nth = spread(splits)
        runs = first_runs[tiles] + nth
        lows = (runs * share - starts[tiles]) * BLOCK_KEYS

        goes_on = np.zeros(len(runs) + 1, bool)
        goes_on[1:-1] = runs[1:] == runs[:-1]
        order = goes_on[:-1].argsort(kind="stable")
        run_count = len(runs) - np.count_nonzero(goes_on)
        nexts = (goes_on.cumsum(dtype=np.int32)[1:] + (run_count - 1)) * goes_on[1:]
        columns = tiles, nth, np.maximum(lows, 0), lows + share * BLOCK_KEYS, nexts
        tiles, nth, lows, highs, nexts = np.array(columns, np.int32)[:, order]
        return Pieces(splits, tiles, nth, lows, highs, nexts, int(run_count))
