"""Lets a scored prompt use the prefix cache, by borrowing the scores of its prefix.

The engine reuses no KV at positions whose logits are needed. So a request asks it only for the
scores that no earlier one has or is about to get, and the others are put before its own here.
Neither the engine nor the request's reader can tell.
"""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec import structs

from headrace.core.messages import Abort, Command, Finish, Load, Outputs, Submit
from headrace.core.options import ServerArgs
from headrace.core.request import Request, Sampling
from headrace.engine.api.score_store import Excerpt, ScoreStore, Sheet

_STORE_BYTES = 64 * 2**20


@dataclass
class _Loan:
    request: Request
    excerpts: list[Excerpt]
    held: list[Outputs] = field(default_factory=list)  # what came for it before its lenders' scores
    finished: bool = False
    failure: Finish | None = None  # why its lenders' scores will never come


@dataclass
class _Writer:
    request: Request
    sheet: Sheet
    stands_in: bool = False  # for a lender that left or is outdated; nobody else knows its key


class ScoreLoans:
    def __init__(
        self, args: ServerArgs, send: Callable[[Command], None], new_key: Callable[[], int]
    ) -> None:
        self._store = ScoreStore(args.page_size, 0 if args.disable_radix_cache else _STORE_BYTES)
        self._send = send
        self._new_key = new_key
        self._writers: dict[int, _Writer] = {}
        self._loans: dict[int, _Loan] = {}
        self._ahead: set[int] = set()  # borrowers for which something is held

    def clear(self) -> None:
        """The weights may have changed, so borrowers that have not begun get fresh scores."""
        self._store.clear()
        for key in self._loans.keys() - self._ahead:
            loan = self._loans[key]
            start, end = loan.excerpts[0].start, loan.excerpts[-1].end
            prefix = structs.replace(loan.request, tokens=loan.request.tokens[:end])
            loan.excerpts, sheet = self._store.divide(prefix, start)
            if sheet.first < end:
                loan.excerpts.append(Excerpt(sheet, sheet.first, end))
                self._stand_in(prefix, sheet, sheet.first, end)

    def reduce(self, request: Request) -> Request:
        """The request to submit in this one's place."""
        scoring = request.scoring
        if scoring is None or scoring.prompt_from is None or scoring.hidden or request.media:
            return request
        excerpts, sheet = self._store.divide(request, scoring.prompt_from)
        if sheet.keys:
            self._writers[request.key] = _Writer(request, sheet)
        if not excerpts:
            return request
        self._loans[request.key] = _Loan(request, excerpts)
        rest = sheet.first if sheet.first < len(request.tokens) else None
        return structs.replace(request, scoring=structs.replace(scoring, prompt_from=rest))

    def splice(self, outputs: Outputs) -> list[Outputs]:
        """What the engine would have said had nothing been borrowed."""
        if not (self._writers or self._loans):
            return [outputs]
        named = {*outputs.prompt_scores, *outputs.keys.tolist()}
        named.update(start.key for start in outputs.starts)
        named.update(finish.key for finish in outputs.finishes)
        hidden = {k for k in named & self._writers.keys() if self._writers[k].stands_in}
        for key in outputs.prompt_scores.keys() & self._writers.keys():
            self._writers[key].sheet.add(outputs.prompt_scores[key])

        spliced: list[Outputs] = []
        finishes = {finish.key: finish for finish in outputs.finishes}
        for key in (named | self._ahead) & self._loans.keys():
            loan, finish = self._loans[key], finishes.get(key)
            if all(excerpt.ready for excerpt in loan.excerpts):
                spliced += self._settle(key, outputs.load)
                continue
            if key in named:
                hidden.add(key)
                self._ahead.add(key)
                loan.held.append(_only(outputs, {key}))
                loan.finished = finish is not None
            if finish is not None and (loan.failure or finish.reason in ("abort", "error")):
                spliced += self._give_up(key, loan.failure or finish, outputs.load)
        for key in finishes.keys() & self._writers.keys():
            spliced += self._close(self._writers.pop(key), finishes[key], outputs.load)
        return [*spliced, _only(outputs, named - hidden) if hidden else outputs]

    def _settle(self, key: int, load: Load) -> Iterator[Outputs]:
        loan = self._take(key)
        for excerpt in loan.excerpts:
            yield from (_message(load, prompt_scores={key: part}) for part in excerpt.read())
        yield from (structs.replace(held, load=load) for held in loan.held)

    def _give_up(self, key: int, finish: Finish, load: Load) -> Iterator[Outputs]:
        """End a borrower with no prompt scores at all, since its own would be out of place."""
        for held in self._take(key).held:
            yield structs.replace(held, prompt_scores={}, finishes=[], load=load)
        yield _message(load, finishes=[finish])

    def _take(self, key: int) -> _Loan:
        self._ahead.discard(key)
        return self._loans.pop(key)

    def _close(self, writer: _Writer, finish: Finish, load: Load) -> Iterator[Outputs]:
        """If a lender left early, have the engine score what it still owed."""
        request, sheet = writer.request, writer.sheet
        reached = sheet.first + sheet.filled
        if finish.reason != "error" and reached == len(request.tokens):
            return
        self._store.forget(sheet)
        owed = {
            key: excerpt.end
            for key, loan in self._loans.items()
            for excerpt in loan.excerpts
            if excerpt.sheet is sheet and not excerpt.ready
        }
        if owed and not writer.stands_in:
            self._stand_in(request, sheet, reached, max(owed.values()))
            return
        for key in owed:
            loan = self._loans[key]
            loan.failure = structs.replace(finish, key=key)
            if loan.finished:
                yield from self._give_up(key, loan.failure, load)
            else:
                self._send(Abort([key]))

    def _stand_in(self, lender: Request, sheet: Sheet, start: int, end: int) -> None:
        assert lender.scoring is not None
        request = Request(
            key=self._new_key(),
            tokens=lender.tokens[:end],
            sampling=Sampling(max_new_tokens=0),
            scoring=structs.replace(lender.scoring, prompt_from=start),
            priority=lender.priority,
            adapter=lender.adapter,
            salt=lender.salt,
        )
        self._writers[request.key] = _Writer(request, sheet, stands_in=True)
        self._send(Submit([request]))


def _message(load: Load, **news: Any) -> Outputs:
    keys, ints = np.empty(0, np.int64), np.empty(0, np.int32)
    nothing: dict[str, Any] = {"starts": [], "prompt_scores": {}, "scores": {}, "finishes": []}
    return Outputs(keys=keys, counts=ints, tokens=ints, load=load, **nothing | news)


def _only(outputs: Outputs, keys: Set[int]) -> Outputs:
    kept = np.isin(outputs.keys, list(keys))
    return structs.replace(
        outputs,
        starts=[start for start in outputs.starts if start.key in keys],
        prompt_scores={key: each for key, each in outputs.prompt_scores.items() if key in keys},
        keys=outputs.keys[kept],
        counts=outputs.counts[kept],
        tokens=outputs.tokens[kept.repeat(outputs.counts)],
        scores={key: each for key, each in outputs.scores.items() if key in keys},
        finishes=[finish for finish in outputs.finishes if finish.key in keys],
    )
