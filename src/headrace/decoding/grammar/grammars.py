"""Grammars as a gate and a rule.

A step's masks depend on the tokens of the step before, so the host fills them while the device
runs the forward pass. Tokens that a grammar forces become a chain of drafts, whose masks allow
nothing else: jumping forward changes the number of steps, and never the output.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from headrace.core.arrays import Ints, Keys
from headrace.core.capacity import Capacity
from headrace.core.options import ServerArgs
from headrace.core.plan import Arrival
from headrace.core.request import Request
from headrace.decoding.grammar.compiler import Compiler, Job
from headrace.decoding.grammar.cursor import Cursor
from headrace.decoding.grammar.filler import Filler, mask_threads
from headrace.decoding.grammar.vocabulary import load_vocabulary, mask_words
from headrace.decoding.rule import Nodes, Outcome, Report, Rule
from headrace.decoding.transfer import Download, EarlyUploads, upload
from headrace.kernels.operands import Accepted, RowState
from headrace.kernels.reference import Ops

_COMPILE_S = 10.0


@dataclass(eq=False)
class _Seat:
    """A cursor's stay in a row. What steps bring for it after it has left is dropped."""

    row: int
    cursor: Cursor
    prompt_tokens: int
    forced: list[int] = field(default_factory=list)  # from where the cursor stands
    flying: int = 0  # the width of a step whose tokens the cursor has yet to take
    left: bool = False

    @property
    def forced_ahead(self) -> int:
        """Forced tokens that will remain after the step in flight."""
        return max(len(self.forced) - self.flying, 0)


@dataclass(frozen=True, eq=False)
class _Gains:
    seats: dict[int, _Seat]  # by tree
    download: Download


def _children(drafts: list[int], ancestors: list[int]) -> list[list[tuple[int, int]]]:
    children: list[list[tuple[int, int]]] = [[] for _ in drafts]
    for node in range(1, len(drafts)):
        parent = (ancestors[node] % (1 << node)).bit_length() - 1
        children[parent].append((node, drafts[node]))
    return children


