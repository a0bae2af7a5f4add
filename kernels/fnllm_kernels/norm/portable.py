"""RMS norm, a row at a time."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.rows import map_rows, round_to


def rms_norm(
    x: Float32[Array, "*batch width"], scale: Float[Array, " width"], eps: float
) -> Float32[Array, "*batch width"]:
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * scale


def add_rms_norm(
    residual: Float32[Array, "tokens width"],
    update: Float[Array, "tokens width"],
    scale: Float[Array, " width"],
    eps: float,
    live: Int32[Array, ""],
) -> tuple[Float32[Array, "tokens width"], Float[Array, "tokens width"]]:
    total = residual + update
    normed = map_rows(lambda row: rms_norm(row, scale, eps), live, total)
    return total, round_to(normed, update.dtype)
