"""Brings an item's keys, or its values, from their pages into a ring of tiles in shared memory."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from fnllm_kernels import mosaic
from fnllm_kernels.attention.device import Ref
from fnllm_kernels.attention.work import Items

KEYS = 64  # In a tile. Changing it changes bits.
STAGES = 2  # Two thread blocks then fit on a multiprocessor, and fill each other's waits.


def stream_buffers(arena_shape: tuple[int, ...]) -> tuple[Any, Any]:
    """A `Stream`'s ring and barriers."""
    page_size, head_dim = arena_shape[-2:]
    transforms = mosaic.swizzled(jnp.bfloat16)
    return (
        plgpu.SMEM((STAGES, KEYS, head_dim), jnp.bfloat16, transforms=transforms),
        plgpu.Barrier(num_arrivals=pl.cdiv(KEYS, page_size), num_barriers=STAGES),
    )


class Stream(NamedTuple):
    """Tile `t` holds the positions from `t * KEYS` on, and lands in stage `t % STAGES`."""

    arena: Ref
    within_page: tuple[Array, int, Array | int]  # The layer, the sheet's part, and the head.
    tables: Ref
    item: Items
    ring: Ref
    arrived: Ref

    def look_ahead(self, tile: Array) -> list[Array]:
        """What `refill` needs from the page table. Reading it early hides the latency."""
        return self.sheets(tile + STAGES)

    def wait(self, tile: Array) -> Ref:
        stage = lax.rem(tile, STAGES)
        plgpu.barrier_wait(self.arrived.at[stage])
        return self.ring.at[stage]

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
