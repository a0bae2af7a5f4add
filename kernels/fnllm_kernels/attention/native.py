"""Online softmax. A task takes some queries of one sequence and one KV head through all their keys.

Tiles of keys begin at multiples of `KEYS`. A tile that is wholly masked for a query leaves that
query's bits alone, so they do not depend on the other queries of its task.
"""

import math
from typing import NamedTuple

from jaxtyping import Array, Float, Float32, Int32, PyTree

from fnllm_kernels.attention.portable import NOTHING, QueryBlocks, query_blocks
from fnllm_kernels.native import gemm
from fnllm_kernels.native.control import loop, parallel, when
from fnllm_kernels.native.functions import SUM_LANES, exp, sigmoid
from fnllm_kernels.native.launch import check_shape, launch, shaped
from fnllm_kernels.native.refs import (
    ALL,
    CACHE_LINE,
    Ref,
    Slice,
    as_floats,
    fill,
    scratch,
    vectors,
)
from fnllm_kernels.native.values import (
    Index,
    Value,
    ceil_div,
    clip,
    iota,
    maximum,
    minimum,
    reduce_lanes,
    where,
)
from fnllm_kernels.paging import Arena, Ragged, Tables

KEYS = 64  # Changing it changes bits.
QUERIES = 64  # The tokens of a block.
ROWS = 192  # A task's queries: each is one head of one token.

_PIECES = [Slice(i, SUM_LANES) for i in range(0, KEYS, SUM_LANES)]


def plan(
    batch: Ragged,
    lengths: Int32[Array, " runs"] | None,
    page_ids: Tables | None,
    tokens: int,
    heads: int,
    arena: Arena,
    window: int | None,
    decoding: bool,
) -> QueryBlocks:
    return query_blocks(batch, lengths, tokens, QUERIES)


def paged_attention(
    q: Float[Array, "tokens heads head_dim"],
    arena: Arena,
    layer: Int32[Array, ""],
    tables: Tables,
    blocks: QueryBlocks,
    bias: Float32[Array, "2*reach+1 heads"] | None,
    sinks: Float32[Array, " heads"] | None,
    *,
    scale: float,
    soft_cap: float | None,
    window: int | None,
    decoding: bool,
    value_dim: int | None,
) -> Float[Array, "tokens heads value_dim"]:
    tokens, heads, head_dim = q.shape
    value_dim = value_dim or head_dim
    if heads % arena.shape[2] or not value_dim <= head_dim == arena.shape[4] or not arena.size:
        raise ValueError(f"An arena of shape {arena.shape} cannot serve queries of {q.shape}.")
    if tables.ndim != 2 or not tables.size:
        raise ValueError(f"Page tables cannot have the shape {tables.shape}.")
    if bias is not None:
        check_shape("bias", bias, (len(bias) | 1, heads))
    inputs = q, arena, layer, tables, blocks, bias, sinks
    out = shaped(q.dtype, tokens, heads, value_dim)
    return launch(_attention, inputs, (out,), scale=scale, soft_cap=soft_cap, window=window)[0]


