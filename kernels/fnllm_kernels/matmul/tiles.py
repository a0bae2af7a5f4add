"""How a product is cut into blocks. The choice changes its speed and never its bits."""

from typing import NamedTuple

from jax.experimental import pallas as pl

from fnllm_kernels.mosaic import MULTIPROCESSORS

ROWS = 64  # The weight rows that one warpgroup multiplies at a time.
MAX_COLUMNS = 256  # What a warpgroup's registers can accumulate for those rows.
RING_BYTES = 192 * 1024
STAGE_BYTES = 36 * 1024  # Deeper stages pay fewer barriers, but the ring needs five or so.


class Tiles(NamedTuple):
    tokens: int
    warpgroups: int  # Each computes `ROWS` outputs for all the tile's tokens.
    depth: int  # The inputs in one stage of the pipeline.
    stages: int
    blocks: int  # They take the tiles in turn.

    def for_any_count(self, parts: int) -> "Tiles":
        """With every block and stage, for a product whose size is known only when it runs."""
        stage_bytes = 2 * self.depth * (self.tokens + parts * self.warpgroups * ROWS)
        return self._replace(stages=RING_BYTES // stage_bytes, blocks=MULTIPROCESSORS)


def choose_tiles(
    tokens: int,
    outputs: int,
    inputs: int,
    parts: int,
    multiprocessors: int = MULTIPROCESSORS,
    widths: tuple[int, ...] = (8, 16, 32, 64, 128, 256),
) -> Tiles:
    """The tiles with which the busiest multiprocessor loads least, as loading sets the pace."""

    def tile(width: int, warpgroups: int) -> tuple[int, Tiles]:
        count = pl.cdiv(tokens, width) * outputs // (warpgroups * ROWS)
        turns = pl.cdiv(count, multiprocessors)
        input_bytes = 2 * (width + parts * warpgroups * ROWS)
        depths = range(128, STAGE_BYTES // input_bytes + 1, 64)
        depth = max((depth for depth in depths if inputs % depth == 0), default=64)
        stages = min(RING_BYTES // (depth * input_bytes), turns * inputs // depth + 1)
        return turns * input_bytes, Tiles(width, warpgroups, depth, stages, pl.cdiv(count, turns))

    options = [
        tile(width, warpgroups)
        for width in widths
        for warpgroups in (1, 2)
        if width * parts <= MAX_COLUMNS and outputs % (warpgroups * ROWS) == 0
    ]
    return min(options)[1]
