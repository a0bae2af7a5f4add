"""Brings an item's keys, or its values, from their pages into a ring in shared memory.

They come in steps. A step is a tile of `KEYS` of them, or one strip of a tile that is too wide.
"""

import dataclasses
import functools
import math
from typing import Any, Protocol

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector
from jaxtyping import Array, Float16

from fnllm_kernels import copies, gpu_target, intrinsics, mosaic
from fnllm_kernels.attention.segments import KEYS
from fnllm_kernels.attention.work_items import Items
from fnllm_kernels.fp8 import FP8
from fnllm_kernels.mosaic import MlirValue, Ref, RegisterLayout
from fnllm_kernels.paging import Arena

# Two numbers from FP8 to float16. Their bits move to the same fields there, and a factor of 256
# makes up for the other bias. Only NaN's magnitude carries into the exponent's highest bit.
_WIDEN = """{
  .reg .b32 both, sign, size, carry, factor;
  cvt.u32.u16 both, $1;
  prmt.b32 both, both, 0, 0x1404;
  and.b32 sign, both, 0x80008000;
  and.b32 size, both, 0x7f007f00;
  shr.u32 size, size, 1;
  add.u32 carry, size, 0x00800080;
  and.b32 carry, carry, 0x40004000;
  or.b32 size, size, carry;
  or.b32 both, size, sign;
  mov.b32 factor, 0x5c005c00;
  mul.rn.f16x2 $0, both, factor;
}"""


def operand_dtype(arena: Arena) -> Any:
    """What the tensor cores take. Hopper converts FP8 to float16 alone."""
    return jnp.float16 if arena.dtype == FP8 else arena.dtype


def stream_buffers(arena: Arena, stages: int, width: int, widened: bool = False) -> tuple[Any, ...]:
    """A ring and its barriers, and a tile for FP8 that is `widened` in shared memory."""
    arrived = plgpu.Barrier(num_arrivals=pl.cdiv(KEYS, arena.shape[-2]), num_barriers=stages)
    ring = functools.partial(plgpu.SMEM, (stages, KEYS, width), arena.dtype)
    if widened and arena.dtype == FP8:
        return ring(), arrived, wide_tile(width)
    return ring(transforms=mosaic.swizzled(arena.dtype, width)), arrived


def wide_tile(width: int) -> Any:
    return plgpu.SMEM((KEYS, width), jnp.float16, transforms=mosaic.swizzled(jnp.float16))


def columns(source: Ref, width: int, strip: Array | int = 0) -> Any:
    """The index of so many columns, which may reach past the last."""
    if width == source.shape[-1] and isinstance(strip, int):
        return slice(None)
    # Pallas refuses a slice that it can see is out of bounds.
    return pl.ds(strip * width + 0 * lax.axis_index("warpgroup"), width)


