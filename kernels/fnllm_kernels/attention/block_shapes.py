"""The shape of the thread blocks that attend. The choice changes their speed and never a bit."""

from typing import NamedTuple

from fnllm_kernels.attention.segments import SLOTS
from fnllm_kernels.fp8 import FP8
from fnllm_kernels.mosaic import MULTIPROCESSORS
from fnllm_kernels.paging import Arena
from fnllm_kernels.persistent import MAX_TOKENS

ROWS = 64  # The height of a `wgmma`. A row is one query head of one token.
FEWEST_ROWS = 8  # Its least width.


class BlockShapes(NamedTuple):
    rows: int = ROWS
    stages: int = 2  # Of the rings of keys and values.
    at_once: int = 2 * MULTIPROCESSORS  # It takes so many to fill the GPU.
    slots: int = SLOTS  # The capacity of the scratch for segments' results.

    def tokens(self, most: int, group: int) -> int:
        """Those whose query heads fit in the rows."""
        return min(most, self.rows // group)


def choose_blocks(tokens: int, group: int, arena: Arena, decoding: bool) -> BlockShapes:
    if arena.shape[1] == 1:  # A latent's block takes a whole multiprocessor.
        return BlockShapes(at_once=MULTIPROCESSORS)
    if not decoding or group > 2 * FEWEST_ROWS:
        return BlockShapes()
    rows = group + -group % FEWEST_ROWS
    # The persistent kernel pads a slot to all its rows. Fewer still hold 4 GiB of a layer's KV.
    slots = min(SLOTS, 4 * SLOTS // arena.shape[2]) if tokens <= MAX_TOKENS else SLOTS
    if arena.dtype == FP8:  # Widening keeps each block from its loads, so it takes more of them.
        return BlockShapes(rows, at_once=4 * MULTIPROCESSORS, slots=slots)
    # With one stage, four fit on a multiprocessor. A few tokens leave room, and wait less with two.
    return BlockShapes(rows, stages=2 if tokens <= 8 else 1, slots=slots)
