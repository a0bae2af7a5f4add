"""The inner loop: a tile of query rows meets one segment's keys and values on the tensor cores."""

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Int32

from fnllm_kernels.attention import online
from fnllm_kernels.attention.device import Ref
from fnllm_kernels.attention.online import Segment, Softmax
from fnllm_kernels.attention.stream import KEYS, Stream
from fnllm_kernels.attention.work import KV_SPLIT, ROWS

LAYOUT = plgpu.Layout.WGMMA


def attend_to_segment(
    index: Array, queries: Ref, keys: Stream, values: Stream, group: int, scale: float
) -> Segment:
    """Prefill and decode share this one loop, so that a compiler cannot round them differently."""
    item = keys.item

    def score(tile: Array, scores: Ref) -> tuple[Float32[Array, "rows keys"], list[Array]]:
        plgpu.wgmma(scores, queries, keys.wait(tile).transpose((1, 0)))
        ahead = keys.look_ahead(tile)  # While the tensor cores are busy.
        return scores[...], ahead

    def add_values(tile: Array, weights: BFloat16[Array, "rows keys"], weighted: Array) -> Array:
        ready, live = values.wait(tile), item.stop - tile * KEYS
        # Past the end lies anything, and a weight of zero would not cancel a NaN.
        pl.when(live < KEYS)(lambda: keep_rows(ready, ready[...], live))
        return pl.run_state(lambda acc: plgpu.wgmma(acc, weights, ready))(plgpu.ACC.init(weighted))

    def fold(tile: Array, state: Softmax) -> Softmax:
        accumulator = plgpu.ACC((ROWS, KEYS), jnp.float32)
        scores, ahead = pl.run_scoped(lambda acc: score(tile, acc), accumulator)
        keys.refill(tile, ahead)
        state, weights = online.weigh(state, _mask(scores, item.first - tile * KEYS, group), scale)
        weighted = add_values(tile, weights, state.weighted)
        values.refill(tile, ahead)
        return state._replace(weighted=weighted)

    start = index * (KV_SPLIT // KEYS)
    stop = jnp.minimum(start + KV_SPLIT // KEYS, pl.cdiv(item.stop, KEYS))
    return online.close(lax.fori_loop(start, stop, fold, empty(queries.shape[1])))


def empty(head_dim: int) -> Softmax:
    def full(value: float, *width: int) -> Array:
        layout = LAYOUT if width else LAYOUT.reduce(1)
        return plgpu.layout_cast(jnp.full((ROWS, *width), value, jnp.float32), layout)

    return Softmax(full(online.NOTHING), full(0), full(0, head_dim))


def keep_rows(target: Ref, tile: BFloat16[Array, "rows head_dim"], live: Array) -> None:
    """Stores `tile` for the tensor cores to read, with zeros from row `live` on."""
    target[...] = jnp.where(_iota(tile, 0) < live, tile, 0)
    plgpu.commit_smem()


def _mask(scores: Float32[Array, "rows keys"], first: Array, group: int) -> Array:
    """Hides later keys. `first` is the first token's position, counted from the first key's."""

    def hide() -> Array:
        position = first + lax.div(_iota(scores, 0), group)
        return jnp.where(_iota(scores, 1) <= position, scores, -jnp.inf)

    return lax.cond(first < KEYS - 1, hide, lambda: scores)


def _iota(like: Array, axis: int) -> Int32[Array, "rows width"]:
    return plgpu.broadcasted_iota(jnp.int32, like.shape, axis, layout=LAYOUT)
