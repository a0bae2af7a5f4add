"""The inner loop: a block's query rows meet one segment's keys and values, a tile at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float, Float32, Int32

from fnllm_kernels.attention import online_softmax, segments
from fnllm_kernels.attention.kv_pipeline import KEYS, TileStream
from fnllm_kernels.attention.mma_layouts import Products
from fnllm_kernels.attention.online_softmax import LAYOUT, Segment, Softmax
from fnllm_kernels.attention.work_items import Items
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import Ref


class AttentionLogits(NamedTuple):
    """What is static in how a row weighs the keys."""

    group: int  # The rows of one token.
    scale: float
    window: int | None
    backend: Backend


def attend_to_item(
    queries: Ref,
    products: Products,
    keys: TileStream,
    values: TileStream,
    scoring: AttentionLogits,
    keep: Callable[[Array, Segment, Softmax], None],
    resume: Callable[[], Softmax] | None = None,
) -> Softmax:
    """Merges the item's segments. If its run is split, each one also goes to `keep`.

    That takes its number, the segment, and its state before it was closed. `resume` gives the state
    so far, if the item starts within a segment.
    """
    item = keys.item

    def empty() -> Softmax:
        return products.empty()._replace(mass=products.no_mass())

    def fold(index: Array, carry: tuple[Softmax, Softmax | None]) -> tuple[Softmax, Softmax | None]:
        total, begun = carry
        start, stop = of_segment(index, item)
        if resume or scoring.window is not None:
            start = jnp.maximum(start, lax.div(item.start, KEYS))
        state = _fold_tiles(start, stop, begun or empty(), products, keys, values, scoring)
        segment = online_softmax.close(state)
        pl.when(item.stride > 0)(lambda: keep(index, segment, state))
        return online_softmax.merge(total, segment), begun and empty()

    products.begin(_saturated(products.load(queries), products.queries.dtype))
    keys.prepare(lax.div(item.start, KEYS))
    first, last = segments.between(item.start, item.stop)
    begun = resume and lax.cond(segments.is_mid_segment(item.start), resume, empty)
    return lax.fori_loop(first, last, fold, (products.empty(), begun))[0]


def _fold_tiles(
    start: Array,
    stop: Array,
    state: Softmax,
    products: Products,
    keys: TileStream,
    values: TileStream,
    scoring: AttentionLogits,
) -> Softmax:
    item, windowed = keys.item, scoring.window is not None

    def fold(tile: Array, state: Softmax) -> Softmax:
        def next_keys() -> None:
            keys.refill(tile, ahead)
            keys.prepare(tile + 1)

        ahead = keys.look_ahead(tile)
        scores = products.score(keys.wait(tile), lambda: values.prepare(tile))
        state, weights = weigh(state, scores, item, tile, scoring)
        ready = values.wait(tile)
        _zero_outside(item, tile, ready, windowed)
        state = products.add(state, weights, ready, next_keys)
        values.refill(tile, ahead)
        return state

    return lax.fori_loop(start, stop, fold, state)


def of_segment(index: Array, item: Items) -> tuple[Array, Array]:
    """The range of a segment's tiles, up to the item's last."""
    stop = jnp.minimum(segments.start_of(index + 1), item.stop)
    return lax.div(segments.start_of(index), KEYS), pl.cdiv(stop, KEYS)


def weigh(
    state: Softmax,
    scores: Float32[Array, "rows keys"],
    item: Items,
    tile: Array,
    scoring: AttentionLogits,
) -> tuple[Softmax, Float32[Array, "rows keys"]]:
    """`online_softmax.weigh`, without the keys after a row's token or before its window."""
    group, scale, window, backend = scoring
    first = item.first - tile * KEYS  # The first token's position, counted from the first key's.

    def hide() -> Array:
        axis = online_softmax.axis_of(state.peak)
        position, key = first + lax.div(_iota(scores, axis), group), _iota(scores, 1 - axis)
        causal = jnp.where(key <= position, scores, -jnp.inf)
        return causal if window is None else jnp.where(position - key < window, causal, -jnp.inf)

    at_edge = first < KEYS - 1
    if window is not None:
        at_edge |= first + item.size > window
    return online_softmax.weigh(state, lax.cond(at_edge, hide, lambda: scores), scale, backend)


def keep_rows(target: Ref, stop: Array, start: Array | None = None) -> None:
    """Zeroes a tile outside its rows `start:stop`, for the tensor cores to read."""

    @pl.loop(0, target.shape[1] // 64)  # In strips, to spare registers.
    def _(i: Array) -> None:
        strip = target.at[:, pl.ds(i * 64, 64)]
        row = _iota(strip, 0)
        inside = row < stop if start is None else (row >= start) & (row < stop)
        strip[...] = jnp.where(inside, strip[...], 0)

    plgpu.commit_smem()


def _zero_outside(item: Items, tile: Array, values: Ref, windowed: bool) -> None:
    """Outside the item's range lies anything, and a weight of zero would not cancel a NaN."""
    stop = item.stop - tile * KEYS
    if windowed:
        start = item.start - tile * KEYS
        pl.when((start > 0) | (stop < KEYS))(lambda: keep_rows(values, stop, start))
    else:
        pl.when(stop < KEYS)(lambda: keep_rows(values, stop))


def _iota(like: Array, axis: int) -> Int32[Array, "rows width"]:
    return plgpu.broadcasted_iota(jnp.int32, like.shape, axis, layout=LAYOUT)


def _saturated(x: BFloat16[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    """A plain cast to float16 would make infinity of what is too large."""
    if x.dtype == dtype:
        return x
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(x.astype(jnp.float32), -largest, largest).astype(dtype)
