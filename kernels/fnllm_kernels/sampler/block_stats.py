"""The peak and the mass of each block, from which a row's sum and its largest logits follow."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int32

from fnllm_kernels import lanes, mosaic
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.sampler import tiles
from fnllm_kernels.sampler.spec import BLOCK
from fnllm_kernels.sampler.tiles import Int, LogitsRow, Scalar, Tile

LOWEST = float(jnp.finfo(jnp.float32).min)

Vector = Float32[Array, " entries"]
ReadBlock = Callable[[Int], tuple[Float32[Array, " 64"], Int32[Array, " 64"]]]


class BlockStats(NamedTuple):
    """By row and slot."""

    peaks: Ref
    masses: Ref  # Relative to the block's own peak.


class TopKCursor(NamedTuple):
    """A walk down a row's logits, lowest id first among equals."""

    logit: Scalar
    token: Int
    peaks: Vector  # Of what is left in each block.


def table(rows: int, entries: int, dtype: DTypeLike = jnp.float32) -> jax.ShapeDtypeStruct:
    """With room for `load` to read whole vectors."""
    multiple = 4 * mosaic.LANES if entries > 2 * mosaic.LANES else 2 * lanes.WARP_LANES
    return jax.ShapeDtypeStruct((rows, pl.cdiv(entries, multiple) * multiple), dtype)


def load(ref: Ref, entries: int, fill: Any) -> Array:
    """A row of a `table`, with `fill` behind its entries."""
    [size] = ref.shape
    return jnp.where(_index(size) < entries, mosaic.load(ref, lanes.row_layout(size)), fill)


def summarize(stats: BlockStats, sample: Int, row: LogitsRow, start: Int, x: Tile) -> None:
    peak = x.max(axis=1)
    # A finite shift keeps a block of -inf from making NaN.
    shift = lax.broadcast_in_dim(jnp.maximum(peak, LOWEST), x.shape, [0])
    mass = jnp.exp(x - plgpu.layout_cast(shift, tiles.LAYOUT)).sum(axis=1)
    tiles.store(stats.peaks.at[sample], start, row.without_repeats(start, peak))
    tiles.store(stats.masses.at[sample], start, mass)


def log_sum_exp(peaks: Vector, masses: Vector) -> Scalar:
    # Neither term is negative. The maxima keep the compiler from fusing a product into a sum,
    # which it may do differently in each kernel.
    peak = peaks.max()
    return peak + jnp.maximum(jnp.log(jnp.maximum(masses * jnp.exp(peaks - peak), 0).sum()), 0)


def above_all(peaks: Vector) -> TopKCursor:
    return TopKCursor(jnp.float32(jnp.inf), jnp.int32(-1), peaks)


def descend(read: ReadBlock, last: TopKCursor) -> TopKCursor:
    """Reads only the block that holds the next logit. With NaN it finds some token of the row."""
    index, logit = _index(len(last.peaks)), last.peaks.max()
    slot = first_best(last.peaks, logit, index)
    x, ids = read(slot)
    is_next = (x == logit) & ((ids > last.token) | (logit < last.logit))
    token = jnp.where(is_next, ids, ids | (BLOCK - 1)).min()
    rest = jnp.where((x < logit) | ((x == logit) & (ids > token)), x, -jnp.inf).max()
    return TopKCursor(logit, token, jnp.where(index == slot, rest, last.peaks))


def first_best(x: Array, best: Scalar, ids: Array) -> Int:
    """The lowest of the `ids` where `x` has its maximum, or of all if that is NaN."""
    # With the constant first, Mosaic would take the result for unsigned.
    ids = jnp.where(~(x < best), ids, jnp.iinfo(jnp.int32).max)
    return (ids.min(axis=1) if ids.ndim > 1 else ids).min()


def _index(size: int) -> Int32[Array, " size"]:
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=lanes.row_layout(size))
