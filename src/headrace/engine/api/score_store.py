"""Prompt log-probabilities that are known, or being computed, by the tokens that lead to them.

A block holds the scores that whole pages of KV yield: of positions `n * size + 1` to
`(n + 1) * size`. Its key is a hash of the salt, of what is scored, and of the tokens so far.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from headrace.core.plan import Scores
from headrace.core.request import Request

_LEAST_BLOCK_TOKENS = 16
# What Python takes to hold an index entry, and a sheet with its arrays.
_KEY_BYTES, _SHEET_BYTES = 160, 1500


@dataclass(eq=False)
class Sheet:
    """The scores that the engine computes for one request, from position `first` on."""

    first: int
    keys: list[bytes]  # of the blocks that it stands for
    size_bytes: int
    parts: list[Scores] = field(default_factory=list)
    filled: int = 0

    def add(self, scores: Scores) -> None:
        self.parts.append(scores)
        self.filled += len(scores.logprobs)


@dataclass
class Excerpt:
    """Positions `start` to `end` of a sheet."""

    sheet: Sheet
    start: int
    end: int

    @property
    def ready(self) -> bool:
        return self.end <= self.sheet.first + self.sheet.filled

    def read(self) -> Iterator[Scores]:
        at = self.sheet.first
        for part in self.sheet.parts:
            if at < self.end and self.start < at + len(part.logprobs):
                yield part.between(max(self.start - at, 0), self.end - at)
            at += len(part.logprobs)


class ScoreStore:
    """Forgets the sheets that were used longest ago. Whoever holds an excerpt can still read it."""

    def __init__(self, page_size: int, budget_bytes: int) -> None:
        self._block = page_size * -(-_LEAST_BLOCK_TOKENS // page_size)
        self._budget_bytes = budget_bytes
        self._used_bytes = 0
        self._by_key: dict[bytes, Sheet] = {}
        self._sheets: OrderedDict[Sheet, None] = OrderedDict()

    def divide(self, request: Request, start: int) -> tuple[list[Excerpt], Sheet]:
        """What others have of the scores from `start` on, and a new sheet for the rest."""
        keys, excerpts = self._keys(request), list[Excerpt]()
        block = (start - 1) // self._block
        while block < len(keys):
            sheet = self._by_key.get(keys[block])
            if sheet is None or sheet.first > start:
                break
            if not excerpts or excerpts[-1].sheet is not sheet:
                excerpts.append(Excerpt(sheet, start, start))
            block += 1
            start = excerpts[-1].end = block * self._block + 1
        own = self._open(request, start, keys[block:])
        # A prefix is of more use than what follows it, so it goes last.
        for excerpt in reversed(excerpts):
            self._sheets.move_to_end(excerpt.sheet)
        while self._used_bytes > self._budget_bytes:
            self.forget(next(iter(self._sheets)))
        return excerpts, own

    def forget(self, sheet: Sheet) -> None:
        if sheet in self._sheets:
            del self._sheets[sheet]
            self._used_bytes -= sheet.size_bytes
            for key in sheet.keys:
                if self._by_key.get(key) is sheet:
                    del self._by_key[key]

    def clear(self) -> None:
        self._by_key.clear()
        self._sheets.clear()
        self._used_bytes = 0

    def _open(self, request: Request, first: int, keys: list[bytes]) -> Sheet:
        assert request.scoring is not None
        values = 1 + 2 * request.scoring.top + len(request.scoring.token_ids)
        size_bytes = 4 * values * (len(request.tokens) - first) + _KEY_BYTES * len(keys)
        sheet = Sheet(first, keys, size_bytes + _SHEET_BYTES)
        if keys and sheet.size_bytes <= self._budget_bytes:
            self._by_key.update(dict.fromkeys(keys, sheet))
            self._sheets[sheet] = None
            self._used_bytes += sheet.size_bytes
        return sheet

    def _keys(self, request: Request) -> list[bytes]:
        assert request.scoring is not None
        tokens, size = request.tokens, self._block
        # With the priority in the key, an urgent request never waits for a lender that is not.
        what = request.scoring.top, request.scoring.token_ids
        kind = request.salt, request.priority, what, int(tokens[0])
        digest, keys = hashlib.blake2b(ascii(kind).encode(), digest_size=16), []
        for start in range(1, len(tokens) - size + 1, size):
            digest.update(tokens[start : start + size].tobytes())
            keys.append(digest.digest())
        return keys
