"""How a product is cut into blocks. The choice changes its speed and never its bits."""

from typing import NamedTuple

from jax.experimental import pallas as pl

from fnllm_kernels.mosaic import MULTIPROCESSORS

ROWS = 64  # The weight rows that one warpgroup multiplies at a time.
LEAST_HEIGHT = 16  # A row of results is then the narrowest swizzle.
MAX_COLUMNS = 256  # What a warpgroup's registers can accumulate for those rows.
RING_BYTES = 192 * 1024
# By the bytes of a weight. Deeper stages pay fewer barriers, but the ring needs five or so. FP8
# does better with as few as two, since its widening pauses after each.
STAGE_BYTES = {2: 36 * 1024, 1: 68 * 1024}
MAX_STAGES = 32  # Mosaic's limit on an array of barriers.


class Tiles(NamedTuple):
    tokens: int
    warpgroups: int  # Each computes `ROWS` outputs for all the tile's tokens.
    depth: int  # The inputs in one stage of the pipeline.
    stages: int
    blocks: int  # They take the tiles in turn.
    weight_bytes: int = 2  # Of one weight.
    height: int = ROWS  # The rows that a warpgroup loads. Its others hold anything, and go unused.

    def for_any_count(self, parts: int) -> "Tiles":
        """With every block and stage, for a product whose size is known only when it runs."""
        rows = parts * self.warpgroups * ROWS
        stage_bytes = self.depth * (2 * self.tokens + self.weight_bytes * rows)
        stages = min(RING_BYTES // stage_bytes, MAX_STAGES)
        return self._replace(stages=stages, blocks=MULTIPROCESSORS)

    def thinned(self) -> "Tiles":
        """Spreads a product that would leave most multiprocessors idle over more of them."""
        can_halve = self.warpgroups == 1 and self.height > max(self.tokens, LEAST_HEIGHT)
        if not can_halve or 2 * self.blocks > MULTIPROCESSORS:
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
    multiprocessors: int = MULTIPROCESSORS,
    widths: tuple[int, ...] = (8, 16, 32, 64, 128, 192, 256),
    weight_bytes: int = 2,
) -> Tiles:
    """The tiles with which the busiest multiprocessor takes in fewest numbers."""

    def tile(width: int, warpgroups: int) -> tuple[int, Tiles]:
        count = pl.cdiv(tokens, width) * outputs // (warpgroups * ROWS)
        waves = pl.cdiv(count, multiprocessors)
        input_bytes = 2 * width + weight_bytes * parts * warpgroups * ROWS
        depths = range(128, STAGE_BYTES[weight_bytes] // input_bytes + 1, 128 // weight_bytes)
        depth = max((depth for depth in depths if inputs % depth == 0), default=64)
        stages = min(RING_BYTES // (depth * input_bytes), waves * inputs // depth + 1, MAX_STAGES)
        blocks = pl.cdiv(count, waves)
        cost = waves * (width + parts * warpgroups * ROWS)  # To widen a weight costs what it saves.
        return cost, Tiles(width, warpgroups, depth, stages, blocks, weight_bytes)

    # For so few tokens, a second warpgroup saves little loading and halves the stages' depth.
    most = 1 if tokens <= 8 and weight_bytes == 2 else 2
    options = [
        tile(width, warpgroups)
        for width in widths
        for warpgroups in range(1, most + 1)
        if width * parts <= MAX_COLUMNS and outputs % (warpgroups * ROWS) == 0
        if width != 192 or tokens % width == 0  # For the steps between the powers of two.
    ]
    return min(options)[1]


def persistent_height(outputs: int, parts: int, blocks: int) -> int:
    """The outputs of a tile in the persistent kernel, where a tile's rows hold all its parts."""

    def cost(rows: int) -> int:  # A tile costs a little, however few its rows.
        return pl.cdiv(parts * outputs // rows, blocks) * (rows + LEAST_HEIGHT // 2)

    return min((ROWS, ROWS // 2, LEAST_HEIGHT), key=cost) // parts
