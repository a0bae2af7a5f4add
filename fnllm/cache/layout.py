"""How pages and pools map onto the arena.

A sheet is one layer's keys and values, or latents, for `page_size` tokens. A pool's page is a run
of adjacent sheets that serves all its layers, so a single number finds it and a single copy moves
it. A unit is the shortest run that whole pages of any pool fill. Pools own sets of units. On a
mesh, all this describes one device's share.

The attention pools come first. A hybrid model has one more, whose pages are states: each holds
all the recurrent layers' memory of one prefix. An encoder-decoder's last pool has the keys and
values that its decoder's cross attention reads.
"""

import bisect
import dataclasses
import math
import operator
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from fnllm.arrays import OUT_OF_RANGE, ceil_div


def pages_touched(positions: Any, page_size: int) -> Any:
    """The most pages that so many consecutive positions can lie in."""
    return ceil_div(positions - 1, page_size) + 1


@dataclasses.dataclass(frozen=True)
class Layout:
    depths: tuple[int, ...]  # The sheets in one page of each pool.
    kv_heads: int
    head_dim: int
    page_size: int
    windows: tuple[int | None, ...] = (None,)  # Of each attention pool.
    cross: bool = False
    parts: int = 2  # Keys and values, or 1 for latents.
    fp8: bool = False  # Whether they take a byte each, whatever the model's dtype.

    @property
    def paged(self) -> int:
        """How many attention pools there are."""
        return len(self.windows)

    @property
    def recurrent(self) -> bool:
        return len(self.depths) > self.paged + self.cross

    @property
    def spans(self) -> tuple[int, ...]:
        """The most positions that a token sees in each attention pool."""
        return tuple(window or OUT_OF_RANGE for window in self.windows)

    @property
    def unit_sheets(self) -> int:
        return math.lcm(*self.depths)

    @property
    def pages_per_unit(self) -> tuple[int, ...]:
        return tuple(self.unit_sheets // depth for depth in self.depths)

    @property
    def sheet_shape(self) -> tuple[int, ...]:
        """Keys before values. The head axis is the one to shard."""
        return self.parts, self.kv_heads, self.page_size, self.head_dim

    def sheet_bytes(self, dtype: DTypeLike) -> int:
        return math.prod(self.sheet_shape) * (1 if self.fp8 else np.dtype(dtype).itemsize)

    def unit_bytes(self, dtype: DTypeLike) -> int:
        return self.unit_sheets * self.sheet_bytes(dtype)

    def bytes_of(self, pages: tuple[int, ...], dtype: DTypeLike) -> int:
        """The size of so many pages in each pool."""
        return sum(map(operator.mul, pages, self.depths)) * self.sheet_bytes(dtype)

    def most_pages(self, length: int, chunk: int) -> tuple[int, ...]:
        """What a request of `length` tokens, computed `chunk` at a time, needs of each pool."""
        whole = ceil_div(length, self.page_size)
        pages = (min(whole, pages_touched(x - 1 + chunk, self.page_size)) for x in self.spans)
        return *pages, *[1] * self.recurrent, *[whole] * self.cross

    def least_units(self, length: int, chunk: int) -> tuple[int, ...]:
        """The units that hold `most_pages`."""
        return tuple(map(ceil_div, self.most_pages(length, chunk), self.pages_per_unit))

    def units_for(self, length: int, chunk: int) -> int:
        """In all the pools. Windows make that less than proportional to `length`."""
        return sum(self.least_units(length, chunk))

    def longest(self, units: int, chunk: int, most: int) -> int:
        """The longest request that so many units hold, up to `most` tokens."""
        lengths = range(1, most + 1)
        return bisect.bisect_right(lengths, units, key=lambda x: self.units_for(x, chunk))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayoutSlice(Layout):
    """A pipeline stage's arena, which has a run of the sheets of each page. A depth may be 0.

    It has the whole layout's units, with the same pages in each. So one scheduler serves all the
    stages, and a unit here must be large enough for whichever pool takes most.
    """

    whole: Layout
    starts: tuple[int, ...]  # Of those runs, within the whole pages of each pool.
    alignment: int  # A unit is a multiple of so many sheets.

    @property
    def unit_sheets(self) -> int:
        most = max(map(operator.mul, self.pages_per_unit, self.depths))
        return ceil_div(most, self.alignment) * self.alignment

    @property
    def pages_per_unit(self) -> tuple[int, ...]:
        return self.whole.pages_per_unit

    def own_sheets(self, pool: int, sheets: np.ndarray) -> np.ndarray:
        """Where the pages begin here that begin at `sheets` in the whole layout."""
        unit, within = np.divmod(sheets, self.whole.unit_sheets)
        own = unit * self.unit_sheets + within // self.whole.depths[pool] * self.depths[pool]
        return np.where(sheets == OUT_OF_RANGE, sheets, own)
