"""The two rings of stages in shared memory, through which all operations pass their operands."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import PyTree

from fnllm_kernels import mosaic
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.persistent.program import Index, Program, View

SHARED_BYTES = 224 * 1024  # Of a block's 227 KiB. Barriers and reductions have the rest.
INPUT_STAGES = 2
# Of each block's copies. Those of a small layer would only queue up ahead of the activations.
BYTES_IN_FLIGHT, BYTES_IN_FLIGHT_IF_SMALL, SMALL_LAYER_BYTES = 64 * 1024, 32 * 1024, 64 * 2**20


@dataclasses.dataclass(frozen=True)
class RingSize:
    stages: int
    stage_bytes: int
    arrivals: int = 1  # That fill a stage.
    in_flight: int = 0  # The most stages whose copies are under way.

    @property
    def bytes(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def spare_stages(self) -> int:
        """How many can stay full without holding up the copies."""
        return self.stages - self.in_flight - 1

    def pitch(self, view: View) -> int:
        """The view's rows from one stage to the next."""
        return self.stage_bytes // (view.shape[1] * view.dtype.itemsize)


@dataclasses.dataclass(frozen=True)
class StageRing:
    """A task counts its steps from 0. Step `i` uses stage `(first + i) % stages`."""

    size: RingSize
    filled: Ref
    emptied: Ref
    memory: Mapping[View, Ref]
    first: Index | int = 0

    def slot(self, step: Index | int) -> Index:
        return lax.rem(jnp.int32(self.first + step), self.size.stages)

    def stage(self, view: View, step: Index | int) -> Ref:
        return self.memory[view].at[pl.ds(self.slot(step) * self.size.pitch(view), view.shape[0])]

    @contextlib.contextmanager
    def copying(self, step: Index, copies: int) -> Iterator[Ref]:
        """Around the start of so many copies into the stage. It gives their barrier."""
        earlier = step - self.size.in_flight
        pl.when(self.first + earlier >= 0)(lambda: self.wait(earlier))
        self._await_empty(step)
        yield (filled := self.filled.at[self.slot(step)])
        for _ in range(self.size.arrivals - copies):
            plgpu.barrier_arrive(filled)

    @contextlib.contextmanager
    def storing(self, step: Index | int) -> Iterator[None]:
        """Around plain stores into the stage."""
        self._await_empty(step)
        yield
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.filled.at[self.slot(step)])

    def wait(self, step: Index | int) -> None:
        plgpu.barrier_wait(self.filled.at[self.slot(step)])

    def release(self, step: Index | int) -> None:
        plgpu.barrier_arrive(self.emptied.at[self.slot(step)])

    def drain(self) -> None:
        """For the warpgroup that fills, once `first` is past its last step."""
        if self.size.in_flight:
            pl.loop(-jnp.minimum(self.first, self.size.in_flight), 0)(self.wait)
        pl.loop(0, self.size.stages)(self._await_empty)

    def _await_empty(self, step: Index | int) -> None:
        emptied = self.emptied.at[self.slot(step)]
        pl.when(self.first + step >= self.size.stages)(lambda: plgpu.barrier_wait(emptied))


class SharedMemory:
    """The ring of tiles, which gets all that it can, then that of inputs, then the operations'."""

    def __init__(self, program: Program) -> None:
        self._program, tile = program, program.stage_bytes["tiles"]
        inputs = RingSize(INPUT_STAGES, program.stage_bytes["inputs"])
        rest = inputs.bytes + sum(map(_size, jax.tree.leaves(program.shared)))
        overhang = max(_size(x) for x in program.views if x.ring == "tiles") - tile
        is_small = program.streamed_bytes < SMALL_LAYER_BYTES
        in_flight = (BYTES_IN_FLIGHT_IF_SMALL if is_small else BYTES_IN_FLIGHT) // tile
        stages = (SHARED_BYTES - max(rest, overhang)) // tile
        if stages <= in_flight:  # It would hang.
            raise ValueError(f"The persistent kernel has room for only {stages} tiles.")
        tiles = RingSize(stages, tile, program.copies_per_tile, in_flight)
        self._sizes = {"tiles": tiles, "inputs": inputs}

    def types(self) -> PyTree:
        tiles, inputs = self._sizes.values()
        views = [
            [_gap(tiles.bytes)] * (view.ring == "inputs") + [self._all_stages(view)]
            for view in self._program.views
        ]
        barriers = [
            [plgpu.Barrier(num_arrivals=n, num_barriers=size.stages) for n in (size.arrivals, 1)]
            for size in (tiles, inputs)
        ]
        union = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # It moved in JAX 0.12.
        return union([_gap(tiles.bytes + inputs.bytes), self._program.shared], *views), barriers

    def bind(self, union: Any, barriers: list[list[Ref]]) -> tuple[list[PyTree], list[StageRing]]:
        """From references of those `types` to the operations' own memory, and the two rings."""
        (_, shared), *views = union
        memory = {view: refs[-1] for view, refs in zip(self._program.views, views, strict=True)}
        pairs = zip(self._sizes.values(), barriers, strict=True)
        return shared, [
            StageRing(size, filled, emptied, memory) for size, (filled, emptied) in pairs
        ]

    def _all_stages(self, view: View) -> Any:
        (rows, columns), size = view.shape, self._sizes[view.ring]
        shape = (size.stages - 1) * size.pitch(view) + rows, columns
        transforms = mosaic.swizzled(view.dtype, columns) if view.is_swizzled else ()
        transforms = transforms if view.is_tiled else transforms[1:]
        return plgpu.SMEM(shape, view.dtype, transforms=transforms)


def _gap(size: int) -> Any:
    return plgpu.SMEM((size,), jnp.int8)


def _size(like: Any) -> int:
    """In a union, every array begins at a multiple of 1 KiB."""
    return pl.cdiv(math.prod(like.shape) * jnp.dtype(like.dtype).itemsize, 1024) * 1024
