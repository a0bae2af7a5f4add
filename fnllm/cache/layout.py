"""How layers, pages and pools map onto the arena.

A sheet is one layer's keys and values for `page_size` tokens. A pool's page is a run of adjacent
sheets, one for each of its layers, so a single number finds it and a single copy moves it. A unit
is the shortest run that whole pages of any pool fill. Pools own sets of units.
"""

import dataclasses
import math
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from fnllm.arrays import NOWHERE, ceil_div


def pages_touched(positions: Any, page_size: int) -> Any:
    """The most pages that so many consecutive positions can lie in."""
    return ceil_div(positions - 1, page_size) + 1


@dataclasses.dataclass(frozen=True)
class Layout:
    pools: tuple[tuple[int, ...], ...]  # The layers that each pool serves.
    kv_heads: int
    head_dim: int
    page_size: int
    windows: tuple[int | None, ...] = (None,)  # Of each pool.

    @property
    def depths(self) -> tuple[int, ...]:
        """The sheets in one page of each pool."""
        return tuple(map(len, self.pools))

    @property
    def spans(self) -> tuple[int, ...]:
        """The most positions that a token sees in each pool."""
        return tuple(window or NOWHERE for window in self.windows)

    @property
    def unit_sheets(self) -> int:
        return math.lcm(*self.depths)

    @property
    def pages_per_unit(self) -> tuple[int, ...]:
        return tuple(self.unit_sheets // depth for depth in self.depths)

    @property
    def sheet_shape(self) -> tuple[int, ...]:
        """Keys before values. The head axis is the one to shard."""
        return 2, self.kv_heads, self.page_size, self.head_dim

    def home(self, layer: int) -> tuple[int, int]:
        """A layer's pool, and its sheet's place in that pool's pages."""
        return next((i, pool.index(layer)) for i, pool in enumerate(self.pools) if layer in pool)

    def sheet_bytes(self, dtype: DTypeLike) -> int:
        return math.prod(self.sheet_shape) * np.dtype(dtype).itemsize

    def unit_bytes(self, dtype: DTypeLike) -> int:
        return self.unit_sheets * self.sheet_bytes(dtype)

    def page_bytes(self, dtype: DTypeLike) -> int:
        """The size of one page in every pool."""
        return sum(self.depths) * self.sheet_bytes(dtype)

    def most_pages(self, length: int, chunk: int) -> tuple[int, ...]:
        """What a request of `length` tokens, computed `chunk` at a time, needs of each pool."""
        whole = ceil_div(length, self.page_size)
        return tuple(min(whole, pages_touched(x - 1 + chunk, self.page_size)) for x in self.spans)

    def least_units(self, length: int, chunk: int) -> tuple[int, ...]:
        """The units that hold `most_pages`."""
        return tuple(map(ceil_div, self.most_pages(length, chunk), self.pages_per_unit))
