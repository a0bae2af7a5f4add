"""Products of small matrices, whose order of summation no tiling or vector width changes."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fnllm_kernels.native import formats
from fnllm_kernels.native.builder import builder
from fnllm_kernels.native.control import Variable, loop
from fnllm_kernels.native.refs import ALL, CACHE_LINE, Ref, Slice
from fnllm_kernels.native.values import Index, Value, ceil_div, concatenate, fma, full, shuffle

DOT_LANES = 8  # Changing it changes bits.
_DOT_VECTORS = 3  # Of outputs, in a tile.
_SQUARE = 4  # Words in 128 bits, within which shuffles are cheapest.

Rows = Callable[[Value], Ref]  # Row `j` of a matrix whose rows may lie anywhere.


def dot_products(sums: Ref, left: Ref, right: Rows) -> None:
    """`sums[i, j] = left[i] @ right(j)`, reading `right` where it lies, in any dtype.

    Lane `k % 8` takes term `k` by a fused multiply-add. Then the lanes are added by halves, and the
    terms past the last whole 8 follow one by one. `sums` has a constant multiple of 6 columns.
    """
    lanes, (rows, depth) = builder().target.lanes, left.shape
    outputs = _DOT_VECTORS * ceil_div(lanes, DOT_LANES)
    whole = depth // DOT_LANES * DOT_LANES
    for tile in row_tiles(rows, (8, 4, 3, 2, 1) if lanes > DOT_LANES else (4, 3, 2, 1)):
        for j in loop(0, sums.size(1), outputs):
            vectors = [right(j + i) for i in range(outputs)]
            _dot_tile(sums.at(tile, Slice(j, outputs)), left.at(tile, Slice(0, whole)), vectors)
    for k in loop(whole, depth):
        for i in loop(rows):
            for j in loop(sums.size(1)):
                sums[i, j] = fma(left[i, k], right(j)[k], sums[i, j])


def multiply_add(sums: Ref, left: Ref, right: Ref) -> None:
    """`sums += left @ right`. Each sum takes its terms in order, by fused multiply-adds."""
    target, columns = builder().target, sums.size(1)
    lanes = math.gcd(columns, target.lanes)
    for tile in row_tiles(left.length, (6, 3, 1)):
        room = min((target.registers - 3) // tile.lanes, 8)  # For vectors of sums in each row.
        width = math.gcd(columns, lanes << room.bit_length() - 1)
        for j in loop(0, columns, width):
            own = Slice(j, width)
            _outer_tile(sums.at(tile, own), left.at(tile), right.at(ALL, own), lanes)


def transpose(out: Ref, row: Rows, ahead: int) -> None:
    """`out[k, j] = row(j)[k]`. Meanwhile it prefetches the rows so many `ahead`.

    It writes whole vectors, so `out` needs room for a multiple of 16 columns.
    """
    lanes = builder().target.lanes
    for first in loop(0, out.shape[1], lanes):
        rows, columns = [row(first + j) for j in range(lanes)], out.at(ALL, Slice(first, lanes))
        dtype, whole = rows[0].dtype, out.length // _SQUARE * _SQUARE
        following = row(first + ahead)
        for k in loop(0, whole, _SQUARE):
            for line in range(0, _SQUARE * lanes, CACHE_LINE // dtype.itemsize):
                following.at(k * lanes + line).prefetch()
            bits = [x.at(k).view(f"u{dtype.itemsize}", _SQUARE)[ALL] for x in rows]
            squares = [formats.decode(concatenate(bits[i::_SQUARE]), dtype) for i in range(_SQUARE)]
            for i, column in enumerate(_transpose_squares(*squares)):
                columns[k + i] = column
        for k in loop(whole, out.length):
            columns[k] = concatenate([x[k] for x in rows])


def row_tiles(rows: Index, heights: Sequence[int]) -> Iterator[Slice]:
    """A loop over tiles that cover the rows, each as high as fits."""
    start: Index = 0
    for height in heights:
        stop = start + (rows - start) // height * height
        for row in loop(start, stop, height):
            yield Slice(row, height)
        start = stop


def _dot_tile(sums: Ref, left: Ref, right: list[Ref]) -> None:
    """A register of 16 lanes holds the sums of two outputs."""
    each, step_bytes = len(right) // _DOT_VECTORS, len(right) * DOT_LANES * right[0].dtype.itemsize
    zero = full(each * DOT_LANES, 0.0)
    totals = [[Variable(zero) for _ in range(_DOT_VECTORS)] for _ in range(sums.size(0))]
    for k in loop(0, left.shape[1], DOT_LANES):
        # The next tile's rows most likely follow. The processor would not foresee that.
        following = right[-1].at(right[-1].length + k * len(right)).view(np.uint8, step_bytes)
        for line in range(0, step_bytes, CACHE_LINE):
            following.at(line).prefetch()
        terms = [x[Slice(k, DOT_LANES)] for x in right]
        vectors = [concatenate(terms[j : j + each]) for j in range(0, len(terms), each)]
        for i, row in enumerate(totals):
            x = concatenate([left[i, Slice(k, DOT_LANES)]] * each)
            for total, vector in zip(row, vectors, strict=True):
                total.value = fma(x, vector, total.value)
    for i, row in enumerate(totals):
        sums[i] = add_lanes([x.value for x in row])[range(len(right))]


def add_lanes(vectors: list[Value]) -> Value:
    """The sum of each 8 lanes of up to eight vectors, side by side in one."""
    for half in 4, 2, 1:
        vectors = vectors + vectors[-1:] * (len(vectors) % 2)
        low = [i for i in range(2 * vectors[0].lanes) if not i & half]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [shuffle(x, y, low) + shuffle(x, y, [i + half for i in low]) for x, y in pairs]
    return vectors[0]


def _outer_tile(sums: Ref, left: Ref, right: Ref, lanes: int) -> None:
    rows, columns = range(sums.size(0)), [Slice(j, lanes) for j in range(0, sums.size(1), lanes)]
    totals = {(i, j): Variable(sums[i, j]) for i in rows for j in columns}
    # Operands are loaded at their first use, and only the smaller one has to stay in registers.
    order = sorted(totals, key=lambda place: place[len(columns) > len(rows)])
    for k in loop(left.shape[1]):
        scalars, vectors = left.at(ALL, Slice(k, 1)), right.at(k)
        scalar = functools.cache(lambda i, x=scalars: full(lanes, x[i, 0]))
        vector = functools.cache(vectors.__getitem__)
        for i, j in order:
            totals[i, j].value = fma(scalar(i), vector(j), totals[i, j].value)
    for place, total in totals.items():
        sums[place] = total.value


def _transpose_squares(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    """Transposes the 4 by 4 matrix that each 128 bits of the vectors make."""

    def interleave(x: Value, y: Value, pattern: tuple[int, ...]) -> list[Value]:
        lanes = [at + i for at in range(0, x.lanes, _SQUARE) for i in pattern]
        return [shuffle(x, y, lanes), shuffle(x, y, [i + 2 for i in lanes])]

    singly, in_pairs = (0, a.lanes, 1, a.lanes + 1), (0, 1, a.lanes, a.lanes + 1)
    halves = zip(interleave(a, b, singly), interleave(c, d, singly), strict=True)
    return [column for x, y in halves for column in interleave(x, y, in_pairs)]
