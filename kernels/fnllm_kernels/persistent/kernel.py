"""The launch. Blocks take turns at the tasks of every operation of every layer.

There is no barrier between operations. A task polls for its inputs, which earlier tasks write.
Every warpgroup takes its tasks in that one order, so the earliest unfinished task can always run.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32, Shaped

from fnllm_kernels import mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.paging import Arena
from fnllm_kernels.persistent import sync, tma
from fnllm_kernels.persistent.block import Block
from fnllm_kernels.persistent.program import CHUNK, Index, Operation, Program
from fnllm_kernels.persistent.rings import SharedMemory

ROLES = "multiply", "prepare", "load"  # The method of an `Operation` that each warpgroup runs.

# A block's next task, counted from an operation's first, and the steps taken in each ring.
Progress = tuple[Index, Index, Index]


def run(
    program: Program,
    carry: tuple[Array, ...],
    live: Int32[Array, ""],
    backend: Backend,
) -> tuple[Any, Arena]:
    roster, outputs = program.buffer(jnp.int32, 2), list(program.carries.values())
    initial = {x.dtype: (x.column, value) for x, value in zip(outputs, carry, strict=True)}
    workspaces = {x: jax.new_ref(_workspace(program, x, initial.get(x))) for x in program.columns}
    placement = program.shared_memory(plgpu.SMEM((2,), jnp.int32))
    arena, memory = jax.new_ref(program.arena), SharedMemory(program)

    def body(operands: Ref, live: Ref, *refs: Any) -> None:
        *scratch, types, is_placed = refs
        tma.stream_all_copies(backend)
        shared, rings = memory.bind(*types)
        handles = {"operand": operands, "stacked": operands, "scratch": scratch, "shared": shared}
        block = Block(program, backend, live[0], arena, handles, workspaces, *rings)
        counts = [jnp.where(block.live > 0, x.tasks(block), 0) for x in program.operations]
        warpgroup, place = lax.axis_index("warpgroup"), block[placement]

        @pl.when(warpgroup == 0)
        def _() -> None:
            sync.count_resident_blocks(block.at(roster, 0), place, program.blocks, backend)
            plgpu.barrier_arrive(is_placed)

        plgpu.barrier_wait(is_placed)
        rank, ranks = place[0], place[1]
        for index, role in enumerate(ROLES):
            work = functools.partial(_work, program, role, block, counts, rank, ranks)
            pl.when((warpgroup == index) & (rank < ranks))(work)

    mosaic.launch(
        body,
        name="persistent_layers",
        backend=backend,
        out_type=tuple(program.scratch),
        grid={"block": program.blocks},
        scratch=[memory.types(), plgpu.Barrier()],
        warpgroups=len(ROLES),
        detect_races=False,  # To poll is to race.
    )(program.operands, live[None])
    written = {dtype: jax.freeze(ref) for dtype, ref in workspaces.items()}
    results = (written[x.dtype][-1, :, x.column : x.column + x.width] for x in outputs)
    return tuple(results), jax.freeze(arena)


def _work(
    program: Program, role: str, block: Block, counts: list[Index], rank: Index, ranks: Index
) -> None:
    """A warpgroup's life."""

    def at(layer: Index | int, progress: Progress) -> Block:
        tiles = dataclasses.replace(block.tiles, first=progress[1])
        inputs = dataclasses.replace(block.inputs, first=progress[2])
        return dataclasses.replace(block, layer=layer, tiles=tiles, inputs=inputs)

    def run_task(operation: Operation, layer: Index, progress: Progress) -> Progress:
        task, here = progress[0], at(layer, progress)
        tiles, inputs = operation.stages(here, task)
        getattr(operation, role)(here, task)
        return task + ranks, progress[1] + tiles, progress[2] + inputs

    def run_layer(layer: Index, progress: Progress) -> Progress:
        for operation, count in zip(program.operations, counts, strict=True):
            step = functools.partial(run_task, operation, layer)
            task, *steps = lax.while_loop(_is_before(count), step, progress)
            progress = task - count, *steps  # type: ignore[assignment]
        return progress

    end = at(0, lax.fori_loop(0, program.layers, run_layer, (rank, jnp.int32(0), jnp.int32(0))))
    if role != "multiply":
        (end.tiles if role == "load" else end.inputs).drain()


def _is_before(count: Index) -> Callable[[Progress], Array]:
    return lambda progress: progress[0] < count


def _workspace(
    program: Program, dtype: np.dtype, initial: tuple[int, Array] | None
) -> Shaped[Array, "1+layers tokens columns"]:
    """Unwritten, but for the first layer's input at a column. A last chunk may reach past it all."""
    columns, bits = program.columns[dtype] + CHUNK, sync.bits_of(dtype)
    if initial is None:
        raw = jnp.full((1 + program.layers, program.tokens, columns), sync.UNWRITTEN, bits)
    else:
        first, value = initial
        padding = (0, program.layers), (0, 0), (first, columns - first - value.shape[1])
        raw = lax.bitcast_convert_type(value, bits)
        raw = jnp.where(raw == sync.UNWRITTEN, np.iinfo(bits).max, raw)  # That is NaN too.
        raw = jnp.pad(raw[None], padding, constant_values=sync.UNWRITTEN)
    return lax.bitcast_convert_type(raw, dtype)
