"""One block per token, which holds the whole row in registers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels import intrinsics, lanes, mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import Ref

Row = Float32[Array, " width"]  # Of one token, in `lanes.row_layout`.


@functools.partial(
    jax.jit, static_argnames=("eps", "scale_offset", "update_gain", "subtract_mean", "backend")
)
def add_rms_norm(
    residual: Float32[Array, "tokens width"],
    update: Float[Array, "tokens width"],
    scale: Float[Array, " width"] | None,
    update_scale: Float[Array, " width"] | None,
    bias: Float[Array, " width"] | None,
    total_gain: Float32[Array, " 1"] | None,
    live: Int32[Array, ""] | None,
    *,
    backend: Backend,
    **options: Any,
) -> tuple[Float32[Array, "tokens width"], Float[Array, "tokens width"]]:
    tokens, width = residual.shape
    mosaic.require_dtype(jnp.float32, residual=residual, total_gain=total_gain)
    mosaic.require_half_precision(update=update)
    _check_shapes([residual, update], [scale, update_scale, bias])
    load = functools.partial(lanes.load, layout=lanes.row_layout(width))

    def body(
        residual: Ref, update: Ref, vectors: Ref, total_gain: Ref, total: Ref, normed: Ref
    ) -> None:
        token = lax.axis_index("token")
        x, added = load(residual.at[token]), load(update.at[token])
        update_scale, scale, bias = (None if ref is None else load(ref) for ref in vectors)
        gain = None if total_gain is None else total_gain[0]
        results = add_and_norm(
            x, added, scale, update_scale, bias, gain, width, **options, backend=backend
        )
        for out, result in zip((total, normed), results, strict=True):
            lanes.store(out.at[token], result)

    out_type = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (residual, update))
    return mosaic.launch(
        body, name="add_rms_norm", backend=backend, out_type=out_type, grid={"token": tokens}
    )(residual, update, (update_scale, scale, bias), total_gain)


@functools.partial(jax.jit, static_argnames=("eps", "scale_offset", "backend"))
def rms_norm(
    x: Float[Array, "tokens width"],
    scale: Float[Array, " width"] | None,
    live: Int32[Array, ""] | None,
    *,
    eps: float,
    scale_offset: float,
    backend: Backend,
) -> Float[Array, "tokens width"]:
    tokens, width = x.shape
    mosaic.require_half_precision(x=x)
    _check_shapes([x], [scale])
    load = functools.partial(lanes.load, layout=lanes.row_layout(width))

    def body(x: Ref, scale: Ref, normed: Ref) -> None:
        token = lax.axis_index("token")
        row, gain = load(x.at[token]), None if scale is None else load(scale) + scale_offset
        row = _divide_by_rms(row, width, eps, backend)
        lanes.store(normed.at[token], row if gain is None else row * gain)

    out_type = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return mosaic.launch(
        body, name="rms_norm", backend=backend, out_type=out_type, grid={"token": tokens}
    )(x, scale)


def add_and_norm(
    x: Row,
    update: Row,
    scale: Row | None,
    update_scale: Row | None,
    bias: Row | None,
    total_gain: Float32[Array, ""] | None,
    width: int,
    *,
    eps: float,
    scale_offset: float,
    update_gain: float,
    subtract_mean: bool,
    backend: Backend,
) -> tuple[Row, Row]:
    """The sum and its norm."""
    layout = lanes.row_layout(width)
    times = functools.partial(intrinsics.multiply, layout=layout, backend=backend)

    def factors(x: Row, scale: Row) -> tuple[Row, Row]:
        gain = scale + scale_offset if scale_offset else scale
        return _divide_by_rms(x, width, eps, backend), gain

    if update_scale is not None:
        update = times(*factors(update, update_scale))
    x += update if update_gain == 1 else times(update, jnp.float32(update_gain))
    if total_gain is not None:
        x = times(x, total_gain)
    if scale is None:
        return x, x
    both = factors(_centred(x, width, backend) if subtract_mean else x, scale)
    return x, jnp.multiply(*both) if bias is None else intrinsics.fma(*both, bias, layout, backend)


def _divide_by_rms(x: Row, width: int, eps: float, backend: Backend) -> Row:
    squares = intrinsics.multiply(x, x, lanes.row_layout(width), backend)
    return x * lax.rsqrt(squares.sum() / width + eps)


def _centred(x: Row, width: int, backend: Backend) -> Row:
    """The row less its mean. Its padding stays zero."""
    layout = lanes.row_layout(width)
    total, share = (jnp.full(x.shape, y, jnp.float32) for y in (x.sum(), -1 / width))
    x = intrinsics.fma(total, share, x, layout, backend)
    if len(x) == width:
        return x
    return jnp.where(plgpu.broadcasted_iota(jnp.int32, x.shape, 0, layout=layout) < width, x, 0)


def _check_shapes(rows: list[Array], vectors: list[Array | None]) -> None:
    shapes, weights = [x.shape for x in rows], [x.shape for x in vectors if x is not None]
    if shapes[0][1] % 8 or len(set(shapes)) > 1 or set(weights) - {shapes[0][1:]}:
        raise ValueError(
            "The Pallas norm needs one width, a multiple of 8, but its rows have shapes "
            f"{shapes} and its weights {weights}."
        )
