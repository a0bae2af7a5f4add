"""One block per token, which holds the whole row in registers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Float32

from fnllm_kernels import lanes, mosaic
from fnllm_kernels.backend import Backend


@functools.partial(jax.jit, static_argnames=("eps", "backend"))
def add_rms_norm(
    residual: Float32[Array, "tokens width"],
    update: BFloat16[Array, "tokens width"],
    scale: BFloat16[Array, " width"] | Float32[Array, " width"],
    *,
    eps: float,
    backend: Backend,
) -> tuple[Float32[Array, "tokens width"], BFloat16[Array, "tokens width"]]:
    tokens, width = residual.shape
    mosaic.require_dtype(jnp.float32, residual=residual)
    mosaic.require_dtype(jnp.bfloat16, update=update)
    if width % 64 or update.shape != residual.shape or scale.shape != (width,):
        raise ValueError(
            "The Pallas norm needs one width, a multiple of 64, but the residual, the update and "
            f"the scale have shapes {residual.shape}, {update.shape} and {scale.shape}."
        )
    load = functools.partial(lanes.load, layout=lanes.row_layout(width))

    def body(residual: Any, update: Any, scale: Any, total: Any, normed: Any) -> None:
        token = lax.axis_index("token")
        x, gain = load(residual.at[token]) + load(update.at[token]), load(scale)
        lanes.store(total.at[token], x)
        lanes.store(normed.at[token], x * lax.rsqrt((x * x).sum() / width + eps) * gain)

    out_type = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (residual, update))
    return mosaic.launch(
        body, name="add_rms_norm", backend=backend, out_type=out_type, grid={"token": tokens}
    )(residual, update, scale)
