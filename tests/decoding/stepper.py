"""Drives a sampler as the runner does, with logits and draft trees that a test supplies."""

from dataclasses import dataclass

import numpy as np
import torch

from headrace.core.capacity import Capacity
from headrace.core.plan import Arrival
from headrace.core.request import Request, Sampling
from headrace.decoding import Nodes, Pending, Sampler
from headrace.kernels.operands import Accepted, RowState, Tokens, Trees
from headrace.kernels.reference import Ops

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PROMPT = [3, 1, 4]


def ints(values, dtype=torch.int32):
    return torch.tensor(np.asarray(values), dtype=dtype, device=DEVICE)


def request(key=0, scoring=None, grammar=None, **sampling):
    return Request(
        key=key,
        tokens=np.array(PROMPT, np.int32),
        sampling=Sampling(**{"max_new_tokens": 500} | sampling),
        scoring=scoring,
        grammar=grammar,
    )


@dataclass
class Step:
    logits: np.ndarray  # after the rules
    tokens: list[list[int]]
    pending: Pending


class Stepper:
    def __init__(self, vocab_size, rules=lambda *_: (), rows=8, width=8):
        self.ops = Ops(DEVICE, torch.float32, deterministic=True)
        trees = {"max_width": width, "max_nodes": rows * width}
        capacity = Capacity((), (), 16, rows, 1024, vocab_size, 256, 256, **trees)
        chain = ints([[(2 << node) - 1 for node in range(width)]] * rows, torch.int64)
        self.state = RowState(ints([0] * rows), ints([[0] * width] * rows), chain)
        self.rules = rules(self.ops, capacity, self.state)
        self.sampler = Sampler(self.ops, capacity, self.state, self.rules)

    def admit(self, row, request, output=()):
        """The row's next step samples after the last of these tokens."""
        tokens = np.array([*request.tokens, *output], np.int32)
        self.sampler.admit([Arrival(row=row, request=request, tokens=tokens, computed=0)])
        self.state.computed[row] = len(tokens) - 1
        self.state.drafts[row, 0] = int(tokens[-1])

    def draft(self, row, nodes):
        """Give the row a tree: (parent, token) for each node but the root."""
        for node, (parent, token) in enumerate(nodes, 1):
            self.state.drafts[row, node] = token
            self.state.ancestors[row, node] = self.state.ancestors[row, parent] | 1 << node

    def step(self, widths, logits):
        """`logits` is [nodes, vocabulary], or a function of the step's `Tokens`."""
        rows, counts = (np.array(list(each), np.int32) for each in (widths, widths.values()))
        self.sampler.prepare(rows)
        total = int(counts.sum())
        tokens = Tokens.zeros(total, DEVICE)
        tokens.rows.copy_(ints(np.repeat(rows, counts)))
        offsets = ints(np.concatenate([np.arange(count) for count in counts]))
        self.ops.gather_tokens(self.state, ints([-1] * total), offsets, tokens)
        firsts = ints(counts.cumsum() - counts)
        trees = Trees(ints(rows), firsts, ints(counts), firsts)
        columns = tokens.rows, tokens.positions, tokens.ids, tokens.ancestors
        nodes = Nodes(*columns, trees, rows, counts)
        values = logits(tokens) if callable(logits) else logits
        logits = torch.tensor(values, dtype=torch.float32, device=DEVICE)
        self.sampler.adjust(logits, nodes)
        samples = ints([0] * total)
        self.sampler.draw(logits, tokens.rows, tokens.positions, samples)
        junk = np.full((len(rows), self.state.drafts.shape[1]), 10**6)
        accepted = Accepted(ints(junk[:, 0]), ints(junk), ints(junk))
        self.ops.accept(self.state, tokens, trees, samples, accepted)
        pending = self.sampler.observe(logits, nodes, samples, accepted)
        gains = zip(accepted.tokens.tolist(), accepted.counts.tolist(), strict=True)
        return Step(logits.cpu().numpy(), [own[:count] for own, count in gains], pending)
