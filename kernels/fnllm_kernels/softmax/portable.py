"""Sums over the vocabulary a row at a time, and thresholds by bisection."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from fnllm_kernels.rows import map_rows

INFINITY_BITS = 0x7F800000


def log_sum_exp(logits: Float32[Array, "rows vocab"]) -> Float32[Array, " rows"]:
    return map_rows(lambda row: jax.nn.logsumexp(row, axis=-1), jnp.int32(len(logits)), logits)


def cutoff(
    logits: Float32[Array, "rows vocab"],
    top_k: Int32[Array, " rows"],
    top_p: Float32[Array, " rows"],
) -> Float32[Array, " rows"]:
    def one(row: Array, k: Array, p: Array) -> Float32[Array, "1"]:
        floor = _search(row, jnp.ones_like(row), k[0], wanted=k[0] > 0)
        mass = jnp.where(row >= floor, jnp.exp(row), 0)
        return jnp.maximum(floor, _search(row, mass, p[0] * mass.sum(), wanted=p[0] < 1))[None]

    return map_rows(one, jnp.int32(len(logits)), logits, top_k, top_p)


def _search(
    logits: Float32[Array, "1 vocab"],
    weights: Float32[Array, "1 vocab"],
    goal: Array,
    wanted: Array,
) -> Float32[Array, ""]:
    """The highest threshold that keeps `goal` of the weight, or -inf if none does."""

    # Non-negative floats are ordered as their bit patterns are, so 31 halvings are exact.
    def threshold(bits: Int32[Array, ""]) -> Float32[Array, ""]:
        return -lax.bitcast_convert_type(bits, jnp.float32)

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        enough = jnp.where(logits >= threshold(middle), weights, 0).sum() >= goal
        return jnp.where(enough, low, jnp.minimum(middle + 1, high)), jnp.where(
            enough, middle, high
        )

    bounds = jnp.int32(0), jnp.int32(INFINITY_BITS)
    return threshold(lax.fori_loop(0, jnp.where(wanted, 31, 0), halve, bounds)[1])
