"""Attention as batched XLA products over a list of work items.

An item is a block of one sequence's queries and a tile of its keys. A loop takes many items in each
pass, whatever sequences they are of. So its time follows the real contexts, and its scratch memory
is bounded. Single tokens and longer runs have a list each, since their blocks differ in size.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from fnllm_kernels.attention.portable import (
    NOTHING,
    QueryBlocks,
    key_range,
    masked,
    pick,
    query_blocks,
    sinks_by_row,
)
from fnllm_kernels.matmul.xla import einsum
from fnllm_kernels.paging import Arena, Ragged, Tables, from_stored

KEYS = 256  # In a tile, rounded to whole pages.
ROWS = 256  # The queries in a block of a longer run, times the query heads of a KV head.
# Of a pass's arrays. A GPU waits for the host at each pass, and an unused item costs a full one.
LEAST_BYTES, MOST_BYTES = 2**24, 2**27
MOST_ITEMS = 256  # In a pass. Merging them takes time by the square of this.

Heads = Float[Array, "tokens heads value_dim"]


@struct.dataclass
class WorkItems:
    """Numbered block by block, and within a block by tile."""

    blocks: QueryBlocks
    ends: Int32[Array, " blocks"]  # The number after each block's last item.
    tile_offset: Int32[Array, " blocks"]  # From an item's number to its tile's.
    queries: int = struct.field(pytree_node=False)  # In a block.


class _Softmax(NamedTuple):
    """A block's weighted sum of values under way. The weights are relative to `exp(peak)`."""

    peak: Float32[Array, "*items kv_heads rows 1"]
    mass: Float32[Array, "*items kv_heads rows 1"]
    weighted: Float32[Array, "*items kv_heads rows value_dim"]


