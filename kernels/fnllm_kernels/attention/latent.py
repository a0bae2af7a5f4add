"""Hopper's kernel for a latent cache, where all heads share one key and its start is the value.

A row's result is too wide for one warpgroup's registers. So two read the same tiles, weigh the keys
alike, and sum half of the values each. The queries and two tiles fill shared memory, so results
leave through the stage of the tile that was used last, and the total of the segments so far waits
in global memory.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from fnllm_kernels import mosaic
from fnllm_kernels.attention import inner_loop, mma_layouts, online_softmax
from fnllm_kernels.attention.block_shapes import ROWS, BlockShapes
from fnllm_kernels.attention.grid import share_out, workers
from fnllm_kernels.attention.kernel import AttentionResults, Operands, result_shapes
from fnllm_kernels.attention.kv_pipeline import KvStream, stream_buffers
from fnllm_kernels.attention.online_softmax import LAYOUT, Softmax
from fnllm_kernels.attention.segments import KEYS, between
from fnllm_kernels.attention.work_items import Items
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.tensor_cores import multiply

WARPGROUPS = 2
STRIP = 8  # The rows of which a half is contiguous in shared memory.

Statistics = tuple[Array, Array]  # A `Softmax`'s peak and mass.


def attend(
    operands: Operands,
    items: Int32[Array, "items fields"],
    scoring: inner_loop.AttentionLogits,
    blocks: BlockShapes,
    value_dim: int,
) -> AttentionResults:
    """The results have an even number of strips of columns."""
    q, arena, layer, tables, bias, sinks = operands
    (_, parts, _, key_dim), backend = q.shape, scoring.backend
    latent, value_dim = value_dim, value_dim + -value_dim % (WARPGROUPS * 64)
    if bias or value_dim > key_dim:
        raise ValueError(
            f"On Hopper, latent attention needs keys of at least {value_dim} for a latent of"
            f" {latent}, and takes no bias."
        )
    scratch = {
        "queries": plgpu.SMEM((ROWS, key_dim), q.dtype, transforms=mosaic.swizzled(q.dtype)),
        "arrived": plgpu.Barrier(),
        "met": plgpu.Barrier(num_arrivals=WARPGROUPS),
        "buffers": stream_buffers(arena, blocks.stages, key_dim),
    }

    def body(
        q: Ref, arena: Ref, layer: Ref, tables: Ref, sinks: Ref, items: Ref, *out: Ref, **kw: Any
    ) -> None:
        mosaic.await_inputs(backend)
        inputs, total = (q, arena, layer[0], tables, sinks), out[-1].at[lax.axis_index("worker")]
        visit = functools.partial(
            _visit, *inputs, AttentionResults(*out[:-1]), total, scoring, **kw
        )
        share_out(items, parts, visit)
        plgpu.wait_smem_to_gmem(0)

    grid = workers(min(len(items) * parts, blocks.at_once), backend)
    totals = jax.ShapeDtypeStruct((grid["worker"], ROWS, value_dim), jnp.float32)
    kernel = mosaic.launch(
        body,
        name="latent_attention",
        backend=backend,
        out_type=(*result_shapes((*q.shape[:3], value_dim), q.dtype, blocks.slots), totals),
        grid=grid,
        scratch=scratch,
        warpgroups=WARPGROUPS,
        reduction_scratch_bytes=0,
    )
    return AttentionResults(
        *kernel(q.reshape(-1, key_dim), arena, layer, tables, sinks, items)[:-1]
    )


def _visit(
    q: Ref,
    arena: Ref,
    layer: Array,
    tables: Ref,
    sinks: Ref | None,
    results: AttentionResults,
    running: Ref,
    scoring: inner_loop.AttentionLogits,
    part: Array,
    *fields: Array,
    queries: Ref,
    arrived: Ref,
    met: Ref,
    buffers: tuple[Ref, Ref],
) -> None:
    """Does one item for one part of the heads. Rows past its tokens hold others', and go unused."""
    item, warpgroup = Items(*fields), lax.axis_index("warpgroup")
    _, parts, group, value_dim = results.out.shape
    width, leading = value_dim // WARPGROUPS, pl.when(warpgroup == 0)
    keys, half = (
        KvStream(arena, (layer, 0, 0), tables, item, arena.shape[-1], *buffers),
        pl.ds(warpgroup * width, width),
    )

    segments = between(item.start, item.stop)
    nothing = mma_layouts.empty((ROWS, width), rows_axis=0)

    def meet() -> None:
        plgpu.barrier_arrive(met)
        plgpu.barrier_wait(met)

    def fold_tile(tile: Array, state: Softmax) -> Softmax:
        following = keys.sheets(tile + 1)
        meet()  # Both have left the other stage.
        leading(lambda: keys.fetch(tile + 1, following))
        ready = keys.wait(tile)
        values = ready.at[:, half]

        @pl.when(item.stop - tile * KEYS < KEYS)
        def _() -> None:
            inner_loop.keep_rows(values, item.stop - tile * KEYS)
            meet()

        [scores] = multiply((queries, ready.transpose((1, 0))))
        state, weights = inner_loop.weigh(state, scores, item, tile, scoring)
        [weighted] = multiply((weights.astype(values.dtype), values), onto=[state.weighted])
        return Softmax(state.peak, state.mass + weights.sum(axis=1), weighted)

    def send(mean: Float[Array, "rows width"], last: Array, target: Ref, at: Array) -> None:
        stage = keys.ring.at[lax.rem(last, keys.stages)]
        meet()
        stage[:, half] = mean
        plgpu.commit_smem()

        @pl.loop(0, item.size * (group // STRIP))
        def _(i: Array) -> None:
            token, strip = lax.div(i, group // STRIP), lax.rem(i, group // STRIP)
            there = target.at[at + token, part, pl.ds(strip * STRIP, STRIP), half]
            plgpu.copy_smem_to_gmem(stage.at[pl.ds(i * STRIP, STRIP), half], there)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def fold(index: Array, total: Statistics) -> Statistics:
        start, stop = inner_loop.of_segment(index, item)
        own = online_softmax.close(lax.fori_loop(start, stop, fold_tile, nothing), q.dtype)

        def keep_apart() -> Statistics:
            slot = item.slot + index * item.stride
            send(own.mean, stop - 1, results.means, slot)
            leading(lambda: mosaic.store(results.log_masses.at[slot, part], own.log_mass))
            return total

        def merge() -> Statistics:
            so_far = functools.partial(mosaic.load, running.at[:, half], LAYOUT)
            weighted = lax.cond(index > segments[0], so_far, lambda: nothing.weighted)
            new = online_softmax.merge(Softmax(*total, weighted), own)
            lax.cond(
                index + 1 < segments[1],
                lambda: mosaic.store(running.at[:, half], new.weighted),
                lambda: send(online_softmax.mean(new, q.dtype), stop - 1, results.out, item.token),
            )
            return new.peak, new.mass

        return lax.cond(item.stride > 0, keep_apart, merge)

    first = lax.div(item.start, KEYS)
    sheets = keys.sheets(first)
    meet()  # Both have left the item before.

    @leading
    def _prime() -> None:
        rows = pl.ds((item.token * parts + part) * group, ROWS)
        plgpu.copy_gmem_to_smem(q.at[rows], queries, arrived)
        keys.fetch(first, sheets)

    total = online_softmax.with_sinks(nothing, inner_loop.sinks_of_rows(sinks, part, group, ROWS))
    plgpu.barrier_wait(arrived)
    lax.fori_loop(*segments, fold, (total.peak, total.mass))
