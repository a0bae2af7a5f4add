"""The main kernel: a warpgroup takes one item and one KV head from queries to results."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Int32

from fnllm_kernels import mosaic
from fnllm_kernels.attention import online, segments, tiles
from fnllm_kernels.attention.device import Ref, share_out, workers
from fnllm_kernels.attention.stream import Stream, prime, stream_buffers
from fnllm_kernels.attention.work import ROWS, SLOTS, Items, block_size
from fnllm_kernels.backend import Backend
from fnllm_kernels.paging import Arena, Tables


class Results(NamedTuple):
    """The output of the runs that are not split, and the segments of those that are."""

    out: Any
    means: Any  # By slot.
    log_masses: Any  # A whole tile's rows, at the slot of the block's first token.


def result_shapes(out: tuple[int, ...]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return (
        jax.ShapeDtypeStruct(out, jnp.bfloat16),
        jax.ShapeDtypeStruct((SLOTS, *out[1:]), jnp.bfloat16),
        jax.ShapeDtypeStruct((SLOTS, out[1], ROWS), jnp.float32),
    )


def attend(
    q: BFloat16[Array, "tokens kv_heads group head_dim"],
    arena: Arena,
    layer: Int32[Array, ""],
    tables: Tables,
    items: Int32[Array, "items fields"],
    scoring: tiles.Scoring,
    backend: Backend,
) -> Results:
    tokens, kv_heads, group, head_dim = q.shape
    scratch = {
        "rows": plgpu.SMEM((ROWS, head_dim), q.dtype),
        "arrived": plgpu.Barrier(num_arrivals=block_size(tokens, group)),
        # Not in registers, where ptxas 13.0 overwrites them at head size 64.
        "queries": plgpu.SMEM((ROWS, head_dim), q.dtype, transforms=mosaic.swizzled(q.dtype)),
        "buffers": [stream_buffers(arena)] * 2,
    }

    def body(q: Ref, arena: Ref, layer: Ref, tables: Ref, items: Ref, *out: Ref, **kw: Any) -> None:
        mosaic.await_inputs(backend)
        visit = functools.partial(_visit, q, arena, layer[0], tables, Results(*out), scoring, **kw)
        share_out(items, kv_heads, visit)
        plgpu.wait_smem_to_gmem(0)

    kernel = mosaic.launch(
        body,
        name="paged_attention",
        backend=backend,
        out_type=result_shapes(q.shape),
        grid=workers(len(items) * kv_heads, backend),
        scratch=scratch,
        approx_math=True,
        reduction_scratch_bytes=0,
    )
    return Results(*kernel(q, arena, layer[None], tables, items))


def _visit(
    q: Ref,
    arena: Ref,
    layer: Array,
    tables: Ref,
    results: Results,
    scoring: tiles.Scoring,
    head: Array,
    *fields: Array,
    rows: Ref,
    arrived: Ref,
    queries: Ref,
    buffers: list[Any],
) -> None:
    """Does one item for one KV head.

    Queries and results pass through `rows` a token at a time, so that any group size packs densely
    and no neighbour's token is touched.
    """
    item = Items(*fields)
    tokens, _, group, head_dim = q.shape
    keys, values = (Stream(arena, (layer, i, head), tables, item, *buffers[i]) for i in (0, 1))

    def rows_of(i: Array) -> Ref:
        return rows.at[pl.ds(i * group, group)]

    def fetch(i: Array) -> None:
        plgpu.copy_gmem_to_smem(q.at[item.token + i, head], rows_of(i), arrived)

    def send(mean: BFloat16[Array, "rows head_dim"], target: Ref, at: Array) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        mosaic.store(rows, mean)
        plgpu.commit_smem()
        pl.loop(0, item.size)(
            lambda i: plgpu.copy_smem_to_gmem(rows_of(i), target.at[at + i, head])
        )

    def fold(index: Array, total: online.Softmax) -> online.Softmax:
        segment = tiles.attend_to_segment(index, queries, keys, values, scoring)

        @pl.when(item.stride > 0)
        def _() -> None:
            slot = item.slot + index * item.stride
            send(segment.mean, results.means, slot)
            mosaic.store(results.log_masses.at[slot, head], segment.log_mass)

        return online.merge(total, segment)

    pl.loop(0, item.size)(fetch)
    prime(keys, values)
    # The barrier counts on a full block.
    pl.loop(item.size, block_size(tokens, group))(lambda _: plgpu.barrier_arrive(arrived))
    plgpu.barrier_wait(arrived)
    tiles.keep_rows(queries, mosaic.load(rows, tiles.LAYOUT), stop=item.size * group)

    total = lax.fori_loop(*segments.between(item.start, item.stop), fold, tiles.empty(head_dim))
    pl.when(item.stride == 0)(lambda: send(online.mean(total), results.out, item.token))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
