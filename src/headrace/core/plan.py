"""One step: the plan that the scheduler hands to the ranks, and the result that comes back.

There is one kind of step. Each of its rows advances by some tokens, and samples if it then has
nothing left to compute. The host plans from bounds; the device holds the exact lengths.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct, structs

from headrace.core.arrays import Flags, Floats, Ints
from headrace.core.request import Request


class Arrival(Struct, frozen=True, kw_only=True, eq=False):
    """A request takes a row, for the first time or after it was preempted."""

    row: int
    request: Request
    tokens: Ints  # the prompt, then anything generated before a preemption
    computed: int  # leading tokens whose KV is in the row's pages already; below len(tokens)
    score_from: int | None = None  # the first prompt position still to score; above `computed`


class PageWrites(Struct, frozen=True, eq=False):
    """New entries of one group's page table: `table[rows, indexes] = pages`."""

    rows: Ints
    indexes: Ints
    pages: Ints


class SharedPrefix(Struct, frozen=True, eq=False):
    """Decoding rows whose keys `start` to `end` lie in the same pages, which are read once.

    Prefixes nest: one with `start > 0` follows, in the plan, the one that ends at its start and
    holds all its members. They describe the groups that have no window.
    """

    start: int
    end: int
    members: Ints  # at least two indexes into `Plan.rows`, ascending


class Plan(Struct, frozen=True, kw_only=True, eq=False):
    """The first `decoding` rows go on from tokens that only the device may know yet.

    Each of them verifies a tree of `counts[i]` nodes, whose root is its newest token, and
    advances by as many as are accepted. The other rows compute the next `counts[i]` tokens of
    their `Arrival`. Arrivals and page writes take effect before the step.
    """

    rows: Ints
    counts: Ints
    starts: Ints  # tokens computed before this step: a bound if decoding, else exact
    samples: Flags  # true for decoding rows, and for a last chunk that wants a token
    decoding: int
    arrivals: tuple[Arrival, ...] = ()
    pages: tuple[PageWrites, ...] = ()  # one for each group, or none when no table changes
    prefixes: tuple[SharedPrefix, ...] = ()
    # Attention groups meet in their experts, so their steps agree in these. One may have no rows.
    least_tokens: int = 0  # the step is padded to this
    replayable: bool = True


class Scores(Struct, frozen=True, eq=False):
    """Log-probabilities at consecutive positions of one request."""

    logprobs: Floats  # [positions]: of the token that is there
    top_ids: Ints  # [positions, Scoring.top], likeliest first
    top_logprobs: Floats
    asked_logprobs: Floats  # [positions, len(Scoring.token_ids)]
    hidden: Floats | None = None  # [positions, hidden size], after the final norm

    def between(self, start: int, end: int | None) -> "Scores":
        cut: Any = [each if each is None else each[start:end] for each in structs.astuple(self)]
        return Scores(*cut)

    def first(self, count: int) -> "Scores":
        return self.between(0, count)

    @staticmethod
    def join(parts: "Sequence[Scores]") -> "Scores":
        """The scores of consecutive slices as one."""
        columns = zip(*map(structs.astuple, parts), strict=True)
        joined: Any = [None if each[0] is None else np.concatenate(each) for each in columns]
        return Scores(*joined)


class Result(Struct, frozen=True, kw_only=True, eq=False):
    """What a step produced. Arrays and dictionaries are indexed like `Plan.rows`."""

    counts: Ints  # new tokens: at least 1 where the row sampled, else 0
    tokens: Ints  # [rows, width]; only the first `counts[i]` of a row mean anything
    widths: Ints | None = None  # nodes that each row would like from now on; None means 1
    scores: dict[int, Scores] = {}
    prompt_scores: dict[int, Scores] = {}
    pooled: dict[int, Floats] = {}  # the vectors of the prompts that ended
    routes: dict[int, Ints] = {}  # [positions, layers, chosen]: all so far, where wanted
    failures: dict[int, str] = {}
