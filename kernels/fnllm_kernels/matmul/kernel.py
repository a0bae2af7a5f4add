"""A persistent matmul: one warpgroup fills a ring of stages, and one or two multiply them.

The weights are `wgmma`'s 64-row operand and the tokens its columns, so eight tokens waste nothing.
Whatever the tiles, each output is one float32 accumulator that takes the inputs in order, and
then those of a `Tail`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float, Float32, Int32

from fnllm_kernels import lanes, mosaic
from fnllm_kernels.backend import Backend
from fnllm_kernels.matmul.tiles import ROWS, Tiles

STORE_TOKENS = 64

Index = Int32[Array, ""]
Accumulator = Float32[Array, "rows tokens"]


class Ring(NamedTuple):
    """The stages in shared memory. Step `i` of a block uses slot `i % stages`."""

    x: Any
    weights: Any
    filled: Any
    emptied: Any


class Tail(NamedTuple):
    """More inputs for the same sums. The previous kernel may still be writing `x`."""

    x: BFloat16[Array, "tokens more"]
    weight: BFloat16[Array, "parts*outputs more"]


@dataclasses.dataclass(frozen=True)
class Walk:
    """The order in which blocks visit the tiles of the output: one each turn."""

    tiles: Tiles
    tokens: int
    outputs: int
    inputs: int
    tail_inputs: int = 0

    @property
    def rows(self) -> int:
        return self.tiles.warpgroups * ROWS

    @property
    def grid(self) -> tuple[int, int]:
        return pl.cdiv(self.tokens, self.tiles.tokens), self.outputs // self.rows

    @property
    def own_steps(self) -> int:
        return self.inputs // self.tiles.depth

    @property
    def steps(self) -> int:
        return self.own_steps + pl.cdiv(self.tail_inputs, self.tiles.depth)

    def turns(self) -> Index:
        left = self.grid[0] * self.grid[1] - lax.axis_index("block")
        return lax.div(left + self.tiles.blocks - 1, self.tiles.blocks)

    def corner(self, turn: Index) -> tuple[Index, Index]:
        """A tile's first token and output. Tiles that run together are close, to share the L2."""
        index = turn * self.tiles.blocks + lax.axis_index("block")
        down, across = plgpu.planar_snake(index, self.grid, 0, min(8, self.grid[0]))
        return down * self.tiles.tokens, across * self.rows


def product(
    x: BFloat16[Array, "tokens inputs"],
    weight: BFloat16[Array, "parts*outputs inputs"],
    bias: Float[Array, " parts*outputs"] | None,
    tail: Tail | None = None,
    *,
    parts: int,
    combine: Callable[..., Accumulator],
    dtype: DTypeLike,
    tiles: Tiles,
    backend: Backend,
) -> Float[Array, "tokens outputs"]:
    """Cuts `x @ weight.T + bias` into `parts` along the outputs, and gives them to `combine`."""
    (tokens, inputs), outputs = x.shape, len(weight) // parts
    walk = Walk(tiles, tokens, outputs, inputs, 0 if tail is None else tail.x.shape[1])

    def body(x: Any, weight: Any, bias: Any, tail: Any, out: Any, ring: Ring, staging: Any) -> None:
        def fill(turn: Index) -> None:
            _fill(ring, x, weight, walk, turn, range(walk.own_steps))
            if tail is not None:
                steps = range(walk.own_steps, walk.steps)
                _fill(ring, tail.x, tail.weight, walk, turn, steps, backend is Backend.PALLAS)

        def finish(sums: list[Accumulator], token: Index, row: Index) -> Accumulator:
            if bias is not None:
                sums = [_add_bias(s, bias, row + i * outputs) for i, s in enumerate(sums)]
            return combine(*sums)

        _work(walk, fill, finish, out, ring, staging)

    return _launch("matmul", body, walk, parts, dtype, backend)(x, weight, bias, tail)


def shrink(
    x: BFloat16[Array, "tokens inputs"],
    a: BFloat16[Array, "slots rank inputs"],
    slot: Int32[Array, " whole_tiles"],
    *,
    after: Any,
    tiles: Tiles,
    backend: Backend,
) -> BFloat16[Array, "tokens slots*rank"]:
    """Each token times its own slot's `a`, among zeros for the other slots.

    The next kernel may start as soon as this one has. `after` holds the arrays that it reads
    without waiting: as operands of this one, they are complete by then.
    """
    slots, rank, inputs = a.shape
    walk = Walk(tiles, len(x), slots * rank, inputs)

    def body(x: Any, a: Any, slot: Any, _: Any, out: Any, ring: Ring, staging: Any) -> None:
        def fill(turn: Index) -> None:
            _fill(ring, x, a, walk, turn, range(walk.steps))

        def finish(sums: list[Accumulator], token: Index, row: Index) -> Accumulator:
            layout, shape = plgpu.Layout.WGMMA, sums[0].shape
            own = mosaic.load(slot.at[pl.ds(token, tiles.tokens)], layout.reduce(0))
            first = lax.broadcast_in_dim(jnp.minimum(own, slots) * rank, shape, [1])
            rows = row + plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=layout)
            place = rows - plgpu.layout_cast(first, layout)
            return jnp.where((place >= 0) & (place < rank), sums[0], 0.0)

        mosaic.await_inputs(backend)
        _work(walk, fill, finish, out, ring, staging)

    return _launch("shrink", body, walk, 1, x.dtype, backend)(x, a.reshape(-1, inputs), slot, after)


