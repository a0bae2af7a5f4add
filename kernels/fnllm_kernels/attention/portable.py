"""Online softmax over blocks of one shape: a few queries of one sequence, and a tile of keys."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.fixed_order import fixed_order_loop, round_to
from fnllm_kernels.paging import Arena, Ragged, Tables, from_stored, window_start

QUERIES = 4
KEYS = 64  # Rounded to whole pages, and at most 8 of them.
NOTHING = -1e30  # The peak of no scores: finite, so that it can be subtracted from itself.


class QueryBlocks(NamedTuple):
    """A few consecutive tokens of one run each. The first `total` blocks are real."""

    total: Int32[Array, ""]
    token: Int32[Array, " blocks"]
    runs: Ragged
    length: Int32[Array, " blocks"] | None  # The keys that all its tokens see. None is causal.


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


def query_blocks(
    batch: Ragged, lengths: Int32[Array, " runs"] | None, tokens: int, queries: int
) -> QueryBlocks:
    per_run = -(-batch.size // queries)
    ends = jnp.cumsum(per_run)
    block = jnp.arange(min(tokens, len(per_run) + tokens // queries))
    run = jnp.searchsorted(ends, block, side="right", method="compare_all")
    skipped = (block - (ends - per_run)[run]) * queries
    size = jnp.minimum(batch.size[run] - skipped, queries)
    token = (jnp.cumsum(batch.size) - batch.size)[run] + skipped
    runs = Ragged(batch.row[run], batch.first[run] + skipped, size)
    return QueryBlocks(ends[-1], token, runs, None if lengths is None else lengths[run])


def paged_attention(
    q: Float[Array, "tokens heads head_dim"],
    arena: Arena,
    layer: Int32[Array, ""],
    tables: Tables,
    blocks: QueryBlocks,
    bias: Float32[Array, "2*reach+1 heads"] | None,
    *,
    scale: float,
    window: int | None,
    decoding: bool,
    value_dim: int | None,
) -> Float[Array, "tokens heads value_dim"]:
    tokens, heads, head_dim = q.shape
    value_dim = value_dim or head_dim
    kv_heads, page_size = arena.shape[2:4]
    pages = min(max(1, KEYS // page_size), 8)
    keys = pages * page_size
    group = heads // kv_heads
    padded = jnp.pad(q.astype(jnp.float32) * scale, ((0, QUERIES), (0, 0), (0, 0)))
    grouped = padded.reshape(-1, kv_heads, group, head_dim).swapaxes(0, 1)

    def attend(i: Int32[Array, ""], out: Float32[Array, "*q"]) -> Float32[Array, "*q"]:
        row, first, size = (x[i] for x in blocks.runs)
        query = lax.dynamic_slice_in_dim(grouped, blocks.token[i], QUERIES, axis=1)
        query = query.reshape(kv_heads, QUERIES * group, head_dim)
        position = first + jnp.repeat(jnp.arange(QUERIES), group)[:, None]
        start, stop = window_start(first, window), first + size
        last = position
        if blocks.length is not None:
            stop, last = blocks.length[i], blocks.length[i] - 1

        def fold(tile: Int32[Array, ""], state: tuple[Array, ...]) -> tuple[Array, ...]:
            sheets = [tables[row, tile * pages + j] + layer for j in range(pages)]

            def read(part: int) -> Float32[Array, "kv_heads keys head_dim"]:
                # On a CPU, a slice for each page is twice as fast as one gather.
                stored = jnp.concatenate([arena[sheet, part] for sheet in sheets], axis=1)
                return from_stored(stored, q.dtype).astype(jnp.float32)

            key = tile * keys + jnp.arange(keys)
            # Outside the block's range lies anything, and a weight of zero would not cancel a NaN.
            v = jnp.where(((start <= key) & (key < stop))[:, None], read(-1)[..., :value_dim], 0)
            scores = jnp.einsum("hqd,hkd->hqk", query, read(0), precision="highest")
            if bias is not None:
                scores += _tile_of(bias, key[0] - first, keys, kv_heads)
            visible = (window_start(position, window) <= key) & (key <= last)
            return _online_softmax(state, jnp.where(visible, scores, -jnp.inf), v)

        column = jnp.zeros((kv_heads, QUERIES * group, 1), jnp.float32)
        empty: tuple[Array, ...] = column + NOTHING, column, jnp.zeros_like(query[..., :value_dim])
        _, mass, weighted = fixed_order_loop(start // keys, -(-stop // keys), fold, empty)
        # Surplus rows land on later tokens, which their own blocks then overwrite.
        result = (weighted / mass).reshape(kv_heads, QUERIES, group, value_dim)
        return lax.dynamic_update_slice_in_dim(out, result, blocks.token[i], axis=1)

    out = lax.fori_loop(0, blocks.total, attend, jnp.zeros_like(grouped[..., :value_dim]))
    return round_to(out[:, :tokens].swapaxes(0, 1).reshape(tokens, heads, value_dim), q.dtype)


def _tile_of(
    bias: Float32[Array, "2*reach+1 heads"], corner: Int32[Array, ""], keys: int, kv_heads: int
) -> Float32[Array, "kv_heads queries keys"]:
    """The bias of a block whose first key is `corner` positions after its first query."""
    reach, distance = len(bias) // 2, corner + jnp.arange(keys) - jnp.arange(QUERIES)[:, None]
    tile = bias[reach + jnp.clip(distance, -reach, reach)].reshape(QUERIES, keys, kv_heads, -1)
    return tile.transpose(2, 0, 3, 1).reshape(kv_heads, -1, keys)


def _online_softmax(
    state: tuple[Array, ...],
    scores: Float32[Array, "kv_heads queries keys"],
    values: Float32[Array, "kv_heads keys head_dim"],
) -> tuple[Array, ...]:
    """Folds a tile in. One that is wholly masked for a query leaves that query's bits alone."""
    peak, mass, weighted = state
    new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
    decay, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
    mass = mass * decay + weights.sum(axis=-1, keepdims=True)
    weighted = weighted * decay + jnp.einsum("hqk,hkd->hqd", weights, values, precision="highest")
    return new_peak, mass, weighted
