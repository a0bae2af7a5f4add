"""Brings an item's keys, or its values, from their pages into a ring of tiles in shared memory."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from fnllm_kernels import mosaic
from fnllm_kernels.attention.device import Ref
from fnllm_kernels.attention.work import Items
from fnllm_kernels.paging import Arena

KEYS = 64  # In a tile. Changing it changes bits.
STAGES = 2  # Two thread blocks then fit on a multiprocessor, and fill each other's waits.


def stream_buffers(arena: Arena) -> tuple[Any, ...]:
    """A `Stream`'s ring and barriers, and for FP8 its wide tile."""
    page_size, head_dim = arena.shape[-2:]
    arrived = plgpu.Barrier(num_arrivals=pl.cdiv(KEYS, page_size), num_barriers=STAGES)
    wide = functools.partial(
        plgpu.SMEM, dtype=jnp.bfloat16, transforms=mosaic.swizzled(jnp.bfloat16)
    )
    if arena.dtype == jnp.bfloat16:
        return wide((STAGES, KEYS, head_dim)), arrived
    return plgpu.SMEM((STAGES, KEYS, head_dim), arena.dtype), arrived, wide((KEYS, head_dim))


class Stream(NamedTuple):
    """Tile `t` holds the positions from `t * KEYS` on, and lands in stage `t % STAGES`."""

    arena: Ref
    within_page: tuple[Array, int, Array | int]  # The layer, the sheet's part, and the head.
    tables: Ref
    item: Items
    ring: Ref
    arrived: Ref
    wide: Ref | None = None  # Where the tensor cores read a tile, if the ring holds FP8.

    def look_ahead(self, tile: Array) -> list[Array]:
        """What `refill` needs from the page table. Reading it early hides the latency."""
        return self.sheets(tile + STAGES)

    def wait(self, tile: Array) -> Ref:
        stage = lax.rem(tile, STAGES)
        plgpu.barrier_wait(self.arrived.at[stage])
        if self.wide is None:
            return self.ring.at[stage]
        _widen(self.ring.at[stage], self.wide)
        return self.wide

    def refill(self, tile: Array, sheets: list[Array]) -> None:
        """Gives the stage of a tile that has been used to the next tile in line."""
        self.fetch(tile + STAGES, sheets)

    def sheets(self, tile: Array) -> list[Array]:
        """Where a tile's pages are. The last key's page stands in for any past it."""
        page_size = self.arena.shape[-2]
        positions = (tile * KEYS + offset for offset in range(0, KEYS, page_size))
        pages = (lax.div(jnp.minimum(at, self.item.stop - 1), page_size) for at in positions)
        return [self.tables[self.item.row, page] for page in pages]

    def fetch(self, tile: Array, sheets: list[Array]) -> None:
        page_size = self.arena.shape[-2]
        piece = KEYS // len(sheets)
        stage, (layer, half, head) = lax.rem(tile, STAGES), self.within_page
        slots = pl.ds(lax.rem(tile * KEYS, page_size), KEYS) if page_size > KEYS else slice(None)

        @pl.when(tile * KEYS < self.item.stop)
        def _() -> None:
            for i, sheet in enumerate(sheets):
                plgpu.copy_gmem_to_smem(
                    self.arena.at[sheet + layer, half, head, slots],
                    self.ring.at[stage, pl.ds(i * piece, piece)],
                    self.arrived.at[stage],
                )


def prime(keys: Stream, values: Stream) -> None:
    """Fills the rings of an item's two streams."""
    tiles = [lax.div(keys.item.start, KEYS) + stage for stage in range(STAGES)]
    for tile, sheets in [(tile, keys.sheets(tile)) for tile in tiles]:
        keys.fetch(tile, sheets)
        values.fetch(tile, sheets)


def _widen(narrow: Ref, wide: Ref) -> None:
    """A lane takes 8 neighbours, and a warp whole rows, so that no two share a bank."""
    across = min(wide.shape[1] // 64, 2)
    tiling = plgpu.Tiling(((16 // across, 64 * across), (8, 64), (4 // across, 64), (8,)))
    warps, lanes = ((-7, -5), (-3, -2)) if across == 1 else ((-5,), (-3, -6, -2))
    layout = plgpu.Layout.TILED(tiling, warp_dims=warps, lane_dims=lanes, vector_dim=-1)
    wide[...] = mosaic.load(narrow, layout).astype(jnp.float16).astype(wide.dtype)
    plgpu.commit_smem()
