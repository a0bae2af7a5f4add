"""The memory of all layers' buffers, and what comes before the first layer and after the last."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from fnllm_kernels import lanes
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.persistent import sync
from fnllm_kernels.persistent.block import Block
from fnllm_kernels.persistent.program import CHUNK, Buffer, Index, Program

# Counters and experts' numbers, which the kernel needs cleared as it starts. It clears the others.
INTEGERS = np.dtype(np.int32)


def shape(program: Program, dtype: np.dtype) -> jax.ShapeDtypeStruct:
    """With a spare chunk, since the last buffer's may reach past its end."""
    columns = (pl.cdiv(program.columns[dtype], CHUNK) + 1) * CHUNK
    return jax.ShapeDtypeStruct((1 + program.layers, program.tokens, columns), dtype)


def cleared_integers(program: Program) -> Array:
    like = 1 + program.layers, program.tokens, program.columns[INTEGERS]
    return jnp.full(like, sync.UNWRITTEN, INTEGERS)


def fill(block: Block, carry: Sequence[Ref], filled: Buffer, rank: Index, ranks: Index) -> None:
    """All blocks together write the first layer's inputs, and clear the live tokens' rows."""

    def copy_inputs(token: Index) -> None:
        for buffer, ref in zip(block.program.carries, carry, strict=True):
            x = lanes.load(ref.at[token], lanes.row_layout(buffer.width))
            lanes.store(block.at(buffer, token), jnp.where(x == x, x, jnp.nan))  # Not "unwritten".

    def clear(row: Index, token: Index, workspace: Ref) -> None:
        @pl.loop(0, workspace.shape[2] // CHUNK - 1)
        def _(i: Index) -> None:
            sync.clear(workspace.at[row, token, pl.ds(i * CHUNK, CHUNK)], lanes.row_layout(CHUNK))

    @pl.loop(rank, (1 + block.program.layers) * block.live, step=ranks)
    def _(task: Index) -> None:
        row, token = lax.div(task, block.live), lax.rem(task, block.live)
        pl.when(row == 0)(lambda: copy_inputs(token))

        @pl.when(row > 0)
        def _() -> None:
            for dtype, workspace in block.workspaces.items():
                if dtype != INTEGERS:
                    clear(row, token, workspace)

    sync.signal(block.at(filled, 0), block.backend)
    sync.await_signals(block.at(filled, 0), ranks, block.backend)


def copy_outputs(block: Block, results: Sequence[Ref], rank: Index, ranks: Index) -> None:
    """`block` is past the last layer, whose outputs are therefore its inputs."""

    @pl.loop(rank, block.live, step=ranks)
    def _(token: Index) -> None:
        for buffer, ref in zip(block.program.carries, results, strict=True):
            [row] = sync.poll([block.row(buffer, token)], block.backend)
            lanes.store(ref.at[token], row)
