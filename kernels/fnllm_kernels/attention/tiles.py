"""The inner loop: a tile of query rows meets one segment's keys and values on the tensor cores."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Int32

from fnllm_kernels.attention import online, segments
from fnllm_kernels.attention.device import Ref
from fnllm_kernels.attention.online import Segment, Softmax
from fnllm_kernels.attention.stream import KEYS, Stream
from fnllm_kernels.attention.work import ROWS, Items

LAYOUT = plgpu.Layout.WGMMA


class Scoring(NamedTuple):
    """What is static in how a row weighs the keys."""

    group: int  # The rows of one token.
    scale: float
    window: int | None


def attend_to_segment(
    index: Array, queries: Ref, keys: Stream, values: Stream, scoring: Scoring
) -> Segment:
    """Prefill and decode share this one loop, so that a compiler cannot round them differently."""
    item, windowed = keys.item, scoring.window is not None

    def score(tile: Array, scores: Ref) -> tuple[Float32[Array, "rows keys"], list[Array]]:
        plgpu.wgmma(scores, queries, keys.wait(tile).transpose((1, 0)))
        ahead = keys.look_ahead(tile)  # While the tensor cores are busy.
        return scores[...], ahead

    def fold(tile: Array, state: Softmax) -> Softmax:
        accumulator = plgpu.ACC((ROWS, KEYS), jnp.float32)
        scores, ahead = pl.run_scoped(lambda acc: score(tile, acc), accumulator)
        keys.refill(tile, ahead)
        state, weights = online.weigh(state, mask(scores, item, tile, scoring), scoring.scale)
        ready = values.wait(tile)
        _zero_outside(item, tile, ready, windowed)
        weighted = add_values(state.weighted, weights, ready)
        values.refill(tile, ahead)
        return state._replace(weighted=weighted)

    start, stop = of_segment(index, item)
    if windowed:
        start = jnp.maximum(start, lax.div(item.start, KEYS))
    return online.close(lax.fori_loop(start, stop, fold, empty(queries.shape[1])))


def of_segment(index: Array, item: Items) -> tuple[Array, Array]:
    """The range of a segment's tiles, up to the item's last."""
    stop = jnp.minimum(segments.start_of(index + 1), item.stop)
    return lax.div(segments.start_of(index), KEYS), pl.cdiv(stop, KEYS)


def add_values(weighted: Array, weights: BFloat16[Array, "rows keys"], values: Ref) -> Array:
    return pl.run_state(lambda acc: plgpu.wgmma(acc, weights, values))(plgpu.ACC.init(weighted))


def empty(head_dim: int) -> Softmax:
    def full(value: float, *width: int) -> Array:
        layout = LAYOUT if width else LAYOUT.reduce(1)
        return plgpu.layout_cast(jnp.full((ROWS, *width), value, jnp.float32), layout)

    return Softmax(full(online.NOTHING), full(0), full(0, head_dim))


def keep_rows(
    target: Ref, tile: BFloat16[Array, "rows head_dim"], stop: Array, start: Array | None = None
) -> None:
    """Stores `tile` for the tensor cores to read, with zeros outside its rows `start:stop`."""
    row = _iota(tile, 0)
    kept = jnp.where(row < stop, tile, 0)
    target[...] = kept if start is None else jnp.where(row >= start, kept, 0)
    plgpu.commit_smem()


def _zero_outside(item: Items, tile: Array, values: Ref, windowed: bool) -> None:
    """Outside the item's range lies anything, and a weight of zero would not cancel a NaN."""
    stop = item.stop - tile * KEYS
    if windowed:
        start = item.start - tile * KEYS
        pl.when((start > 0) | (stop < KEYS))(lambda: keep_rows(values, values[...], stop, start))
    else:
        pl.when(stop < KEYS)(lambda: keep_rows(values, values[...], stop))


def mask(scores: Float32[Array, "rows keys"], item: Items, tile: Array, scoring: Scoring) -> Array:
    """Hides the keys after each row's token, and those before its window."""
    group, _, window = scoring
    first = item.first - tile * KEYS  # The first token's position, counted from the first key's.

    def hide() -> Array:
        position, key = first + lax.div(_iota(scores, 0), group), _iota(scores, 1)
        causal = jnp.where(key <= position, scores, -jnp.inf)
        return causal if window is None else jnp.where(position - key < window, causal, -jnp.inf)

    at_edge = first < KEYS - 1
    if window is not None:
        at_edge |= first + item.size > window
    return lax.cond(at_edge, hide, lambda: scores)


def _iota(like: Array, axis: int) -> Int32[Array, "rows width"]:
    return plgpu.broadcasted_iota(jnp.int32, like.shape, axis, layout=LAYOUT)
