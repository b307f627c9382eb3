from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from headrace.kernels.operands import Heads, Layout, Paging, Rope, Tokens
from tests.kernels.cpu_cases import (
    CPU,
    cpu_ops,
    each_dtype,
    each_instruction_set,
    ints,
    needs_kernels,
    random_norm,
    threads,
    twin_ops,
)

pytestmark = [needs_kernels, each_instruction_set]

ROWS, MAX_KEYS = 5, 1216


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def chunk(row, start, end):
    """Each token as (row, position, place, visible, ancestors)."""
    return [(row, place, place, place + 1, 0) for place in range(start, end)]


def tree(row, computed, parents):
    masks = [1]
    for node, parent in enumerate(parents, 1):
        masks.append(masks[parent] | 1 << node)
    return [
        (row, computed + mask.bit_count() - 1, computed + node, computed, mask)
        for node, mask in enumerate(masks)
    ]


def as_tokens(entries, padding=0):
    *narrow, ancestors = zip(*entries, *[(-1, 0, 0, 0, 0)] * padding, strict=True)
    signed = torch.from_numpy(np.array(ancestors, np.uint64).view(np.int64))
    return Tokens(Tokens.zeros(len(signed), CPU).ids, *map(ints, narrow), signed)


def prefix(start, end, members):
    return SimpleNamespace(start=start, end=end, members=np.array(members, np.int32))


