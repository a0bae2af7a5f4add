"""The residual sum and the RMS norm that follows it."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels import derivatives
from fnllm_kernels.dispatch import NATIVE, PALLAS, PERSISTENT, PORTABLE_OR_XLA, Backend, Kernel
from fnllm_kernels.norm.portable import rms_norm

KERNEL = Kernel(
    __name__,
    {
        Backend.PORTABLE: PORTABLE_OR_XLA,
        Backend.XLA: PORTABLE_OR_XLA,
        Backend.NATIVE: NATIVE,
        Backend.PALLAS: PALLAS,
        Backend.PERSISTENT: PERSISTENT,
    },
)


def add_rms_norm(
    residual: Float32[Array, "tokens width"],
    update: Float[Array, "tokens width"],
    scale: Float[Array, " width"],
    update_scale: Float[Array, " width"] | None = None,
    *,
    eps: float,
    scale_offset: float = 0.0,
    update_gain: float = 1.0,
    live: Int32[Array, ""] | None,
    backend: Backend,
) -> tuple[Float32[Array, "tokens width"], Float[Array, "tokens width"]]:
    """The sum, and its norm in `update`'s dtype. Rows from `live` on are unspecified.

    With `update_scale`, the update is normed before it is added, and not rounded in between. Then
    `update_gain` multiplies it. A norm multiplies by `scale_offset` plus its scale, summed in
    float32.
    """
    options = {"eps": eps, "scale_offset": scale_offset, "update_gain": update_gain}
    return KERNEL.get("add_rms_norm", backend)(
        residual, update, scale, update_scale, live, **options
    )


@derivatives.differentiates(add_rms_norm)
def _differentiable_add_rms_norm(
    residual: Float32[Array, "tokens width"],
    update: Float[Array, "tokens width"],
    scale: Float[Array, " width"],
    update_scale: Float[Array, " width"] | None = None,
    *,
    eps: float,
    scale_offset: float = 0.0,
    update_gain: float = 1.0,
    live: Int32[Array, ""],
    backend: Backend,
) -> tuple[Float32[Array, "tokens width"], Float[Array, "tokens width"]]:
    """The backward pass keeps the sum, rounded, and not its terms."""
    options: dict[str, Any] = {"eps": eps, "scale_offset": scale_offset}
    exact = functools.partial(add_rms_norm, **options, update_gain=update_gain, backend=backend)
    total, normed = derivatives.constant(exact, residual, update, scale, update_scale, live=live)

    def norm(x: Array, scale: Array) -> Array:
        return derivatives.recomputed(lambda: rms_norm(x.astype(jnp.float32), scale, **options))

    added = update.astype(jnp.float32) if update_scale is None else norm(update, update_scale)
    total = derivatives.with_gradient_of(total, residual + added * update_gain)
    kept = lax.optimization_barrier(total.astype(update.dtype))  # Or XLA would keep the float32.
    return total, derivatives.with_gradient_of(normed, norm(kept, scale).astype(update.dtype))
