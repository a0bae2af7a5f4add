"""Products in the persistent kernel: a task for each tile of outputs.

As in `kernel.py`, each output is one accumulator that takes the inputs in order.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from fnllm_kernels import lanes, mosaic
from fnllm_kernels.matmul.activations import AnyActivation
from fnllm_kernels.matmul.epilogue import activate
from fnllm_kernels.matmul.persistent_limits import MAX_ARRAYS
from fnllm_kernels.matmul.persistent_tiles import QuantizedTiles, WideTiles
from fnllm_kernels.matmul.split_k import segment_length
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.persistent import sync
from fnllm_kernels.persistent.block import Block
from fnllm_kernels.persistent.program import CHUNK, ROWS, Buffer, Index, Operation, PerLayer
from fnllm_kernels.quantized import Quantized

# A lane holds the same 8 inputs of every token.
_CHUNK_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((8, CHUNK), (8, 256), (8, 64), (8,))),
    warp_dims=(-6,),
    lane_dims=(-4, -2),
    vector_dim=-1,
)


def matmul(
    x: Buffer,
    weight: PerLayer | Quantized,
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
    weight: PerLayer | Quantized,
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
    weights: PerLayer | Quantized,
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
        weight: PerLayer | Quantized,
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
        self.tiles: WideTiles | QuantizedTiles
        if isinstance(weight, Quantized):
            self.tiles = QuantizedTiles(program, weight, parts)
        else:
            self.tiles = WideTiles(program, weight, parts, groups, self.inputs)
        self.height = self.tiles.height
        arrays = sum(x.tiles.arrays for x in program.operations if isinstance(x, Matmul))
        if arrays * program.layers > MAX_ARRAYS:
            raise ValueError(
                f"The persistent kernel reads up to {MAX_ARRAYS} matrices, scales and zero points "
                f"in a launch, and {program.layers} layers have {arrays * program.layers} or more."
            )
        self.bias = program.operand(bias and PerLayer(tuple(x.ravel() for x in bias.arrays)))
        self.out = program.buffer(dtype, groups * self.outputs)
        program.streamed_bytes += groups * parts * self.outputs * self.inputs * self.tiles.bits // 8
        self.x_view = program.view("inputs", (len(x), CHUNK), x.dtype)
        shape = len(x), max(ROWS, parts * self.height)
        self.sums = program.shared_memory(plgpu.SMEM(shape, jnp.float32))

    def group(self, block: Block, index: Index) -> Group:
        return Group(None, 0, self.inputs, 0)

    def weight_corner(self, block: Block, index: Index) -> tuple[Index | int, Index | int]:
        """The first row and column of a group's weights."""
        return 0, 0

    def tasks(self, block: Block) -> Index:
        return jnp.int32(self.out.width // self.height)

    def stages(self, block: Block, task: Index) -> tuple[int, int]:
        return self.tiles.steps, pl.cdiv(self.inputs, CHUNK)

    def load(self, block: Block, task: Index) -> None:
        index, output = self._locate(task)
        row, column = self.weight_corner(block, index)

        load = functools.partial(self.tiles.load, block, row, output, column)
        pl.loop(0, self.tiles.steps)(load)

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
        sums, found = (
            block[self.sums],
            self.tiles.accumulate(block, self.x_view, self.is_prefetched),
        )
        for i, tile in enumerate(found):
            mosaic.store_transposed(sums.at[:, pl.ds(i * ROWS, ROWS)] if found[1:] else sums, tile)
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
        weights: PerLayer | Quantized,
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