class Grammars(Rule):
    """Hand it to the scheduler as a gate and to the sampler as a rule.

    The tokenizer is read when the first grammar comes. Jumping forward needs a capacity whose
    `max_width` is above 1.
    """

    def __init__(self, ops: Ops, capacity: Capacity, row_state: RowState, args: ServerArgs) -> None:
        super().__init__(capacity.rows)
        self._ops = ops
        self._row_state = row_state
        self._width = capacity.max_width
        self._jumps = not args.disable_jump_forward and self._width > 1
        load = partial(load_vocabulary, args, capacity.vocab_size)
        compact = args.constrained_json_disable_any_whitespace
        threads = mask_threads()
        self._filler = Filler(threads)
        self._compiler = Compiler(load, compact, _COMPILE_S, most_lexers=3 * threads - 2)
        self._uploads = EarlyUploads(ops.device)
        self._node_numbers = torch.arange(self._width, device=ops.device)
        self._chain = (1 << self._node_numbers).cumsum(0)
        self._mask_words = mask_words(capacity.vocab_size)
        # Compile the kernel now: no warm-up request has a grammar, which would load the tokenizer.
        masks = ops.zeros((1, self._mask_words), torch.int32)
        ops.mask_logits(ops.zeros((1, capacity.vocab_size), torch.float32), masks[0, :1], masks)

        self._jobs: dict[int, Job] = {}  # by key, like the next two
        self._cursors: dict[int, Cursor] = {}
        self._latest_seats: dict[int, _Seat] = {}
        self._seats: dict[int, _Seat] = {}  # by row
        self._gains: deque[_Gains] = deque()  # not yet taken by their cursors
        self._trees: Download | None = None  # every row's drafts and ancestors in the coming step

    def close(self) -> None:
        self._compiler.close()

    # The gate

    def acquire(self, request: Request) -> bool:
        if request.grammar is None or request.key in self._cursors:
            return True
        if request.key not in self._jobs:
            self._jobs[request.key] = self._compiler.submit(request.grammar)
        if (compiled := self._jobs[request.key].result()) is None:
            return False
        self._cursors[request.key] = Cursor(compiled, request)
        return True

    def release(self, request: Request) -> None:
        if (job := self._jobs.pop(request.key, None)) is not None:
            job.users -= 1
        self._cursors.pop(request.key, None)
        self._vacate(request.key)

    def _vacate(self, key: int) -> None:
        if (seat := self._latest_seats.pop(key, None)) is not None:
            seat.left = True
            if self._seats.get(seat.row) is seat:
                del self._seats[seat.row]
                self.active[seat.row] = False

    # The rule

    def admit(self, arrivals: Sequence[Arrival]) -> None:
        for arrival in arrivals:
            request, row = arrival.request, arrival.row
            self._vacate(request.key)
            self._seats.pop(row, None)
            self.active[row] = request.grammar is not None
            if request.grammar is not None:
                cursor, prompt_tokens = self._cursors[request.key], len(request.tokens)
                cursor.move_to(arrival.tokens[prompt_tokens:].tolist())
                seat = _Seat(row, cursor, prompt_tokens)
                self._seats[row] = self._latest_seats[request.key] = seat

    def prepare(self, rows: Ints) -> None:
        if self._width == 1:
            return
        rows = rows[self.active[rows]]
        if jumping := [seat for row in rows.tolist() if (seat := self._seats[row]).forced_ahead]:
            self._draft_forced(jumping)
        self._trees = Download(self._row_state.drafts, self._row_state.ancestors)

    def _draft_forced(self, seats: list[_Seat]) -> None:
        """Only the device knows how many forced tokens the step in flight has used up."""
        reach = 2 * self._width
        table = np.zeros((len(seats), 2 + reach), np.int32)
        for line, seat in zip(table, seats, strict=True):
            forced = seat.forced[:reach]
            root = seat.prompt_tokens + len(seat.cursor.tokens) - 1
            line[: 2 + len(forced)] = seat.row, root, *forced
        lines, state = upload(table, self._ops.device), self._row_state
        rows, roots, chains = lines[:, 0], lines[:, 1], lines[:, 2:]
        used = (state.computed[rows] - roots).clamp_(0, self._width)
        state.drafts[rows, 1:] = chains.gather(1, used[:, None] + self._node_numbers[:-1])
        state.ancestors[rows] = self._chain

    def adjust(self, logits: Tensor, nodes: Nodes, trees: Keys) -> None:
        """Waits for the step before this one, while the device runs this one's forward pass."""
        while self._gains:
            self._take_oldest_gains()
        rows, widths = nodes.tree_rows[trees].tolist(), nodes.tree_widths[trees].tolist()
        cursors = [self._seats[row].cursor for row in rows]
        staged = self._uploads.stage((sum(widths), self._mask_words))
        masks, root, walks = staged.numpy(), 0, []
        if max(widths) > 1:
            assert self._trees is not None
            drafts, ancestors = self._trees.wait()
        for row, width, cursor in zip(rows, widths, cursors, strict=True):
            children: list[list[tuple[int, int]]] = [[]]
            if width > 1:
                children = _children(drafts[row, :width].tolist(), ancestors[row, :width].tolist())
                masks[root + 1 : root + width] = -1  # for the nodes below an illegal draft
            walks.append((cursor, cursor.fill(masks, root, children)))
            root += width
        # A thread takes neighbours, which then do not wait for one another's lexer.
        walks.sort(key=lambda walk: id(walk[0].compiled))
        self._filler.fill([(cursor.matcher, walk) for cursor, walk in walks], masks)
        indexes = upload(nodes.expand(trees)[0].astype(np.int32), logits.device)
        self._ops.mask_logits(logits, indexes, self._uploads.send(staged))

    def observe(self, nodes: Nodes, trees: Keys, accepted: Accepted) -> Report:
        rows, widths = nodes.tree_rows.tolist(), nodes.tree_widths.tolist()
        seats = {tree: self._seats[rows[tree]] for tree in trees.tolist()}
        failures = {}
        for tree, seat in seats.items():
            seat.flying = widths[tree]
            if (failure := seat.cursor.failure) is not None:
                failures[tree] = failure
        gains = _Gains(seats, Download(accepted.counts, accepted.tokens))
        self._gains.append(gains)

        def report(outcome: Outcome) -> None:
            if self._gains and self._gains[0] is gains:
                self._take_oldest_gains()
            outcome.failures.update(failures)
            for tree, seat in seats.items():
                if ahead := seat.forced_ahead:
                    outcome.widths[tree] = min(ahead + 1, self._width)

        return report

    def _take_oldest_gains(self) -> None:
        gains = self._gains.popleft()
        counts, tokens = gains.download.wait()
        for tree, seat in gains.seats.items():
            if not seat.left:
                for token in tokens[tree, : counts[tree]].tolist():
                    seat.cursor.push(token)
                seat.flying = 0
                if self._jumps:
                    seat.forced = seat.cursor.forced()
