"""A persistent matmul: one warpgroup fills a ring of stages, and one or two multiply them.

The weights are `wgmma`'s 64-row operand and the tokens its columns, so eight tokens waste nothing.
Whatever the tiles, each output is one float32 accumulator that takes the inputs in order, and
then those of a `Tail`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float, Float32

from fnllm_kernels import lanes, mosaic
from fnllm_kernels.backend import Backend
from fnllm_kernels.matmul.tiles import ROWS, Tiles
from fnllm_kernels.matmul.walks import Index, Walk

STORE_TOKENS = 64

Accumulator = Float32[Array, "rows tokens"]


class Ring(NamedTuple):
    """The stages in shared memory. Step `i` of a block uses slot `i % stages`."""

    x: Any
    weights: Any
    filled: Any
    emptied: Any


class Tail(NamedTuple):
    """More inputs for the same sums."""

    x: BFloat16[Array, "tokens more"]
    weight: BFloat16[Array, "parts*outputs more"]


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
                _fill(ring, tail.x, tail.weight, walk, turn, range(walk.own_steps, walk.steps))

        def finish(sums: list[Accumulator], row: Index) -> Accumulator:
            if bias is not None:
                sums = [_add_bias(s, bias, row + i * outputs) for i, s in enumerate(sums)]
            return combine(*sums)

        _work(walk, fill, finish, out, ring, staging)

    out = jax.ShapeDtypeStruct((tokens, outputs), dtype)
    return _launch("matmul", body, out, walk, parts, backend)(x, weight, bias, tail)


def segment_products(
    x: BFloat16[Array, "tokens inputs"],
    weight: BFloat16[Array, "outputs inputs"],
    length: int,
    *,
    tiles: Tiles,
    backend: Backend,
) -> Float32[Array, "segments tokens outputs"]:
    """The product over each `length` inputs. Every segment has its own `tiles.blocks` blocks."""
    walk, segments = Walk(tiles, len(x), len(weight), length), pl.cdiv(x.shape[1], length)

    def body(x: Any, weight: Any, out: Any, ring: Ring, staging: Any) -> None:
        segment = lax.axis_index("segment")

        def fill(turn: Index) -> None:
            _fill(ring, x, weight, walk, turn, range(walk.steps), segment * length)

        _work(walk, fill, lambda sums, _: sums[0], out.at[segment], ring, staging)

    out = jax.ShapeDtypeStruct((segments, len(x), len(weight)), jnp.float32)
    return _launch("segment_products", body, out, walk, 1, backend, segment=segments)(x, weight)


def walked_product(
    name: str,
    x: BFloat16[Array, "rows columns"],
    weight: BFloat16[Array, "weight_rows weight_columns"],
    walk: Walk,
    *,
    tables: Any = (),
    bind: Callable[..., Walk] = lambda walk: walk,
    parts: int = 1,
    combine: Callable[..., Accumulator] = lambda sums: sums,
    backend: Backend,
) -> BFloat16[Array, "tokens outputs"]:
    """A product whose walk picks each tile's operands. `bind(walk, *tables)` lets it read those."""

    def body(x: Any, weight: Any, tables: Any, out: Any, ring: Ring, staging: Any) -> None:
        mosaic.await_inputs(backend)
        bound = bind(walk, *tables)

        def fill(turn: Index) -> None:
            _fill(ring, x, weight, bound, turn, range(walk.steps))

        _work(bound, fill, lambda sums, _: combine(*sums), out, ring, staging)

    out = jax.ShapeDtypeStruct((walk.tokens, walk.outputs), x.dtype)
    return _launch(name, body, out, walk, parts, backend)(x, weight, tables)


def _work(
    walk: Walk,
    fill: Callable[[Index], None],
    finish: Callable[[list[Accumulator], Index], Accumulator],
    out: Any,
    ring: Ring,
    staging: Any,
) -> None:
    """A block's life. `finish` turns sums into outputs, given their first row."""
    warpgroup = lax.axis_index("warpgroup")

    def compute(turn: Index) -> None:
        token, first_row = walk.corner(turn)
        row = first_row + warpgroup * ROWS
        tile = finish(_multiply(ring, walk, turn, warpgroup), row)
        _store(tile.astype(out.dtype), staging.at[warpgroup], out, token, row)

    each_turn = pl.loop(0, walk.turns())
    lax.cond(warpgroup < walk.tiles.warpgroups, lambda: each_turn(compute), lambda: each_turn(fill))
    plgpu.wait_smem_to_gmem(0)


def _launch(
    name: str,
    body: Callable[..., None],
    out: jax.ShapeDtypeStruct,
    walk: Walk,
    parts: int,
    backend: Backend,
    **outer_grid: int,
) -> Callable[..., Array]:
    tiles = walk.tiles
    staging = (tiles.warpgroups, min(tiles.tokens, STORE_TOKENS), ROWS)
    return mosaic.launch(
        body,
        name=name,
        backend=backend,
        out_type=out,
        grid={**outer_grid, "block": tiles.blocks},
        scratch=[
            _ring(walk, parts),
            plgpu.SMEM(staging, out.dtype, transforms=mosaic.swizzled(out.dtype)),
        ],
        warpgroups=tiles.warpgroups + 1,
        approx_math=True,
    )


def _ring(walk: Walk, parts: int) -> Ring:
    tiles = walk.tiles

    def stages(*shape: int) -> Any:
        transforms = mosaic.swizzled(jnp.bfloat16)
        return plgpu.SMEM((tiles.stages, *shape), jnp.bfloat16, transforms=transforms)

    weights = (tiles.depth, walk.rows) if walk.transposed else (walk.rows, tiles.depth)
    return Ring(
        x=stages(tiles.tokens, tiles.depth),
        weights=[stages(*weights)] * parts,
        filled=plgpu.Barrier(num_arrivals=1 + parts, num_barriers=tiles.stages),
        emptied=plgpu.Barrier(num_arrivals=tiles.warpgroups, num_barriers=tiles.stages),
    )


def _fill(
    ring: Ring, x: Any, weight: Any, walk: Walk, turn: Index, steps: range, first: Index | int = 0
) -> None:
    """Loads some of a turn's steps, from input `first` on. Those past the end are zeros."""
    tiles = walk.tiles
    (token, x_input), (row, weight_input) = walk.origins(turn)

    @pl.loop(0, len(steps))
    def _(k: Index) -> None:
        step, done = turn * walk.steps + steps.start + k, first + k * tiles.depth
        slot = lax.rem(step, tiles.stages)
        filled = ring.filled.at[slot]
        pl.when(step >= tiles.stages)(lambda: plgpu.barrier_wait(ring.emptied.at[slot]))
        for part, stages in enumerate(ring.weights):
            at = (
                pl.ds(part * walk.outputs + row, walk.rows),
                pl.ds(weight_input + done, tiles.depth),
            )
            plgpu.copy_gmem_to_smem(
                weight.at[at[::-1] if walk.transposed else at], stages.at[slot], filled
            )
        # Tokens past the end are read as zeros, and their results are dropped when stored.
        at = pl.ds(token, tiles.tokens), pl.ds(x_input + done, tiles.depth)
        plgpu.copy_gmem_to_smem(x.at[at], ring.x.at[slot], filled)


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
                own = pl.ds(warpgroup * ROWS, ROWS)
                if walk.transposed:
                    weights = stages.at[slot, :, own].transpose((1, 0))
                else:
                    weights = stages.at[slot, own]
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