class _PagedKv(NamedTuple):
    """One KV head of one sequence."""

    pages: Ref  # [sheets, parts, page_size, head_dim]
    table: Ref
    layer: Value
    start: Value  # Outside these positions lies anything, and a weight of zero cancels no NaN.
    stop: Value

    def at(self, part: int, position: Value) -> Ref:
        position, page_size = clip(position, self.start, self.stop - 1), self.pages.size(2)
        sheet = self.table[clip(position // page_size, 0, self.table.length - 1)] + self.layer
        return self.pages.at(clip(sheet, 0, self.pages.length - 1), part, position % page_size)


class _Softmax(NamedTuple):
    """The state of each query. `mass` is kept by lane until the end."""

    peak: Ref
    mass: Ref
    weighted: Ref

    def update(self, row: Value, scores: Ref) -> None:
        """Turns a tile's scores into weights, and rescales the earlier ones to match."""
        pieces, old = [scores[i] for i in _PIECES], self.peak[row]
        top = reduce_lanes(maximum, maximum(maximum(*pieces[:2]), maximum(*pieces[2:])))
        with when(top > old):
            decay, self.peak[row] = exp(old - top), top
            self.mass[row] *= decay
            for i in vectors(self.weighted.size(1)):
                self.weighted[row, i] *= decay
        peak, mass = self.peak[row], self.mass[row]
        for i in _PIECES:
            scores[i] = weight = exp(scores[i] - peak)
            mass += weight
        self.mass[row] = mass


def _attention(
    q: Ref,
    arena: Ref,
    layer: Ref,
    tables: Ref,
    blocks: PyTree[Ref],
    bias: Ref | None,
    sinks: Ref | None,
    out: Ref,
    *,
    scale: float,
    soft_cap: float | None,
    window: int | None,
) -> None:
    kv_heads, head_dim, value_dim = arena.size(2), q.size(2), out.size(2)
    group, count = q.size(1) // kv_heads, minimum(blocks.total[()], blocks.token.length)
    kv_head, block, part = parallel(kv_heads, count, ceil_div(QUERIES * group, ROWS))
    most_keys = tables.size(1) * arena.size(3)
    sequence, first, size = (x[block] for x in blocks.runs)
    token, first = clip(blocks.token[block], 0, q.length), clip(first, 0, most_keys)
    rows = minimum(minimum(size, q.length - token) * group - part * ROWS, ROWS)

    def query(row: Index) -> tuple[Value, Value]:
        """Which token of the block it is, and which head."""
        return (part * ROWS + row) // group, kv_head * group + (part * ROWS + row) % group

    def visible(row: Index) -> tuple[Value, Value]:
        """The range of its keys."""
        stop = (
            first + query(row)[0] + 1
            if blocks.length is None
            else clip(blocks.length[block], 1, most_keys)
        )
        return maximum(stop - window, 0) if window else stop * 0, stop

    with when(rows > 0):
        table = tables.at(clip(sequence, 0, tables.length - 1))
        pages = as_floats(arena).at(ALL, ALL, kv_head)
        kv = _PagedKv(pages, table, layer[()], visible(0)[0], visible(rows - 1)[1])
        queries, scores = scratch(ROWS, head_dim).at(Slice(0, rows)), scratch(ROWS, KEYS)
        keys, values = scratch(head_dim, KEYS), scratch(KEYS, value_dim)
        state = _Softmax(scratch(ROWS), scratch(ROWS, SUM_LANES), scratch(ROWS, value_dim))
        for row in loop(rows):
            offset, head = query(row)
            for i in vectors(head_dim):
                queries[row, i] = q[token + offset, head, i] * scale
            state.peak[row], state.mass[row] = NOTHING, 0.0
            if sinks is not None:
                state.peak[row], state.mass[row, 0] = maximum(sinks[head], NOTHING), 1.0
            fill(state.weighted.at(row), 0.0)

        for tile in loop(kv.start // KEYS * KEYS, kv.stop, KEYS):
            _load_tile(kv, tile, keys, values)
            for row in loop(rows):
                fill(scores.at(row), 0.0)
            gemm.multiply_add(scores, queries, keys)
            for row in loop(rows):
                if bias is not None:
                    offset, head = query(row)
                    _add_bias(scores.at(row), bias, tile - first - offset, head)
                if soft_cap is not None:
                    _cap(scores.at(row), soft_cap)
                _mask(scores.at(row), *(x - tile for x in visible(row)))
                state.update(row, scores.at(row))
            used = Slice(0, minimum(kv.stop - tile, KEYS))
            gemm.multiply_add(state.weighted, scores.at(Slice(0, rows), used), values)

        for row in loop(rows):
            (offset, head), mass = query(row), reduce_lanes(Value.__add__, state.mass[row])
            for i in vectors(value_dim):
                out[token + offset, head, i] = state.weighted[row, i] / mass


def _load_tile(kv: _PagedKv, tile: Value, keys: Ref, values: Ref) -> None:
    """As float32, with the keys transposed. Meanwhile the next tile is fetched."""
    parts, used = kv.pages.size(1), minimum(kv.stop - tile, KEYS)
    gemm.transpose(keys.at(ALL, Slice(0, used)), lambda j: kv.at(0, tile + j), ahead=KEYS)
    for j in loop(used):
        value, following = kv.at(parts - 1, tile + j), kv.at(parts - 1, tile + KEYS + j)
        for i in vectors(values.size(1), CACHE_LINE // 4):
            values[j, i] = value[i]
            following.at(i.start).prefetch()


def _add_bias(scores: Ref, bias: Ref, distance: Value, head: Value) -> None:
    """The first key is `distance` positions after the query."""
    for j in loop(KEYS):
        scores[j] += bias[clip(bias.length // 2 + distance + j, 0, bias.length - 1), head]


def _cap(scores: Ref, soft_cap: float) -> None:
    for i in vectors(KEYS):
        scores[i] = soft_cap * (2 * sigmoid(scores[i] * (2 / soft_cap)) - 1)  # That is tanh.


def _mask(scores: Ref, start: Value, stop: Value) -> None:
    with when((start > 0) | (stop < KEYS)):
        for i in vectors(KEYS):
            key = iota(i.lanes) + i.start
            scores[i] = where((key >= start) & (key < stop), scores[i], -math.inf)
