"""How a product is cut into blocks. The choice changes its speed and never its bits."""

from typing import NamedTuple

from jax.experimental import pallas as pl

from fnllm_kernels import gpu_target
from fnllm_kernels.gpu_target import KIB
from fnllm_kernels.quantized import Encoding, Matrix, Quantized

ROWS = 64  # The weight rows that one warpgroup multiplies at a time.
LEAST_HEIGHT = 16  # A row of results is then the narrowest swizzle.
MAX_SUMS = ROWS * 256  # What a warpgroup's registers can accumulate.
MAX_RING_BYTES = 192 * KIB
# By whether weights are widened. Deeper stages pay fewer barriers, but the ring needs several. FP8
# does better with as few as two, since widening pauses after each.
MAX_STAGE_BYTES = {False: 36 * KIB, True: 68 * KIB}
MIN_DEEP_STAGES = {False: 3, True: 2}
MAX_GROUPED_DEPTH = 1024  # A stage is unrolled, and a copy has at most 256 columns of words.
MAX_STAGES = 32  # Mosaic's limit on an array of barriers.


class Storage(NamedTuple):
    """What a row of weights takes in a stage."""

    bits: int = 16  # Of one weight.
    group: int = 0  # The inputs that share a scale, if the stages hold scales.
    group_bytes: int = 0  # Of a scale and its zero point.

    @classmethod
    def of(cls, weight: Matrix) -> "Storage":
        if not isinstance(weight, Quantized):
            return cls()
        if weight.encoding is Encoding.FP8:
            return cls(8)
        size = weight.scale.dtype.itemsize + (weight.zero is not None)
        return cls(weight.encoding.bits, weight.group, size)

    @property
    def is_widened(self) -> bool:
        return self.bits < 16

    def row_bytes(self, depth: int) -> int:
        groups = pl.cdiv(depth, self.group) + 1 if self.group else 0  # One may be padding.
        return depth * self.bits // 8 + groups * self.group_bytes

    def depths(self, most: int) -> list[int]:
        """Those that a stage may have, beside 64. None holds parts of two groups."""
        if not self.group:
            return list(range(128, most + 1, 8 * 128 // self.bits))
        depths = range(128, min(most, MAX_GROUPED_DEPTH) + 1, 64)
        return [x for x in depths if x % self.group == 0 or self.group % x == 0]


WIDE = Storage()


class Tiles(NamedTuple):
    tokens: int
    warpgroups: int  # Each computes `height` outputs for all the tile's tokens.
    depth: int  # The inputs in one stage of the pipeline.
    stages: int
    blocks: int  # They take the tiles in turn.
    storage: Storage = WIDE
    height: int = ROWS  # The weight rows that a warpgroup loads.

    @property
    def rows(self) -> int:
        """Those that a warpgroup multiplies. Past `height` they hold anything, and go unused."""
        return max(self.height, ROWS)

    @property
    def stored_tokens(self) -> int:
        """How many pass through shared memory at a time, on their way out."""
        return min(self.tokens, 64 if gpu_target.current().is_hopper else 32)

    def stage_bytes(self, parts: int) -> int:
        rows = parts * self.warpgroups * self.rows
        return 2 * self.tokens * self.depth + rows * self.storage.row_bytes(self.depth)

    def ring_bytes(self) -> int:
        """What the results on their way out, the barriers and Mosaic's scratch leave."""
        staging = self.warpgroups * self.stored_tokens * ROWS * 4
        spare = (7 if self.storage.group else 3) * KIB  # Each array begins at a multiple of 1 KiB.
        return min(gpu_target.current().shared_memory - staging - spare, MAX_RING_BYTES)

    def for_any_count(self, parts: int) -> "Tiles":
        """With every block and stage, for a product whose size is known only when it runs."""
        stages = min(self.ring_bytes() // self.stage_bytes(parts), MAX_STAGES)
        return self._replace(stages=stages, blocks=gpu_target.current().multiprocessors)

    def thinned(self) -> "Tiles":
        """Spreads a product that would leave most multiprocessors idle over more of them."""
        can_halve = self.warpgroups == 1 and ROWS >= self.height > max(self.tokens, LEAST_HEIGHT)
        if not can_halve or 2 * self.blocks > gpu_target.current().multiprocessors:
            return self
        return self._replace(height=self.height // 2, blocks=2 * self.blocks).thinned()


# By tokens, outputs, inputs and parts: tiles that beat `choose_tiles` on an H200, in bfloat16.
MEASURED = {
    (8, 14336, 4096, 2): Tiles(8, warpgroups=2, depth=128, stages=3, blocks=112),
    (64, 14336, 4096, 2): Tiles(64, warpgroups=1, depth=128, stages=4, blocks=112),
}


def choose_tiles(
    tokens: int,
    outputs: int,
    inputs: int,
    parts: int,
    *,
    products: int = 1,
    heads: int = 1,
    widths: tuple[int, ...] = (8, 16, 32, 64, 128, 192, 256),
    storage: Storage = WIDE,
) -> Tiles:
    """The tiles with which the busiest multiprocessor moves fewest numbers.

    So many `products` share the GPU. No tile has outputs of two `heads`.
    """
    gpu = gpu_target.current()
    outputs, inputs = (x + -x % ROWS for x in (outputs, inputs))

    def tile(width: int, warpgroups: int, height: int) -> tuple[int, Tiles]:
        count = pl.cdiv(tokens, width) * outputs // (warpgroups * height)
        waves = pl.cdiv(count, max(gpu.multiprocessors // products, 1))
        tiles = Tiles(width, warpgroups, 0, 0, pl.cdiv(count, waves), storage, height)
        tiles = tiles._replace(depth=_depth(tiles, inputs, parts))
        stages = min(tiles.for_any_count(parts).stages, waves * inputs // tiles.depth + 1)
        moved = width + parts * warpgroups * height  # To widen a weight costs what it saves.
        if not gpu.is_hopper:  # Each of a warpgroup's four warps reads all the tokens.
            moved += warpgroups * (4 * width + parts * height)
        return waves * moved, tiles._replace(stages=stages)

    # For so few tokens, a second warpgroup saves little loading and halves the stages' depth.
    most = 1 if tokens <= 8 and not storage.is_widened else 2
    # Only Hopper can give the loading warpgroup's registers to those that widen weights.
    max_sums = MAX_SUMS // 2 if storage.is_widened and not gpu.is_hopper else MAX_SUMS
    # With `mma`, two tiles of rows share the tokens that a warp loads, as two parts do.
    heights = (ROWS,) if gpu.is_hopper or parts > 1 or tokens < ROWS else (ROWS, 2 * ROWS)
    options = [
        tile(width, warpgroups, height)
        for width in widths
        for warpgroups in range(1, most + 1)
        for height in heights
        if width * parts * height <= (max_sums if warpgroups == 2 else MAX_SUMS)
        if outputs // heads % (warpgroups * height) == 0
        if width != 192 or tokens % width == 0  # For the steps between the powers of two.
    ]
    return min(x for x in options if x[1].stages > 1)[1]


def _depth(tiles: Tiles, inputs: int, parts: int) -> int:
    """Of a stage: the most that fits and divides the inputs."""
    is_widened = tiles.storage.is_widened
    most = min(MAX_STAGE_BYTES[is_widened], tiles.ring_bytes() // MIN_DEEP_STAGES[is_widened])
    whole = (x for x in tiles.storage.depths(inputs) if inputs % x == 0)
    fitting = (x for x in whole if tiles._replace(depth=x).stage_bytes(parts) <= most)
    return max(fitting, default=64)


def persistent_height(outputs: int, parts: int, blocks: int) -> int:
    """The outputs of a tile in the persistent kernel, where a tile's rows hold all its parts."""

    def cost(rows: int) -> int:  # A tile costs a little, however few its rows.
        return pl.cdiv(parts * outputs // rows, blocks) * (rows + LEAST_HEIGHT // 2)

    return min((ROWS, ROWS // 2, LEAST_HEIGHT), key=cost) // parts
