"""The masks and drafts of grammars, step by step, with no model."""

import time
from itertools import count

import numpy as np
import pytest
from tokenizers import Tokenizer

from headrace.core.errors import RequestError
from headrace.core.options import ServerArgs
from headrace.core.request import Grammar
from headrace.decoding import Grammars
from headrace.decoding.grammar import filler
from tests.decoding.stepper import Stepper, request
from tests.tiny import END_ID, VOCAB_SIZE


class Bench(Stepper):
    def __init__(self, folder):
        def rules(*operands):
            return [Grammars(*operands, ServerArgs(folder))]

        super().__init__(VOCAB_SIZE, rules, rows=16)
        self.grammars = self.rules[0]

    def start(self, row, pattern, output=(), key=None, **sampling):
        grammar = Grammar(kind="regex", source=pattern)
        asked = request(row if key is None else key, grammar=grammar, **sampling)
        while not self.grammars.acquire(asked):
            time.sleep(0.001)
        self.admit(row, asked, output)
        return asked

    def take(self, widths, *favourites):
        """A step in which each node prefers the given token, if any."""
        logits = np.zeros((sum(widths.values()), VOCAB_SIZE))
        logits[range(len(favourites)), favourites] = 100
        return self.step(widths, logits)


@pytest.fixture
def bench(tiny_model):
    bench = Bench(tiny_model)
    yield bench
    bench.grammars.close()


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json"))


@pytest.fixture(scope="module")
def ids(tokenizer):
    """A token for each character."""
    return lambda text: [tokenizer.token_to_id(character) for character in text]


def allowed(step):
    return [set(np.flatnonzero(np.isfinite(row)).tolist()) for row in step.logits]


@pytest.mark.parametrize("pooled", [False, True])
def test_each_node_is_masked_along_its_own_path(bench, ids, pooled, monkeypatch):
    monkeypatch.setattr(filler, "_PATIENCE_S", -1)
    bench.grammars._filler = filler.Filler(threads=1 + pooled)
    a, b, c, d, z = ids("ABCDZ")
    for row in range(8):
        bench.start(row, "A(C|DD)|BD?")
        bench.draft(row, [(0, a), (0, z), (0, b), (2, c), (1, d), (3, END_ID), (6, END_ID)])
    step = bench.take(dict.fromkeys(range(8), 8), a, d)
    everything = set(range(VOCAB_SIZE))
    tree = [{a, b}, {c, d}, everything, {d, END_ID}, everything, {d}, {END_ID}, {END_ID}]
    assert allowed(step) == tree * 8
    assert step.tokens[0] == [a, d, d]
    assert not step.pending.collect().failures
    assert allowed(bench.take({0: 1})) == [{END_ID}]


def test_the_pool_takes_masks_only_for_a_while_after_slow_ones(bench, ids, monkeypatch):
    pooled, fill, ticks = [], filler.fill_next_token_bitmask_par, count()

    def counting(pool, wanted, masks):
        pooled.append(len(wanted))
        fill(pool, wanted, masks)

    def step(seconds_a_mask):
        monkeypatch.setattr(filler, "perf_counter", lambda: next(ticks) * seconds_a_mask)
        assert allowed(bench.take(dict.fromkeys(range(12), 1))) == [set(ids("A"))] * 12

    monkeypatch.setattr(filler, "fill_next_token_bitmask_par", counting)
    bench.grammars._filler = filler.Filler(threads=2)
    for row in range(12):
        bench.start(row, "A{99}", min_new_tokens=99)
    for seconds_a_mask in [2e-5, 12e-4] + [2e-5] * 40:
        step(seconds_a_mask)
    assert pooled == [10] + [12] * 31


