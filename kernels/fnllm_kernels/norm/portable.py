"""RMS norm, a row at a time or on the whole batch."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.dispatch import Backend
from fnllm_kernels.fixed_order import map_rows, round_to, rows_to_loop


def rms_norm(
    x: Float32[Array, "*batch width"],
    scale: Float[Array, "*#batch width"],
    eps: float,
    scale_offset: float,
) -> Float32[Array, "*batch width"]:
    gain = scale.astype(jnp.float32) + scale_offset if scale_offset else scale
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * gain


def add_rms_norm(
    residual: Float32[Array, "tokens width"],
    update: Float[Array, "tokens width"],
    scale: Float[Array, " width"],
    update_scale: Float[Array, " width"] | None,
    live: Int32[Array, ""] | None,
    *,
    eps: float,
    scale_offset: float,
    update_gain: float,
    backend: Backend,
) -> tuple[Float32[Array, "tokens width"], Float[Array, "tokens width"]]:
    norm = functools.partial(rms_norm, eps=eps, scale_offset=scale_offset)
    added, live = update.astype(jnp.float32), rows_to_loop(live, backend)
    if update_scale is not None:
        added = map_rows(lambda row: norm(row, update_scale), live, added)
    if update_gain != 1:  # In the loop, or XLA could fuse the product and the sum for some shapes.
        added = map_rows(lambda row: row * update_gain, live, added)
    total = residual + added
    normed = map_rows(lambda row: norm(row, scale), live, total)
    return total, round_to(normed, update.dtype)
