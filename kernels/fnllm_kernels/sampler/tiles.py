"""A row of logits as tiles, each with slots for a fixed number of blocks.

The last tile steps back over its neighbour instead of overhanging, so its first slots repeat
blocks. What the kernels write is by slot.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int32

from fnllm_kernels import lanes, mosaic
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.sampler.spec import BLOCK

TILE = 64  # In slots.
PATCH = 16, 32  # The least that fills every lane, with four neighbours each.
LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling((PATCH, (4, 32), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)
BY_SLOT = LAYOUT.reduce(1)

Int = Int32[Array, ""]
Scalar = Float32[Array, ""]
Tile = Float32[Array, "slots 64"]


class LogitsRow(NamedTuple):
    """A row's logits in global memory: those of `adjusted` if `is_adjusted`."""

    raw: Ref  # By block.
    adjusted: Ref | None = None  # By slot.
    is_adjusted: Any = False

    @property
    def vocab(self) -> int:
        return self.raw.shape[0] * BLOCK

    @property
    def tiles(self) -> int:
        return pl.cdiv(self.raw.shape[0], TILE)

    @property
    def slots(self) -> int:
        return self.tiles * TILE

    def block_in(self, slot: Int | int) -> Int:
        return jnp.where(slot < self.slots - TILE, slot, slot - self._repeats)

    def without_repeats(self, start: Int, x: Array) -> Array:
        """A tile, or a value for each of its slots, with -inf where a block comes a second time."""
        layout = LAYOUT if x.ndim > 1 else BY_SLOT
        place = plgpu.broadcasted_iota(jnp.int32, x.shape, 0, layout=layout)
        return jnp.where(place >= start - self.block_in(start), x, -jnp.inf)

    def tile(self, start: Int | int, size: int = TILE) -> Tile:
        return self._read(start, lambda ref, at: load(ref, at, size))

    def ids(self, start: Int, size: int = TILE) -> Int32[Array, "slots 64"]:
        block, place = (
            plgpu.broadcasted_iota(jnp.int32, (size, BLOCK), axis, layout=LAYOUT) for axis in (0, 1)
        )
        return (self.block_in(start) + block) * BLOCK + place

    def block(self, slot: Int) -> tuple[Float32[Array, " 64"], Int32[Array, " 64"]]:
        """Its logits and their ids, in every warp."""
        layout = lanes.warp_layout()
        place = plgpu.broadcasted_iota(jnp.int32, (BLOCK,), 0, layout=layout)
        x = self._read(slot, lambda ref, at: lanes.load(ref.at[at], layout))
        return x, self.block_in(slot) * BLOCK + place

    def logit(self, token: Int) -> Scalar:
        block = lax.div(token, BLOCK)
        slot = jnp.where(block < self.slots - TILE, block, block + self._repeats)
        return self._read(slot, lambda ref, at: ref[at, lax.rem(token, BLOCK)])

    @property
    def _repeats(self) -> int:
        return self.slots - self.raw.shape[0]

    def _read(self, slot: Int | int, read: Callable[[Ref, Any], Array]) -> Array:
        raw = functools.partial(read, self.raw, self.block_in(slot))
        if self.adjusted is None:
            return raw()
        return lax.cond(self.is_adjusted, lambda: read(self.adjusted, slot), raw)


def load(ref: Ref, start: Int | int, size: int = TILE) -> Array:
    return mosaic.load(ref.at[pl.ds(start, size)], LAYOUT)


def store(ref: Ref, start: Int, value: Array) -> None:
    mosaic.store(ref.at[pl.ds(start, TILE)], value)


def full(shape: tuple[int, int], value: Any, dtype: DTypeLike = jnp.float32) -> Array:
    return mosaic.full(shape, value, LAYOUT, dtype)


def patches(x: Array) -> list[Array]:
    (rows, columns), (height, width) = x.shape, PATCH
    corners = [(i, j) for i in range(0, rows, height) for j in range(0, columns, width)]
    return [x[i : i + height, j : j + width] for i, j in corners]


def total(*arrays: Array) -> Array:
    """The sum of all their elements. Each lane adds its own first."""
    return functools.reduce(jnp.add, [y for x in arrays for y in patches(x)]).sum(1).sum(0)