@dataclass
class Layer:
    """One layer's pages, which begin as NaN, and a projection for every place of every row."""

    heads: Heads
    page_size: int = 16
    rotated: int = 0
    normed: bool = False
    softcap: float | None = None
    sinks: torch.Tensor | None = None
    tempering: tuple | None = None
    kept: torch.dtype | None = None
    units: torch.Tensor | None = None

    def __post_init__(self):
        dim = self.heads.head_dim
        count = ROWS * MAX_KEYS // self.page_size
        self.table = torch.randperm(count, dtype=torch.int32).view(ROWS, -1)
        width = (self.heads.query_heads + 2 * self.heads.kv_heads) * dim
        self.qkv = torch.randn(MAX_KEYS + ROWS, width)
        angles = 7 * torch.rand(MAX_KEYS, self.rotated // 2)
        self.rope = Rope(torch.cat([angles.cos(), angles.sin()], 1)) if self.rotated else None
        self.norms = (random_norm(dim), random_norm(dim)) if self.normed else None

    def run(self, ops, history, step, padding=0, prefixes=()):
        """Store `history`, then store and attend `step`. Returns its outputs and their lse."""
        pages = ops.pages(self.heads, self.table.numel(), self.page_size, self.kept).fill_(
            torch.nan
        )
        rows, counts = ints([entry[0] for entry in step]).unique_consecutive(return_counts=True)
        lengths = [max(entry[2] + 1 for entry in step if entry[0] == row) for row in rows.tolist()]
        arrays = (np.array(each, np.int32) for each in (rows.tolist(), counts.tolist(), lengths))
        work = ops.divide_attention(self.heads, Layout(*arrays, len(step) + padding, prefixes))
        assert len(work) <= ops.work_size(self.heads, len(rows), len(step))
        paging = Paging(self.table, self.page_size, torch.from_numpy(work))
        for tokens in (as_tokens(history, padding=1), as_tokens(step, padding)):
            qkv = self.qkv[tokens.places + tokens.rows]
            place = self.heads, pages, paging, tokens
            queries = ops.store_kv(qkv, *place, self.rope, self.norms, self.units)
        lse = torch.zeros(len(queries), self.heads.query_heads)
        scale = self.heads.head_dim**-0.5
        if self.tempering:
            ops.temper(queries, tokens.positions, *self.tempering)
        out = ops.attend(queries, *place, scale, self.softcap, lse, self.sinks, self.units)
        return out[: len(step)].clone(), lse[: len(step)]

    def check(self, ops, *arguments, **options):
        actual = self.run(ops, *arguments, **options)
        expected = self.run(twin_ops(ops.dtype), *arguments, **options)
        assert_close(actual, expected, atol=2e-5, rtol=2e-5)


HISTORY = chunk(3, 0, 200) + chunk(0, 0, 61) + chunk(1, 0, 70) + chunk(4, 0, 1)
MIXED_STEP = (
    tree(3, 200, [])
    + tree(0, 61, [0, 0, 1, 2, 2, 4])
    + tree(4, 1, [node // 2 for node in range(63)])
    + chunk(1, 70, 145)
    + chunk(2, 0, 3)
)


@each_dtype
@pytest.mark.parametrize("page_size", [1, 16, 19, 64, 152])
def test_decoding_trees_and_chunks_in_one_step(isa, dtype, page_size):
    Layer(Heads(6, 2, 32), page_size).check(cpu_ops(isa, dtype), HISTORY, MIXED_STEP, padding=3)


@pytest.mark.parametrize(
    "heads",
    [Heads(1, 1, 2), Heads(5, 1, 22), Heads(3, 3, 80), Heads(2, 1, 256), Heads(100, 1, 8)],
    ids=str,
)
def test_head_shapes(isa, heads):
    Layer(heads).check(cpu_ops(isa, torch.bfloat16), HISTORY, MIXED_STEP)


@pytest.mark.parametrize("page_size", [16, 32, 304])
@pytest.mark.parametrize("window", [None, 37])
def test_a_few_queries_read_pages_in_place_and_get_what_many_do(isa, page_size, window):
    layer, ops = Layer(Heads(6, 2, 64, window), page_size), cpu_ops(isa, torch.bfloat16, True)
    layer.check(ops, HISTORY, tree(3, 200, []) + tree(0, 61, [0]) + chunk(2, 0, 2))
    alone, _ = layer.run(ops, chunk(3, 0, 200), chunk(3, 200, 201))
    among_many, _ = layer.run(ops, chunk(3, 0, 180), chunk(3, 180, 201))
    assert torch.equal(alone[0], among_many[-1])


each_fp8 = pytest.mark.parametrize("kept", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)


@each_fp8
@pytest.mark.parametrize(("page_size", "scaled"), [(16, False), (19, True)])
def test_pages_of_eight_bits(isa, kept, page_size, scaled):
    units = torch.rand(2, 2) + 0.01 if scaled else None
    layer = Layer(Heads(6, 2, 40), page_size, kept=kept, units=units)
    layer.check(cpu_ops(isa), HISTORY, MIXED_STEP, padding=3)


@each_fp8
def test_every_float16_is_rounded_to_the_nearest_of_eight_bits_or_saturates(isa, kept):
    values = torch.arange(2**16).short().view(torch.float16).float().nan_to_num().view(-1, 256)
    layer, most = Layer(Heads(1, 1, 256, window=1), kept=kept), torch.finfo(kept).max
    layer.qkv[:256, 512:] = values
    found, _ = layer.run(cpu_ops(isa), chunk(1, 0, 1), chunk(0, 0, 256))
    assert torch.equal(found, values.clamp(-most, most).to(kept).float())


@pytest.mark.parametrize("rotated", [6, 40])
@pytest.mark.parametrize("normed", [False, True])
def test_rotation_and_norms(isa, rotated, normed):
    Layer(Heads(4, 2, 40), rotated=rotated, normed=normed).check(cpu_ops(isa), HISTORY, MIXED_STEP)


@pytest.mark.parametrize("window", [1, 5, 64, 100])
def test_windows_with_a_softcap(isa, window):
    Layer(Heads(4, 2, 16, window), softcap=3).check(cpu_ops(isa), HISTORY, MIXED_STEP)


@pytest.mark.parametrize("length", [1, 3, 31, 100])
def test_chunks_cut_through_prompts_and_trees(isa, length):
    Layer(Heads(4, 2, 16, length, chunked=True)).check(cpu_ops(isa), HISTORY, MIXED_STEP)


def test_sinks_and_tempering_on_whole_and_merged_results(isa):
    layer, history, step, prefixes = layer_with_shared_pages()
    layer.sinks, layer.tempering = torch.tensor([-200.0, 2.0, 6.0, 200.0]), (61, 0.3)
    with threads(1):
        for shared in ((), prefixes):
            layer.check(cpu_ops(isa), history, step, prefixes=shared, padding=2)


def test_unseen_slots_may_be_unwritten(isa):
    # Keys before the window, and the tree's node 1, which is off the step's branch.
    nodes = tree(0, 150, [0, 0, 2])
    history = chunk(0, 131, 150) + nodes[:1]
    Layer(Heads(2, 1, 16, window=20)).check(cpu_ops(isa), history, nodes[2:])


@pytest.mark.parametrize("window", [None, 700])
def test_long_rows_are_split_among_threads(isa, window):
    ops, layer = cpu_ops(isa, torch.float16), Layer(Heads(3, 1, 16, window))
    history, step = chunk(0, 0, 1200) + chunk(1, 0, 9), tree(0, 1200, [0, 0]) + tree(1, 9, [])
    with threads(3):
        layer.check(ops, history, step, padding=1)
        split = layer.run(ops, history, step)
    with threads(1):
        assert not torch.equal(split[0], layer.run(ops, history, step)[0])


def layer_with_shared_pages():
    """Rows 0 to 3 share 96 keys, 0 to 2 share 112, and 0 and 2 share 720."""
    layer = Layer(Heads(4, 2, 16))
    history = chunk(0, 0, 730) + chunk(1, 112, 120) + chunk(2, 720, 721) + chunk(3, 96, 99)
    for row, keys in [(1, 112), (2, 720), (3, 96)]:
        layer.table[row, : keys // 16] = layer.table[0, : keys // 16]
    step = tree(0, 730, [0, 1]) + tree(1, 120, []) + tree(2, 721, []) + chunk(3, 99, 105)
    prefixes = [prefix(0, 96, [0, 1, 2, 3]), prefix(96, 112, [0, 1, 2]), prefix(112, 720, [0, 2])]
    return layer, history, step, prefixes


def test_shared_prefixes_change_only_rounding(isa):
    ops, (layer, history, step, prefixes) = cpu_ops(isa), layer_with_shared_pages()
    for count in (1, 4):
        with threads(count):
            layer.check(ops, history, step, prefixes=prefixes, padding=2)
    with threads(1):
        grouped = layer.run(ops, history, step, prefixes=prefixes)
        assert not torch.equal(grouped[0], layer.run(ops, history, step)[0])


def test_deterministic_attention_ignores_prefixes_and_threads(isa):
    ops = cpu_ops(isa, torch.bfloat16, deterministic=True)
    layer, history, step, prefixes = layer_with_shared_pages()
    with threads(1):
        alone = layer.run(ops, history, step[:3])
    with threads(8):
        together = layer.run(ops, history, step, prefixes=prefixes)
    assert_close([each[:3] for each in together], list(alone), atol=0, rtol=0)


@pytest.mark.parametrize("window", [None, 50])
def test_chunking_a_prompt_changes_no_bit(isa, window):
    ops, layer = cpu_ops(isa, torch.bfloat16), Layer(Heads(6, 2, 64, window), rotated=64)
    whole, _ = layer.run(ops, [], chunk(0, 0, 200))
    for start, step in [
        (37, chunk(0, 37, 140)),
        (199, tree(0, 199, [])),
        (62, tree(0, 62, [0, 1])),
    ]:
        part, _ = layer.run(ops, chunk(0, 0, start), step)
        assert torch.equal(part, whole[start : start + len(step)])


def test_a_seen_nan_spoils_its_own_row_alone(isa):
    history = chunk(0, 0, 5) + chunk(0, 6, 30) + chunk(1, 0, 30)
    out, _ = Layer(Heads(2, 1, 16)).run(cpu_ops(isa), history, tree(0, 30, []) + tree(1, 30, []))
    assert out[0].isnan().all()
    assert out[1].isfinite().all()
