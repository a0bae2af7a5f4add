"""One block per token, which holds the whole row in registers."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels import intrinsics, lanes, mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import Ref

Row = Float32[Array, " width"]


@functools.partial(jax.jit, static_argnames=("eps", "scale_offset", "update_gain", "backend"))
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
    tokens, width = residual.shape
    mosaic.require_dtype(jnp.float32, residual=residual)
    mosaic.require_half_precision(update=update)
    scales = [x.shape for x in (scale, update_scale) if x is not None]
    if width % 8 or update.shape != residual.shape or set(scales) != {(width,)}:
        raise ValueError(
            "The Pallas norm needs one width, a multiple of 8, but the residual, the update and "
            f"the scales have shapes {residual.shape}, {update.shape} and {scales}."
        )
    load = functools.partial(lanes.load, layout=lanes.row_layout(width))

    options = {"eps": eps, "scale_offset": scale_offset, "update_gain": update_gain}

    def body(
        residual: Ref, update: Ref, scale: Ref, update_scale: Ref, total: Ref, normed: Ref
    ) -> None:
        token = lax.axis_index("token")
        x, added = load(residual.at[token]), load(update.at[token])
        gain = None if update_scale is None else load(update_scale)
        results = add_and_norm(x, added, load(scale), gain, width, **options, backend=backend)
        for out, result in zip((total, normed), results, strict=True):
            lanes.store(out.at[token], result)

    out_type = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (residual, update))
    return mosaic.launch(
        body, name="add_rms_norm", backend=backend, out_type=out_type, grid={"token": tokens}
    )(residual, update, scale, update_scale)


def add_and_norm(
    x: Row,
    update: Row,
    scale: Row,
    update_scale: Row | None,
    width: int,
    *,
    eps: float,
    scale_offset: float,
    update_gain: float,
    backend: Backend,
) -> tuple[Row, Row]:
    """The sum and its norm, of one token in `lanes.row_layout`."""
    layout = lanes.row_layout(width)
    times = functools.partial(intrinsics.multiply, layout=layout, backend=backend)

    def factors(x: Row, scale: Row) -> tuple[Row, Row]:
        gain = scale + scale_offset if scale_offset else scale
        return x * lax.rsqrt(times(x, x).sum() / width + eps), gain

    if update_scale is not None:
        update = times(*factors(update, update_scale))
    x += update if update_gain == 1 else times(update, jnp.float32(update_gain))
    return x, jnp.multiply(*factors(x, scale))
