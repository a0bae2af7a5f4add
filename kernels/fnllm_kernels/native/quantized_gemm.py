"""`gemm.dot_products` for quantised matrices, with the bits that their float32 weights give.

A few rows multiply the weights as they are widened, in registers. More rows share a panel of
widened weights, which stays in the first-level cache.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fnllm_kernels.fp8 import FP8
from fnllm_kernels.native import formats
from fnllm_kernels.native.builder import builder
from fnllm_kernels.native.control import Variable, loop, when
from fnllm_kernels.native.gemm import DOT_LANES, add_lanes, row_tiles
from fnllm_kernels.native.refs import ALL, CACHE_LINE, Ref, Slice, fill, scratch
from fnllm_kernels.native.values import (
    Index,
    Value,
    ceil_div,
    concatenate,
    fma,
    full,
    maximum,
    minimum,
)
from fnllm_kernels.quantized import BLOCK, INT4_OFFSET, NIBBLES, Encoding

SCALES_AT_ONCE = 8  # The most that one load reads.
_VECTORS = 4  # Of outputs, in a tile.
_PANEL_INPUTS = 512

# The first of 8 inputs, and a function from a tile's vector to its weights for them.
Step = tuple[Value, Callable[[int], Value]]


class _Tile(NamedTuple):
    """A few adjacent outputs. A register of 16 lanes holds 8 weights of each of two."""

    weight: Any  # A `Quantized` of `Ref`s.
    rows: list[Value]
    rows_ahead: int  # Of the tile to prefetch.

    def steps(self, start: Index, stop: Index) -> Iterator[Step]:
        """A loop over the inputs."""
        group, each = self.weight.group, len(self.rows) // _VECTORS
        for index in loop(start // group, ceil_div(stop, group)):
            widen = self._widener(index)
            for k in loop(maximum(index * group, start), minimum((index + 1) * group, stop), BLOCK):
                self._prefetch(k)
                blocks = [self._block(row, k) for row in self.rows]
                codes = [self._codes(blocks[j : j + each]) for j in range(0, len(blocks), each)]
                for i in range(BLOCK // DOT_LANES):
                    yield k + i * DOT_LANES, functools.partial(widen, [x[i] for x in codes])

    def _block(self, row: Value, k: Value) -> Value:
        size = BLOCK // (NIBBLES if self.weight.encoding.bits == 4 else 1)
        own = self.weight.values.at(row, k // (BLOCK // size))
        return own.view(f"u{own.dtype.itemsize}", size)[ALL]

    def _codes(self, blocks: list[Value]) -> list[Value]:
        """For each 8 inputs, floats that `_widener` makes into weights."""
        encoding, joined = self.weight.encoding, concatenate(blocks)
        if encoding is Encoding.INT4:
            words = joined.astype(np.int32)
            return [(words >> 4 * i & 0xF).astype(np.float32) for i in range(NIBBLES)]
        if encoding is Encoding.E2M1:  # Its bits make a float16 that is 2**14 times smaller.
            signed = [(joined << 12 - 4 * i).view(np.int16) >> 3 for i in range(NIBBLES)]
            return [formats.decode(x.view(np.uint16) & 0x8E00, np.float16) for x in signed]
        lanes = [at + i for at in range(0, joined.lanes, BLOCK) for i in range(DOT_LANES)]
        parts = [joined[[k + i for i in lanes]] for k in range(0, BLOCK, DOT_LANES)]
        if encoding is Encoding.INT8:
            return [x.view(np.int8).astype(np.int32).astype(np.float32) for x in parts]
        return [formats.decode(x, FP8) for x in parts]

    def _widener(self, group: Value) -> Callable[[list[Value], int], Value]:
        weight, count = self.weight, len(self.rows)
        own = Slice(minimum(self.rows[0], weight.scale.shape[1] - count), count)
        for x in weight.scale, weight.zero:
            if x is not None:  # No processor foresees a stride so long.
                x.at(group, own.start + CACHE_LINE).prefetch()

        def spread(x: Value) -> list[Value]:
            lanes = np.arange(count).repeat(DOT_LANES).reshape(_VECTORS, -1)
            return [x[y] for y in lanes.tolist()]

        scale = weight.scale[group, own]
        scales = spread(scale * 2.0**14 if weight.encoding is Encoding.E2M1 else scale)
        if weight.zero is None and weight.encoding is not Encoding.INT4:
            return lambda codes, j: codes[j] * scales[j]
        zero = full(count, INT4_OFFSET if weight.encoding is Encoding.INT4 else 0, np.float32)
        if weight.zero is not None:
            zero += weight.zero[group, own].view(np.int8).astype(np.float32)
        if weight.scale.dtype.itemsize == 2:  # Then the products are exact.
            offsets = spread(-zero * scale)
            return lambda codes, j: fma(codes[j], scales[j], offsets[j])
        zeros = spread(zero)
        return lambda codes, j: (codes[j] - zeros[j]) * scales[j]

    def _prefetch(self, k: Value) -> None:
        """The later tile's rows lie end to end, so this reads through them at the same pace."""
        per_input = len(self.rows) * self.weight.encoding.bits // 8
        later = self.weight.values.at(self.rows[0] + self.rows_ahead).view(np.uint8, 0)
        for line in range(0, BLOCK * per_input, CACHE_LINE):
            later.at(k * per_input + line).prefetch()


