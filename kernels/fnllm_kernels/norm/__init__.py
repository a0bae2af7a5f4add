"""The residual sum and the norm that follows it, and an RMS norm by itself."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels import derivatives
from fnllm_kernels.dispatch import NATIVE, PALLAS, PERSISTENT, PORTABLE_OR_XLA, Backend, Kernel
from fnllm_kernels.norm.portable import normalize

KERNEL = Kernel(
    __name__,
    {
        Backend.PORTABLE: PORTABLE_OR_XLA,
        Backend.XLA: PORTABLE_OR_XLA,
        Backend.NATIVE: NATIVE,
        Backend.PALLAS: PALLAS,
        Backend.PERSISTENT: PERSISTENT,
        Backend.DIFFERENTIABLE: PORTABLE_OR_XLA,
    },
)


def add_rms_norm(
    residual: Float32[Array, "tokens width"],
    update: Float[Array, "tokens width"],
    scale: Float[Array, " width"] | None,
    update_scale: Float[Array, " width"] | None = None,
    *,
    bias: Float[Array, " width"] | None = None,
    total_gain: Float32[Array, " 1"] | None = None,
    eps: float,
    scale_offset: float = 0.0,
    update_gain: float = 1.0,
    subtract_mean: bool = False,
    live: Int32[Array, ""] | None,
    backend: Backend,
) -> tuple[Float32[Array, "tokens width"], Float[Array, "tokens width"]]:
    """The sum, and its norm in `update`'s dtype. Rows from `live` on are unspecified.

    With `update_scale`, the update is RMS-normed before it is added, and not rounded in between.
    Then `update_gain` multiplies the update, and `total_gain` the sum. A norm multiplies by
    `scale_offset` plus its scale, summed in float32.

    `subtract_mean` and `bias` make the sum's norm a LayerNorm. With no `scale` the sum has no norm,
    and is only rounded.
    """
    if scale is None and (subtract_mean or bias is not None):
        raise ValueError("`bias` and `subtract_mean` are parts of a norm, but `scale` is None.")
    if total_gain is not None and total_gain.shape != (1,):
        raise ValueError(f"`total_gain` has shape {total_gain.shape}, not (1,).")
    args = residual, update, scale, update_scale, bias, total_gain, live
    options = {"eps": eps, "scale_offset": scale_offset, "update_gain": update_gain}
    return KERNEL.get("add_rms_norm", backend)(*args, **options, subtract_mean=subtract_mean)


def rms_norm(
    x: Float[Array, "tokens width"],
    scale: Float[Array, " width"] | None,
    *,
    eps: float,
    scale_offset: float = 0.0,
    live: Int32[Array, ""] | None,
    backend: Backend,
) -> Float[Array, "tokens width"]:
    """In float32, rounded once. With no `scale` it is one. Rows from `live` on are unspecified."""
    if scale is None and scale_offset:
        raise ValueError(f"`scale_offset` is {scale_offset}, but `scale` is None.")
    return KERNEL.get("rms_norm", backend)(x, scale, live, eps=eps, scale_offset=scale_offset)


@derivatives.differentiates(add_rms_norm)
def _differentiable_add_rms_norm(
    residual: Float32[Array, "tokens width"],
    update: Float[Array, "tokens width"],
    scale: Float[Array, " width"] | None,
    update_scale: Float[Array, " width"] | None = None,
    *,
    bias: Float[Array, " width"] | None = None,
    total_gain: Float32[Array, " 1"] | None = None,
    eps: float,
    scale_offset: float = 0.0,
    update_gain: float = 1.0,
    subtract_mean: bool = False,
    live: Int32[Array, ""],
    backend: Backend,
) -> tuple[Float32[Array, "tokens width"], Float[Array, "tokens width"]]:
    """The backward pass keeps the sum, rounded, and not its terms."""
    options: dict[str, Any] = {"eps": eps, "scale_offset": scale_offset}
    layer_norm: dict[str, Any] = {"bias": bias, "subtract_mean": subtract_mean}
    exact = functools.partial(add_rms_norm, **options, update_gain=update_gain, backend=backend)
    total, normed = derivatives.constant(
        exact, residual, update, scale, update_scale, **layer_norm, total_gain=total_gain, live=live
    )

    def norm(x: Array, scale: Array, **more: Any) -> Array:
        return derivatives.recomputed(
            lambda: normalize(x.astype(jnp.float32), scale, **options, **more)
        )

    added = update.astype(jnp.float32) if update_scale is None else norm(update, update_scale)
    plain = residual + added * update_gain
    total = derivatives.with_gradient_of(total, plain if total_gain is None else plain * total_gain)
    kept = lax.optimization_barrier(total.astype(update.dtype))  # Or XLA would keep the float32.
    plain = kept if scale is None else norm(kept, scale, **layer_norm).astype(update.dtype)
    return total, derivatives.with_gradient_of(normed, plain)
