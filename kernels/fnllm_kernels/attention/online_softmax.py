"""The arithmetic that fixes a row's bits: tiles fold into a segment, and segments into a total.

Scores are in base 2. Every function takes a tile whose rows lie along either axis, or one row with
scalar statistics. Several kernels do this, and a compiler may fuse a product into a sum in only
some of them. So each such product is exact, or fused or rounded explicitly.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from fnllm_kernels import intrinsics, lanes
from fnllm_kernels.attention.block_shapes import ROWS
from fnllm_kernels.dispatch import Backend

LOG2_E = math.log2(math.e)
NOTHING = -1e30  # The peak of no scores: finite, so that it can be subtracted from itself.
LAYOUT = plgpu.Layout.WGMMA


class Softmax(NamedTuple):
    """A weighted sum of values under way. The weights are relative to `2 ** peak`."""

    peak: Float32[Array, "*rows"]
    mass: Float32[Array, "*rows"]  # Or a tile of its copies, if the tensor cores sum it.
    weighted: Float32[Array, "*rows head_dim"]


class Segment(NamedTuple):
    """Attention over one segment alone, rounded alike whether or not it passes through memory."""

    log_mass: Float32[Array, "*rows"]
    mean: Float[Array, "*rows head_dim"]


def with_sinks(empty: Softmax, sinks: Float32[Array, "*rows"] | None) -> Softmax:
    """A total of no segments, with a logit that has no value. `merge` needs a whole peak."""
    if sinks is None:
        return empty
    logit = _shortened(jnp.maximum(sinks * LOG2_E, NOTHING), 1)
    peak = lax.round(logit, lax.RoundingMethod.TO_NEAREST_EVEN)
    return empty._replace(peak=peak, mass=jnp.exp2(logit - peak))


def weigh(
    state: Softmax, scores: Float32[Array, "rows keys"], scale: float, backend: Backend
) -> tuple[Softmax, Float32[Array, "rows keys"]]:
    """Takes in a tile's scores, leaving the caller to add the weights returned, and its values.

    A row whose scores are all -inf keeps its bits.
    """
    factor = scale * LOG2_E
    peak = jnp.maximum(state.peak, _greatest(scores, state.peak) * factor)
    decay = jnp.exp2(state.peak - peak)
    terms = scores, jnp.full_like(scores, factor), _along(-peak, scores)
    weights = jnp.exp2(intrinsics.fma(*terms, LAYOUT, backend))
    return Softmax(peak, *(x * _along(decay, x) for x in state[1:])), weights


def close(state: Softmax, dtype: DTypeLike) -> Segment:
    """A row that saw no key gets a segment that `merge` ignores, before a real one or after."""
    state = state._replace(mass=jnp.maximum(mass_of(state), 1e-30))
    return Segment(state.peak + _shortened(jnp.log(state.mass) * LOG2_E, 1), mean(state, dtype))


def merge(total: Softmax, segment: Segment) -> Softmax:
    """Adds the next segment. `decay` is a power of two, and a weight and a value have 24 bits."""
    peak = jnp.maximum(total.peak, lax.round(segment.log_mass, lax.RoundingMethod.TO_NEAREST_EVEN))
    decay = jnp.exp2(total.peak - peak)
    weight = _shortened(jnp.exp2(segment.log_mass - peak), jnp.finfo(segment.mean.dtype).nmant + 1)
    values = segment.mean.astype(jnp.float32)
    weighted = total.weighted * _along(decay, values) + values * _along(weight, values)
    return Softmax(peak, total.mass * decay + weight, weighted)


def mean(state: Softmax, dtype: DTypeLike) -> Float[Array, "*rows head_dim"]:
    return (state.weighted * _along(1 / state.mass, state.weighted)).astype(dtype)


def mass_of(state: Softmax) -> Float32[Array, " rows"]:
    return _greatest(state.mass, state.peak)


def axis_of(rows: Float32[Array, " rows"]) -> int:
    """Where they lie in a tile: too few for a `wgmma`'s height are its columns."""
    return int(len(rows) < ROWS)


def _shortened(x: Float32[Array, "*shape"], bits: int) -> Float32[Array, "*shape"]:
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & -(2**bits), x.dtype)


def _along(rows: Float32[Array, "*rows"], tile: Array) -> Float32[Array, "*rows width"]:
    if tile.ndim == 2 and len(tile) < ROWS:  # No `wgmma` made it.
        return lanes.spread(rows, 0, tile.shape)
    return lax.broadcast_in_dim(rows, tile.shape, [axis_of(rows)] if rows.ndim else [])


def _greatest(tile: Float32[Array, "rows *width"], rows: Array) -> Float32[Array, " rows"]:
    return tile if tile.ndim == 1 else tile.max(axis=1 - axis_of(rows))
