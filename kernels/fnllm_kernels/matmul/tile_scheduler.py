"""Which tiles of a product's output a block computes, and where their operands lie."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32

from fnllm_kernels.matmul.tiles import Tiles
from fnllm_kernels.mosaic import Ref

Index = Int32[Array, ""]
Corner = tuple[Index | int, Index | int]

BAND = 8  # The tiles of tokens that go across the outputs together.


@dataclasses.dataclass(frozen=True)
class TileScheduler:
    """The order in which blocks visit the tiles of the output: one each turn."""

    tiles: Tiles
    tokens: int
    outputs: int
    inputs: int
    tail_inputs: int = 0

    @property
    def rows(self) -> int:
        return self.tiles.warpgroups * self.tiles.height

    @property
    def transposed(self) -> bool:
        """Whether the weights lie as [inputs, outputs]."""
        return False

    @property
    def grid(self) -> tuple[int, int]:
        return pl.cdiv(self.tokens, self.tiles.tokens), pl.cdiv(self.outputs, self.rows)

    @property
    def own_steps(self) -> int:
        return pl.cdiv(self.inputs, self.tiles.depth)

    @property
    def steps(self) -> int:
        return self.own_steps + pl.cdiv(self.tail_inputs, self.tiles.depth)

    def total(self) -> Index | int:
        return self.grid[0] * self.grid[1]

    def waves(self) -> Index:
        left = self.total() - lax.axis_index("block")
        return lax.div(left + self.tiles.blocks - 1, self.tiles.blocks)

    def tile_index(self, wave: Index) -> Index:
        return wave * self.tiles.blocks + lax.axis_index("block")

    def corner(self, wave: Index) -> tuple[Index, Index]:
        """A tile's first token and output. Tiles that run together are close, to share the L2."""
        index = self.tile_index(wave)
        down, across = plgpu.planar_snake(index, self.grid, 0, min(BAND, self.grid[0]))
        return down * self.tiles.tokens, across * self.rows

    def origins(self, wave: Index) -> tuple[Corner, Corner]:
        """Where a tile's operands begin: the token and input of `x`, the output and input."""
        token, row = self.corner(wave)
        return (token, 0), (row, 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LiveTileScheduler(TileScheduler):
    """Skips the tiles that hold only padding.

    `corner` has the order of `planar_snake`, which takes only a static grid.
    """

    live: Index  # The real tokens.

    @property
    def live_tiles(self) -> Index:
        return jnp.minimum(pl.cdiv(self.live, self.tiles.tokens), self.grid[0])

    def total(self) -> Index:
        return self.live_tiles * self.grid[1]

    def corner(self, wave: Index) -> tuple[Index, Index]:
        index, width = self.tile_index(wave), self.grid[1]
        band, within = lax.div(index, BAND * width), lax.rem(index, BAND * width)
        height = jnp.minimum(self.live_tiles - band * BAND, BAND)
        down, across = band * BAND + lax.rem(within, height), lax.div(within, height)
        across = jnp.where(lax.rem(band, 2) == 0, across, width - 1 - across)
        return down * self.tiles.tokens, across * self.rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedTileScheduler(TileScheduler):
    """Each tile of tokens has a matrix of its own, and only the first `count` tiles are real."""

    matrix_rows: int
    shares_x: bool  # Whether all the tiles read the same tokens.
    owner: Ref = None  # The kernel's reference to each tile's matrix.
    count: Ref = None

    def reading(self, owner: Ref, count: Ref) -> "GroupedTileScheduler":
        return dataclasses.replace(self, owner=owner, count=count[0])

    def total(self) -> Index:
        return self.count * self.grid[1]

    def corner(self, wave: Index) -> tuple[Index, Index]:
        """A matrix's tiles run together, so the later ones find it in the L2 cache."""
        index, across = self.tile_index(wave), self.grid[1]
        return lax.div(index, across) * self.tiles.tokens, lax.rem(index, across) * self.rows

    def origins(self, wave: Index) -> tuple[Corner, Corner]:
        token, row = self.corner(wave)
        matrix = self.owner[lax.div(token, self.tiles.tokens)]
        return (0 if self.shares_x else token, 0), (matrix * self.matrix_rows + row, 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadTileScheduler(TileScheduler):
    """Each head has its own columns of `x`, and multiplies them by its own rows of the weight."""

    heads: int
    x_columns: int  # Of one head.
    weight_rows: int
    first_row: int
    from_rows: bool  # Whether the rows are the inputs.

    @property
    def transposed(self) -> bool:
        return self.from_rows

    def origins(self, wave: Index) -> tuple[Corner, Corner]:
        (token, row), each = self.corner(wave), self.outputs // self.heads // self.rows
        tile = lax.div(row, self.rows)
        head, output = lax.div(tile, each), lax.rem(tile, each) * self.rows
        first = head * self.weight_rows + self.first_row
        weight = (output, first) if self.from_rows else (first + output, 0)
        return (token, head * self.x_columns), weight
