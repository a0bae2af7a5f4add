"""Brings the prepared inputs that a tile needs into a ring of chunks in shared memory."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from fnllm_kernels import copies
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.recurrent.input_sections import Section, sections
from fnllm_kernels.recurrent.spec import Recurrence, Rule
from fnllm_kernels.recurrent.state_tile import VALUES, TokenRefs
from fnllm_kernels.recurrent.work_items import Run

STAGES = 2
GATES = 4  # The heads whose gates come together, since a copy's rows are at least 16 bytes.


def prefetch_buffers(spec: Recurrence, warpgroups: int, chunk: int) -> tuple[Any, Any]:
    """The rings and barriers of a block's prefetchers."""
    widths = _widths(spec)
    return (
        [plgpu.SMEM((warpgroups * STAGES, chunk, width), jnp.float32) for width in widths],
        plgpu.Barrier(num_arrivals=len(widths), num_barriers=warpgroups * STAGES),
    )


def bytes_per_input(spec: Recurrence) -> int:
    """The shared memory that one prefetcher takes for each input of a chunk."""
    return STAGES * sum(_widths(spec)) * jnp.dtype(jnp.float32).itemsize


class Prefetcher(NamedTuple):
    """A run's inputs in chunks. One of those ends where the state is to be stored."""

    spec: Recurrence
    prepared: Ref
    run: Run
    tile: Array
    short: int  # A chunk of at most this many inputs is not fetched at full length.
    rings: list[Ref]
    arrived: Ref

    @property
    def head(self) -> Array:
        return lax.div(self.tile, self.spec.value_dim // VALUES)

    @property
    def length(self) -> int:
        return self.rings[0].shape[1]

    def counts(self) -> tuple[Array, Array]:
        """How many chunks come before the store, and how many there are in all."""
        # A fresh state is stored even if nothing is kept, after an empty chunk.
        kept = jnp.maximum(pl.cdiv(self.run.keep, self.length), self.run.fresh)
        return kept, kept + pl.cdiv(self.run.inputs - self.run.keep, self.length)

    def span(self, chunk: Array) -> tuple[Array, Array]:
        """A chunk's first input, and its size."""
        run, (kept, _) = self.run, self.counts()
        start = chunk * self.length + jnp.where(chunk < kept, 0, run.keep - kept * self.length)
        stop = jnp.where(chunk < kept, run.keep, run.inputs)
        return start, jnp.minimum(stop - start, self.length)

    def fetch(self, chunk: Array) -> None:
        (start, size), stage, exists = self.span(chunk), _stage(chunk), chunk < self.counts()[1]

        def copy(inputs: int) -> None:
            copies.commit()  # Every warp must be done with the stage.
            for column, ring in zip(self._columns(), self.rings, strict=True):
                width = ring.shape[2]
                rows = max(inputs, 32 // width)  # A copy is at least 128 bytes.
                source = self.prepared.at[pl.ds(self.run.row + start, rows), pl.ds(column, width)]
                copies.load(source, ring.at[stage, :rows], self.arrived.at[stage])

        pl.when(exists & (size <= self.short))(lambda: copy(self.short))
        pl.when(exists & (size > self.short))(lambda: copy(self.length))

    def wait(self, chunk: Array) -> None:
        plgpu.barrier_wait(self.arrived.at[_stage(chunk)])

    def token(self, chunk: Array, i: Array) -> TokenRefs:
        q, k, v, decay, gain = (ring.at[_stage(chunk), i] for ring in self.rings)
        *_, decays, gains = sections(self.spec)
        if self.spec.rule is not Rule.CHANNEL_DELTA:
            decay = decay[self._place_among_gates(decays)]
        return TokenRefs(q, k, v, decay, gain[self._place_among_gates(gains)])

    def _columns(self) -> TokenRefs:
        spec, head = self.spec, self.head
        _, values, decays, gains = sections(spec)
        q = lax.div(head, spec.heads // spec.groups) * spec.key_dim
        k, v = q + spec.groups * spec.key_dim, values.start + self.tile * VALUES
        decay, gain = (x.start + (head - self._place_among_gates(x)) for x in (decays, gains))
        if spec.rule is Rule.CHANNEL_DELTA:
            decay = decays.start + head * spec.key_dim
        return TokenRefs(q, k, v, decay, gain)

    def _place_among_gates(self, section: Section) -> Array:
        """The gates that come together begin at a column that is a multiple of `GATES`."""
        return lax.rem(section.start % GATES + self.head, GATES)


def _widths(spec: Recurrence) -> TokenRefs:
    decays = spec.key_dim if spec.rule is Rule.CHANNEL_DELTA else GATES
    return TokenRefs(spec.key_dim, spec.key_dim, VALUES, decays, GATES)


def _stage(chunk: Array) -> Array:
    return lax.axis_index("warpgroup") * STAGES + lax.rem(chunk, STAGES)
