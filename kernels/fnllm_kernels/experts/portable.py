"""Routing and the sum over a token's experts, a row at a time."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.dispatch import Backend
from fnllm_kernels.experts import alignment
from fnllm_kernels.experts.routing import ExpertChoice, Routing, choose
from fnllm_kernels.fixed_order import map_rows, round_to, rows_to_loop
from fnllm_kernels.matmul import matmul
from fnllm_kernels.matmul.portable import TILE


def route(
    routing: Routing,
    x: Float[Array, "tokens width"],
    router: Float[Array, "outputs width"],
    bias: Float32[Array, " outputs"] | None,
    live: Int32[Array, ""] | None,
    logit_bias: Float[Array, " outputs"] | None = None,
    gains: Float[Array, " outputs"] | None = None,
    backend: Backend = Backend.PORTABLE,
) -> ExpertChoice:
    logits = matmul(x, router, logit_bias, dtype=jnp.float32, live=live, backend=backend)
    index = jnp.arange(logits.shape[1], dtype=jnp.float32)

    def one(logits: Float32[Array, " outputs"]) -> ExpertChoice:
        return ExpertChoice(*map(jnp.stack, choose(routing, logits, bias, index, gains=gains)))

    return map_rows(jax.vmap(one), rows_to_loop(live, backend), logits)


def align(
    expert: Int32[Array, "tokens chosen"], live: Int32[Array, ""] | int, held: int, experts: int
) -> alignment.Alignment:
    return alignment.by_expert(expert, live, held, experts, TILE)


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
