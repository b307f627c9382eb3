"""Divides a step's attention into items, on the host, from bounds on the rows' lengths.

An item is some tokens and a range of one row's keys; a program takes it for one KV head, with
all the query heads of that head. There are two kinds, and a kernel launch for each:

- A *wide* item fills the tensor cores: a piece of a prompt, or the tokens of many rows against
  a *lead*, a range of keys that they all see, such as a shared prefix.
- A *narrow* item has a token or a few, and only streams keys.

A token that several items serve gets a *part* from each: a partial result and its log-sum-exp.
The last of its narrow items to finish waits for the wide ones, and merges the parts.

    work = header | wide items | narrow items | members: (token, first part) pairs

Items are sorted longest first. A wide item with `PART` -1 covers its consecutive tokens whole;
any other takes its tokens from the members.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.operands import Heads, Layout, Prefix

Ints: TypeAlias = NDArray[np.int32]

WIDE_COUNT, NARROW_COUNT, MEMBERS_START, HEADER = 0, 1, 2, 4
FIRST, COUNT, ROW, LOW, HIGH, PART, FIRST_PART, PARTS, SPLITS, FIELDS = range(10)

LEAST_WIDE_TOKENS = 9  # smaller steps save the launch

_OPEN_END = 2**30
_WIDE_KEYS = 128  # leads are cut at multiples of this
_MAX_LEAD_SPLITS = 16
_LEAD_OVERHEAD_KEYS = 256  # what starting and ending a wide item costs
_LONG_LEAD_KEYS = 1024


class _OwnLead(NamedTuple):
    start: int
    end: int
    members: Ints


class _Leads(NamedTuple):
    """The wide items of a step's leads, and what they leave to each row."""

    items: Ints
    member_rows: Ints  # index in the layout
    member_offsets: Ints  # which of that row's tokens
    ends: Ints  # by row: where its leads end
    parts: Ints  # by row: how many parts they give each token


def _ceil(values: Ints, divisors: Ints | int) -> Ints:
    return (values + (divisors - 1)) // divisors


def _spread(sizes: Ints) -> tuple[Ints, Ints]:
    """For `sizes[i]` entries of each i: the owner of each entry, and its index among those."""
    owners = np.arange(len(sizes), dtype=np.int32).repeat(sizes)
    starts = sizes.cumsum(dtype=np.int32) - sizes
    return owners, np.arange(len(owners), dtype=np.int32) - starts[owners]