def test_cheap_masks_add_up_over_the_nodes_of_a_step(bench, ids, monkeypatch):
    ticks, pooled, fill = count(), [], filler.fill_next_token_bitmask_par
    monkeypatch.setattr(filler, "perf_counter", lambda: next(ticks) * 4e-4)
    monkeypatch.setattr(
        filler, "fill_next_token_bitmask_par", lambda *args: pooled.append(fill(*args))
    )
    bench.grammars._filler = filler.Filler(threads=2)
    for row in range(12):
        bench.start(row, "A{99}")
        bench.draft(row, [(node, *ids("A")) for node in range(3)])
    assert allowed(bench.take(dict.fromkeys(range(12), 4))) == [set(ids("A"))] * 48
    assert len(pooled) == 3


@pytest.mark.parametrize(("stops", "ends"), [((7, 9), {7, 9}), ((), {END_ID})])
def test_a_finished_grammar_allows_only_end_tokens_despite_the_minimum(bench, ids, stops, ends):
    bench.start(0, "OK?", min_new_tokens=20, stop_token_ids=stops)
    masks = [allowed(bench.take({0: 1}))[0] for _ in range(5)]
    assert masks == [set(ids("O")), set(ids("K")), ends, ends, ends]


def test_the_end_is_allowed_from_the_minimum_on(bench, ids):
    bench.start(0, "Z*", min_new_tokens=2, stop_token_ids=(END_ID,))
    (z,) = ids("Z")
    bench.draft(0, [(0, z), (1, z)])
    assert allowed(bench.take({0: 3})) == [{z}, {z}, {z, END_ID}]


def test_a_request_resumes_from_its_arrival_whatever_was_in_flight(bench, ids):
    asked = bench.start(0, "[AB][CD][EF][GH]")
    steps = [bench.take({0: 1}) for _ in range(3)]
    bench.admit(5, asked, steps[0].tokens[0])
    bench.start(0, "[XY]", key=77)
    for step in steps:
        step.pending.collect()
    assert allowed(bench.take({5: 1, 0: 1})) == [set(ids("CD")), set(ids("XY"))]


def test_a_released_request_leaves_nothing_and_spares_its_successor(bench, ids):
    first = bench.start(0, "AB")
    late = bench.take({0: 1})
    second = bench.start(0, "[XY]", key=1)
    bench.grammars.release(first)
    late.pending.collect()
    step = bench.take({0: 1})
    assert allowed(step) == [set(ids("XY"))]
    step.pending.collect()
    bench.grammars.release(second)
    grammars = bench.grammars
    assert not (grammars._jobs or grammars._cursors or grammars._seats or grammars._latest_seats)


@pytest.mark.parametrize(
    ("depth", "gains"),
    [(1, [1, 6, 1, 8, 3]), (2, [1, 1, 5, 1, 1, 8, 2])],
    ids=["serial", "overlap"],
)
def test_forced_runs_take_one_step(bench, tokenizer, depth, gains):
    bench.start(0, "[AB]CDEFG[HI][JK]LMNOPQRSUV")
    flight, wanted, output = [], 1, []
    for _ in gains:
        flight.append(bench.take({0: wanted}))
        output.append(flight[-1].tokens[0])
        if len(flight) == depth:
            wanted = flight.pop(0).pending.collect().widths.get(0, 1)
    assert [len(tokens) for tokens in output] == gains
    assert "".join(tokenizer.decode_batch(output))[8:] == "LMNOPQRSUV"


def test_forced_tokens_replace_a_drafters_tree(bench, ids):
    bench.start(0, "[AB]CDE")
    bench.take({0: 1}).pending.collect()
    bench.draft(0, [(0, 5), (0, 6), (2, 7)])
    assert bench.take({0: 4}).tokens == [[*ids("CDE"), END_ID]]


def test_a_matcher_that_breaks_fails_its_request_alone(bench, ids):
    bench.start(0, "AB", output=ids("Z"))
    bench.start(1, "AB")
    step = bench.take({0: 1, 1: 1})
    assert step.pending.collect().failures.keys() == {0}
    assert step.tokens == [[END_ID], ids("A")]


def test_a_missing_tokenizer_fails_only_requests_with_a_grammar(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    bench = Bench(tmp_path)
    assert bench.grammars.acquire(request(1))
    with pytest.raises(RequestError, match="cannot read the tokenizer"):
        bench.start(0, "A")
