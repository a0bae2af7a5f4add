"""The inner loop: a block's query rows meet one segment's keys and values, a tile at a time."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array, Float, Float32, Int32, Shaped

from fnllm_kernels import copies, gpu_target, mosaic
from fnllm_kernels.attention import online_softmax, segments
from fnllm_kernels.attention.block_shapes import ROWS, STRIP
from fnllm_kernels.attention.kv_pipeline import TileStream, first_step
from fnllm_kernels.attention.mma_layouts import Products
from fnllm_kernels.attention.online_softmax import LAYOUT, Segment, Softmax
from fnllm_kernels.attention.segments import KEYS
from fnllm_kernels.attention.work_items import Items
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import MlirValue, Ref
from fnllm_kernels.tensor_cores import multiply

Scores = Float32[Array, "rows keys"]


class AttentionLogits(NamedTuple):
    """How a row weighs the keys."""

    group: int  # The rows of one token.
    scale: float
    window: int | None
    soft_cap: float | None
    backend: Backend
    causal: bool = True
    add_bias: Callable[[Scores, Array], Scores] | None = None  # It takes the tile's number too.


class ScoreBias(NamedTuple):
    """Arrays, or in the kernel references to them."""

    table: Ref  # float32 [sets, group, 2 * reach + 1], in the units of the unscaled scores.
    positions: Ref | None = None  # Of the tokens, if those of an item are not consecutive.

    def add(
        self, item: Items, head: Array, backend: Backend, scores: Scores, tile: Array
    ) -> Scores:
        (_, group, entries), axis = self.table.shape, int(scores.shape[1] < KEYS)
        row, reach = iota(scores, axis), entries // 2
        nth = jnp.minimum(lax.div(row, group), item.size - 1)
        position = item.first + nth
        if self.positions is not None:
            position = _gather(self.positions, item.token + nth, backend)
        distance = jnp.clip(tile * KEYS + iota(scores, 1 - axis) - position, -reach, reach)
        index = (head * group + lax.rem(row, group)) * entries + reach + distance
        return scores + _gather(self.table, index, backend)


def attend_to_item(
    queries: Ref,
    products: Products,
    keys: TileStream,
    values: TileStream,
    scoring: AttentionLogits,
    sinks: Float32[Array, " rows"] | None,
    keep: Callable[[Array, Segment, Softmax], None],
    resume: Callable[[], Softmax] | None = None,
) -> Softmax:
    """Merges the item's segments. If its run is split, each one also goes to `keep`.

    That takes its number, the segment, and its state before it was closed. `resume` gives the state
    so far, if the item starts within a segment.
    """
    item = keys.item
    products.begin(_saturated(products.load(queries), products.dtype))
    fold_tile = functools.partial(
        _fold_tile if keys.strips == 1 else _fold_strips, products, keys, values, scoring
    )

    def empty() -> Softmax:
        return products.empty(values.width)._replace(mass=products.no_mass())

    def fold(index: Array, carry: tuple[Softmax, Softmax | None]) -> tuple[Softmax, Softmax | None]:
        total, begun = carry
        start, stop = of_segment(index, item)
        if resume or scoring.window is not None:
            start = jnp.maximum(start, lax.div(item.start, KEYS))
        state = lax.fori_loop(start, stop, fold_tile, begun or empty())
        segment = online_softmax.close(state, queries.dtype)
        pl.when(item.stride > 0)(lambda: keep(index, segment, state))
        return online_softmax.merge(total, segment), begun and empty()

    keys.prepare(first_step(keys))
    first, last = segments.between(item.start, item.stop)
    begun = resume and lax.cond(segments.is_mid_segment(item.start), resume, empty)
    total = online_softmax.with_sinks(products.empty(values.width), sinks)
    return lax.fori_loop(first, last, fold, (total, begun))[0]


def sinks_of_rows(sinks: Ref | None, head_set: Array, group: int, rows: int) -> Array | None:
    """For a block whose rows go through that set of heads, once for each token."""
    if sinks is None:
        return None
    layout = LAYOUT.reduce(int(rows == ROWS))
    member = lax.rem(plgpu.broadcasted_iota(jnp.int32, (rows,), 0, layout=layout), group)
    found = mosaic.full(rows, 0, layout)
    for i in range(group):
        found = jnp.where(member == i, sinks[head_set * group + i].astype(jnp.float32), found)
    return found


def _fold_tile(
    products: Products,
    keys: TileStream,
    values: TileStream,
    scoring: AttentionLogits,
    tile: Array,
    state: Softmax,
) -> Softmax:
    # `wgmma` leaves time for the next keys' copy to start. `mma` would only delay it.
    refills_late = gpu_target.current().is_hopper

    def next_keys() -> None:
        if refills_late:
            keys.refill(tile, ahead)
        keys.prepare(tile + 1)

    ahead = keys.look_ahead(tile)
    scores = products.score(keys.wait(tile), lambda: values.prepare(tile))
    if not refills_late:
        keys.refill(tile, ahead)
    state, weights = weigh(state, scores, keys.item, tile, scoring)
    ready = values.wait(tile)
    _zero_outside(keys.item, tile, ready, scoring)
    rounded = products.round(weights)
    terms = products.mass_operands(rounded), products.value_operands(rounded, ready)
    sums = multiply(*terms, onto=state[1:], meanwhile=next_keys)
    values.refill(tile, ahead)
    return Softmax(state.peak, *sums)


def _fold_strips(
    products: Products,
    keys: TileStream,
    values: TileStream,
    scoring: AttentionLogits,
    tile: Array,
    state: Softmax,
) -> Softmax:
    """`_fold_tile`, a strip of columns at a time. Every sum takes the same terms in order."""
    queries: Ref = products.queries

    def add_scores(strip: Array, scores: Scores) -> Scores:
        step, own = tile * keys.strips + strip, queries.at[:, pl.ds(strip * STRIP, STRIP)]
        ahead = keys.look_ahead(step)
        [scores] = multiply(products.score_operands(own, keys.wait(step)), onto=[scores])
        keys.refill(step, ahead)
        keys.prepare(step + 1)
        return scores

    def add_values(strip: int) -> Array:
        step = tile * values.strips + strip
        ahead = values.look_ahead(step)
        values.prepare(step)
        ready = values.wait(step)
        _zero_outside(keys.item, tile, ready, scoring)
        own = state.weighted[(slice(None),) * across + (slice(strip * STRIP, (strip + 1) * STRIP),)]
        [own] = multiply(products.value_operands(rounded, ready), onto=[own])
        values.refill(step, ahead)
        return own

    across = 1 - online_softmax.axis_of(state.peak)
    scores = lax.fori_loop(0, keys.strips, add_scores, products.empty(KEYS).weighted)
    state, weights = weigh(state, scores, keys.item, tile, scoring)
    rounded = products.round(weights)
    [mass] = multiply(products.mass_operands(rounded), onto=[state.mass])
    weighted = lax.concatenate([add_values(strip) for strip in range(values.strips)], across)
    return Softmax(state.peak, mass, weighted)


def of_segment(index: Array, item: Items) -> tuple[Array, Array]:
    """The range of a segment's tiles, up to the item's last."""
    stop = jnp.minimum(segments.start_of(index + 1), item.stop)
    return lax.div(segments.start_of(index), KEYS), pl.cdiv(stop, KEYS)


def weigh(
    state: Softmax, scores: Scores, item: Items, tile: Array, scoring: AttentionLogits
) -> tuple[Softmax, Scores]:
    """`online_softmax.weigh`, without the keys that a row's token does not see."""
    group, scale, window, soft_cap, backend, causal, add_bias = scoring
    # The first token's position, or the last key that all see, counted from the tile's start.
    first = (item.first if causal else item.stop - 1) - tile * KEYS
    if add_bias:
        scores = add_bias(scores, tile)
    if soft_cap is not None:
        scores, scale = jnp.tanh(scores * (scale / soft_cap)), soft_cap

    def hide() -> Array:
        axis = online_softmax.axis_of(state.peak)
        position = first + lax.div(iota(scores, axis), group) if causal else first
        key = iota(scores, 1 - axis)
        seen = jnp.where(key <= position, scores, -jnp.inf)
        return seen if window is None else jnp.where(position - key < window, seen, -jnp.inf)

    at_edge = first < KEYS - 1
    if window is not None:
        at_edge |= first + item.size > window
    return online_softmax.weigh(state, lax.cond(at_edge, hide, lambda: scores), scale, backend)


