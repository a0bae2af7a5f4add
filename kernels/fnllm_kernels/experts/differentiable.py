"""The portable functions on whole arrays, with tiles as large as an expert's mean load."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.experts import alignment, portable
from fnllm_kernels.experts.routing import Routing, weights_of
from fnllm_kernels.matmul.differentiable import matmul

combine = portable.combine


def routing_weights(
    routing: Routing,
    x: Float[Array, "tokens width"],
    router: Float[Array, "outputs width"],
    expert: Int32[Array, "tokens chosen"],
) -> Float32[Array, "tokens chosen+1"]:
    """For the exact kernel's choice of experts, since these logits round differently."""
    logits = matmul(x.astype(jnp.float32), router, None, None, None, None, dtype=jnp.float32)
    return jax.vmap(functools.partial(weights_of, routing))(logits, expert)


def align(
    expert: Int32[Array, "tokens chosen"], live: Int32[Array, ""] | int, held: int, experts: int
) -> alignment.Alignment:
    size = alignment.tile_size(expert.size / experts)
    return alignment.by_expert(expert, live, held, experts, size)
