"""A segment that the launch for shared prefixes begins, and the usual one goes on with.

The state passes between them with all its bits, in the slots of two segments.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

from fnllm_kernels import copies, mosaic
from fnllm_kernels.attention import online_softmax, segments
from fnllm_kernels.attention.mma_layouts import Products
from fnllm_kernels.attention.online_softmax import LAYOUT, Segment, Softmax
from fnllm_kernels.attention.work_items import Items
from fnllm_kernels.mosaic import Ref

HALVES = 2


def split(state: Softmax, dtype: DTypeLike) -> tuple[Segment, Segment]:
    """The peak with the high halves of the sums, and the mass with the low ones."""
    bits = lax.bitcast_convert_type(state.weighted, jnp.uint32)
    halves = (lax.bitcast_convert_type(x.astype(jnp.uint16), dtype) for x in (bits >> 16, bits))
    high, low = map(Segment, (state.peak, online_softmax.mass_of(state)), halves)
    return high, low


class Resumption(NamedTuple):
    """The shared memory through which a block of one token, in the decode layout, takes a state."""

    halves: Ref
    arrived: Ref

    @staticmethod
    def types(rows: int, width: int, dtype: DTypeLike) -> "Resumption":
        halves: Any = plgpu.SMEM((HALVES, rows, width), dtype)
        return Resumption(halves, plgpu.Barrier(num_arrivals=HALVES))

    def fetch(self, means: Ref, item: Items, head: Array) -> None:
        @pl.when(segments.is_mid_segment(item.start))
        def _() -> None:
            for i in range(HALVES):
                source = means.at[item.open_slot + i * item.open_stride, head]
                copies.load(source, self.halves.at[i, : source.shape[0]], self.arrived)

    def join(
        self, log_masses: Ref, item: Items, head: Array, group: int, products: Products
    ) -> Softmax:
        rows, layout = self.halves.shape[1], LAYOUT.reduce(0)

        def statistic(half: int) -> Array:
            slot = item.open_slot - item.open_place + half * item.open_stride
            row = plgpu.broadcasted_iota(jnp.int32, (rows,), 0, layout=layout)
            found = mosaic.full(rows, 0, layout)
            for i in range(group):
                found = jnp.where(
                    row == i, log_masses[slot, head, item.open_place * group + i], found
                )
            return found

        peak, mass = map(statistic, range(HALVES))
        plgpu.barrier_wait(self.arrived)
        high, low = (
            lax.bitcast_convert_type(products.load(self.halves.at[i]), jnp.uint16).astype(
                jnp.uint32
            )
            for i in range(HALVES)
        )
        copies = lax.broadcast_in_dim(mass, products.no_mass().shape, [1])
        weighted = lax.bitcast_convert_type(high << 16 | low, jnp.float32)
        return Softmax(peak, plgpu.layout_cast(copies, LAYOUT), weighted)
