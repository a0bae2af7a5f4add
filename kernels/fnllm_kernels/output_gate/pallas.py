"""One block per token and one warp per small group, or one block per large group."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels import lanes, mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.output_gate.kinds import OutputGate

SMALL_SIZES = range(32, 129, 16)

Values = Float32[Array, "*shape"]


@functools.partial(jax.jit, static_argnames=("gate", "eps", "backend"))
def gate_output(
    x: Float[Array, "tokens groups size"],
    projected: Float[Array, "tokens columns"],
    scale: Float[Array, " scales"] | None,
    live: Int32[Array, ""] | None,
    *,
    gate: OutputGate,
    eps: float,
    backend: Backend,
) -> Float[Array, "tokens groups size"]:
    mosaic.require_half_precision(x=x, projected=projected)
    (tokens, groups, size), columns = x.shape, projected.shape[1]
    launch = functools.partial(mosaic.launch, name="gate_output", backend=backend)
    if scale is not None and groups > 1 and size in SMALL_SIZES and columns % size == 0:
        body = functools.partial(_small_groups, gate, eps)
        return launch(
            body, out_type=jax.ShapeDtypeStruct(x.shape, x.dtype), grid={"token": tokens}
        )(x, projected.reshape(tokens, -1, size), scale.reshape(-1, size))
    if scale is None:  # With no norm, the groups do not matter.
        groups, size = 1, groups * size
    if size % 8 or columns % 8:
        raise ValueError(
            f"The Pallas gate needs groups and rows in multiples of 8, not {size} and {columns}."
        )
    rows = jax.ShapeDtypeStruct((tokens, groups * size), x.dtype)
    body = functools.partial(_large_group, gate, eps, size)
    return launch(body, out_type=rows, grid={"token": tokens, "group": groups})(
        x.reshape(rows.shape), projected, scale
    ).reshape(x.shape)


def _small_groups(
    gate: OutputGate, eps: float, x: Ref, projected: Ref, scale: Ref, out: Ref
) -> None:
    token, shape = lax.axis_index("token"), x.shape[1:]
    load = functools.partial(lanes.load, layout=lanes.matrix_layout(*shape))
    gain = load(scale) if scale.shape == shape else lanes.load_for_all(scale.at[0], shape)

    def norm(x: Values) -> Values:
        return x * lanes.spread(lax.rsqrt((x * x).sum(axis=1) / shape[1] + eps), 0, shape) * gain

    raw = load(projected.at[token, pl.ds(projected.shape[1] - shape[0], shape[0])])
    lanes.store(out.at[token], _apply(gate, norm, load(x.at[token]), raw))


def _large_group(
    gate: OutputGate, eps: float, size: int, x: Ref, projected: Ref, scale: Ref, out: Ref
) -> None:
    token, first = lax.axis_index("token"), lax.axis_index("group") * size
    load, own = functools.partial(lanes.load, layout=lanes.row_layout(size)), pl.ds(first, size)

    def norm(x: Values) -> Values:
        if scale is None:
            return x
        gain = load(scale if scale.shape == (size,) else scale.at[own])
        return x * lax.rsqrt((x * x).sum() / size + eps) * gain

    raw = load(projected.at[token, pl.ds(projected.shape[1] - x.shape[1] + first, size)])
    lanes.store(out.at[token, own], _apply(gate, norm, load(x.at[token, own]), raw))


def _apply(gate: OutputGate, norm: Callable[[Values], Values], x: Values, raw: Values) -> Values:
    is_silu = gate in (OutputGate.SILU_THEN_NORM, OutputGate.NORM_THEN_SILU)
    opening = (raw if is_silu else 1.0) / (1 + jnp.exp(-raw))
    return norm(x * opening) if gate is OutputGate.SILU_THEN_NORM else norm(x) * opening
