"""The main kernel: a warpgroup takes one item and one set of heads from queries to results."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from fnllm_kernels import copies, mosaic
from fnllm_kernels.attention import inner_loop, online_softmax, open_segment, segments
from fnllm_kernels.attention.block_shapes import ROWS, STRIP, BlockShapes, padded
from fnllm_kernels.attention.grid import share_out, workers
from fnllm_kernels.attention.inner_loop import AttentionLogits, ScoreBias
from fnllm_kernels.attention.kv_pipeline import (
    columns,
    operand_dtype,
    start_streams,
    stream_buffers,
)
from fnllm_kernels.attention.mma_layouts import Products, product_buffers
from fnllm_kernels.attention.online_softmax import Segment, Softmax
from fnllm_kernels.attention.open_segment import Resumption
from fnllm_kernels.attention.work_items import Items, SharedWork
from fnllm_kernels.mosaic import Ref


class Operands(NamedTuple):
    """Arrays, or in the kernel references to them."""

    q: Ref  # [tokens, sets, group, head_dim]. The heads of a set share a KV head.
    arena: Ref
    layer: Ref  # [1].
    tables: Ref
    bias: ScoreBias | None
    sinks: Ref | None  # [sets * group].


class AttentionResults(NamedTuple):
    """The output of the runs that are not split, and the segments of those that are."""

    out: Ref
    means: Ref  # By slot.
    log_masses: Ref  # All of a block's rows, at the slot of its first token.


def result_shapes(
    out: tuple[int, ...], dtype: DTypeLike, slots: int
) -> tuple[jax.ShapeDtypeStruct, ...]:
    return (
        jax.ShapeDtypeStruct(out, dtype),
        jax.ShapeDtypeStruct((slots, *out[1:]), dtype),
        jax.ShapeDtypeStruct((slots, out[1], ROWS), jnp.float32),
    )


def attend(
    operands: Operands,
    items: Int32[Array, "items fields"],
    scoring: AttentionLogits,
    blocks: BlockShapes,
    value_dim: int | None,
) -> AttentionResults:
    """The results have whole strips of columns, of which the first `value_dim` are valid."""
    width = padded(value_dim if value_dim and blocks.in_strips else operands.q.shape[3])
    count = len(items) * operands.q.shape[1]
    return _attend("paged_attention", count, operands, items, None, scoring, blocks, width)


def attend_to_prefixes(
    operands: Operands, work: SharedWork, scoring: AttentionLogits, blocks: BlockShapes
) -> AttentionResults:
    """The segments of the shared prefixes. One that a prefix ends within is left open."""
    if operands.bias:
        operands = operands._replace(bias=operands.bias._replace(positions=work.positions))
    # Prefixes have far fewer items than they could, and each idle block would take time to start.
    args = operands, work.items, work.token_order, scoring, blocks, padded(operands.q.shape[3])
    return _attend("prefix_attention", blocks.at_once, *args)


def attend_after_prefixes(
    operands: Operands,
    items: Int32[Array, "items fields"],
    scoring: AttentionLogits,
    blocks: BlockShapes,
    results: AttentionResults,
) -> AttentionResults:
    """`attend`, which adds to the prefixes' `results` in place."""
    refs, (_, sets, _, width) = AttentionResults(*map(jax.new_ref, results)), results.out.shape
    body = functools.partial(_body, results=refs, scoring=scoring, blocks=blocks)
    resumption = Resumption.types(blocks.rows, width, results.out.dtype)
    more = {"resumption": resumption} if blocks.rows < ROWS else {}
    count = len(items) * sets
    kernel = _launch(body, "paged_attention", (), count, operands, scoring, blocks, **more)
    kernel(operands, items, None)
    return AttentionResults(*map(jax.freeze, refs))


def _attend(
    name: str,
    thread_blocks: int,
    operands: Operands,
    items: Int32[Array, "items fields"],
    token_order: Int32[Array, " tokens"] | None,
    scoring: AttentionLogits,
    blocks: BlockShapes,
    width: int,
) -> AttentionResults:
    body, q = functools.partial(_body, scoring=scoring, blocks=blocks), operands.q
    out_type = (AttentionResults(*result_shapes((*q.shape[:3], width), q.dtype, blocks.slots)),)
    kernel = _launch(body, name, out_type, thread_blocks, operands, scoring, blocks)
    (results,) = kernel(operands, items, token_order)
    return results


