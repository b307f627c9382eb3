"""A runner without a model. Its next token is a hash of the KV that it reads through its tables.

A slot's KV depends on its token, position, salt and weights, and on all that the token attended to
in every group. So a stale, shared or misplaced page changes the output, which `solo` can predict.
A recurrent group's page holds the last of those values, which is a running hash. It also asserts
whatever a plan promises to a runner.
"""

import random
import zlib
from dataclasses import dataclass

import numpy as np

from headrace.core.capacity import Capacity, KVGroup
from headrace.core.plan import Result, Scores
from headrace.core.request import Request, Sampling

# Spreads to whatever reads it, as NaN would.
POISON = -1
GARBAGE = 12345
STATE = "state"  # in place of a window: a recurrent group


def make_capacity(windows=(None,), pages=64, **sizes):
    defaults = {
        "page_size": 4,
        "rows": 8,
        "context_tokens": 1024,
        "vocab_size": 50,
        "step_tokens": 64,
        "mixed_step_tokens": 32,
    }
    return Capacity(
        groups=tuple(
            KVGroup.recurrent(1, 8) if window == STATE else KVGroup(1, 1, 1, 8, window)
            for window in windows
        ),
        pages=(pages,) * len(windows) if isinstance(pages, int) else tuple(pages),
        **defaults | sizes,
    )


def make_request(key, tokens, new=4, stops=(), seed=0, **fields):
    sampling = Sampling(max_new_tokens=new, stop_token_ids=tuple(stops), seed=seed)
    return Request(key=key, tokens=np.array(tokens, np.int32), sampling=sampling, **fields)


def _state(request, weights, token, position, attended):
    value = zlib.crc32(b"%d %d %d " % (weights, token, position) + request.salt)
    for keys in attended:
        if len(keys) and keys[keys.argmin()] == POISON:
            return POISON
        value = zlib.crc32(keys, value)
    return value


def _sample(capacity, request, state):
    return zlib.crc32(b"%d %d" % (state, request.sampling.seed)) % capacity.vocab_size


def _logprob(state):
    return -float(state % 4096)


def _oldest(group, position):
    if group.state_size:
        return max(position - 1, 0)
    return 0 if group.window is None else max(position - group.window + 1, 0)


def _scores(logprobs):
    none = np.empty((len(logprobs), 0), np.float32)
    return Scores(np.array(logprobs, np.float32), none.astype(np.int32), none, none)


def solo(capacity, request, weights=0):
    """The tokens that a request generates, and the log-probability at each of its positions."""
    tokens, prompt = request.tokens.tolist(), len(request.tokens)
    limit = prompt + request.sampling.max_new_tokens
    states = np.zeros(limit, np.int64)
    logprobs = [None]
    for position in range(limit - 1):
        attended = [states[_oldest(group, position) : position] for group in capacity.groups]
        state = states[position] = _state(request, weights, tokens[position], position, attended)
        logprobs.append(_logprob(state))
        if position + 1 >= prompt:
            tokens.append(_sample(capacity, request, state))
            if tokens[-1] in request.sampling.stop_token_ids:
                break
    return tokens[prompt:], logprobs


@dataclass
class _Row:
    request: Request
    tokens: list
    computed: int
    score_from: int | None


class _Step:
    def __init__(self, runner, plan):
        self._runner, self._plan = runner, plan

    def wait(self):
        # Run as late as a device might, so that a page freed too early is noticed.
        assert self._runner.flight.pop(0) is self._plan
        return self._runner.run(self._plan)


