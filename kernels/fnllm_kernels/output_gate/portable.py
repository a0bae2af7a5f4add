"""The gate and its norm, a row at a time or on the whole batch."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.dispatch import Backend
from fnllm_kernels.fixed_order import map_rows, round_to, rows_to_loop
from fnllm_kernels.norm.portable import normalize
from fnllm_kernels.output_gate.kinds import OutputGate

Row = Float32[Array, "rows groups size"]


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
    (_, groups, size), live = x.shape, rows_to_loop(live, backend)

    def norm(x: Row) -> Row:
        return x if scale is None else normalize(x, scale.reshape(-1, size), eps, 0.0)

    def apply(x: Row, raw: Row) -> Row:
        if gate is OutputGate.SILU_THEN_NORM:
            return norm(x * jax.nn.silu(raw))
        return norm(x) * (jax.nn.silu if gate is OutputGate.NORM_THEN_SILU else jax.nn.sigmoid)(raw)

    raw = projected[:, -groups * size :].reshape(x.shape)
    return round_to(map_rows(apply, live, x.astype(jnp.float32), raw.astype(jnp.float32)), x.dtype)
