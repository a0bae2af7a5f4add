"""How a product's weights pass through the persistent kernel's ring, and to the tensor cores."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from fnllm_kernels import copies, intrinsics
from fnllm_kernels.matmul import quantized_operand
from fnllm_kernels.matmul.kernel import Accumulator
from fnllm_kernels.matmul.persistent_limits import strip_depth, takes
from fnllm_kernels.matmul.tiles import persistent_height
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.persistent import rings, tma
from fnllm_kernels.persistent.block import Block
from fnllm_kernels.persistent.program import CHUNK, ROWS, Handle, Index, PerLayer, Program, View
from fnllm_kernels.quantized import Quantized

STRIPS = 2
SPARE_REGISTERS = 48  # Without them, the warpgroup that widens spills.

Offset = Index | int


class WideTiles:
    """A stage has the rows of all the product's parts, which share one accumulator.

    They may be fewer than `wgmma` reads. The others are whatever follows in shared memory.
    """

    bits, arrays = 16, 1

    def __init__(
        self, program: Program, weight: PerLayer, parts: int, groups: int, inputs: int
    ) -> None:
        self.parts, self.outputs = parts, weight.shape[-2] // parts
        self.height = persistent_height(groups * self.outputs, parts, program.blocks)
        self.depth = min(program.stage_bytes["tiles"] // (2 * parts * self.height), CHUNK)
        self.steps = pl.cdiv(inputs, self.depth)
        self.weights = program.operand([x.reshape(-1, x.shape[-1]) for x in weight.arrays])
        self.view = program.view("tiles", (ROWS, self.depth), weight.arrays[0].dtype)

    def load(self, block: Block, row: Offset, output: Index, column: Offset, step: Index) -> None:
        """From `output` on, of the matrix that begins at that `row` and `column`."""

        def copy(filled: Ref, part: Index) -> None:
            rows = pl.ds(row + part * self.outputs + output, self.height)
            at = rows, pl.ds(column + step * self.depth, self.depth)  # Past the end are zeros.
            target = block.tiles.stage(self.view, step).at[pl.ds(part * self.height, self.height)]
            tma.copy_from_one_of(
                block[self.weights], block.layer, at, target, filled, block.backend
            )

        with block.tiles.copying(step, self.parts) as filled:
            pl.loop(0, self.parts)(functools.partial(copy, filled))

    def accumulate(self, block: Block, inputs: View, is_prefetched: bool) -> list[Accumulator]:
        """Even a wait for what has arrived delays the next `wgmma`, so most come before any."""
        steps, per_chunk = self.steps, CHUNK // self.depth
        early = min(steps, block.tiles.size.spare_stages) if is_prefetched else 0

        def release(step: Index | int, chunk: Index | int | None) -> None:
            block.tiles.release(step)
            if chunk is not None:
                block.inputs.release(chunk)

        def take_chunk(accumulator: Ref, count: int, chunk: Index) -> None:
            block.inputs.wait(chunk)
            for i in range(count):
                step = chunk * per_chunk + i
                if early < steps:
                    pl.when(step >= early)(functools.partial(block.tiles.wait, step))
                x = block.inputs.stage(inputs, chunk).at[:, pl.ds(i * self.depth, self.depth)]
                weights = block.tiles.stage(self.view, step)
                intrinsics.wgmma_fence(block.backend)
                plgpu.wgmma(accumulator, weights, x.transpose((1, 0)))
                plgpu.wgmma_wait(1)  # This step runs on; the one before is done.
                if i:
                    release(step - 1, None)
                else:
                    pl.when(chunk > 0)(functools.partial(release, step - 1, chunk - 1))

        def accumulate(accumulator: Ref) -> Accumulator:
            whole, rest = divmod(steps, per_chunk)
            if early:
                pl.loop(0, early)(block.tiles.wait)
            if whole:
                pl.loop(0, whole)(functools.partial(take_chunk, accumulator, per_chunk))
            if rest:
                take_chunk(accumulator, rest, jnp.int32(whole))
            return accumulator[...]

        sums = pl.run_scoped(accumulate, plgpu.ACC((ROWS, inputs.shape[0]), jnp.float32))
        release(steps - 1, (steps - 1) // per_chunk)
        return [sums]


class QuantizedTiles:
    """A stage has two strips of codes, each of 64 rows by 128 bytes.

    A task's strips take the product's parts in turn, and each part has an accumulator. The strips'
    scales and zero points lie beside the ring, at the stage's slot.
    """

    height = ROWS

    def __init__(self, program: Program, weight: Quantized, parts: int) -> None:
        """`weight` has a `PerLayer` for each of its arrays."""
        layers = [jax.tree.map(lambda x, i=i: x.arrays[i], weight) for i in range(program.layers)]
        quantized_operand.check(layers[0], parts)
        if not takes(weight, parts):
            raise ValueError(
                f"The persistent kernel takes no {weight.encoding} matrix of shape {weight.shape} "
                f"in groups of {weight.group}."
            )
        self.parts, self.outputs = parts, weight.shape[-2] // parts
        self.strip = quantized_operand.stage_like(layers[0], ROWS, strip_depth(weight))
        self.depth = STRIPS * strip_depth(weight) // parts
        self.steps = pl.cdiv(weight.shape[-1], self.depth)
        self.bits, self.arrays = weight.encoding.bits, len(jax.tree.leaves(weight))
        self.weights = program.operand(list(map(quantized_operand.stacked, layers)))
        shape, dtype = (STRIPS * ROWS, self.strip.values.shape[1]), self.strip.values.dtype
        self.view = program.view("tiles", shape, dtype, is_tiled=False)
        self.factors = _beside_the_ring(program, (self.strip.scale, self.strip.zero))
        program.spare_registers = SPARE_REGISTERS
        program.copies_per_tile = max(program.copies_per_tile, STRIPS * self.arrays)

    def load(self, block: Block, row: Offset, output: Index, column: Offset, step: Index) -> None:
        layers = block[self.weights]

        def copy(filled: Ref, index: Index) -> None:
            strip, nth = self._strip(block, step, index), step * STRIPS + index
            first = lax.div(nth, self.parts) * strip.shape[1]  # Past the end are zeros.
            corner = row + lax.rem(nth, self.parts) * self.outputs + output, column + first
            for name, at in quantized_operand.windows(layers[0], strip, *corner).items():
                sources, target = [getattr(x, name) for x in layers], getattr(strip, name)
                tma.copy_from_one_of(sources, block.layer, at, target, filled, block.backend)

        with block.tiles.copying(step, STRIPS * self.arrays) as filled:
            pl.loop(0, STRIPS)(functools.partial(copy, filled))

    def accumulate(self, block: Block, inputs: View, is_prefetched: bool) -> list[Accumulator]:
        """No `wgmma` reads the codes, so a stage is released while its last ones run on."""
        steps, per_chunk = self.steps, CHUNK // self.depth

        def take(accumulators: Sequence[Ref], step: Index) -> None:
            chunk, first = lax.div(step, per_chunk), lax.rem(step, per_chunk) * self.depth
            pl.when(first == 0)(lambda: block.inputs.wait(chunk))
            block.tiles.wait(step)
            x = block.inputs.stage(inputs, chunk)
            for index in range(STRIPS):  # One at a time, or the kernel would run out of registers.
                strip, (nth, part) = self._strip(block, step, index), divmod(index, self.parts)
                for i, weights in enumerate(quantized_operand.chunks(strip, x.dtype)):
                    width = weights.shape[1]
                    tokens = x.at[:, pl.ds(first + nth * strip.shape[1] + i * width, width)]
                    plgpu.wgmma(accumulators[part], weights, tokens.transpose((1, 0)))
                    plgpu.wgmma_wait(1)
            copies.commit()  # Orders the plain reads before the copy that refills the stage.
            block.tiles.release(step)
            # A branch among the products would make ptxas serialise them.
            pl.when((first == 0) & (chunk > 0))(lambda: block.inputs.release(chunk - 1))

        def accumulate(*accumulators: Ref) -> list[Accumulator]:
            pl.loop(0, steps)(functools.partial(take, accumulators))
            return [x[...] for x in accumulators]

        like = plgpu.ACC((ROWS, inputs.shape[0]), jnp.float32)
        sums = pl.run_scoped(accumulate, *[like] * self.parts)
        block.inputs.release((steps - 1) // per_chunk)
        return sums

    def _strip(self, block: Block, step: Index, index: Index | int) -> Quantized:
        values = block.tiles.stage(self.view, step).at[pl.ds(index * ROWS, ROWS)]
        slot = block.tiles.slot(step)
        scale, zero = jax.tree.map(lambda x: x.at[slot, index], block[self.factors])
        return Quantized(values, scale, zero, self.strip.encoding)


def _beside_the_ring(program: Program, like: Any) -> Any:
    """Memory for each strip that the ring can hold. Operations with equal needs share it."""
    room = rings.SHARED_BYTES - rings.INPUT_STAGES * program.stage_bytes["inputs"]
    slots = room // program.stage_bytes["tiles"], STRIPS
    types = jax.tree.map(lambda x: plgpu.SMEM((*slots, *x.shape), x.dtype), like)
    if types in program.shared:
        return Handle("shared", program.shared.index(types))
    return program.shared_memory(types)
