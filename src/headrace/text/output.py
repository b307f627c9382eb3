"""The output pipeline: tokens to bytes, bytes to characters, and characters past the stops.

Its text depends only on the tokens, never on how they were grouped or when it was read.
"""

from codecs import utf_8_decode

from msgspec import Struct

from headrace.text.parsers import Turn
from headrace.text.pieces import Pieces
from headrace.text.reasoning import ReasoningCount, ReasoningSpan
from headrace.text.stops import Stops
from headrace.text.tokenizer import Tokenizer

_LOOKBEHIND_CHARS = 256  # released text that a stop pattern can still see


class TextRules(Struct, frozen=True, kw_only=True):
    stops: Stops | None = None
    stop_ids: frozenset[int] = frozenset()
    skip_special_tokens: bool = True
    keep_stop: bool = False
    turn: Turn | None = None  # if the text may hold reasoning or calls
    pieces: Pieces | None = None  # in place of the tokenizer's, to keep the turn's markers
    reasoning: ReasoningSpan | None = None  # if its tokens are to be counted


class Characters:
    """UTF-8 in arbitrary parts, as whole characters."""

    __slots__ = ("_partial",)

    def __init__(self) -> None:
        self._partial = b""

    def feed(self, data: bytes, final: bool = False) -> str:
        data = self._partial + data
        text, used = utf_8_decode(data, "replace", final)
        self._partial = data[used:]
        return text


class Output:
    """One sequence's tokens, which are turned into text only when it is read."""

    def __init__(self, tokenizer: Tokenizer, rules: TextRules) -> None:
        self.tokens: list[int] = []
        self.matched_text: str | None = None  # the stop string or pattern that ended it
        self._rules = rules
        skip = rules.skip_special_tokens
        self._pieces = rules.pieces or tokenizer.pieces_of(skip_special_tokens=skip)
        self._trimmed_ids = frozenset() if rules.keep_stop else rules.stop_ids
        self._characters = Characters()
        self._read = 0
        self._reasoning = rules.reasoning and ReasoningCount(rules.reasoning, tokenizer.pieces)

    @staticmethod
    def under(tokenizer: Tokenizer, rules: TextRules) -> "Output":
        if rules.stops is None:
            return Output(tokenizer, rules)
        return StoppableOutput(tokenizer, rules, rules.stops)

    @property
    def matched(self) -> str | int | None:
        """The stop that ends the output, if one does."""
        if self.matched_text is None and self.tokens and self.tokens[-1] in self._rules.stop_ids:
            return self.tokens[-1]
        return self.matched_text

    def reasoning_tokens(self, among: int) -> int:
        """How many of the first tokens are reasoning."""
        return self._reasoning.among(self.tokens, among) if self._reasoning else 0

    def extend(self, tokens: list[int]) -> bool:
        """Add tokens. True if a stop among them has just ended the text; the rest are dropped."""
        self.tokens += tokens
        return False

    def read(self, final: bool) -> str:
        """The text that is new since the last read. A final read holds nothing back."""
        fresh = self.tokens[self._read :]
        self._read += len(fresh)
        if fresh and fresh[-1] in self._trimmed_ids:
            fresh.pop()
        return self._characters.feed(b"".join(map(self._pieces.__getitem__, fresh)), final)


class StoppableOutput(Output):
    """Decodes each token as it comes, and holds back text that may be the start of a stop.

        _window:  [ released, kept for lookbehind | held ]
                                                  ^ _held_from

    A token that is left out of the text but named by a stop enters the window as a hidden span.
    """

    def __init__(self, tokenizer: Tokenizer, rules: TextRules, stops: Stops) -> None:
        super().__init__(tokenizer, rules)
        self._tokenizer = tokenizer
        self._stops = stops
        self._window = ""
        self._held_from = 0
        self._hidden: list[range] = []
        self._released: list[str] = []

    def extend(self, tokens: list[int]) -> bool:
        if self.matched_text is not None:
            return False
        for token in tokens:
            self.tokens.append(token)
            seen = len(self._window)
            self._append(token)
            if found := self._stops.find(self._window, self._held_from, seen):
                start, end, self.matched_text = found
                self._release(end if self._rules.keep_stop else start)
                return True
            self._release(self._stops.undecided_from(self._window, self._held_from))
        return False

    def read(self, final: bool) -> str:
        if final and self.matched_text is None:
            self._window += self._characters.feed(b"", final=True)
            self._release(len(self._window))
        text = "".join(self._released)
        self._released.clear()
        return text

    def _append(self, token: int) -> None:
        piece = self._pieces[token]
        if piece and token not in self._trimmed_ids:
            self._window += self._characters.feed(piece)
            return
        text = self._tokenizer.token_text(token)
        if piece or self._stops.mention(text):
            self._hidden.append(range(len(self._window), len(self._window) + len(text)))
            self._window += text

    def _release(self, end: int) -> None:
        start, self._held_from = self._held_from, end
        if self._hidden:
            shown = (at for at in range(start, end) if not any(at in s for s in self._hidden))
            self._released += (self._window[at] for at in shown)
            self._hidden = [span for span in self._hidden if span.stop > end]
        else:
            self._released.append(self._window[start:end])
            if end > 2 * _LOOKBEHIND_CHARS:
                self._window = self._window[end - _LOOKBEHIND_CHARS :]
                self._held_from = _LOOKBEHIND_CHARS
