"""Register layouts for kernels that read rows straight from global memory.

A layout says which lane holds which element, so it also fixes the order of a sum. These depend on
the shape of one token's data and on nothing else.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from fnllm_kernels import mosaic
from fnllm_kernels.mosaic import LANES, Ref, RegisterLayout

WARPS = 4
WARP_LANES = LANES // WARPS


def row_layout(size: int) -> RegisterLayout:
    """Deals out a multiple of 64 elements or a power of two, two or four neighbours to a lane."""
    if size < 2 * WARP_LANES:
        return _tiled([(size,), (2,)], 1, size // 2)
    vector = 2 if size % (4 * LANES) else 4
    warps = math.gcd(size // (WARP_LANES * vector), WARPS)
    outer = [(warps * WARP_LANES * vector,)] if warps > 1 else []
    return _tiled([*outer, (WARP_LANES * vector,), (vector,)], warps, WARP_LANES)


def warp_layout() -> RegisterLayout:
    """Gives every warp all of a multiple of 64 elements, so that a reduction needs no barrier."""
    return _tiled([(2 * WARP_LANES,), (2,)], 1, WARP_LANES)


def matrix_layout(rows: int, columns: int) -> RegisterLayout:
    """Gives each row, of a power of two from 8 to 256 elements, to one warp."""
    vector = max(2, columns // WARP_LANES)
    warps = math.gcd(rows, WARPS)
    return _tiled([(warps, columns), (vector,)], warps, columns // vector)


def strip_layout() -> RegisterLayout:
    """Deals out 8 rows of a multiple of 64 elements. It suits swizzled memory too."""
    tiling = plgpu.Tiling(((8, 64), (2, 64), (4,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def load(ref: Ref, layout: RegisterLayout) -> Float32[Array, "*shape"]:
    return mosaic.load(ref, layout).astype(jnp.float32)


def load_for_all(ref: Ref, shape: tuple[int, ...]) -> Float32[Array, "rows columns"]:
    """Loads one vector into every row of a matrix."""
    return spread(load(ref, matrix_layout(*shape).reduce(0)), 1, shape)


def spread(x: Array, axis: int, shape: tuple[int, ...]) -> Float32[Array, "rows columns"]:
    """Repeats a vector that lies along `axis` of a matrix."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [axis]), matrix_layout(*shape))


def store(ref: Ref, x: Float32[Array, "*shape"]) -> None:
    mosaic.store(ref, x.astype(ref.dtype))


def _tiled(tiles: list[tuple[int, ...]], warps: int, lanes: int) -> RegisterLayout:
    """Gives the last three tiled axes to warps, lanes and vectors. Spare threads repeat work."""

    def share(axis: int, used: int, available: int) -> tuple[Any, ...]:
        repeating = [plgpu.Replicated(available // used)] if used < available else []
        return (*repeating, axis) if used > 1 else tuple(repeating)

    return plgpu.Layout.TILED(
        plgpu.Tiling(tuple(tiles)),
        warp_dims=share(-3, warps, WARPS),
        lane_dims=share(-2, lanes, WARP_LANES),
        vector_dim=-1,
    )
