"""The main kernel: a warpgroup takes one item and one KV head from queries to results."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Int32

from fnllm_kernels import mosaic
from fnllm_kernels.attention import inner_loop, online_softmax, open_segment, segments
from fnllm_kernels.attention.block_shapes import ROWS, BlockShapes
from fnllm_kernels.attention.grid import share_out, workers
from fnllm_kernels.attention.kv_pipeline import operand_dtype, start_streams, stream_buffers
from fnllm_kernels.attention.mma_layouts import Products, product_buffers
from fnllm_kernels.attention.online_softmax import Segment, Softmax
from fnllm_kernels.attention.open_segment import Resumption
from fnllm_kernels.attention.work_items import Items, SharedWork
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.paging import Arena, Tables


class AttentionResults(NamedTuple):
    """The output of the runs that are not split, and the segments of those that are."""

    out: Ref
    means: Ref  # By slot.
    log_masses: Ref  # All of a block's rows, at the slot of its first token.


def result_shapes(out: tuple[int, ...], slots: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    return (
        jax.ShapeDtypeStruct(out, jnp.bfloat16),
        jax.ShapeDtypeStruct((slots, *out[1:]), jnp.bfloat16),
        jax.ShapeDtypeStruct((slots, out[1], ROWS), jnp.float32),
    )


def attend(
    q: BFloat16[Array, "tokens kv_heads group head_dim"],
    arena: Arena,
    layer: Int32[Array, ""],
    tables: Tables,
    items: Int32[Array, "items fields"],
    scoring: inner_loop.AttentionLogits,
    blocks: BlockShapes,
) -> AttentionResults:
    return _attend("paged_attention", q, arena, layer, tables, items, None, scoring, blocks)


def attend_to_prefixes(
    q: BFloat16[Array, "tokens kv_heads group head_dim"],
    arena: Arena,
    layer: Int32[Array, ""],
    tables: Tables,
    work: SharedWork,
    scoring: inner_loop.AttentionLogits,
    blocks: BlockShapes,
) -> AttentionResults:
    """The segments of the shared prefixes. One that a prefix ends within is left open."""
    return _attend("prefix_attention", q, arena, layer, tables, *work, scoring, blocks)


def attend_after_prefixes(
    q: BFloat16[Array, "tokens kv_heads group head_dim"],
    arena: Arena,
    layer: Int32[Array, ""],
    tables: Tables,
    items: Int32[Array, "items fields"],
    scoring: inner_loop.AttentionLogits,
    blocks: BlockShapes,
    results: AttentionResults,
) -> AttentionResults:
    """`attend`, which adds to the prefixes' `results` in place."""
    refs = AttentionResults(*map(jax.new_ref, results))
    body = functools.partial(_body, results=refs, scoring=scoring, blocks=blocks)
    more = {"resumption": Resumption.types(blocks.rows, q.shape[3])} if blocks.rows < ROWS else {}
    count = len(items) * q.shape[1]
    kernel = _launch(body, "paged_attention", (), count, q, arena, scoring, blocks, **more)
    kernel(q, arena, layer[None], tables, items, None)
    return AttentionResults(*map(jax.freeze, refs))


def _attend(
    name: str,
    q: BFloat16[Array, "tokens kv_heads group head_dim"],
    arena: Arena,
    layer: Int32[Array, ""],
    tables: Tables,
    items: Int32[Array, "items fields"],
    token_order: Int32[Array, " tokens"] | None,
    scoring: inner_loop.AttentionLogits,
    blocks: BlockShapes,
) -> AttentionResults:
    body = functools.partial(_body, scoring=scoring, blocks=blocks)
    # Prefixes have far fewer items than they could, and each idle block would take time to start.
    count = len(items) * q.shape[1] if token_order is None else blocks.at_once
    out_type = (AttentionResults(*result_shapes(q.shape, blocks.slots)),)
    kernel = _launch(body, name, out_type, count, q, arena, scoring, blocks)
    (results,) = kernel(q, arena, layer[None], tables, items, token_order)
    return results


