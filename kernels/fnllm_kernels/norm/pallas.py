"""One block per token, which holds the whole row in registers."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Float32, Int32

from fnllm_kernels import lanes, mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import Ref


@functools.partial(jax.jit, static_argnames=("eps", "scale_offset", "update_gain", "backend"))
def add_rms_norm(
    residual: Float32[Array, "tokens width"],
    update: BFloat16[Array, "tokens width"],
    scale: BFloat16[Array, " width"] | Float32[Array, " width"],
    update_scale: BFloat16[Array, " width"] | Float32[Array, " width"] | None,
    live: Int32[Array, ""] | None,
    *,
    eps: float,
    scale_offset: float,
    update_gain: float,
    backend: Backend,
) -> tuple[Float32[Array, "tokens width"], BFloat16[Array, "tokens width"]]:
    tokens, width = residual.shape
    mosaic.require_dtype(jnp.float32, residual=residual)
    mosaic.require_dtype(jnp.bfloat16, update=update)
    scales = [x.shape for x in (scale, update_scale) if x is not None]
    if width % 64 or update.shape != residual.shape or set(scales) != {(width,)}:
        raise ValueError(
            "The Pallas norm needs one width, a multiple of 64, but the residual, the update and "
            f"the scales have shapes {residual.shape}, {update.shape} and {scales}."
        )
    load = functools.partial(lanes.load, layout=lanes.row_layout(width))

    def norm(x: Float32[Array, " width"], scale: Float32[Array, " width"]) -> Array:
        gain = scale + scale_offset if scale_offset else scale
        return x * lax.rsqrt((x * x).sum() / width + eps) * gain

    def body(
        residual: Ref, update: Ref, scale: Ref, update_scale: Ref, total: Ref, normed: Ref
    ) -> None:
        token = lax.axis_index("token")
        x, added, scale = load(residual.at[token]), load(update.at[token]), load(scale)
        if update_scale is not None:
            added = norm(added, load(update_scale))
        x += added if update_gain == 1 else added * update_gain
        lanes.store(total.at[token], x)
        lanes.store(normed.at[token], norm(x, scale))

    out_type = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (residual, update))
    return mosaic.launch(
        body, name="add_rms_norm", backend=backend, out_type=out_type, grid={"token": tokens}
    )(residual, update, scale, update_scale)
