"""Online softmax over blocks of one shape: a few queries of one sequence, and a tile of keys."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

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
    batch: Ragged,
    lengths: Int32[Array, " runs"] | None,
    tokens: int,
    queries: int,
    chosen: Bool[Array, " runs"] | bool = True,
) -> QueryBlocks:
    """Cuts the `chosen` runs into blocks of so many queries."""
    per_run = chosen * -(-batch.size // queries)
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
    kv_heads, page_size = arena.shape[2:4]
    pages = min(max(1, KEYS // page_size), 8)
    keys = pages * page_size
    group = heads // kv_heads
    padded = jnp.pad(q.astype(jnp.float32) * scale, ((0, QUERIES), (0, 0), (0, 0)))
    grouped = padded.reshape(-1, kv_heads, group, head_dim).swapaxes(0, 1)

    def attend(i: Int32[Array, ""], out: Float32[Array, "*q"]) -> Float32[Array, "*q"]:
        block = pick(blocks, i)
        query = lax.dynamic_slice_in_dim(grouped, block.token, QUERIES, axis=1)
        query = query.reshape(kv_heads, QUERIES * group, head_dim)
        start, stop = key_range(block, window)

        def fold(tile: Int32[Array, ""], state: tuple[Array, ...]) -> tuple[Array, ...]:
            sheets = [tables[block.runs.row, tile * pages + j] + layer for j in range(pages)]

            def read(part: int) -> Float32[Array, "kv_heads keys head_dim"]:
                # On a CPU, a slice for each page is twice as fast as one gather.
                stored = jnp.concatenate([arena[sheet, part] for sheet in sheets], axis=1)
                return from_stored(stored, q.dtype).astype(jnp.float32)

            scores = jnp.einsum("hqd,hkd->hqk", query, read(0), precision="highest")
            values = read(-1)[..., :value_dim]
            seen = masked(block, tile, scores, values, bias, soft_cap, window, group)
            return _online_softmax(state, *seen)

        column = jnp.zeros((kv_heads, QUERIES * group, 1), jnp.float32)
        empty: tuple[Array, ...] = column + NOTHING, column, jnp.zeros_like(query[..., :value_dim])
        if sinks is not None:
            peak = jnp.maximum(sinks_by_row(sinks, kv_heads, QUERIES), NOTHING)
            empty = peak, column + 1, empty[2]
        _, mass, weighted = fixed_order_loop(start // keys, -(-stop // keys), fold, empty)
        # Surplus rows land on later tokens, which their own blocks then overwrite.
        result = (weighted / mass).reshape(kv_heads, QUERIES, group, value_dim)
        return lax.dynamic_update_slice_in_dim(out, result, block.token, axis=1)

    out = lax.fori_loop(0, blocks.total, attend, jnp.zeros_like(grouped[..., :value_dim]))
    return round_to(out[:, :tokens].swapaxes(0, 1).reshape(tokens, heads, value_dim), q.dtype)


def pick(blocks: QueryBlocks, index: Int32[Array, "*shape"]) -> QueryBlocks:
    return QueryBlocks(jnp.ones_like(index), *jax.tree.map(lambda x: x[index], blocks[1:]))


def key_range(blocks: QueryBlocks, window: int | None) -> tuple[Array, Array]:
    """Where the keys that any of a block's queries sees start and stop."""
    _, first, size = blocks.runs
    return window_start(first, window), first + size if blocks.length is None else blocks.length


def masked(
    block: QueryBlocks,
    tile: Int32[Array, ""],
    scores: Float32[Array, "kv_heads queries*group keys"],
    values: Float[Array, "kv_heads keys value_dim"],
    bias: Float32[Array, "2*reach+1 heads"] | None,
    soft_cap: float | None,
    window: int | None,
    group: int,
) -> tuple[Array, Array]:
    """One block's biased and capped scores, and its values, without the keys it does not see."""
    (kv_heads, rows, keys), (start, stop) = scores.shape, key_range(block, window)
    key, query = tile * keys + jnp.arange(keys), block.runs.first + jnp.arange(rows // group)
    if bias is not None:
        reach = len(bias) // 2
        own = bias[reach + jnp.clip(key - query[:, None], -reach, reach)]
        scores += own.reshape(-1, keys, kv_heads, group).transpose(2, 0, 3, 1).reshape(scores.shape)
    position = jnp.repeat(query, group)[:, None]
    last = position if block.length is None else stop - 1
    visible = (window_start(position, window) <= key) & (key <= last)
    # Outside the block's range lies anything, and a weight of zero would not cancel a NaN.
    values = jnp.where(((start <= key) & (key < stop))[:, None], values, 0)
    return jnp.where(visible, capped(scores, soft_cap), -jnp.inf), values


def capped(scores: Float32[Array, "*shape"], soft_cap: float | None) -> Float32[Array, "*shape"]:
    return scores if soft_cap is None else soft_cap * jnp.tanh(scores / soft_cap)


def sinks_by_row(
    sinks: Float32[Array, " heads"], kv_heads: int, queries: int
) -> Float32[Array, "kv_heads queries*group 1"]:
    return jnp.tile(sinks.astype(jnp.float32).reshape(kv_heads, -1, 1), (1, queries, 1))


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
