"""Limits the digits of JSON numbers, which no schema keyword does.

Left alone, a model can write digits for ever, and it can pass an exclusive bound by so little
that the reader's float is the bound itself.
"""

import re
from collections.abc import Sequence

from llguidance import LLMatcher

from headrace.core.arrays import Ints
from headrace.decoding.grammar.vocabulary import Vocabulary

_MOST_DIGITS = 32  # a float has 17 and a 64-bit integer 20
_FAITHFUL_DIGITS = 15  # decimals with no more significant digits keep their order as floats

_DIGITS = b"0123456789"
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"')
# The formats `time` and `date-time` hold a number too: seconds, with a fraction of any length.
_SECONDS = re.compile(rb"\d\d:\d\d:\d\d\.\d+$")


class DigitLimit:
    """With `faithful`, a number with a fraction has only the digits that a float keeps."""

    def __init__(self, vocabulary: Vocabulary, faithful: bool) -> None:
        self._pieces = vocabulary.pieces
        self._faithful = faithful
        self._mask_of = vocabulary.mask_of
        singles = vocabulary.byte_tokens
        self._digits = [singles[byte] for byte in _DIGITS if byte in singles]
        self._closers = [*(singles[byte] for byte in b",]}" if byte in singles), vocabulary.size]
        leading = {
            token: len(piece) - len(piece.lstrip(_DIGITS))
            for token, piece in enumerate(self._pieces)
            if piece[:1].isdigit()
        }
        self._beyond = [  # by n: the tokens that begin with more than n digits
            vocabulary.mask_of(token for token, digits in leading.items() if digits > room)
            for room in range(min(max(leading.values(), default=0), _MOST_DIGITS - 1))
        ]

    def unwanted(self, matcher: LLMatcher, tokens: Sequence[int]) -> list[Ints]:
        """Masks of tokens to avoid after the JSON `tokens`, the most pressing first."""
        room = self._room(tokens)
        if not self._beyond or room > len(self._beyond):
            return []
        text = b"".join(self._pieces[token] for token in tokens)
        if b'"' in _STRING.sub(b"", text):
            return [self._beyond[0]] if room <= 0 and _SECONDS.search(text) else []
        if room > 1:
            return [self._beyond[room - 1]]
        # The last digit is a token of its own, and one after which the number is valid: under
        # `multipleOf` or next to an exclusive bound, not every digit is.
        final = (
            digit
            for digit in self._digits
            if any(matcher.validate_tokens([digit, closer]) == 2 for closer in self._closers)
        )
        not_final = self._beyond[0] & ~self._mask_of(final)
        return [not_final] if room == 1 else [not_final, self._beyond[0]]

    def _room(self, tokens: Sequence[int]) -> int:
        number = b""
        for index in range(len(tokens) - 1, max(0, len(tokens) - 2 * _MOST_DIGITS) - 1, -1):
            piece = self._pieces[tokens[index]]
            other = piece.rstrip(_DIGITS + b".")
            number = piece[len(other) :] + number
            if other:
                break
        digits = number.replace(b".", b"")
        room = _MOST_DIGITS - len(digits)
        if self._faithful and b"." in number:
            room = min(room, _FAITHFUL_DIGITS - len(digits.lstrip(b"0")))
        return room
