"""Register layouts for kernels that read rows straight from global memory.

A layout says which lane holds which element, so it also fixes the order of a sum. These depend on
the shape of one token's data and on nothing else.

A row that does not fill its layout is longer in registers than in memory. `load` pads it with
zeros, and `store` leaves the padding out.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from fnllm_kernels import intrinsics, mosaic
from fnllm_kernels.mosaic import LANES, Ref, RegisterLayout

WARPS = 4
WARP_LANES = LANES // WARPS


def row_layout(size: int) -> RegisterLayout:
    """Deals out a multiple of 8 elements or a power of two, two or four neighbours to a lane."""
    if size % (2 * WARP_LANES):
        size = min(pl.next_power_of_2(size), _round_up(size, 2 * LANES))
    elif size % LANES and size > 16 * LANES:  # Or one warp would hold it all, and spill.
        size = _round_up(size, 4 * LANES)
    if size <= 2:
        return _tiled([(size,)], 1, 1)
    if size < 2 * WARP_LANES:
        return _tiled([(size,), (2,)], 1, size // 2)
    vector = 2 if size % (4 * LANES) else 4
    warps = math.gcd(size // (WARP_LANES * vector), WARPS)
    outer = [(warps * WARP_LANES * vector,)] if warps > 1 else []
    return _tiled([*outer, (WARP_LANES * vector,), (vector,)], warps, WARP_LANES)


def warp_layout() -> RegisterLayout:
    """Gives every warp a whole row, so that a reduction needs no barrier."""
    return _tiled([(2 * WARP_LANES,), (2,)], 1, WARP_LANES)


def matrix_layout(rows: int, columns: int) -> RegisterLayout:
    """Gives each row to one warp, as 2 to 16 neighbours to a lane."""
    columns = pl.next_power_of_2(columns)
    vector = max(2, columns // WARP_LANES)
    warps = math.gcd(rows, WARPS)
    return _tiled([(warps, columns), (vector,)], warps, columns // vector)


def flat_matrix_layout(rows: int, columns: int) -> RegisterLayout:
    """The registers of `matrix_layout`, for its rows end to end. `columns` is a power of two."""
    vector = matrix_layout(rows, columns).to_mgpu().vector_length
    warps = math.gcd(rows, WARPS)
    outer = [(warps * columns,)] if warps > 1 else []
    return _tiled([*outer, (columns,), (vector,)], warps, columns // vector)


def strip_layout() -> RegisterLayout:
    """Deals out 8 rows of a multiple of 64 elements. It suits swizzled memory too."""
    tiling = plgpu.Tiling(((8, 64), (2, 64), (4,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def padded(shape: tuple[int, ...], layout: RegisterLayout) -> tuple[int, ...]:
    """An array's shape in registers."""
    return *shape[:-1], _round_up(shape[-1], layout.to_mgpu().base_tile_shape[-1])


def load(ref: Ref, layout: RegisterLayout) -> Float32[Array, "*shape"]:
    if (shape := padded(ref.shape, layout)) == ref.shape:
        return mosaic.load(ref, layout).astype(jnp.float32)
    return intrinsics.load_masked(ref, shape, layout).astype(jnp.float32)


def load_for_all(ref: Ref, shape: tuple[int, ...]) -> Float32[Array, "rows columns"]:
    """Loads one vector into every row of a matrix."""
    return spread(load(ref, matrix_layout(*shape).reduce(0)), 1, shape)


def spread(x: Array, axis: int, shape: tuple[int, ...]) -> Float32[Array, "rows columns"]:
    """Repeats a vector that lies along `axis` of a matrix."""
    layout = matrix_layout(*shape)
    return plgpu.layout_cast(lax.broadcast_in_dim(x, padded(shape, layout), [axis]), layout)


def store(ref: Ref, x: Float[Array, "*shape"], layout: RegisterLayout = None) -> None:
    """If `x` is padded, `layout` is its own. The default is that of a row or a matrix."""
    if x.shape == (1,):  # Pallas stores one element only as a scalar.
        ref[0] = x.max().astype(ref.dtype)
    elif x.shape == ref.shape:
        mosaic.store(ref, x.astype(ref.dtype))
    else:
        layout = layout or (row_layout if x.ndim == 1 else matrix_layout)(*ref.shape)
        intrinsics.store_masked(ref, x.astype(ref.dtype), layout)


def _round_up(size: int, multiple: int) -> int:
    return pl.cdiv(size, multiple) * multiple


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