def _launch(
    body: Callable[..., None],
    name: str,
    out_type: tuple[AttentionResults, ...],
    thread_blocks: int,
    operands: Operands,
    scoring: AttentionLogits,
    blocks: BlockShapes,
    **more_scratch: Any,
) -> Callable[..., Any]:
    q, arena, backend = operands.q, operands.arena, scoring.backend
    (tokens, _, group, head_dim), rows, is_full_tile = q.shape, blocks.rows, blocks.rows == ROWS
    width = padded(head_dim)
    ring = arena, blocks.stages, STRIP if blocks.in_strips else width
    scratch = {
        "rows": plgpu.SMEM((rows, width), q.dtype),
        "arrived": plgpu.Barrier(num_arrivals=blocks.tokens(tokens, group)),
        "products": product_buffers(rows, width, operand_dtype(arena)),
        "buffers": [
            stream_buffers(*ring, widened=is_full_tile),  # Of the keys,
            stream_buffers(*ring, widened=True),  # and of the values.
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
    operands: Operands,
    items: Ref,
    token_order: Ref | None,
    results: AttentionResults,
    scoring: AttentionLogits,
    blocks: BlockShapes,
    **scratch: Any,
) -> None:
    mosaic.await_inputs(scoring.backend)
    inputs = operands._replace(layer=operands.layer[0]), token_order
    visit = functools.partial(_visit, *inputs, results, scoring, blocks, **scratch)
    share_out(items, operands.q.shape[1], visit)
    copies.finish()


def _visit(
    operands: Operands,
    token_order: Ref | None,
    results: AttentionResults,
    scoring: AttentionLogits,
    blocks: BlockShapes,
    head: Array,
    *fields: Array,
    rows: Ref,
    arrived: Ref,
    products: Products,
    buffers: list[Any],
    resumption: Resumption | None = None,
) -> None:
    """Does one item for one set of heads.

    Queries and results pass through `rows` a token at a time, so that any group size packs densely
    and no neighbour's token is touched. The rows past the last token hold anything, and go unused.
    """
    (q, arena, layer, tables, bias, sinks), item = operands, Items(*fields)
    (tokens, sets, group, _), kv_heads = q.shape, arena.shape[2]
    key_width, value_width = widths = [rows.shape[1], results.out.shape[3]]

    def rows_of(i: Array, width: int) -> Ref:
        return rows.at[pl.ds(i * group, group), :width]

    def fetch(i: Array) -> None:
        token = item.token + i if token_order is None else token_order[item.token + i]
        copies.load(q.at[token, head, :, columns(q, key_width)], rows_of(i, key_width), arrived)

    def send(mean: Float[Array, "rows width"], target: Ref, at: Array) -> None:
        copies.release_sources()
        products.store(rows.at[:, :value_width], mean)
        copies.commit()
        pl.loop(0, item.size)(
            lambda i: copies.store(rows_of(i, value_width), target.at[at + i, head])
        )

    def keep(index: Array, segment: Segment) -> None:
        slot = item.slot + index * item.stride
        send(segment.mean, results.means, slot)
        mosaic.store(results.log_masses.at[slot, head, : blocks.rows], segment.log_mass)

    def keep_either(index: Array, segment: Segment, state: Softmax) -> None:
        def keep_open() -> None:
            for i, half in enumerate(open_segment.split(state, q.dtype)):
                keep(index + i, half)

        if token_order is None:
            keep(index, segment)
        else:
            is_whole = item.stop >= segments.start_of(index + 1)
            lax.cond(is_whole, lambda: keep(index, segment), keep_open)

    pl.loop(0, item.size)(fetch)
    kv_head = head if sets == kv_heads else lax.div(head, sets // kv_heads)
    keys, values = start_streams(arena, layer, kv_head, tables, item, widths, buffers)
    resume = None
    if resumption:
        resumption.fetch(results.means, item, head)
        resume = functools.partial(resumption.join, results.log_masses, item, head, group, products)
    if bias:
        add_bias = functools.partial(bias.add, item, head, scoring.backend)
        scoring = scoring._replace(add_bias=add_bias)
    sinks = inner_loop.sinks_of_rows(sinks, head, group, blocks.rows)
    # The barrier counts on a full block.
    pl.loop(item.size, blocks.tokens(tokens, group))(lambda _: plgpu.barrier_arrive(arrived))
    plgpu.barrier_wait(arrived)
    total = inner_loop.attend_to_item(
        rows, products, keys, values, scoring, sinks, keep_either, resume
    )
    if token_order is None:  # Prefixes are always split.

        @pl.when(item.stride == 0)
        def _() -> None:
            send(online_softmax.mean(total, q.dtype), results.out, item.token)

    copies.release_sources()