def _launch(
    body: Callable[..., None],
    name: str,
    out_type: tuple[AttentionResults, ...],
    thread_blocks: int,
    q: BFloat16[Array, "tokens kv_heads group head_dim"],
    arena: Arena,
    scoring: inner_loop.AttentionLogits,
    blocks: BlockShapes,
    **more_scratch: Any,
) -> Callable[..., Any]:
    (tokens, _, group, head_dim), backend = q.shape, scoring.backend
    rows, is_full_tile = blocks.rows, blocks.rows == ROWS
    scratch = {
        "rows": plgpu.SMEM((rows, head_dim), q.dtype),
        "arrived": plgpu.Barrier(num_arrivals=blocks.tokens(tokens, group)),
        "products": product_buffers(rows, head_dim, operand_dtype(arena)),
        "buffers": [
            stream_buffers(arena, blocks.stages, widened=is_full_tile),  # Of the keys,
            stream_buffers(arena, blocks.stages, widened=True),  # and of the values.
        ],
    }
    return mosaic.launch(
        body,
        name=name,
        backend=backend,
        out_type=out_type,
        grid=workers(thread_blocks, backend),
        scratch=scratch | more_scratch,
        reduction_scratch_bytes=0 if is_full_tile else 128 * rows,
    )


def _body(
    q: Ref,
    arena: Ref,
    layer: Ref,
    tables: Ref,
    items: Ref,
    token_order: Ref | None,
    results: AttentionResults,
    scoring: inner_loop.AttentionLogits,
    blocks: BlockShapes,
    **scratch: Any,
) -> None:
    mosaic.await_inputs(scoring.backend)
    inputs = q, arena, layer[0], tables, token_order
    visit = functools.partial(_visit, *inputs, results, scoring, blocks, **scratch)
    share_out(items, q.shape[1], visit)
    plgpu.wait_smem_to_gmem(0)


def _visit(
    q: Ref,
    arena: Ref,
    layer: Array,
    tables: Ref,
    token_order: Ref | None,
    results: AttentionResults,
    scoring: inner_loop.AttentionLogits,
    blocks: BlockShapes,
    head: Array,
    *fields: Array,
    rows: Ref,
    arrived: Ref,
    products: Products,
    buffers: list[Any],
    resumption: Resumption | None = None,
) -> None:
    """Does one item for one KV head.

    Queries and results pass through `rows` a token at a time, so that any group size packs densely
    and no neighbour's token is touched. The rows past the last token hold anything, and go unused.
    """
    item = Items(*fields)
    tokens, _, group, _ = q.shape

    def rows_of(i: Array) -> Ref:
        return rows.at[pl.ds(i * group, group)]

    def fetch(i: Array) -> None:
        token = item.token + i if token_order is None else token_order[item.token + i]
        plgpu.copy_gmem_to_smem(q.at[token, head], rows_of(i), arrived)

    def send(mean: BFloat16[Array, "rows head_dim"], target: Ref, at: Array) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        products.store(rows, mean)
        plgpu.commit_smem()
        pl.loop(0, item.size)(
            lambda i: plgpu.copy_smem_to_gmem(rows_of(i), target.at[at + i, head])
        )

    def keep(index: Array, segment: Segment) -> None:
        slot = item.slot + index * item.stride
        send(segment.mean, results.means, slot)
        mosaic.store(results.log_masses.at[slot, head, : blocks.rows], segment.log_mass)

    def keep_either(index: Array, segment: Segment, state: Softmax) -> None:
        def keep_open() -> None:
            for i, half in enumerate(open_segment.split(state)):
                keep(index + i, half)

        if token_order is None:
            keep(index, segment)
        else:
            is_whole = item.stop >= segments.start_of(index + 1)
            lax.cond(is_whole, lambda: keep(index, segment), keep_open)

    pl.loop(0, item.size)(fetch)
    keys, values = start_streams(arena, layer, head, tables, item, buffers)
    resume = None
    if resumption:
        resumption.fetch(results.means, item, head)
        resume = functools.partial(resumption.join, results.log_masses, item, head, group, products)
    # The barrier counts on a full block.
    pl.loop(item.size, blocks.tokens(tokens, group))(lambda _: plgpu.barrier_arrive(arrived))
    plgpu.barrier_wait(arrived)
    total = inner_loop.attend_to_item(rows, products, keys, values, scoring, keep_either, resume)
    if token_order is None:  # Prefixes are always split.
        pl.when(item.stride == 0)(lambda: send(online_softmax.mean(total), results.out, item.token))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
