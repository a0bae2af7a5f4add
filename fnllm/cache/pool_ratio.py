"""How the arena's units are shared among its pools, and when that should change."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int32

from fnllm.cache.layout import Layout
from fnllm.cache.snapshots import SnapshotPoints

DECAY = 0.9999
# Until requests have been seen, the pools are shared as for this length.
TYPICAL_LENGTH = 2048


class Average(NamedTuple):
    """A bias-corrected moving average."""

    weight: Float32[Array, ""]
    value: Float32[Array, ""]


def update_average(average: Average, x: Float32[Array, ""]) -> Average:
    weight = 1 + DECAY * average.weight
    return Average(weight, average.value + (x - average.value) / weight)


def target(
    layout: Layout, points: SnapshotPoints, length: Any, source: Any = None
) -> Float[Any, " pools"]:
    """The share of bytes that a request of `length` tokens needs in each pool.

    Its snapshots count too, up to as much as all the rest, since it can run without them. An
    encoder reads `source` tokens, by default as many.
    """
    xp, depths = length.__array_namespace__(), np.array(layout.depths, np.float32)
    pages = xp.ceil(xp.minimum(length, np.array(layout.spans, np.float32)) / layout.page_size)
    sheets = pages * depths[: layout.paged]
    if layout.recurrent:
        snapshots = points.per_request(length, layout.page_size) * depths[-1]
        sheets = xp.append(sheets, depths[-1] + xp.minimum(snapshots, sheets.sum() + depths[-1]))
    if layout.cross:
        pages = xp.ceil((length if source is None else source) / layout.page_size)
        sheets = xp.append(sheets, pages * depths[-1])
    return sheets / sheets.sum()


def is_due(target: Float[Array, " pools"], current: Float[Array, " pools"]) -> Bool[Array, ""]:
    """Whether some pool's target is at most 0.8 or at least 1.25 times what it has."""
    return jnp.any((5 * target <= 4 * current) | (4 * target >= 5 * current))


def share(ratio: Float[Any, " pools"], units: int, least: tuple[int, ...]) -> Int32[Any, " pools"]:
    """`units` split as near to `ratio` as leaves each pool its `least`. Works in NumPy or JAX."""
    xp, floor, rest = ratio.__array_namespace__(), np.array(least, np.int32), units - sum(least)
    above = xp.cumsum(xp.maximum(ratio / ratio.sum() * units - np.array(least, np.float32), 1e-6))
    ends = xp.round(above / above[-1] * rest).astype(np.int32)
    return floor + xp.diff(ends, prepend=np.int32(0))


def first_pages(
    layout: Layout,
    points: SnapshotPoints,
    units: int,
    max_model_len: int,
    chunk: int,
    ratio: tuple[float, ...] | None,
) -> tuple[int, ...]:
    """The pages that each pool starts with, in an arena that holds one longest request."""
    typical = target(layout, points, np.float64(min(max_model_len, TYPICAL_LENGTH)))
    least = layout.least_units(max_model_len, chunk)
    shares = share(typical if ratio is None else np.array(ratio, np.float64), units, least)
    return tuple((shares * layout.pages_per_unit).tolist())