def keep_rows(target: Ref, stop: Array, start: Array | None = None) -> None:
    """Zeroes a tile outside its rows `start:stop`, for the tensor cores to read."""

    @pl.loop(0, target.shape[1] // STRIP)  # In strips, to spare registers.
    def _(i: Array) -> None:
        strip = target.at[:, pl.ds(i * STRIP, STRIP)]
        row = iota(strip, 0)
        inside = row < stop if start is None else (row >= start) & (row < stop)
        strip[...] = jnp.where(inside, strip[...], 0)

    copies.commit()


def _zero_outside(item: Items, tile: Array, values: Ref, scoring: AttentionLogits) -> None:
    """Outside the item's range lies anything, and a weight of zero would not cancel a NaN."""
    stop = item.stop - tile * KEYS
    if scoring.window is not None:
        start = item.start - tile * KEYS
        pl.when((start > 0) | (stop < KEYS))(lambda: keep_rows(values, stop, start))
    else:
        pl.when(stop < KEYS)(lambda: keep_rows(values, stop))


def iota(like: Array, axis: int) -> Int32[Array, "rows width"]:
    return plgpu.broadcasted_iota(jnp.int32, like.shape, axis, layout=LAYOUT)


def _gather(table: Ref, index: Int32[Array, "m n"], backend: Backend) -> Shaped[Array, "m n"]:
    """The elements of an array in global memory, by their flat indices."""
    if backend is Backend.INTERPRET:
        return table[...].reshape(-1)[index]
    result = plgpu.ShapeDtypeStruct(index.shape, table.dtype, layout=LAYOUT)

    @plgpu.inline_mgpu(arg_types=(mosaic.READ_ONLY, LAYOUT), return_type=result)
    def gather(_: object, memory: MlirValue, index: MlirValue) -> MlirValue:
        base, element = mgpu.utils.memref_ptr(memory), memory.type.element_type

        def load(at: MlirValue, _: object) -> MlirValue:
            return llvm.load(element, mgpu.utils.getelementptr(base, [at], element))

        is_signed = mgpu.utils.is_signed(table.dtype)
        return index.foreach(load, create_array=True, is_signed=is_signed)

    return gather(table, index)


def _saturated(x: Float[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    """A plain cast to float16 would make infinity of what is too large."""
    if x.dtype == dtype:
        return x
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(x.astype(jnp.float32), -largest, largest).astype(dtype)
