"""XLA's own product, on tiles of one shape, since it picks its order of summation by shape."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from fnllm_kernels.matmul.activations import Activation
from fnllm_kernels.rows import map_rows, round_to

TILE = 8

_ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    Activation.SILU: jax.nn.silu,
    Activation.GELU_TANH: functools.partial(jax.nn.gelu, approximate=True),
}


def matmul(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "outputs inputs"],
    bias: Float[Array, " outputs"] | None,
    dtype: DTypeLike,
) -> Float[Array, "tokens outputs"]:
    def multiply(tile: Float[Array, "tile inputs"]) -> Float[Array, "tile outputs"]:
        # With the weights on the left XLA reads them where they lie, instead of repacking them. The
        # barriers keep it from folding the padding or the transpose into the product.
        product = lax.dot_general(
            weight,
            lax.optimization_barrier(tile),
            (((1,), (1,)), ((), ())),
            precision=lax.Precision.HIGHEST,
            preferred_element_type=jnp.float32,
        )
        return lax.optimization_barrier(product).T

    tiles = jnp.pad(x, ((0, -len(x) % TILE), (0, 0))).reshape(-1, TILE, x.shape[1])
    product = lax.map(multiply, tiles).reshape(-1, len(weight))[: len(x)]
    return round_to(product if bias is None else product + bias, dtype)


def gated_matmul(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "2*outputs inputs"],
    bias: Float[Array, " 2*outputs"] | None,
    activation: Activation,
    live: Int32[Array, ""],
) -> Float[Array, "tokens outputs"]:
    def activate(row: Float[Array, "1 2*outputs"]) -> Float[Array, "1 outputs"]:
        gate, up = jnp.split(row, 2, axis=-1)
        return _ACTIVATIONS[activation](gate) * up

    return round_to(map_rows(activate, live, matmul(x, weight, bias, jnp.float32)), x.dtype)