class TileStream(Protocol):
    """An item's keys or its values, for the inner loop. Tile `t` begins at step `t * strips`."""

    @property
    def item(self) -> Items: ...

    @property
    def width(self) -> int:
        """Of a whole tile."""

    @property
    def strips(self) -> int: ...

    def look_ahead(self, step: Array) -> list[Array]:
        """What `refill` needs from the page table. Reading it early hides the latency."""

    def prepare(self, step: Array) -> None:
        """Comes before `wait`. The tensor cores may still be busy with the other stream."""

    def wait(self, step: Array) -> Ref: ...

    def refill(self, step: Array, sheets: list[Array]) -> None:
        """Gives the stage of a step that has been used to the next step in line."""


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

    def copy(
        self, tile: Array, sheets: list[Array], stage: Ref, arrived: Ref, strip: Array | int = 0
    ) -> None:
        """Starts one copy for each of the sheets."""
        page_size, piece = self.arena.shape[-2], KEYS // len(sheets)
        layer, part, head = self.within_page
        first = lax.rem(tile * KEYS, page_size) if page_size > KEYS else 0
        own = columns(self.arena, stage.shape[1], strip)

        def start(height: int) -> None:
            for i, sheet in enumerate(sheets):
                rows = self.arena.at[sheet + layer, part, head, pl.ds(first, height), own]
                copies.load(rows, stage.at[pl.ds(i * piece, height)], arrived)

        # A last tile's second half may be empty. With FP8 or strips, asking costs more than that.
        if piece == KEYS and stage.dtype != FP8 and isinstance(strip, int):
            is_full = self.item.stop - tile * KEYS > KEYS // 2
            lax.cond(is_full, lambda: start(KEYS), lambda: start(KEYS // 2))
        else:
            start(piece)


@dataclasses.dataclass(frozen=True)
class KvStream(KvPages):
    """A `TileStream` that fills its own ring. Step `s` lands in stage `s % stages`."""

    width: int
    ring: Ref
    arrived: Ref

    @property
    def stages(self) -> int:
        return self.ring.shape[0]

    @property
    def strips(self) -> int:
        return self.width // self.ring.shape[2]

    def look_ahead(self, step: Array) -> list[Array]:
        return self.sheets(tile_of(self, step + self.stages))

    def prepare(self, step: Array) -> None:
        pass

    def wait(self, step: Array) -> Ref:
        stage = lax.rem(step, self.stages)
        plgpu.barrier_wait(self.arrived.at[stage])
        return self.ring.at[stage]

    def refill(self, step: Array, sheets: list[Array]) -> None:
        self.fetch(step + self.stages, sheets)

    def fetch(self, step: Array, sheets: list[Array]) -> None:
        stage, tile = lax.rem(step, self.stages), tile_of(self, step)
        strip = lax.rem(step, self.strips) if self.strips > 1 else 0
        target = self.ring.at[stage], self.arrived.at[stage]
        pl.when(tile * KEYS < self.item.stop)(lambda: self.copy(tile, sheets, *target, strip))


@dataclasses.dataclass(frozen=True)
class Fp8KvStream:
    """A `TileStream` whose tiles leave a `narrow` one as they are prepared, to be widened."""

    narrow: TileStream
    wide: Ref

    @property
    def item(self) -> Items:
        return self.narrow.item

    @property
    def width(self) -> int:
        return self.narrow.width

    @property
    def strips(self) -> int:
        return self.narrow.strips

    def look_ahead(self, step: Array) -> list[Array]:
        return []

    def prepare(self, step: Array) -> None:
        @pl.when(tile_of(self, step) * KEYS < self.item.stop)
        def _() -> None:
            ahead = self.narrow.look_ahead(step)
            _dequantize(self.narrow.wait(step), self.wide)
            self.narrow.refill(step, ahead)

    def wait(self, step: Array) -> Ref:
        return self.wide

    def refill(self, step: Array, sheets: list[Array]) -> None:
        """`prepare` has done that."""


def tile_of(stream: TileStream, step: Array) -> Array:
    return lax.div(step, stream.strips) if stream.strips > 1 else step


def first_step(stream: TileStream) -> Array:
    return lax.div(stream.item.start, KEYS) * stream.strips


def start_streams(pages: list[KvPages], widths: list[int], buffers: list[Any]) -> list[TileStream]:
    """An item's keys and values, with their rings on the way to being full."""
    keys, values = streams = [
        KvStream(*vars(where).values(), width, *own[:2])
        for where, width, own in zip(pages, widths, buffers, strict=True)
    ]
    if keys.strips == 1:
        tiles = [first_step(keys) + stage for stage in range(keys.stages)]
        for tile, sheets in [(tile, keys.sheets(tile)) for tile in tiles]:
            keys.fetch(tile, sheets)
            values.fetch(tile, sheets)
    else:
        for x in streams:
            before = first_step(x) - x.stages
            pl.loop(before, before + x.stages)(lambda i, x=x: x.refill(i, x.look_ahead(i)))
    pairs = zip(streams, buffers, strict=True)
    return [Fp8KvStream(stream, *wide) if wide else stream for stream, (_, _, *wide) in pairs]


def load_widened(narrow: Ref, layout: RegisterLayout) -> Float16[Array, "keys width"]:
    """FP8 from shared memory. The instruction that converts it came with Ada."""
    tile = mosaic.load(narrow, layout)
    has_instruction = gpu_target.current().capability >= intrinsics.FP8_CAPABILITY
    if has_instruction or mosaic.uses_hopper_instructions():
        return tile.astype(jnp.float16)
    result = plgpu.ShapeDtypeStruct(tile.shape, jnp.float16, layout=layout)

    def widen(register: MlirValue) -> MlirValue:
        count, integer = register.type.shape[0] // 2, ir.IntegerType.get_signless
        pairs = mgpu.utils.bitcast(register, ir.VectorType.get((count,), integer(16)))
        wide = [
            llvm.inline_asm(integer(32), [vector.extract(pairs, [], [i])], _WIDEN, "=r,h")
            for i in range(count)
        ]
        halves = ir.VectorType.get((2,), ir.F16Type.get())
        return mgpu.utils.vector_concat([mgpu.utils.bitcast(x, halves) for x in wide])

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
    def widen_all(_: object, x: MlirValue) -> MlirValue:
        return intrinsics.assemble(list(map(widen, x.registers.flat)), result)

    return widen_all(tile)


def _dequantize(narrow: Ref, wide: Ref) -> None:
    """A lane takes 8 neighbours, and a warp whole rows, so that no two share a bank."""
    across = math.gcd(wide.shape[1] // 64, 2)
    tiling = plgpu.Tiling(((16 // across, 64 * across), (8, 64), (4 // across, 64), (8,)))
    warps, lanes = ((-7, -5), (-3, -2)) if across == 1 else ((-5,), (-3, -6, -2))
    layout = plgpu.Layout.TILED(tiling, warp_dims=warps, lane_dims=lanes, vector_dim=-1)
    wide[...] = load_widened(narrow, layout)
    copies.commit()