def plan(
    batch: Ragged,
    lengths: Int32[Array, " runs"] | None,
    page_ids: Tables | None,
    tokens: int,
    heads: int,
    arena: Arena,
    window: int | None,
    decoding: bool,
) -> list[WorkItems]:
    keys = _pages_in_tile(arena) * arena.shape[3]

    def items(queries: int, chosen: Bool[Array, " runs"] | bool) -> WorkItems:
        blocks = query_blocks(batch, lengths, tokens, queries, chosen)
        start, stop = key_range(blocks, window)
        is_real, end_tile = jnp.arange(len(start)) < blocks.total, -(-stop // keys)
        ends = jnp.cumsum(is_real * (end_tile - start // keys))
        return WorkItems(blocks, ends, end_tile - ends, queries)

    queries = min(ROWS * arena.shape[2] // heads, tokens)
    if decoding or queries <= 1:
        return [items(1, True)]
    return [items(1, batch.size == 1), items(queries, batch.size > 1)]


def paged_attention(
    q: Float[Array, "tokens heads head_dim"],
    arena: Arena,
    layer: Int32[Array, ""],
    tables: Tables,
    lists: list[WorkItems],
    bias: Float32[Array, "2*reach+1 heads"] | None,
    sinks: Float32[Array, " heads"] | None,
    *,
    scale: float,
    soft_cap: float | None,
    window: int | None,
    decoding: bool,
    value_dim: int | None,
) -> Heads:
    out = jnp.zeros_like(q[..., :value_dim])
    for work in lists:
        out = _attend(q, arena, layer, tables, work, bias, sinks, out, scale, soft_cap, window)
    return out


def _attend(
    q: Float[Array, "tokens heads head_dim"],
    arena: Arena,
    layer: Int32[Array, ""],
    tables: Tables,
    work: WorkItems,
    bias: Float32[Array, "2*reach+1 heads"] | None,
    sinks: Float32[Array, " heads"] | None,
    out: Heads,
    scale: float,
    soft_cap: float | None,
    window: int | None,
) -> Heads:
    """Fills the rows of `out` that `work` has."""
    (tokens, heads, value_dim), kv_heads, pages = out.shape, arena.shape[2], _pages_in_tile(arena)
    group, items = heads // kv_heads, _items_in_pass(q, arena, tables, work)
    mask = functools.partial(masked, bias=bias, soft_cap=soft_cap, window=window, group=group)

    def take_pass(
        number: Int32[Array, ""], carry: tuple[Heads, Array, _Softmax]
    ) -> tuple[Heads, Array, _Softmax]:
        out, last_block, last_softmax = carry
        item = number * items + jnp.arange(items)
        index = jnp.searchsorted(work.ends, item, side="right", method="compare_all")
        block, tile = pick(work.blocks, index), item + work.tile_offset[index]
        token = block.token[:, None] + jnp.arange(work.queries)
        sheet = tables[block.runs.row[:, None], tile[:, None] * pages + jnp.arange(pages)] + layer

        def read(part: int) -> Float[Array, "items kv_heads keys head_dim"]:
            stored = arena[sheet[:, None], part, jnp.arange(kv_heads)[:, None]]
            return from_stored(lax.collapse(stored, 2, 4), q.dtype).astype(q.dtype)

        query = q[token].reshape(items, work.queries, kv_heads, group, -1).swapaxes(1, 2)
        scores = scale * einsum("nhqd,nhkd->nhqk", lax.collapse(query, 2, 4), read(0))
        scores, values = jax.vmap(mask)(block, tile, scores, read(-1)[..., :value_dim])
        softmax = _merge(scores, values, index, index == last_block, last_softmax)

        mass = softmax.mass
        if sinks is not None:  # If this overflows, the result is zero, as it should be.
            mass += jnp.exp(sinks_by_row(sinks, kv_heads, work.queries) - softmax.peak)
        mean = (softmax.weighted / mass).reshape(items, kv_heads, work.queries, -1)
        mean = mean.swapaxes(1, 2).reshape(*token.shape, heads, value_dim).astype(out.dtype)
        is_last = (item + 1 == work.ends[index])[:, None]
        is_done = is_last & (jnp.arange(work.queries) < block.runs.size[:, None])
        out = out.at[jnp.where(is_done, token, tokens)].set(mean, mode="drop")
        return out, index[-1], jax.tree.map(lambda x: x[-1], softmax)

    column = jnp.zeros((kv_heads, work.queries * group, 1), jnp.float32)
    carry = out, jnp.int32(-1), _Softmax(column, column, jnp.repeat(column, value_dim, axis=2))
    return lax.fori_loop(0, -(-work.ends[-1] // items), take_pass, carry)[0]


def _merge(
    scores: Float32[Array, "items kv_heads rows keys"],
    values: Float[Array, "items kv_heads keys value_dim"],
    block: Int32[Array, " items"],
    continues: Bool[Array, " items"],
    earlier: _Softmax,
) -> _Softmax:
    """For each item, the softmax over all of its block's items so far.

    The block that `continues` from the last pass has `earlier` too. A scatter would add with
    atomic operations, whose order differs from run to run.
    """
    is_same, goes_on = block[:, None] == block, continues[:, None, None, None]

    def of_block(x: Array, neutral: float) -> Array:
        return jnp.where(is_same[..., None, None, None], x, neutral)

    peak = of_block(scores.max(axis=-1, keepdims=True), NOTHING).max(axis=1)
    peak = jnp.maximum(peak, jnp.where(goes_on, earlier.peak, NOTHING))
    weights, decay = jnp.exp(scores - peak), jnp.exp(earlier.peak - peak)
    weighted = einsum("nhqk,nhkd->nhqd", weights.astype(values.dtype), values)
    # In the product that adds the items, one NaN would reach every block. So it moves to the mass.
    is_finite = jnp.isfinite(weighted)
    mass = jnp.where(is_finite.all(-1, keepdims=True), weights.sum(-1, keepdims=True), jnp.nan)
    weighted = einsum(
        "mn,nhqd->mhqd", is_same.astype(jnp.float32), jnp.where(is_finite, weighted, 0)
    )
    mass = of_block(mass, 0).sum(axis=1) + jnp.where(goes_on, decay * earlier.mass, 0)
    return _Softmax(peak, mass, weighted + jnp.where(goes_on, decay * earlier.weighted, 0))


def _pages_in_tile(arena: Arena) -> int:
    return max(KEYS // arena.shape[3], 1)


def _items_in_pass(q: Array, arena: Arena, tables: Tables, work: WorkItems) -> int:
    """Two for each block that fills the step, within the limits on a pass."""
    (tokens, heads, head_dim), pages = q.shape, _pages_in_tile(arena)
    keys, rows = pages * arena.shape[3], work.queries * heads
    size = 2 * arena.shape[2] * keys * head_dim * q.itemsize + 4 * rows * (2 * keys + 3 * head_dim)
    wanted = max(2 * min(tokens // work.queries, len(tables)), LEAST_BYTES // size)
    possible = len(work.ends) * -(-tables.shape[1] // pages)
    return max(min(wanted, possible, MOST_BYTES // size, MOST_ITEMS), 1)
