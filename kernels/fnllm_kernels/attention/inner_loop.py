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
    keep: Callable[[Array, Segment], None],
) -> Softmax:
    """Merges the item's segments. If its run is split, each also goes to `keep` with its slot."""
    item = keys.item

    def fold(index: Array, total: Softmax) -> Softmax:
        segment = _attend_to_segment(index, products, keys, values, scoring)
        pl.when(item.stride > 0)(lambda: keep(item.slot + index * item.stride, segment))
        return online_softmax.merge(total, segment)

    products.begin(_saturated(products.load(queries), products.queries.dtype))
    keys.prepare(lax.div(item.start, KEYS))
    return lax.fori_loop(*segments.between(item.start, item.stop), fold, products.empty())


def _attend_to_segment(
    index: Array, products: Products, keys: TileStream, values: TileStream, scoring: AttentionLogits
) -> Segment:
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

    start, stop = of_segment(index, item)
    if windowed:
        start = jnp.maximum(start, lax.div(item.start, KEYS))
    empty = products.empty()._replace(mass=products.no_mass())
    return online_softmax.close(lax.fori_loop(start, stop, fold, empty))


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
