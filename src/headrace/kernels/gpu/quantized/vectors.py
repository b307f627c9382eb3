"""One token times a `QuantizedMatrix`, at the speed of memory.

That leaves under five instructions for a 4-bit weight. So a thread takes 16 bytes of each row,
and a code is never converted: masked out where it lies, it is a subnormal float32 already,
and the input that it meets is scaled up to match.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.chain import follow, prefetch
from headrace.kernels.gpu.products import Epilogue, Tiles, _finish, _weight_rows
from headrace.kernels.gpu.quantized.tiles import operands
from headrace.kernels.operands import Norm
from headrace.kernels.reference.quantized import QuantizedMatrix

# Inputs are scaled by 2 to this power. They overflow from 2 ** 28 on.
_LIFT = tl.constexpr(100)


@triton.jit
def _eight(pointers, firsts, INPUTS: tl.constexpr, EVEN: tl.constexpr):
    lanes = firsts[:, None] + tl.arange(0, 8)[None, :]
    if EVEN:
        return tl.load(pointers + lanes).to(tl.float32)
    else:
        return tl.load(pointers + lanes, lanes < INPUTS, 0.0).to(tl.float32)


@triton.jit
def _columns(v):
    evens, odds = tl.split(tl.reshape(v, (v.shape[0], 2, 2, 2)))
    v04, v26 = tl.split(evens)
    v15, v37 = tl.split(odds)
    v0, v4 = tl.split(v04)
    v2, v6 = tl.split(v26)
    v1, v5 = tl.split(v15)
    v3, v7 = tl.split(v37)
    return v0, v1, v2, v3, v4, v5, v6, v7


@triton.jit
def _code(word, BYTE: tl.constexpr, HALF: tl.constexpr, KIND: tl.constexpr, ADA: tl.constexpr):
    """A float32 that is the code times a power of two that depends on its place."""
    if KIND == "int4":  # the lowest 24 bits of a float32 count evenly, so only a last byte moves
        bits = word >> BYTE // 3 * 8 & 15 << (BYTE - BYTE // 3) * 8 + HALF * 4
    elif KIND == "int8":
        bits = (word >> BYTE // 3 * 8 ^ 0x808080) & 255 << (BYTE - BYTE // 3) * 8
    elif KIND == "fp4":
        # The signed shift leaves copies of the sign above the exponent, which the mask clears.
        bits = word << 28 - BYTE * 8 - HALF * 4 >> 6 & 0x81C00000 - 2**32
    elif ADA:
        pair = (word >> BYTE // 2 * 16).to(tl.int16)
        halves = tl.inline_asm_elementwise(
            "cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", [pair], dtype=tl.int32, is_pure=True, pack=1
        )
        bits = (halves >> BYTE % 2 * 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        bits = word << 24 - BYTE * 8 >> 4 & 0x87F00000 - 2**32
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def load_words(
    cells, rows, STEP: tl.constexpr, THREADS: tl.constexpr, KIND: tl.constexpr, INPUTS: tl.constexpr
):
    """[rows, 4 words for each thread]. Threads past the end of a row get zeros."""
    length: tl.constexpr = (INPUTS + 127) // 128 * (16 if KIND == "int4" or KIND == "fp4" else 32)
    own = (tl.arange(0, 4 * THREADS) + STEP * 4 * THREADS)[None, :]
    words = cells.to(tl.pointer_type(tl.int32)) + rows.to(tl.int64)[:, None] * length + own
    if length >= (STEP + 1) * 4 * THREADS:
        return tl.load(words, eviction_policy="evict_first")
    else:
        return tl.load(words, own < length, 0, eviction_policy="evict_first")


@triton.jit
def _of_groups(table, rows, firsts, GROUP: tl.constexpr, INPUTS: tl.constexpr):
    groups: tl.constexpr = ((INPUTS + 127) // 128 * 128 + GROUP - 1) // GROUP
    own = tl.minimum(firsts // GROUP, groups - 1)
    places = rows[:, None] * groups + own[None, :]
    # Loaded flat, or Triton 3.6 would spread the threads over the rows.
    return tl.reshape(tl.load(table + tl.ravel(places)), places.shape).to(tl.float32)


@triton.jit
def row_sums(
    x, gain, eps, offset, words, cells, scales, offsets, factors, rows,
    KIND: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr, ADA: tl.constexpr,
):  # fmt: skip
    """Each row's product with x, after an RMS norm if there is a `gain`. `words` are of step 0."""
    threads: tl.constexpr = words.shape[1] // 4
    halves: tl.constexpr = 2 if KIND == "int4" or KIND == "fp4" else 1
    span: tl.constexpr = threads * 16 * halves
    integer: tl.constexpr = KIND == "int4" or KIND == "int8"
    short_groups: tl.constexpr = GROUP % 128 != 0  # a byte's halves have different scales
    # The power of two by which `_code` is off, at the start of a word, and what inputs make up.
    drop: tl.constexpr = 149 if integer else 126 if KIND == "fp4" else 0 if ADA else 120
    lift: tl.constexpr = _LIFT if drop > 0 else 0
    sums = tl.zeros((rows.shape[0], threads), tl.float32)
    squares = tl.zeros((threads,), tl.float32)
    for step in tl.static_range((INPUTS + span - 1) // span):
        if step > 0:
            words = load_words(cells, rows, step, threads, KIND, INPUTS)
        evens, odds = tl.split(tl.reshape(words, (rows.shape[0], threads, 2, 2)))
        w0, w2 = tl.split(evens)
        w1, w3 = tl.split(odds)
        four = w0, w1, w2, w3
        chunks = tl.arange(0, threads) + step * threads
        firsts = chunks // 4 * 128 + chunks % 4 * 16 if halves == 2 else chunks * 16
        for half in tl.static_range(halves):
            if half == 0 or short_groups:
                part, total = tl.zeros_like(sums), tl.zeros_like(squares)
            for eighth in tl.static_range(2):
                own = firsts + half * 64 + eighth * 8
                v = _eight(x, own, INPUTS, (step + 1) * span <= INPUTS)
                if gain is not None:
                    squares += tl.sum(v * v, 1)
                    gains = _eight(gain, own, INPUTS, (step + 1) * span <= INPUTS)
                    v *= gains if offset is None else gains + offset
                total += tl.sum(v, 1)
                inputs = _columns(v)
                for i in tl.static_range(8):
                    lifted = inputs[i] * 2.0 ** (
                        lift - integer * (i % 4 * 8 - i % 4 // 3 * 8 + half * 4)
                    )
                    code = _code(four[2 * eighth + i // 4], i % 4, half, KIND, ADA)
                    part += code * lifted[None, :]
            if half == halves - 1 or short_groups:
                level = (total * 2.0 ** (lift - drop))[None, :]
                if integer:
                    part -= (8 if KIND == "int4" else 128) * level
                if scales is not None:
                    part *= _of_groups(scales, rows, firsts + half * 64, GROUP, INPUTS)
                sums += part
                if offsets is not None:
                    sums += _of_groups(offsets, rows, firsts + half * 64, GROUP, INPUTS) * level
    y = tl.sum(sums, 1) * 2.0 ** (drop - lift) * tl.load(factors + rows)
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    return y


@triton.jit
def prefetch_rows(table, rows, LENGTH: tl.constexpr, MOST: tl.constexpr):
    """Ask for the first `MOST` cache lines of rows that have `LENGTH` elements."""
    line: tl.constexpr = 1024 // table.dtype.element_ty.primitive_bitwidth
    places = tl.minimum(tl.arange(0, MOST) * line, LENGTH - 1)
    prefetch(table + rows.to(tl.int64)[:, None] * LENGTH + places[None, :])


@triton.jit
def _matvec(
    x, cells, scales, offsets, factors, gain, bias, out, outputs, eps, offset,
    KIND: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr, ADA: tl.constexpr,
    BLOCK_OUT: tl.constexpr, THREADS: tl.constexpr, ROW_BYTES: tl.constexpr, LINES: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, SOFTCAP: tl.constexpr, ADD: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    rows = _weight_rows(tile, outputs, BLOCK_OUT, GATED)
    words = load_words(cells, rows, 0, THREADS, KIND, INPUTS)
    if CHAINED:
        if LINES > 0:
            prefetch_rows(cells, rows, ROW_BYTES, LINES)
        prefetch(factors + rows)
        if scales is not None:
            prefetch_rows(scales, rows, ((INPUTS + 127) // 128 * 128 + GROUP - 1) // GROUP, 4)
        if offsets is not None:
            prefetch_rows(offsets, rows, ((INPUTS + 127) // 128 * 128 + GROUP - 1) // GROUP, 4)
    follow(CHAINED)
    y = row_sums(
        x, gain, eps, offset, words, cells, scales, offsets, factors, rows,
        KIND, GROUP, INPUTS, ADA,
    )[None, :]  # fmt: skip
    only = tl.arange(0, 1)
    _finish(y, rows, bias, out + only, only == 0, tile, outputs, ACTIVATION, GATED, SOFTCAP, ADD)


def matvec(
    chip: Chip, x: Tensor, matrix: QuantizedMatrix, norm: Norm | None, end: Epilogue, tiles: Tiles,
) -> None:  # fmt: skip
    """Of `tiles`, `outputs`, `warps` and `prefetched` count; the last is in bytes."""
    gain, eps, offset = (norm.weight, norm.eps, float(norm.offset)) if norm else (None, 0.0, 0.0)
    threads, row_bytes = 32 * tiles.warps, matrix.cells.shape[1]
    early = min(tiles.prefetched, row_bytes)
    _matvec[(triton.cdiv(matrix.outputs, tiles.outputs),)](
        x, gain=gain, bias=end.bias, out=end.out, outputs=end.out.shape[1], eps=eps,
        offset=offset or None,
        ADA=chip.ada, BLOCK_OUT=tiles.outputs, THREADS=threads, ROW_BYTES=row_bytes,
        LINES=triton.next_power_of_2(triton.cdiv(early, 128)) if early > 16 * threads else 0,
        ACTIVATION=end.activation, GATED=matrix.gated, SOFTCAP=end.softcap, ADD=end.add,
        num_warps=tiles.warps, **operands(matrix), **chip.launch,
    )  # fmt: skip
