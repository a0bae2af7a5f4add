"""Brings an item's keys, or its values, from their pages into a ring of tiles in shared memory."""

import dataclasses
import functools
from typing import Any, Protocol

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from fnllm_kernels import mosaic
from fnllm_kernels.attention.work_items import Items
from fnllm_kernels.fp8 import FP8
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.paging import Arena

KEYS = 64  # In a tile. Changing it changes bits.


def operand_dtype(arena: Arena) -> Any:
    """What the tensor cores take. Hopper converts FP8 to float16 alone."""
    return jnp.float16 if arena.dtype == FP8 else jnp.bfloat16


def stream_buffers(arena: Arena, stages: int, widened: bool = False) -> tuple[Any, ...]:
    """A ring and its barriers, and a tile for FP8 that is `widened` in shared memory."""
    page_size, head_dim = arena.shape[-2:]
    arrived = plgpu.Barrier(num_arrivals=pl.cdiv(KEYS, page_size), num_barriers=stages)
    ring = functools.partial(plgpu.SMEM, (stages, KEYS, head_dim), arena.dtype)
    if widened and arena.dtype == FP8:
        return ring(), arrived, wide_tile(arena)
    return ring(transforms=mosaic.swizzled(arena.dtype, head_dim)), arrived


def wide_tile(arena: Arena) -> Any:
    dtype = operand_dtype(arena)
    return plgpu.SMEM((KEYS, arena.shape[-1]), dtype, transforms=mosaic.swizzled(dtype))


class TileStream(Protocol):
    """An item's keys or its values, for the inner loop. Tile `t` begins at position `t * KEYS`."""

    @property
    def item(self) -> Items: ...

    def look_ahead(self, tile: Array) -> list[Array]:
        """What `refill` needs from the page table. Reading it early hides the latency."""

    def prepare(self, tile: Array) -> None:
        """Comes before `wait`. The tensor cores may still be busy with the other stream."""

    def wait(self, tile: Array) -> Ref: ...

    def refill(self, tile: Array, sheets: list[Array]) -> None:
        """Gives the stage of a tile that has been used to the next tile in line."""


@dataclasses.dataclass(frozen=True)
class KvPages:
    """Where an item's keys or its values are in the arena."""

    arena: Ref
    within_page: tuple[Array, int, Array | int]  # The layer, the sheet's part, and the head.
    tables: Ref
    item: Items

    def sheets(self, tile: Array) -> list[Array]:
        """Where a tile's pages are. The last key's page stands in for any past it."""
        page_size = self.arena.shape[-2]
        positions = (tile * KEYS + offset for offset in range(0, KEYS, page_size))
        pages = (lax.div(jnp.minimum(at, self.item.stop - 1), page_size) for at in positions)
        return [self.tables[self.item.row, page] for page in pages]

    def copy(self, tile: Array, sheets: list[Array], stage: Ref, arrived: Ref) -> None:
        """Starts one copy for each of the sheets."""
        page_size, piece = self.arena.shape[-2], KEYS // len(sheets)
        layer, part, head = self.within_page
        first = lax.rem(tile * KEYS, page_size) if page_size > KEYS else 0

        def start(height: int) -> None:
            for i, sheet in enumerate(sheets):
                rows = self.arena.at[sheet + layer, part, head, pl.ds(first, height)]
                plgpu.copy_gmem_to_smem(rows, stage.at[pl.ds(i * piece, height)], arrived)

        # A last tile's second half may be empty. With FP8, asking costs more than reading it.
        if piece == KEYS and stage.dtype != FP8:
            is_full = self.item.stop - tile * KEYS > KEYS // 2
            lax.cond(is_full, lambda: start(KEYS), lambda: start(KEYS // 2))
        else:
            start(piece)


@dataclasses.dataclass(frozen=True)
class KvStream(KvPages):
    """A `TileStream` that fills its own ring. Tile `t` lands in stage `t % stages`."""

    ring: Ref
    arrived: Ref

    @property
    def stages(self) -> int:
        return self.ring.shape[0]

    def look_ahead(self, tile: Array) -> list[Array]:
        return self.sheets(tile + self.stages)

    def prepare(self, tile: Array) -> None:
        pass

    def wait(self, tile: Array) -> Ref:
        stage = lax.rem(tile, self.stages)
        plgpu.barrier_wait(self.arrived.at[stage])
        return self.ring.at[stage]

    def refill(self, tile: Array, sheets: list[Array]) -> None:
        self.fetch(tile + self.stages, sheets)

    def fetch(self, tile: Array, sheets: list[Array]) -> None:
        stage = lax.rem(tile, self.stages)
        target = self.ring.at[stage], self.arrived.at[stage]
        pl.when(tile * KEYS < self.item.stop)(lambda: self.copy(tile, sheets, *target))


@dataclasses.dataclass(frozen=True)
class Fp8KvStream:
    """A `TileStream` whose tiles leave a `narrow` one as they are prepared, to be widened."""

    narrow: TileStream
    wide: Ref

    @property
    def item(self) -> Items:
        return self.narrow.item

    def look_ahead(self, tile: Array) -> list[Array]:
        return []

    def prepare(self, tile: Array) -> None:
        @pl.when(tile * KEYS < self.item.stop)
        def _() -> None:
            ahead = self.narrow.look_ahead(tile)
            _dequantize(self.narrow.wait(tile), self.wide)
            self.narrow.refill(tile, ahead)

    def wait(self, tile: Array) -> Ref:
        return self.wide

    def refill(self, tile: Array, sheets: list[Array]) -> None:
        """`prepare` has done that."""


def start_streams(
    arena: Ref, layer: Array, head: Array, tables: Ref, item: Items, buffers: list[Any]
) -> list[TileStream]:
    """An item's keys and values, with their rings on the way to being full."""
    keys, values = streams = [
        KvStream(arena, (layer, part, head), tables, item, *own[:2])
        for part, own in enumerate(buffers)
    ]
    tiles = [lax.div(item.start, KEYS) + stage for stage in range(keys.stages)]
    for tile, sheets in [(tile, keys.sheets(tile)) for tile in tiles]:
        keys.fetch(tile, sheets)
        values.fetch(tile, sheets)
    pairs = zip(streams, buffers, strict=True)
    return [Fp8KvStream(stream, *wide) if wide else stream for stream, (_, _, *wide) in pairs]


def _dequantize(narrow: Ref, wide: Ref) -> None:
    """A lane takes 8 neighbours, and a warp whole rows, so that no two share a bank."""
    across = min(wide.shape[1] // 64, 2)
    tiling = plgpu.Tiling(((16 // across, 64 * across), (8, 64), (4 // across, 64), (8,)))
    warps, lanes = ((-7, -5), (-3, -2)) if across == 1 else ((-5,), (-3, -6, -2))
    layout = plgpu.Layout.TILED(tiling, warp_dims=warps, lane_dims=lanes, vector_dim=-1)
    wide[...] = mosaic.load(narrow, layout).astype(wide.dtype)
    plgpu.commit_smem()
