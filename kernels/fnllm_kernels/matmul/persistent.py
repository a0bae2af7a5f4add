"""Products in the persistent kernel: a task for each tile of outputs.

As in `kernel.py`, each output is one accumulator that takes the inputs in order. A tile may have
fewer rows than `wgmma` reads. The others are whatever follows in shared memory, and go unused.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from fnllm_kernels import intrinsics, lanes, mosaic
from fnllm_kernels.matmul.activations import AnyActivation
from fnllm_kernels.matmul.epilogue import activate
from fnllm_kernels.matmul.kernel import Accumulator
from fnllm_kernels.matmul.split_k import segment_length
from fnllm_kernels.matmul.tiles import persistent_height
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.persistent import sync, tma
from fnllm_kernels.persistent.block import Block
from fnllm_kernels.persistent.program import CHUNK, ROWS, Buffer, Index, Operation, PerLayer

# A lane holds the same 8 inputs of every token.
_CHUNK_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((8, CHUNK), (8, 256), (8, 64), (8,))),
    warp_dims=(-6,),
    lane_dims=(-4, -2),
    vector_dim=-1,
)


def matmul(
    x: Buffer,
    weight: PerLayer,
    bias: PerLayer | None,
    lora: None,
    slot: None,
    live: object,
    *,
    dtype: DTypeLike,
    activation: AnyActivation | None = None,
) -> Buffer:
    return Matmul(x, weight, bias, activation, 1, dtype).out


def gated_matmul(
    x: Buffer,
    weight: PerLayer,
    bias: PerLayer | None,
    lora: None,
    slot: None,
    live: object,
    *,
    activation: AnyActivation,
) -> Buffer:
    return Matmul(x, weight, bias, activation, 2, x.dtype).out


def grouped_matmul(
    x: Buffer,
    weights: PerLayer,
    groups: Buffer,
    *,
    bias: PerLayer | None = None,
    activation: AnyActivation | None,
    ungated: bool = False,
) -> Buffer:
    """`groups` has each token's experts. `x` has a token's row for each of them, or one for all."""
    parts = 2 if activation and not ungated else 1
    return ExpertMatmul(x, weights, bias, groups, activation, parts).out.reshape(*groups.shape, -1)


def in_segments(x: Buffer, weight: PerLayer) -> Buffer:
    """`split_k.in_segments`, of shape [tokens, segments, outputs]."""
    return SegmentMatmul(x, weight).out.reshape(len(x), -1, len(weight))


class Group(NamedTuple):
    """What the tiles of one product share. An operation may have several such products."""

    token: Index | None  # None is all that are live.
    first_input: Index | int  # In `x`.
    inputs: Index | int
    first_output: Index | int


class Matmul(Operation):
    is_prefetched = True  # Whether the weights usually arrive before the inputs.

    def __init__(
        self,
        x: Buffer,
        weight: PerLayer,
        bias: PerLayer | None,
        activation: AnyActivation | None,
        parts: int,
        dtype: DTypeLike,
        groups: int = 1,
        inputs: int | None = None,
    ) -> None:
        """There are outputs for so many `groups`, each of which takes up to so many `inputs`."""
        super().__init__(program := x.program)
        self.x, self.activation, self.parts = x, activation, parts
        self.inputs, self.outputs = inputs or weight.shape[-1], weight.shape[-2] // self.parts
        self.height = persistent_height(groups * self.outputs, self.parts, program.blocks)
        self.depth = min(program.stage_bytes["tiles"] // (2 * self.parts * self.height), CHUNK)
        self.weights = program.operand([x.reshape(-1, x.shape[-1]) for x in weight.arrays])
        self.bias = program.operand(bias and PerLayer(tuple(x.ravel() for x in bias.arrays)))
        self.out = program.buffer(dtype, groups * self.outputs)
        program.streamed_bytes += 2 * groups * self.parts * self.outputs * self.inputs
        self.weight_view = program.view("tiles", (ROWS, self.depth), x.dtype)
        self.x_view = program.view("inputs", (len(x), CHUNK), x.dtype)
        self.sums = program.shared_memory(plgpu.SMEM((len(x), ROWS), jnp.float32))

    def group(self, block: Block, index: Index) -> Group:
        return Group(None, 0, self.inputs, 0)

    def weight_corner(self, block: Block, index: Index) -> tuple[Index | int, Index | int]:
        """The first row and column of a group's weights."""
        return 0, 0

    def tasks(self, block: Block) -> Index:
        return jnp.int32(self.out.width // self.height)

    def stages(self, block: Block, task: Index) -> tuple[int, int]:
        return pl.cdiv(self.inputs, self.depth), pl.cdiv(self.inputs, CHUNK)

    def load(self, block: Block, task: Index) -> None:
        index, output = self._locate(task)
        row, column = self.weight_corner(block, index)

        def copy(step: Index, filled: Ref, part: Index) -> None:
            rows = pl.ds(row + part * self.outputs + output, self.height)
            at = rows, pl.ds(column + step * self.depth, self.depth)  # Past the end are zeros.
            stage = block.tiles.stage(self.weight_view, step)
            target = stage.at[pl.ds(part * self.height, self.height)]
            matrices = block[self.weights]
            tma.copy_from_one_of(matrices, block.layer, at, target, filled, block.backend)

        @pl.loop(0, self.stages(block, task)[0])
        def _(step: Index) -> None:
            with block.tiles.copying(step, self.parts) as filled:
                pl.loop(0, self.parts)(functools.partial(copy, step, filled))

    def prepare(self, block: Block, task: Index) -> None:
        group, shape = self.group(block, self._locate(task)[0]), self.x_view.shape

        @pl.loop(0, self.stages(block, task)[1])
        def _(step: Index) -> None:
            token, at = (
                plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=_CHUNK_LAYOUT)
                for axis in range(2)
            )
            is_live = token < block.live if group.token is None else token == group.token
            wanted = is_live & (at < group.inputs - step * CHUNK)
            ref = block.at(self.x, slice(None), group.first_input + step * CHUNK, CHUNK)
            (chunk,) = sync.poll([sync.Read(ref, _CHUNK_LAYOUT, wanted)], block.backend)
            with block.inputs.storing(step):
                block.inputs.stage(self.x_view, step)[...] = chunk

    def multiply(self, block: Block, task: Index) -> None:
        index, output = self._locate(task)
        group, height = self.group(block, index), self.height
        tokens = slice(None) if group.token is None else group.token
        shape = len(self.x), height
        layout = lanes.matrix_layout(*shape) if group.token is None else lanes.row_layout(height)
        biases = [
            lanes.load_for_all(x, shape) if group.token is None else lanes.load(x, layout)
            for x in self._biases(block, index, output)
        ]
        # Shared memory brings each gate to the lane that has its up.
        mosaic.store_transposed(sums := block[self.sums], self._accumulate(block, task))
        parts = [
            lanes.load(sums.at[tokens, pl.ds(i * height, height)], layout)
            for i in range(self.parts)
        ]
        if biases:
            parts = [x + bias for x, bias in zip(parts, biases, strict=True)]
        tile = activate(self.activation, *parts)
        lanes.store(block.at(self.out, tokens, group.first_output + output, height), tile)

    def _locate(self, task: Index) -> tuple[Index, Index]:
        """A task's group, and its first output there."""
        tiles = self.outputs // self.height
        return lax.div(task, tiles), lax.rem(task, tiles) * self.height

    def _biases(self, block: Block, index: Index, output: Index) -> Iterator[Ref]:
        """Those of each part, if there are any."""
        if self.bias:
            row, _ = self.weight_corner(block, index)
            for part in range(self.parts):
                yield block[self.bias].at[pl.ds(row + part * self.outputs + output, self.height)]

    def _accumulate(self, block: Block, task: Index) -> Accumulator:
        """Even a wait for what has arrived delays the next `wgmma`, so most come before any."""
        (steps, chunks), per_chunk = self.stages(block, task), CHUNK // self.depth
        early = min(steps, block.tiles.size.spare_stages) if self.is_prefetched else 0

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
                x = block.inputs.stage(self.x_view, chunk).at[:, pl.ds(i * self.depth, self.depth)]
                weights = block.tiles.stage(self.weight_view, step)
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

        sums = pl.run_scoped(accumulate, plgpu.ACC((ROWS, len(self.x)), jnp.float32))
        release(steps - 1, chunks - 1)
        return sums


