"""The shape of the thread blocks that attend. The choice changes their speed and never a bit."""

from typing import NamedTuple

from fnllm_kernels import gpu_target
from fnllm_kernels.attention.segments import KEYS, SLOTS
from fnllm_kernels.fp8 import FP8
from fnllm_kernels.gpu_target import KIB
from fnllm_kernels.paging import Arena
from fnllm_kernels.persistent import MAX_TOKENS

ROWS = 64  # The height of a `wgmma`. A row is one query head of one token.
FEWEST_ROWS = 8  # Its least width.
STRIP = 64  # Columns. In shared memory a head is padded with zeros to whole strips.
WIDEST_FULL_TILE = 256  # With a wider head, the sums of `ROWS` rows are too many for the registers.
WIDEST_HEAD = 512
LONGEST_LATENT_KEY = 576  # Three tiles of these fill Hopper's shared memory.


class BlockShapes(NamedTuple):
    at_once: int  # It takes so many blocks to fill the GPU.
    rows: int = ROWS
    stages: int = 2  # Of the rings of keys and values.
    in_strips: bool = False  # Then a stage holds one strip of a tile.
    slots: int = SLOTS  # The capacity of the scratch for segments' results.

    def tokens(self, most: int, group: int) -> int:
        """Those whose query heads fit in the rows."""
        return min(most, self.rows // group)


def padded(head_dim: int) -> int:
    return head_dim + -head_dim % STRIP


def suits_latent_kernel(arena: Arena, window: int | None) -> bool:
    """Whether Hopper has a faster kernel for this cache."""
    _, parts, _, _, key_dim = arena.shape
    fits = parts == 1 and key_dim in range(2 * STRIP, LONGEST_LATENT_KEY + 1, STRIP)
    return fits and window is None and gpu_target.current().is_hopper


def suits_tma(arena: Arena) -> bool:
    """It can neither swizzle a part of a strip, nor copy longer rows than 256 unswizzled."""
    _, parts, _, _, head_dim = arena.shape
    return parts == 2 and head_dim % STRIP == 0 and head_dim <= 256


def most_rows(arena: Arena) -> int:
    return ROWS if arena.shape[-1] <= WIDEST_FULL_TILE else 2 * FEWEST_ROWS


def choose_blocks(tokens: int, group: int, arena: Arena, decoding: bool) -> BlockShapes:
    with gpu_target.for_shapes(suits_tma(arena)):
        return _choose(tokens, group, arena, decoding)


def _choose(tokens: int, group: int, arena: Arena, decoding: bool) -> BlockShapes:
    gpu = gpu_target.current()
    blocks = BlockShapes(2 * gpu.multiprocessors, most_rows(arena))
    if decoding and group <= 2 * FEWEST_ROWS:
        # The persistent kernel pads a slot to all its rows. Fewer still hold 4 GiB of a layer's KV.
        slots = min(SLOTS, 4 * SLOTS // arena.shape[2]) if tokens <= MAX_TOKENS else SLOTS
        blocks = blocks._replace(rows=group + -group % FEWEST_ROWS, slots=slots)
        if arena.dtype == FP8:  # Widening keeps a block from its loads, so it takes more of them.
            blocks = blocks._replace(at_once=4 * gpu.multiprocessors)
        elif tokens > 8:  # Then four fit on a multiprocessor. A few tokens wait less with two.
            blocks = blocks._replace(stages=1)
    elif not gpu.is_hopper and 2 * _shared_bytes(blocks, arena) > gpu.shared_memory:
        blocks = blocks._replace(stages=1)  # A second block hides more than a second stage does.
    whole = [blocks, blocks._replace(stages=1)] if most_rows(arena) == ROWS else []
    in_strips = [blocks._replace(stages=x, in_strips=True) for x in (4, 3, 2)]
    return next(x for x in whole + in_strips if _shared_bytes(x, arena) <= gpu.shared_memory)


def _shared_bytes(blocks: BlockShapes, arena: Arena) -> int:
    """An upper bound on what `kernel.py` allocates."""
    rows, width = blocks.rows, padded(arena.shape[-1])
    stage = KEYS * (STRIP if blocks.in_strips else width)
    rings = 2 * blocks.stages * stage * arena.dtype.itemsize
    widened = (1 + (rows == ROWS)) * 2 * stage if arena.dtype == FP8 else 0
    copies_of_rows = 2
    if rows < ROWS == most_rows(arena):
        copies_of_rows += 2  # For an open segment.
    return rings + widened + copies_of_rows * rows * width * 2 + (2 if rows == ROWS else 5) * KIB
