"""How a product is cut into blocks. The choice changes its speed and never its bits."""

import math
from typing import NamedTuple

from jax.experimental import pallas as pl

from fnllm_kernels.mosaic import MULTIPROCESSORS

ROWS = 64  # The weight rows that one warpgroup multiplies at a time.
RING_BYTES = 192 * 1024


class Tiles(NamedTuple):
    tokens: int
    warpgroups: int  # Each computes `ROWS` outputs for all the tile's tokens.
    depth: int  # The inputs in one stage of the pipeline.
    stages: int
    blocks: int  # At most this many are launched, and take the tiles in turn.


def choose_tiles(tokens: int, outputs: int, inputs: int, parts: int) -> Tiles:
    width = min(pl.next_power_of_2(tokens), 256 // parts)
    warpgroups = 2 if width >= 128 and outputs % (2 * ROWS) == 0 else 1
    depth = math.gcd(inputs, 128 if width <= 64 else 64)
    stage_bytes = 2 * depth * (width + parts * warpgroups * ROWS)
    return Tiles(width, warpgroups, depth, min(8, RING_BYTES // stage_bytes), MULTIPROCESSORS)
