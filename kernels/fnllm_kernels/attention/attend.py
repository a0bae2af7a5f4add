"""The main kernel: a warpgroup walks an item's keys, a tile at a time, for one KV head."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Int32

from fnllm_kernels import mosaic
from fnllm_kernels.attention import online
from fnllm_kernels.attention.device import Ref, load, share_out, store
from fnllm_kernels.attention.online import Softmax
from fnllm_kernels.attention.stream import KEYS, Stream, stream_buffers
from fnllm_kernels.attention.work import KV_SPLIT, ROWS, SLOTS, WORKERS, Items, block_size
from fnllm_kernels.backend import Backend
from fnllm_kernels.paging import Arena, Tables

TILE = plgpu.Layout.WGMMA
GRID = WORKERS


class Results(NamedTuple):
    """The output for items that hold all their keys, and the segments of the other items."""

    out: Any
    means: Any
    log_masses: Any  # A tile's worth, at the item's first slot.


def attend(
    q: BFloat16[Array, "tokens kv_heads group head_dim"],
    arena: Arena,
    layer: Int32[Array, ""],
    tables: Tables,
    items: Int32[Array, "fields items"],
    scale: float,
    backend: Backend,
) -> Results:
    tokens, kv_heads, group, head_dim = q.shape
    results = Results(
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        jax.ShapeDtypeStruct((SLOTS, *q.shape[1:]), q.dtype),
        jax.ShapeDtypeStruct((SLOTS, kv_heads, ROWS), jnp.float32),
    )
    kernel = mosaic.launch(
        functools.partial(_body, scale=scale, backend=backend),
        name="paged_attention",
        backend=backend,
        out_type=tuple(results),
        grid={"worker": 3 if backend is Backend.INTERPRET else GRID},
        scratch={
            "rows": plgpu.SMEM((ROWS, head_dim), q.dtype),
            "queries": plgpu.SMEM((ROWS, head_dim), q.dtype, transforms=mosaic.swizzled(q.dtype)),
            "arrived": plgpu.Barrier(num_arrivals=block_size(tokens, group)),
            "buffers": [stream_buffers(arena.shape), stream_buffers(arena.shape)],
        },
        approx_math=True,
        reduction_scratch_bytes=0,
    )
    return Results(*kernel(q, arena, layer[None], tables, items))


def _body(
    q: Ref,
    arena: Ref,
    layer: Ref,
    tables: Ref,
    items: Ref,
    *outputs: Ref,
    rows: Ref,
    queries: Ref,
    arrived: Ref,
    buffers: list[Any],
    scale: float,
    backend: Backend,
) -> None:
    tokens, kv_heads, group, head_dim = q.shape
    results = Results(*outputs)
    block = block_size(tokens, group)

    def fetch(item: Items, head: Array) -> None:
        @pl.loop(0, item.size)
        def _(i: Array) -> None:
            source = q.at[item.token + i, head]
            plgpu.copy_gmem_to_smem(source, rows.at[pl.ds(i * group, group)], arrived)

    def send(target: Ref, at: Array, size: Array, head: Array) -> None:
        # A token at a time, since the tokens after the block belong to other workers.
        @pl.loop(0, size)
        def _(i: Array) -> None:
            plgpu.copy_smem_to_gmem(rows.at[pl.ds(i * group, group)], target.at[at + i, head])

    def visit(head: Array, *fields: Array) -> None:
        item = Items(*fields)
        keys, values = (
            Stream(arena, (layer[0], half, head), tables, item, *buffers[half]) for half in (0, 1)
        )
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        fetch(item, head)
        Stream.prime(keys, values)
        pl.loop(item.size, block)(lambda _: plgpu.barrier_arrive(arrived))
        plgpu.barrier_wait(arrived)
        # Spare rows cost the tensor cores less power as zeros.
        # They cannot stay in registers: ptxas 13.0 overwrites them there at head size 64.
        queries[...] = jnp.where(_iota(0, head_dim) < item.size * group, load(rows, TILE), 0)
        plgpu.commit_smem()
        total, log_mass = _walk(queries, keys, values, item, group, scale)

        store(rows, online.mean(total))
        plgpu.commit_smem()
        pl.when(item.slot < 0)(lambda: send(results.out, item.token, item.size, head))

        @pl.when(item.slot >= 0)
        def _() -> None:
            send(results.means, item.slot, item.size, head)
            store(results.log_masses.at[item.slot, head], log_mass)

    mosaic.await_inputs(backend)
    share_out(items, kv_heads, visit)
    plgpu.wait_smem_to_gmem(0)


def _walk(
    queries: Ref,
    keys: Stream,
    values: Stream,
    item: Items,
    group: int,
    scale: float,
) -> tuple[Softmax, Float32[Array, " rows"]]:
    """Merges the item's segments, and also returns the log mass of the last.

    The mean of a lone segment comes out of the merge with the bits it went in with.
    """

    def fold_tile(tile: Array, state: Softmax) -> Softmax:
        def score(scores: Ref) -> tuple[Array, list[Array]]:
            plgpu.wgmma(scores, queries, keys.wait(tile).transpose((1, 0)))
            ahead = keys.look_ahead(tile)  # While the tensor cores are busy.
            return scores[...], ahead

        scores, ahead = pl.run_scoped(score, plgpu.ACC((ROWS, KEYS), jnp.float32))
        keys.refill(tile, ahead)
        lead = tile * KEYS - item.first
        scores = lax.cond(
            lead + KEYS > 1,
            lambda: jnp.where((_iota(1, KEYS) + lead) * group <= _iota(0, KEYS), scores, -jnp.inf),
            lambda: scores,
        )
        state, weights = online.weigh(state, scores, scale)
        tile_values = values.wait(tile)
        pl.when((tile + 1) * KEYS > item.stop)(lambda: _clear(tile_values, item.stop - tile * KEYS))
        weighted = _product(weights, tile_values, state.weighted)
        values.refill(tile, ahead)
        return state._replace(weighted=weighted)

    def fold_segment(index: Array, carry: tuple[Softmax, Array]) -> tuple[Softmax, Array]:
        tile = index * (KV_SPLIT // KEYS)
        stop = jnp.minimum(tile + KV_SPLIT // KEYS, pl.cdiv(item.stop, KEYS))
        segment = online.close(lax.fori_loop(tile, stop, fold_tile, empty()))
        return online.merge(carry[0], segment), segment.log_mass

    def empty() -> Softmax:
        return Softmax(_column(online.NOTHING), _column(0), _zeros(queries.shape[1]))

    segments = lax.div(item.start, KV_SPLIT), pl.cdiv(item.stop, KV_SPLIT)
    return lax.fori_loop(*segments, fold_segment, (empty(), _column(0)))


def _clear(values: Ref, live: Array) -> None:
    """Zeroes the values past the end, since a weight of zero would not cancel a NaN."""
    values[...] = jnp.where(_iota(0, values.shape[1]) < live, values[...], 0)
    plgpu.commit_smem()


def _product(lhs: Array, rhs: Ref, addend: Float32[Array, "rows n"]) -> Float32[Array, "rows n"]:
    return pl.run_state(lambda acc: plgpu.wgmma(acc, lhs, rhs))(plgpu.ACC.init(addend))


def _iota(axis: int, width: int) -> Int32[Array, "rows width"]:
    return plgpu.broadcasted_iota(jnp.int32, (ROWS, width), axis, layout=TILE)


def _zeros(width: int) -> Float32[Array, "rows width"]:
    return plgpu.layout_cast(jnp.zeros((ROWS, width), jnp.float32), TILE)


def _column(value: float) -> Float32[Array, " rows"]:
    return plgpu.layout_cast(jnp.full(ROWS, value, jnp.float32), TILE.reduce(1))
