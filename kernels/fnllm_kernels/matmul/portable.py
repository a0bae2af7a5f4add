"""XLA's own product, which on a CPU gives a row the same bits in any batch of two or more."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from fnllm_kernels.rows import map_rows, round_to


def matmul(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "outputs inputs"],
    bias: Float[Array, " outputs"] | None,
    dtype: DTypeLike,
) -> Float[Array, "tokens outputs"]:
    padded = jnp.pad(x, ((0, max(0, 2 - len(x))), (0, 0)))
    product = lax.dot_general(
        lax.optimization_barrier(padded),
        weight,
        (((1,), (1,)), ((), ())),
        precision=lax.Precision.HIGHEST,
        preferred_element_type=jnp.float32,
    )
    # Without the barrier, XLA would move the slice into the product and undo the padding.
    product = lax.optimization_barrier(product)[: len(x)]
    return round_to(product if bias is None else product + bias, dtype)


def gated_matmul(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "2*outputs inputs"],
    bias: Float[Array, " 2*outputs"] | None,
    live: Int32[Array, ""],
) -> Float[Array, "tokens outputs"]:
    def activate(row: Float[Array, "1 2*outputs"]) -> Float[Array, "1 outputs"]:
        gate, up = jnp.split(row, 2, axis=-1)
        return jax.nn.silu(gate) * up

    return round_to(map_rows(activate, live, matmul(x, weight, bias, jnp.float32)), x.dtype)