class SegmentMatmul(Matmul):
    """A group for each segment of the inputs."""

    def __init__(self, x: Buffer, weight: PerLayer) -> None:
        length = segment_length(x.width)
        super().__init__(x, weight, None, None, 1, jnp.float32, pl.cdiv(x.width, length), length)

    def group(self, block: Block, index: Index) -> Group:
        first = index * self.inputs
        inputs = jnp.minimum(self.inputs, self.x.width - first)
        return Group(None, first, inputs, index * self.outputs)

    def weight_corner(self, block: Block, index: Index) -> tuple[int, Index]:
        return 0, index * self.inputs


class ExpertMatmul(Matmul):
    """A group for each pair of a token and one of its experts."""

    is_prefetched = False

    def __init__(
        self,
        x: Buffer,
        weights: PerLayer,
        bias: PerLayer | None,
        expert: Buffer,
        activation: AnyActivation | None,
        parts: int,
    ) -> None:
        super().__init__(x, weights, bias, activation, parts, x.dtype, groups=expert.width)
        self.expert = expert

    def tasks(self, block: Block) -> Index:
        return block.live * super().tasks(block)

    def group(self, block: Block, index: Index) -> Group:
        token, nth = lax.div(index, self.expert.width), lax.rem(index, self.expert.width)
        first_input = nth * self.inputs if len(self.x.shape) == 3 else 0
        return Group(token, first_input, self.inputs, nth * self.outputs)

    def weight_corner(self, block: Block, index: Index) -> tuple[Index, int]:
        token, nth = lax.div(index, self.expert.width), lax.rem(index, self.expert.width)
        (expert,) = sync.poll([sync.Read(block.at(self.expert, token, nth, 1))], block.backend)
        return expert * (self.parts * self.outputs), 0
