"""How layers, pages and pools map onto the arena's equal units.

A unit holds one page of tokens for `unit_layers` layers. A pool's layers are cut into lanes of that
many, so one of its pages is one unit per lane, and any unit can serve any pool.
"""

import dataclasses
import math

import numpy as np
from jax.typing import DTypeLike


@dataclasses.dataclass(frozen=True)
class Layout:
    pools: tuple[tuple[int, ...], ...]  # The layers that each pool serves.
    kv_heads: int
    head_dim: int
    page_size: int

    @property
    def unit_layers(self) -> int:
        return math.gcd(*map(len, self.pools))

    @property
    def lanes(self) -> tuple[int, ...]:
        """The units in one page of each pool."""
        return tuple(len(layers) // self.unit_layers for layers in self.pools)

    @property
    def unit_shape(self) -> tuple[int, ...]:
        """Keys before values. The head axis is the one to shard."""
        return self.unit_layers, 2, self.kv_heads, self.page_size, self.head_dim

    def home(self, layer: int) -> tuple[int, int]:
        """A layer's lane, counted across pools, and its place within that lane's units."""
        in_order = [layer for layers in self.pools for layer in layers]
        return divmod(in_order.index(layer), self.unit_layers)

    def page_bytes(self, dtype: DTypeLike) -> int:
        """The size of one page in every pool."""
        return sum(self.lanes) * math.prod(self.unit_shape) * np.dtype(dtype).itemsize