def dot_products(
    sums: Ref, left: Ref, weight: Any, row: Callable[[Value], Value], *, room: int, width: int
) -> None:
    """`sums[i, j] = left[i] @ weight[row(j)]`, for at most `room` rows of whole blocks.

    The columns come in runs of `width` adjacent rows, which the next call most likely continues.
    """
    rows, depth = full(1, left.length), left.shape[1]
    each = ceil_div(builder().target.lanes, DOT_LANES)
    count, lanes = each * _VECTORS, each * DOT_LANES
    # Of tiles of rows, without a panel and with one. Higher ones would not fit the registers.
    few, heights = ((4, 3, 2, 1), (6, 4, 2, 1)) if each > 1 else ((2, 1), (3, 1))

    def tiles(rows_ahead: int) -> Iterator[tuple[Value, _Tile]]:
        for j in loop(0, sums.size(1), count):
            yield j, _Tile(weight, [row(j + i) for i in range(count)], rows_ahead)

    def store(i: Index, j: Value, vectors: Sequence[Value]) -> None:
        sums[i, Slice(j, count)] = add_lanes(list(vectors))[range(count)]

    with when(rows <= few[0]):
        for j, tile in tiles(count):
            for own in row_tiles(rows, few):
                zeros = [[full(lanes, 0.0)] * _VECTORS] * own.lanes
                for i, found in enumerate(_add_products(zeros, left.at(own), tile.steps(0, depth))):
                    store(own.start + i, j, found)
    with when(rows > few[0]):
        panel = scratch(_PANEL_INPUTS // DOT_LANES, _VECTORS, lanes)
        partial = scratch(sums.size(1) // count, room, _VECTORS, lanes)
        for j in loop(partial.length):
            fill(partial.at(j).view(np.float32, rows * _VECTORS * lanes), 0.0)
        for start in loop(0, depth, _PANEL_INPUTS):
            stop = minimum(start + _PANEL_INPUTS, depth)
            for j, tile in tiles(width):
                for k, vector in tile.steps(start, stop):
                    for v in range(_VECTORS):
                        panel.at((k - start) // DOT_LANES)[v] = vector(v)
                for own in row_tiles(rows, heights):
                    inputs = left.at(own, Slice(start, stop - start))
                    _add_panel(partial.at(j // count, own), inputs, panel)
        for j in loop(partial.length):
            for token in loop(rows):
                store(token, j * count, [partial[j, token, v] for v in range(_VECTORS)])


def _add_panel(partial: Ref, left: Ref, panel: Ref) -> None:
    before = [[partial[i, j] for j in range(_VECTORS)] for i in range(partial.size(0))]
    steps = ((i * DOT_LANES, panel.at(i).__getitem__) for i in loop(left.shape[1] // DOT_LANES))
    for i, vectors in enumerate(_add_products(before, left, steps)):
        for j, vector in enumerate(vectors):
            partial[i, j] = vector


def _add_products(before: list[list[Value]], left: Ref, steps: Iterator[Step]) -> list[list[Value]]:
    totals, each = [list(map(Variable, x)) for x in before], before[0][0].lanes // DOT_LANES
    for k, vector in steps:
        inputs = [concatenate([left[i, Slice(k, DOT_LANES)]] * each) for i in range(len(totals))]
        for j in range(_VECTORS):
            weights = vector(j)
            for x, row in zip(inputs, totals, strict=True):
                row[j].value = fma(x, weights, row[j].value)
    return [[x.value for x in row] for row in totals]
