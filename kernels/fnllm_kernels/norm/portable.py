"""The norms, a row at a time or on the whole batch."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.dispatch import Backend
from fnllm_kernels.fixed_order import map_rows, round_to, rows_to_loop


def normalize(
    x: Float32[Array, "*batch width"],
    scale: Float[Array, "*#batch width"] | None,
    eps: float,
    scale_offset: float = 0.0,
    bias: Float[Array, " width"] | None = None,
    subtract_mean: bool = False,
) -> Float32[Array, "*batch width"]:
    if scale is not None and scale_offset:
        scale = scale.astype(jnp.float32) + scale_offset
    if subtract_mean:
        x = x - jnp.mean(x, axis=-1, keepdims=True)
    x = x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


def add_rms_norm(
    residual: Float32[Array, "tokens width"],
    update: Float[Array, "tokens width"],
    scale: Float[Array, " width"] | None,
    update_scale: Float[Array, " width"] | None,
    bias: Float[Array, " width"] | None,
    total_gain: Float32[Array, " 1"] | None,
    live: Int32[Array, ""] | None,
    *,
    eps: float,
    scale_offset: float,
    update_gain: float,
    subtract_mean: bool,
    backend: Backend,
) -> tuple[Float32[Array, "tokens width"], Float[Array, "tokens width"]]:
    norm = functools.partial(normalize, eps=eps, scale_offset=scale_offset)
    added, live = update.astype(jnp.float32), rows_to_loop(live, backend)
    if update_scale is not None:
        added = map_rows(lambda row: norm(row, update_scale), live, added)
    if update_gain != 1:  # In the loop, or XLA could fuse the product and the sum for some shapes.
        added = map_rows(lambda row: row * update_gain, live, added)
    total = residual + added
    if total_gain is not None:  # Likewise, since the next layer adds to this product.
        total = map_rows(lambda row: row * total_gain, live, total)
    last = functools.partial(norm, scale=scale, bias=bias, subtract_mean=subtract_mean)
    return total, round_to(total if scale is None else map_rows(last, live, total), update.dtype)


def rms_norm(
    x: Float[Array, "tokens width"],
    scale: Float[Array, " width"] | None,
    live: Int32[Array, ""] | None,
    *,
    eps: float,
    scale_offset: float,
    backend: Backend,
) -> Float[Array, "tokens width"]:
    norm = functools.partial(normalize, scale=scale, eps=eps, scale_offset=scale_offset)
    return round_to(map_rows(norm, rows_to_loop(live, backend), x.astype(jnp.float32)), x.dtype)