def _work(
    walk: Walk,
    fill: Callable[[Index], None],
    finish: Callable[[list[Accumulator], Index, Index], Accumulator],
    out: Any,
    ring: Ring,
    staging: Any,
) -> None:
    """A block's life. `finish` turns sums into outputs, given their first token and row."""
    warpgroup = lax.axis_index("warpgroup")

    def compute(turn: Index) -> None:
        token, first_row = walk.corner(turn)
        row = first_row + warpgroup * ROWS
        tile = finish(_multiply(ring, walk, turn, warpgroup), token, row)
        _store(tile.astype(out.dtype), staging.at[warpgroup], out, token, row)

    each_turn = pl.loop(0, walk.turns())
    lax.cond(warpgroup < walk.tiles.warpgroups, lambda: each_turn(compute), lambda: each_turn(fill))
    plgpu.wait_smem_to_gmem(0)


def _launch(
    name: str, body: Callable[..., None], walk: Walk, parts: int, dtype: DTypeLike, backend: Backend
) -> Callable[..., Array]:
    tiles = walk.tiles
    staging = (tiles.warpgroups, min(tiles.tokens, STORE_TOKENS), ROWS)
    return mosaic.launch(
        body,
        name=name,
        backend=backend,
        out_type=jax.ShapeDtypeStruct((walk.tokens, walk.outputs), dtype),
        grid={"block": tiles.blocks},
        scratch=[
            _ring(tiles, parts),
            plgpu.SMEM(staging, dtype, transforms=mosaic.swizzled(dtype)),
        ],
        warpgroups=tiles.warpgroups + 1,
        approx_math=True,
    )


def _ring(tiles: Tiles, parts: int) -> Ring:
    def stages(*shape: int) -> Any:
        transforms = mosaic.swizzled(jnp.bfloat16)
        return plgpu.SMEM((tiles.stages, *shape, tiles.depth), jnp.bfloat16, transforms=transforms)

    return Ring(
        x=stages(tiles.tokens),
        weights=[stages(tiles.warpgroups * ROWS)] * parts,
        filled=plgpu.Barrier(num_arrivals=1 + parts, num_barriers=tiles.stages),
        emptied=plgpu.Barrier(num_arrivals=tiles.warpgroups, num_barriers=tiles.stages),
    )


def _fill(
    ring: Ring, x: Any, weight: Any, walk: Walk, turn: Index, steps: range, await_x: bool = False
) -> None:
    """Loads some of a turn's steps. Inputs past the end are read as zeros."""
    tiles = walk.tiles
    token, row = walk.corner(turn)

    @pl.loop(0, len(steps))
    def _(k: Index) -> None:
        step = turn * walk.steps + steps.start + k
        slot = lax.rem(step, tiles.stages)
        columns, filled = pl.ds(k * tiles.depth, tiles.depth), ring.filled.at[slot]
        pl.when(step >= tiles.stages)(lambda: plgpu.barrier_wait(ring.emptied.at[slot]))
        for part, stages in enumerate(ring.weights):
            rows = pl.ds(part * walk.outputs + row, walk.rows)
            plgpu.copy_gmem_to_smem(weight.at[rows, columns], stages.at[slot], filled)
        if await_x:
            plgpu.griddepcontrol_wait()
        # Tokens past the end are read as zeros, and their results are dropped when stored.
        plgpu.copy_gmem_to_smem(x.at[pl.ds(token, tiles.tokens), columns], ring.x.at[slot], filled)


def _multiply(ring: Ring, walk: Walk, turn: Index, warpgroup: Index) -> list[Accumulator]:
    tiles, first = walk.tiles, turn * walk.steps
    last_refilled = walk.turns() * walk.steps - tiles.stages

    def release(step: Index) -> None:
        emptied = ring.emptied.at[lax.rem(step, tiles.stages)]
        pl.when(step < last_refilled)(lambda: plgpu.barrier_arrive(emptied))

    def accumulate(*accumulators: Any) -> list[Accumulator]:
        @pl.loop(0, walk.steps)
        def _(k: Index) -> None:
            slot = lax.rem(first + k, tiles.stages)
            plgpu.barrier_wait(ring.filled.at[slot])
            for accumulator, stages in zip(accumulators, ring.weights, strict=True):
                weights = stages.at[slot, pl.ds(warpgroup * ROWS, ROWS)]
                plgpu.wgmma(accumulator, weights, ring.x.at[slot].transpose((1, 0)))
            plgpu.wgmma_wait(len(accumulators))  # This step runs on; the one before is done.
            pl.when(k > 0)(lambda: release(first + k - 1))

        sums = [accumulator[...] for accumulator in accumulators]
        release(first + walk.steps - 1)
        return sums

    accumulator = plgpu.ACC((ROWS, tiles.tokens), jnp.float32)
    return pl.run_scoped(accumulate, *[accumulator] * len(ring.weights))


def _add_bias(sums: Accumulator, bias: Any, row: Index) -> Accumulator:
    layout = plgpu.Layout.WGMMA
    column = lanes.load(bias.at[pl.ds(row, ROWS)], layout.reduce(1))
    return sums + plgpu.layout_cast(lax.broadcast_in_dim(column, sums.shape, [0]), layout)


def _store(tile: Array, staging: Any, out: Any, token: Index, row: Index) -> None:
    """Transposes a tile through shared memory, a few tokens at a time."""
    size = staging.shape[0]
    for start in range(0, tile.shape[1], size):
        piece = plgpu.layout_cast(tile[:, start : start + size], plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        staging.transpose((1, 0))[...] = piece
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staging, out.at[pl.ds(token + start, size), pl.ds(row, ROWS)])
