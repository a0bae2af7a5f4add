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
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32

from fnllm_kernels import mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.paging import Arena
from fnllm_kernels.persistent import sync, tma, workspace
from fnllm_kernels.persistent.block import Block
from fnllm_kernels.persistent.program import Index, Operation, Program
from fnllm_kernels.persistent.rings import SharedMemory
from fnllm_kernels.persistent.workspace import INTEGERS

REGISTERS = 168  # Of each thread, with three warpgroups.

# A block's next task, counted from an operation's first, and the steps taken in each ring.
Progress = tuple[Index, Index, Index]


def run(
    program: Program, carry: tuple[Array, ...], live: Int32[Array, ""], backend: Backend
) -> tuple[Any, Arena]:
    resident, filled = program.buffer(INTEGERS, 2), program.buffer(INTEGERS, 1)
    placement = program.shared_memory(plgpu.SMEM((2,), jnp.int32))
    integers, arena = jax.new_ref(workspace.cleared_integers(program)), jax.new_ref(program.arena)
    floats = {x: workspace.shape(program, x) for x in program.columns if x != INTEGERS}
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in carry]
    memory = SharedMemory(program)

    def body(operands: Ref, carry: Ref, live: Ref, *refs: Any) -> None:
        results, activations, scratch, types, is_placed = refs
        tma.stream_all_copies(backend)
        shared, (tiles, inputs) = memory.bind(*types)
        handles = {"operand": operands, "stacked": operands, "scratch": scratch, "shared": shared}
        workspaces = {INTEGERS: integers, **dict(zip(floats, activations, strict=True))}
        block = Block(program, backend, live[0], arena, handles, workspaces, tiles, inputs)
        counts = [jnp.where(block.live > 0, x.tasks(block), 0) for x in program.operations]
        warpgroup, place = lax.axis_index("warpgroup"), block[placement]

        @pl.when(warpgroup == 0)
        def _() -> None:
            sync.count_resident_blocks(block.at(resident, 0), place, program.blocks, backend)
            plgpu.barrier_arrive(is_placed)

        plgpu.barrier_wait(is_placed)
        rank, ranks = place[0], place[1]
        run_layers = functools.partial(_run_layers, block, counts, rank, ranks)

        def multiply() -> None:
            if spare := program.spare_registers:
                plgpu.set_max_registers(REGISTERS + spare, action="increase")
            run_layers("multiply")

        def prepare() -> None:
            workspace.fill(block, carry, filled, rank, ranks)
            end = run_layers("prepare")
            workspace.copy_outputs(end, results, rank, ranks)
            end.inputs.drain()

        def load() -> None:
            if spare := program.spare_registers:
                plgpu.set_max_registers(REGISTERS - spare, action="decrease")
            run_layers("load").tiles.drain()

        for index, role in enumerate((multiply, prepare, load)):
            pl.when((warpgroup == index) & (rank < ranks))(role)

    outputs, *_ = mosaic.launch(
        body,
        name="persistent_layers",
        backend=backend,
        out_type=(results, list(floats.values()), program.scratch),
        grid={"block": program.blocks},
        scratch=[memory.types(), plgpu.Barrier()],
        warpgroups=3,
        detect_races=False,  # Polling reads race with writes by design.
    )(program.operands, carry, live[None])
    return tuple(outputs), jax.freeze(arena)


def _run_layers(block: Block, counts: list[Index], rank: Index, ranks: Index, method: str) -> Block:
    """Calls that method of the operations for each task. Returns the block past its last task."""
    operations, layers = block.program.operations, block.program.layers

    def at(layer: Index | int, progress: Progress) -> Block:
        tiles = dataclasses.replace(block.tiles, first=progress[1])
        inputs = dataclasses.replace(block.inputs, first=progress[2])
        return dataclasses.replace(block, layer=layer, tiles=tiles, inputs=inputs)

    def run_task(operation: Operation, layer: Index, progress: Progress) -> Progress:
        task, here = progress[0], at(layer, progress)
        tiles, inputs = operation.stages(here, task)
        getattr(operation, method)(here, task)
        return task + ranks, progress[1] + tiles, progress[2] + inputs

    def run_layer(layer: Index, progress: Progress) -> Progress:
        for operation, count in zip(operations, counts, strict=True):
            step = functools.partial(run_task, operation, layer)
            task, tiles, inputs = lax.while_loop(_is_before(count), step, progress)
            progress = task - count, tiles, inputs
        return progress

    return at(layers, lax.fori_loop(0, layers, run_layer, (rank, jnp.int32(0), jnp.int32(0))))


def _is_before(count: Index) -> Callable[[Progress], Array]:
    return lambda progress: progress[0] < count
