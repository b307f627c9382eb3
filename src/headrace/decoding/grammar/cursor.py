"""One request's place in its grammar."""

from collections.abc import Iterator, Sequence

from headrace.core.arrays import Ints
from headrace.core.errors import RequestError
from headrace.core.request import Request
from headrace.decoding.grammar.compiler import Compiled, error_of


def _discourage(mask: Ints, unwanted: Ints) -> None:
    """Forbid some tokens, unless the grammar allows nothing else."""
    if (others := mask & ~unwanted).any():
        mask[:] = others


class Cursor:
    """Output is what the matcher took, then end tokens."""

    def __init__(self, compiled: Compiled, request: Request) -> None:
        vocabulary = compiled.vocabulary
        self._ends = request.sampling.stop_token_ids or vocabulary.end_tokens
        if not self._ends:
            raise RequestError("a grammar needs stop_token_ids: this model names no end token")
        self._ends_mask = vocabulary.mask_of(self._ends)
        self._may_end = divmod(vocabulary.size, 32)
        self._least_tokens = request.sampling.min_new_tokens
        self._digit_limit = compiled.digit_limit
        self.compiled = compiled
        self.matcher = compiled.matcher.deep_copy()
        self.tokens: list[int] = []
        self._ended = 0  # tokens since the first end token, itself included

    @property
    def failure(self) -> str | None:
        return f"the grammar failed: {error_of(self.matcher)}" if self.matcher.is_error() else None

    def push(self, token: int) -> None:
        """Take a token that the mask allowed, or the -1 of a row that is failing."""
        self.tokens.append(token)
        if self._ended or token < 0 or token in self._ends:
            self._ended += 1
        else:
            self.matcher.consume_token(token)

    def pop(self) -> None:
        if self._ended:
            self._ended -= 1
        else:
            self.matcher.rollback(1)
        self.tokens.pop()

    def move_to(self, output: Sequence[int]) -> None:
        """Stand after `output`. Steps that were in flight may have left it behind or ahead."""
        pairs = enumerate(zip(self.tokens, output, strict=False))
        common = next((i for i, (a, b) in pairs if a != b), min(len(self.tokens), len(output)))
        while len(self.tokens) > common:
            self.pop()
        for token in output[common:]:
            self.push(token)

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        return [] if self._ended else self.matcher.compute_ff_tokens()

    def fill(
        self, masks: Ints, root: int, children: Sequence[list[tuple[int, int]]], node: int = 0
    ) -> Iterator[int]:
        """Write the mask of each node that can be reached, given its children and their tokens.

        Yields an index into `masks` whenever the caller must put the matcher's mask there, so
        that those of many cursors can be computed together.
        """
        mask = masks[root + node]
        if self._ended:
            mask[:] = self._ends_mask
        else:
            yield root + node
            word, bit = self._may_end
            if mask.item(word) >> bit & 1:
                mask[word] &= (1 << bit) - 1
                mask |= self._ends_mask
            if self._digit_limit is not None:
                for unwanted in self._digit_limit.unwanted(self.matcher, self.tokens):
                    _discourage(mask, unwanted)
        if len(self.tokens) < self._least_tokens:
            _discourage(mask, self._ends_mask)
        for child, token in children[node]:
            if mask.item(token >> 5) >> (token & 31) & 1:
                self.push(token)
                yield from self.fill(masks, root, children, child)
                self.pop()