class StubRunner:
    """Accepts a random part of each draft. Requests in `poisoned` write bad KV at a position."""

    def __init__(self, capacity, seed=0):
        self.capacity = capacity
        self.poisoned = {}  # key: position
        self.weights = 0  # another number is another model
        self.plans = []
        self.flight = []
        self._random = random.Random(seed)
        self._rows = {}
        self._kv = [np.full(n * capacity.page_size, GARBAGE, np.int64) for n in capacity.pages]
        self._tables = np.zeros((len(self._kv), capacity.rows, capacity.row_pages), np.int64)
        self._written = np.zeros(self._tables.shape, bool)

    def launch(self, plan):
        capacity, decoding = self.capacity, plan.decoding
        assert {a.dtype for a in (plan.rows, plan.counts, plan.starts)} == {np.dtype(np.int32)}
        assert len(set(plan.rows.tolist())) == len(plan.rows) > 0
        assert plan.counts.min() >= 1 and plan.counts.sum() <= capacity.step_tokens
        assert plan.samples[:decoding].all()
        assert (plan.counts[:decoding] <= capacity.max_width).all()
        assert plan.counts[:decoding].sum() + plan.samples[decoding:].sum() <= capacity.nodes
        assert plan.counts[:decoding].sum() - decoding <= capacity.drafts
        assert len(plan.pages) in (0, len(capacity.groups))
        for arrival in plan.arrivals:
            assert not any(arrival.row in earlier.rows for earlier in self.flight)
        for row in plan.rows[:decoding]:
            ahead = sum(row in earlier.rows[earlier.samples] for earlier in self.flight)
            assert ahead < capacity.steps_ahead
        self.plans.append(plan)
        self.flight.append(plan)
        return _Step(self, plan)

    def run(self, plan):
        for arrival in plan.arrivals:
            assert arrival.computed < (arrival.score_from or len(arrival.tokens))
            tokens = arrival.tokens.tolist()
            self._rows[arrival.row] = _Row(
                arrival.request, tokens, arrival.computed, arrival.score_from
            )
            self._written[:, arrival.row] = False
        for group, writes in enumerate(plan.pages):
            self._tables[group, writes.rows, writes.indexes] = writes.pages
            self._written[group, writes.rows, writes.indexes] = True
        self._check_prefixes(plan)

        count, width = len(plan.rows), self.capacity.max_width
        wanted = [self._random.randint(1, width + 1) for _ in range(count)]
        result = Result(
            counts=np.zeros(count, np.int32),
            tokens=np.full((count, width), -7, np.int32),
            widths=np.array(wanted, np.int32) if width > 1 else None,
        )
        # Every planned slot is spoilt before any is read, as when all rows run at once.
        for index, row in enumerate(plan.rows.tolist()):
            start = self._rows[row].computed
            self._spoil(row, start, start + plan.counts[index] + self.capacity.margin_tokens)
        # And no row sees a state that another leaves in the same step.
        self._states_before = [kv.copy() for kv in self._kv]
        for index in range(count):
            self._advance(plan, index, result)
        return result

    def _slots(self, group, row, start, end):
        pages, offsets = np.divmod(np.arange(start, end), self.capacity.page_size)
        assert self._written[group, row, pages].all(), "a table entry was never written"
        if self.capacity.groups[group].state_size:
            return self._tables[group, row, pages]
        return self._tables[group, row, pages] * self.capacity.page_size + offsets

    def _spoil(self, row, start, end):
        for group, kv in enumerate(self._kv):
            slots = self._slots(group, row, start, end)
            if not self.capacity.groups[group].state_size:
                kv[slots] = GARBAGE

    def _advance(self, plan, index, result):
        row, count = int(plan.rows[index]), int(plan.counts[index])
        seat, groups = self._rows[row], self.capacity.groups
        request, start = seat.request, seat.computed
        if index < plan.decoding:
            assert start <= plan.starts[index] and start == len(seat.tokens) - 1
            count = self._random.randint(1, count)
        else:
            assert start == plan.starts[index] and start + count <= len(seat.tokens)
            is_last = start + count == len(seat.tokens)
            assert plan.samples[index] == (is_last and request.sampling.max_new_tokens > 0)

        firsts = [_oldest(group, start) for group in groups]
        slots = [self._slots(g, row, first, start + count) for g, first in enumerate(firsts)]
        views = []
        for g, each in enumerate(slots):
            assert each[-1] >= 0 and (start == 0 or each[0] >= 0), "a state has no page"
            views.append((self._states_before if groups[g].state_size else self._kv)[g][each])
        new, scores, prompt_scores = [], [], []
        for position in range(start, start + count):
            attended = [
                view[_oldest(group, position) - first : position - first]
                for group, view, first in zip(groups, views, firsts, strict=True)
            ]
            state = _state(request, self.weights, seat.tokens[position], position, attended)
            if self.poisoned.get(request.key) == position:
                state = POISON
            for view, first in zip(views, firsts, strict=True):
                view[position - first] = state
            if seat.score_from and seat.score_from <= position + 1 < len(request.tokens):
                prompt_scores.append(_logprob(state))
            if plan.samples[index] and position + 1 == len(seat.tokens):
                new.append(_sample(self.capacity, request, state))
                seat.tokens.append(new[-1])
                scores.append(_logprob(state))
        for kv, each, view in zip(self._kv, slots, views, strict=True):
            for slot, value in zip(each[-count:], view[-count:], strict=True):
                if slot >= 0:
                    kv[slot] = value
        seat.computed += count

        result.counts[index] = len(new)
        result.tokens[index, : len(new)] = new
        if scores and request.scoring:
            result.scores[index] = _scores(scores)
        if prompt_scores:
            result.prompt_scores[index] = _scores(prompt_scores)
        # Like NaN, poison shows only in logits that somebody looks at.
        if state == POISON and (new or prompt_scores):
            result.failures[index] = "the logits are not finite"

    def _check_prefixes(self, plan):
        size = self.capacity.page_size
        groups = enumerate(self.capacity.groups)
        full = [g for g, group in groups if not (group.window or group.state_size)]
        reached = np.zeros(plan.decoding, np.int64)
        for at, prefix in enumerate(plan.prefixes):
            members = prefix.members
            assert full and len(members) >= 2 and (np.diff(members) > 0).all()
            assert (reached[members] == prefix.start).all() and prefix.start < prefix.end
            assert prefix.start == 0 or any(
                outer.end == prefix.start and set(members) <= set(outer.members)
                for outer in plan.prefixes[:at]
            )
            reached[members] = prefix.end
            rows = plan.rows[members]
            assert all(self._rows[row].computed >= prefix.end for row in rows)
            for group in full:
                pages = self._tables[group, rows, prefix.start // size : -(-prefix.end // size)]
                assert (pages == pages[0]).all()
