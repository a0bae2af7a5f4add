"""The weights of the chosen experts in plain JAX, for their derivatives."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.experts.routing import Routing, weights_of
from fnllm_kernels.matmul.differentiable import matmul


def routing_weights(
    routing: Routing,
    x: Float[Array, "tokens width"],
    router: Float[Array, "outputs width"],
    expert: Int32[Array, "tokens chosen"],
    logit_bias: Float[Array, " outputs"] | None,
    gains: Float[Array, " outputs"] | None,
) -> Float32[Array, "tokens chosen+1"]:
    """For the exact kernel's choice of experts, since these logits round differently."""
    logits = matmul(x.astype(jnp.float32), router, logit_bias, None, None, None, dtype=jnp.float32)
    return jax.vmap(functools.partial(weights_of, routing, gains=gains))(logits, expert)
