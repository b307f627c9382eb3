"""Dividing a step's attention into spans: some tokens, and a range of keys in the same pages.

`Work` in `csrc/attend.cpp` reads the result: the numbers of spans, of splits and of tokens; the
spans; for each token, and one more, how many spans the tokens before it are in; and the tokens of
the spans. Each span's keys are split evenly, by their exact lengths, inside the kernel.
"""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.operands import Heads, Layout

# Queries that share one reading of the keys.
_SPAN_QUERIES = 96
# Fewer keys than this are not worth a partial result of their own.
_MIN_SHARED_KEYS = 64
_MIN_SPLIT_KEYS = 256
# A token is in at most this many spans: those of its prefixes, and its own.
_MAX_LEVELS = 4
# Splitting stops at this many pieces a head, or once each thread has this many.
_MAX_PIECES = 64
_PIECES_A_THREAD = 4
_SPAN_WORDS = 5
_ALL_KEYS = 2**31 - 1


def _span_tokens(heads: Heads) -> int:
    return max(1, _SPAN_QUERIES * heads.kv_heads // heads.query_heads)


def most_words(token_count: int) -> int:
    return 4 + token_count * (1 + _MAX_LEVELS * (_SPAN_WORDS + 1))


def most_parts(heads: Heads, token_count: int) -> int:
    """A bound on the partial results of a step, each with all the heads of one token."""
    return max(token_count * _MAX_LEVELS, _MAX_PIECES * min(token_count, _span_tokens(heads)))


def divide(heads: Heads, layout: Layout, threads: int, deterministic: bool) -> NDArray[np.int32]:
    size = _span_tokens(heads)
    counts: list[int] = layout.counts.tolist()
    firsts = [0, *accumulate(counts)]
    covered, levels = [0] * len(counts), [0] * len(counts)
    spans: list[int] = []
    members: list[int] = []

    def add_spans(rows: list[int], end: int) -> None:
        """Cover these rows' keys up to `end`. They are all covered up to the same key."""
        tokens = [token for row in rows for token in range(firsts[row], firsts[row + 1])]
        for first in range(0, len(tokens), size):
            count = min(size, len(tokens) - first)
            spans.extend((len(members) + first, count, covered[rows[0]], end, levels[rows[0]]))
        members.extend(tokens)
        for row in rows:
            covered[row] = end
            levels[row] += 1

    # Under a window, rows with one prefix see different parts of it.
    for prefix in () if deterministic or heads.window else layout.prefixes:
        # A row that fills spans by itself gains nothing from company.
        rows = [row for row in prefix.members.tolist() if counts[row] < size]
        if (
            len(rows) > 1
            and levels[rows[0]] + 1 < _MAX_LEVELS
            and prefix.end - covered[rows[0]] >= _MIN_SHARED_KEYS
        ):
            add_spans(rows, int(prefix.end))
    for row in range(len(counts)):
        add_spans([row], _ALL_KEYS)

    span_count = len(spans) // _SPAN_WORDS
    splits = 1 if deterministic else _splits(heads, layout, span_count, threads)
    first_spans = accumulate(
        n for n, count in zip(levels, counts, strict=True) for _ in range(count)
    )
    return np.array([span_count, splits, firsts[-1], *spans, 0, *first_spans, *members], np.int32)


def _splits(heads: Heads, layout: Layout, span_count: int, threads: int) -> int:
    if threads == 1 or span_count == 0:
        return 1
    keys = min(max(layout.lengths.tolist()), heads.window or _ALL_KEYS)
    wanted = -(-_PIECES_A_THREAD * threads // (span_count * heads.kv_heads))
    return max(1, min(wanted, keys // _MIN_SPLIT_KEYS, _MAX_PIECES // span_count))
