"""The arithmetic that fixes a row's bits: tiles fold into a segment, and segments into a total.

Scores are in base 2. Every function takes a tile of rows, or one row with scalar statistics.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Float32

LOG2_E = math.log2(math.e)
NOTHING = -1e30  # The peak of no scores: finite, so that it can be subtracted from itself.


class Softmax(NamedTuple):
    """A weighted sum of values under way. The weights are relative to `2 ** peak`."""

    peak: Float32[Array, "*rows"]
    mass: Float32[Array, "*rows"]
    weighted: Float32[Array, "*rows head_dim"]


class Segment(NamedTuple):
    """Attention over one segment alone, rounded alike whether or not it passes through memory."""

    log_mass: Float32[Array, "*rows"]
    mean: BFloat16[Array, "*rows head_dim"]


def weigh(
    state: Softmax, scores: Float32[Array, "rows keys"], scale: float
) -> tuple[Softmax, BFloat16[Array, "rows keys"]]:
    """Takes in a tile's scores, leaving the caller to add its values with the weights returned.

    A row whose scores are all -inf keeps its bits.
    """
    peak = jnp.maximum(state.peak, scores.max(axis=1) * (scale * LOG2_E))
    decay = jnp.exp2(state.peak - peak)
    weights = jnp.exp2(scores * (scale * LOG2_E) - _along(peak, scores))
    mass = state.mass * decay + weights.sum(axis=1)
    weighted = state.weighted * _along(decay, state.weighted)
    return Softmax(peak, mass, weighted), weights.astype(jnp.bfloat16)


def close(state: Softmax) -> Segment:
    """A row that saw no key gets a segment that `merge` ignores, before a real one or after."""
    state = state._replace(mass=jnp.maximum(state.mass, 1e-30))
    return Segment(state.peak + jnp.log(state.mass) * LOG2_E, mean(state))


def merge(total: Softmax, segment: Segment) -> Softmax:
    """Adds the next segment.

    Two kernels do this, and a compiler may fuse a product into a sum in only one of them. So every
    product here is exact: `decay` is a power of two, and 16 bits of weight meet 8 bits of value.
    """
    peak = jnp.maximum(total.peak, lax.round(segment.log_mass, lax.RoundingMethod.TO_NEAREST_EVEN))
    decay = jnp.exp2(total.peak - peak)
    bits = lax.bitcast_convert_type(jnp.exp2(segment.log_mass - peak), jnp.int32)
    weight = lax.bitcast_convert_type(bits & -256, jnp.float32)
    values = segment.mean.astype(jnp.float32)
    weighted = total.weighted * _along(decay, values) + values * _along(weight, values)
    return Softmax(peak, total.mass * decay + weight, weighted)


def mean(state: Softmax) -> BFloat16[Array, "*rows head_dim"]:
    return (state.weighted * _along(1 / state.mass, state.weighted)).astype(jnp.bfloat16)


def _along(column: Float32[Array, "*rows"], like: Array) -> Float32[Array, "*rows width"]:
    return lax.broadcast_in_dim(column, like.shape, range(column.ndim))