@dataclass
class Divider:
    heads: Heads
    multiprocessors: int
    wide_tokens: int  # the most in one item
    narrow_tokens: int
    narrow_keys: int  # splits are multiples of this
    # Narrow items only, and no parts: a token's sums run in one order whatever its step holds.
    exact: bool = False
    narrow_waves: float = 2  # narrow programs to aim at for each multiprocessor
    min_split_keys: int = 64
    max_splits: int = 32

    def __post_init__(self) -> None:
        programs = self.narrow_waves * self.multiprocessors
        self.wanted_items = max(int(programs / self.heads.kv_heads), 1)
        self._remembered: tuple[Sequence[Prefix], bytes, _Leads] | None = None

    def has_wide(self, padded_tokens: int) -> bool:
        return padded_tokens >= LEAST_WIDE_TOKENS and not self.exact

    def part_limit(self, padded_tokens: int) -> int:
        return min(2 * self.max_splits * padded_tokens, 6144)

    def size_limit(self, rows: int, padded_tokens: int) -> int:
        items = 2 * rows + padded_tokens // self.narrow_tokens + self.wanted_items
        if not self.has_wide(padded_tokens):
            return HEADER + FIELDS * items
        return HEADER + FIELDS * (items + 1024) + 8 * padded_tokens

    def divide(self, layout: Layout) -> Ints:
        if not self.exact:
            work, parts = self._divide(layout, self._choose_leads(layout), self.max_splits)
            fits = len(work) <= self.size_limit(len(layout.rows), layout.padded_tokens)
            if fits and parts <= self.part_limit(layout.padded_tokens):
                return work
        return self._divide(layout, None, 1)[0]

    def _divide(self, layout: Layout, leads: _Leads | None, max_splits: int) -> tuple[Ints, int]:
        firsts = layout.counts.cumsum(dtype=np.int32) - layout.counts
        wide = self._wide_rows(layout)
        ends = lead_parts = np.zeros_like(firsts)
        if leads is not None:
            ends, lead_parts = leads.ends, leads.parts
            wide &= ends == 0
        narrow, first_parts, parts = self._narrow_items(
            layout, firsts, wide, ends, lead_parts, max_splits
        )
        wide_items = self._prompt_items(layout, firsts, wide)
        members = np.empty(0, np.int32)
        if leads is not None:
            wide_items = np.concatenate([wide_items, leads.items])
            rows, offsets = leads.member_rows, leads.member_offsets
            members = np.stack(
                [firsts[rows] + offsets, first_parts[rows] + offsets * parts[rows]], 1
            )
        if len(wide_items) > 1:
            keys = wide_items[:, HIGH] - wide_items[:, LOW]
            wide_items = wide_items[np.argsort(-keys, kind="stable")]
        header = len(wide_items), len(narrow), HEADER + wide_items.size + narrow.size, 0
        pieces = np.array(header, np.int32), wide_items.ravel(), narrow.ravel(), members.ravel()
        return np.concatenate(pieces), int(parts @ layout.counts)

    def _wide_rows(self, layout: Layout) -> NDArray[np.bool_]:
        limit = 2 * self.narrow_tokens if self.has_wide(layout.padded_tokens) else _OPEN_END
        return layout.counts > limit

    def _prompt_items(self, layout: Layout, firsts: Ints, wide: NDArray[np.bool_]) -> Ints:
        if not wide.any():
            return np.empty((0, FIELDS), np.int32)
        owners, tiles = _spread(_ceil(layout.counts, self.wide_tokens) * wide)
        offsets = tiles * self.wide_tokens
        left = layout.counts[owners] - offsets
        items = np.zeros((len(owners), FIELDS), np.int32)
        items[:, FIRST] = firsts[owners] + offsets
        items[:, COUNT] = np.minimum(left, self.wide_tokens)
        items[:, ROW] = layout.rows[owners]
        # These items end where their tokens stop seeing: `HIGH` only sorts them.
        items[:, HIGH] = layout.lengths[owners] - left + items[:, COUNT]
        items[:, PART] = -1
        return items

    def _narrow_items(
        self,
        layout: Layout,
        firsts: Ints,
        wide: NDArray[np.bool_],
        ends: Ints,
        lead_parts: Ints,
        max_splits: int,
    ) -> tuple[Ints, Ints, Ints]:
        """The items; and by row, its first part and the parts of each of its tokens, or 0."""
        tiles = _ceil(layout.counts, self.narrow_tokens) * ~wide
        spans = layout.lengths - ends
        if self.heads.window is not None:
            spans = np.minimum(spans, self.heads.window + layout.counts)
        fair_keys = max(int((spans * tiles).sum()) // self.wanted_items, self.min_split_keys)
        splits = np.minimum(_ceil(spans, fair_keys), max_splits)
        split_keys = _ceil(spans, splits * self.narrow_keys) * self.narrow_keys
        splits = _ceil(spans, split_keys)
        parts = lead_parts + splits
        parts *= (parts > 1) & ~wide
        own_parts = parts * layout.counts
        first_parts = own_parts.cumsum(dtype=np.int32) - own_parts

        order = np.argsort(-split_keys, kind="stable")
        owners, within = _spread((tiles * splits)[order])
        columns = (
            firsts, layout.counts, layout.rows, layout.lengths - spans, split_keys,
            lead_parts, first_parts, parts, splits,
        )  # fmt: skip
        items = np.array(columns)[:, order[owners]]
        tile, split = np.divmod(within, items[SPLITS])
        offsets = tile * self.narrow_tokens
        items[FIRST] += offsets
        items[COUNT] = np.minimum(items[COUNT] - offsets, self.narrow_tokens)
        items[LOW] += split * items[HIGH]
        # Lengths are only bounds, so the first and last splits are open-ended.
        items[HIGH] = np.where(split + 1 == items[SPLITS], _OPEN_END, items[LOW] + items[HIGH])
        if self.heads.window is not None:
            items[LOW] *= split > 0
        items[PART] += split
        items[FIRST_PART] += offsets * items[PARTS]
        return items.T, first_parts, parts

    def _choose_leads(self, layout: Layout) -> _Leads | None:
        if not self.has_wide(layout.padded_tokens) or self.heads.window is not None:
            return None
        if own := self._own_leads(layout):
            return self._plan_leads(layout, [*layout.prefixes, *own])
        if not layout.prefixes:
            return None
        shape = layout.rows.tobytes() + layout.counts.tobytes()
        last = self._remembered
        if last is None or last[0] is not layout.prefixes or last[1] != shape:
            last = layout.prefixes, shape, self._plan_leads(layout, layout.prefixes)
            self._remembered = last
        return last[2]

    def _own_leads(self, layout: Layout) -> list[Prefix]:
        """A few tokens after a long context would occupy few programs: split that context."""
        wide = self._wide_rows(layout)
        for prefix in layout.prefixes if wide.any() else ():
            wide[prefix.members] = False
        indexes = wide.nonzero()[0].astype(np.int32)
        if not len(indexes):
            return []
        programs = _ceil(layout.counts[indexes], self.wide_tokens).sum() * self.heads.kv_heads
        if 2 * programs > self.multiprocessors:
            return []
        ends = (layout.lengths - layout.counts)[indexes] // _WIDE_KEYS * _WIDE_KEYS
        return [
            _OwnLead(0, end, indexes[at : at + 1])
            for at, end in enumerate(ends.tolist())
            if end >= _LONG_LEAD_KEYS
        ]

    def _plan_leads(self, layout: Layout, leads: Sequence[Prefix]) -> _Leads:
        starts, stops = np.array([(lead.start, lead.end) for lead in leads], np.int32).T
        rows = np.concatenate([lead.members for lead in leads])
        owners, offsets = _spread(layout.counts[rows])
        tokens = np.array([layout.counts[lead.members].sum() for lead in leads], np.int32)
        tiles = _ceil(tokens, self.wide_tokens)
        split_keys = self._lead_split_keys(stops - starts, tiles)
        splits = _ceil(stops - starts, split_keys)

        ends, parts = np.zeros((2, len(layout.rows)), np.int32)
        earlier_parts, table_rows = np.empty((2, len(leads)), np.int32)
        for index, lead in enumerate(leads):
            earlier_parts[index] = parts[lead.members[0]]
            table_rows[index] = layout.rows[lead.members[0]]
            parts[lead.members] += splits[index]
            ends[lead.members] = lead.end

        of_lead, within = _spread(tiles * splits)
        split, tile = np.divmod(within, tiles[of_lead])
        items = np.zeros((len(of_lead), FIELDS), np.int32)
        items[:, FIRST] = (tokens.cumsum() - tokens)[of_lead] + tile * self.wide_tokens
        items[:, COUNT] = np.minimum(tokens[of_lead] - tile * self.wide_tokens, self.wide_tokens)
        items[:, ROW] = table_rows[of_lead]
        items[:, LOW] = starts[of_lead] + split * split_keys
        items[:, HIGH] = np.minimum(items[:, LOW] + split_keys, stops[of_lead])
        items[:, PART] = earlier_parts[of_lead] + split
        return _Leads(items, rows[owners], offsets, ends, parts)

    def _lead_split_keys(self, lengths: Ints, tiles: Ints) -> int:
        """The length of split that ends soonest, counting whole waves of programs."""
        cuts = np.arange(1, _MAX_LEAD_SPLITS + 1, dtype=np.int32)
        choices = _ceil(np.full_like(cuts, lengths.max()), cuts * _WIDE_KEYS) * _WIDE_KEYS
        programs = _ceil(lengths[None], choices[:, None]) @ tiles * self.heads.kv_heads
        costs = _ceil(programs, self.multiprocessors) * (choices + _LEAD_OVERHEAD_KEYS)
        return int(choices[costs.argmin()])
