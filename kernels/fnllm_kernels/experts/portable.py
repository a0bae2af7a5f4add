"""Routing and the sum over a token's experts, a row at a time."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.experts.routing import Choice, Routing, choose
from fnllm_kernels.rows import map_rows, round_to


def route(
    routing: Routing,
    logits: Float32[Array, "tokens outputs"],
    bias: Float32[Array, " outputs"] | None,
    live: Int32[Array, ""] | None,
) -> Choice:
    index = jnp.arange(logits.shape[1], dtype=jnp.float32)

    def one(logits: Float32[Array, " outputs"]) -> Choice:
        return Choice(*map(jnp.stack, choose(routing, logits, bias, index)))

    return map_rows(jax.vmap(one), live, logits)


def combine(
    outputs: Float[Array, "rows width"],
    row: Int32[Array | np.ndarray, "tokens chosen"],
    weight: Float32[Array, "tokens chosen+1"],
    shared: Float[Array, "tokens width"] | None,
    live: Int32[Array, ""] | None,
) -> Float[Array, "tokens width"]:
    def add(terms: Float32[Array, "rows terms width"], weight: Float32[Array, "rows _"]) -> Array:
        return sum(terms[:, i] * weight[:, i, None] for i in range(terms.shape[1]))  # type: ignore[return-value]

    terms = jnp.where(row[..., None] >= 0, jnp.asarray(outputs)[row], 0)
    if shared is not None:
        terms = jnp.concatenate([terms, shared[:, None]], axis=1)
    return round_to(map_rows(add, live, terms.astype(jnp.float32), weight), outputs.dtype)
