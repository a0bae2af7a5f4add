"""One block per token and one warp per head, writing into the arena in place."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float, Float32, Int32

from fnllm_kernels import lanes, mosaic
from fnllm_kernels.backend import Backend
from fnllm_kernels.paging import Arena

HEAD_DIMS = (64, 128, 256)

# The first and the second half of some heads, so that a lane holds both elements of a pair.
Halves = list[Float32[Array, "heads head_dim/2"]]


@functools.partial(jax.jit, static_argnames=("eps", "scale_offset", "backend"))
def rotate_and_store(
    qkv: BFloat16[Array, "tokens heads+2*kv_heads head_dim"],
    qk_scale: Float[Array, "2 head_dim"] | None,
    cos_sin: Float32[Array, "tokens 2 head_dim/2"],
    arena: Arena,
    layer: Int32[Array, ""],
    sheet: Int32[Array, " tokens"],
    offset: Int32[Array, " tokens"],
    live: Int32[Array, ""],
    *,
    eps: float,
    scale_offset: float,
    backend: Backend,
) -> tuple[BFloat16[Array, "tokens heads head_dim"], Arena]:
    _check(qkv, cos_sin, arena)
    tokens, all_heads, head_dim = qkv.shape
    sheets, _, kv_heads, _, _ = arena.shape
    heads = all_heads - 2 * kv_heads
    pages = jax.new_ref(arena)

    def body(
        qkv: Any, qk_scale: Any, cos_sin: Any, scalars: Any, slots: Any, pages: Any, queries: Any
    ) -> None:
        token = lax.axis_index("token")
        # A store waits for the whole block, so all the loads come first and overlap.
        layer, live = (ref[0] for ref in scalars)
        first, offset = (ref[token] for ref in slots)
        q = _load(qkv.at[token, :heads])
        k = _load(qkv.at[token, heads : heads + kv_heads])
        v = _load(qkv.at[token, heads + kv_heads :])
        if qk_scale is not None:
            q = _normalize(q, qk_scale.at[0], eps, scale_offset)
            k = _normalize(k, qk_scale.at[1], eps, scale_offset)
        q, k = _rotate(q, cos_sin.at[token]), _rotate(k, cos_sin.at[token])
        _store(queries.at[token], q)

        @pl.when((token < live) & (first >= 0) & (first < sheets - layer))
        def _() -> None:
            _store(pages.at[first + layer, 0, :, offset], k)
            _store(pages.at[first + layer, 1, :, offset], v)

    queries = mosaic.launch(
        body,
        name="rotate_and_store",
        backend=backend,
        out_type=jax.ShapeDtypeStruct((tokens, heads, head_dim), qkv.dtype),
        grid={"token": tokens},
    )(qkv, qk_scale, cos_sin, (layer[None], live[None]), (sheet, offset), pages)
    return queries, jax.freeze(pages)


def _normalize(x: Halves, scale: Any, eps: float, scale_offset: float) -> Halves:
    low, high = x
    mean_square = (low * low + high * high).sum(axis=1) / scale.shape[0]
    factor = _spread(lax.rsqrt(mean_square + eps), 0, low.shape)
    gains = [_load_for_all(scale.at[half], low.shape) for half in _halves(scale)]
    if scale_offset:
        gains = [gain + scale_offset for gain in gains]
    return [part * factor * gain for part, gain in zip(x, gains, strict=True)]


def _rotate(x: Halves, cos_sin: Any) -> Halves:
    low, high = x
    cos, sin = (_load_for_all(cos_sin.at[i], low.shape) for i in range(2))
    return [low * cos - high * sin, high * cos + low * sin]


def _halves(ref: Any) -> tuple[slice, slice]:
    middle = ref.shape[-1] // 2
    return slice(None, middle), slice(middle, None)


def _load(ref: Any) -> Halves:
    heads, head_dim = ref.shape
    if heads == 1:  # JAX 0.10 cannot address a strided matrix of one row, so it goes as a vector.
        return [_load_for_all(ref.at[0, half], (1, head_dim // 2)) for half in _halves(ref)]
    layout = lanes.matrix_layout(heads, head_dim // 2)
    return [lanes.load(ref.at[:, half], layout) for half in _halves(ref)]


def _store(ref: Any, x: Halves) -> None:
    for half, part in zip(_halves(ref), x, strict=True):
        if len(part) == 1:
            lanes.store(ref.at[0, half], part.max(axis=0))
        else:
            lanes.store(ref.at[:, half], part)


def _load_for_all(ref: Any, shape: tuple[int, ...]) -> Float32[Array, "heads head_dim/2"]:
    """Loads one vector, for every head."""
    return _spread(lanes.load(ref, lanes.matrix_layout(*shape).reduce(0)), 1, shape)


def _spread(x: Array, axis: int, shape: tuple[int, ...]) -> Float32[Array, "heads head_dim/2"]:
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [axis]), lanes.matrix_layout(*shape))


def _check(qkv: Array, cos_sin: Array, arena: Arena) -> None:
    mosaic.require_dtype(jnp.bfloat16, qkv=qkv, arena=arena)
    mosaic.require_dtype(jnp.float32, cos_sin=cos_sin)
    tokens, all_heads, head_dim = qkv.shape
    if head_dim not in HEAD_DIMS:
        raise ValueError(f"The Pallas rotary kernel takes head sizes {HEAD_DIMS}, not {head_dim}.")
    fits_arena = all_heads > 2 * arena.shape[2] and head_dim == arena.shape[4]
    if not fits_arena or cos_sin.shape != (tokens, 2, head_dim // 2):
        raise ValueError(
            f"Heads of shape {qkv.shape} do not match angles of shape {cos_sin.shape} and an arena "
            f"of shape {arena.shape}."
        )
