"""A persistent matmul: one warpgroup fills a ring of stages, and one or two multiply them.

The weights are `wgmma`'s 64-row operand and the tokens its columns, so eight tokens waste nothing.
Whatever the tiles, each output is one float32 accumulator that takes the inputs in order, and
then those of a `Tail`. FP8 weights pass through registers, where they are widened.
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
from fnllm_kernels.fp8 import FP8, Quantized
from fnllm_kernels.matmul import widen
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
    weight: BFloat16[Array, "parts*outputs inputs"] | Quantized,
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
        weight, narrow = widen.split(weight, tail and tail.weight, backend)

        def fill(turn: Index) -> None:
            _fill(ring, x, weight, walk, turn, range(walk.own_steps))
            if tail is not None:
                # With FP8 the tail's weights go past the ring, whose barriers still expect some.
                more = weight if narrow else tail.weight
                _fill(ring, tail.x, more, walk, turn, range(walk.own_steps, walk.steps))

        def finish(sums: list[Accumulator], row: Index) -> Accumulator:
            if bias is not None:
                sums = [_add_bias(s, bias, row + i * outputs) for i, s in enumerate(sums)]
            return combine(*sums)

        _work(walk, fill, finish, out, ring, staging, narrow)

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
    weight: BFloat16[Array, "weight_rows weight_columns"] | Quantized,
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
        bound, (weight, narrow) = bind(walk, *tables), widen.split(weight, None, backend)

        def fill(turn: Index) -> None:
            _fill(ring, x, weight, bound, turn, range(walk.steps))

        _work(bound, fill, lambda sums, _: combine(*sums), out, ring, staging, narrow)

    out = jax.ShapeDtypeStruct((walk.tokens, walk.outputs), x.dtype)
    return _launch(name, body, out, walk, parts, backend)(x, weight, tables)


def _work(
    walk: Walk,
    fill: Callable[[Index], None],
    finish: Callable[[list[Accumulator], Index], Accumulator],
    out: Any,
    ring: Ring,
    staging: Any,
    narrow: widen.Narrow | None = None,
) -> None:
    """A block's life. `finish` turns sums into outputs, given their first row."""
    warpgroup = lax.axis_index("warpgroup")

    def compute(turn: Index) -> None:
        token, first_row = walk.corner(turn)
        row = first_row + warpgroup * ROWS
        tile = finish(_multiply(ring, walk, turn, warpgroup, narrow), row)
        _store(
            tile.astype(out.dtype), staging.at[warpgroup], out, token, pl.ds(row, walk.tiles.height)
        )

    def run(turn: Callable[[Index], None], registers: int, action: Any) -> None:
        if narrow and walk.tiles.warpgroups == 2:  # An equal third would not hold the weights too.
            plgpu.set_max_registers(registers, action=action)
        pl.loop(0, walk.turns())(turn)

    roles = (lambda: run(compute, 232, "increase")), (lambda: run(fill, 40, "decrease"))
    lax.cond(warpgroup < walk.tiles.warpgroups, *roles)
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
            plgpu.SMEM(staging, out.dtype, transforms=mosaic.swizzled(out.dtype, tiles.height)),
        ],
        warpgroups=tiles.warpgroups + 1,
        approx_math=True,
    )


def _ring(walk: Walk, parts: int) -> Ring:
    tiles = walk.tiles

    def stages(rows: int, columns: int, dtype: Any = jnp.bfloat16) -> Any:
        transforms = mosaic.swizzled(dtype, columns)
        return plgpu.SMEM((tiles.stages, rows, columns), dtype, transforms=transforms)

    rows = tiles.warpgroups * ROWS
    weights = (tiles.depth, rows) if walk.transposed else (rows, tiles.depth)
    return Ring(
        x=stages(tiles.tokens, tiles.depth),
        weights=[stages(*weights, FP8 if tiles.weight_bytes == 1 else jnp.bfloat16)] * parts,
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
            stage = stages.at[slot] if tiles.height == ROWS else stages.at[slot, : tiles.height]
            plgpu.copy_gmem_to_smem(weight.at[at[::-1] if walk.transposed else at], stage, filled)
        # Tokens past the end are read as zeros, and their results are dropped when stored.
        at = pl.ds(token, tiles.tokens), pl.ds(x_input + done, tiles.depth)
        plgpu.copy_gmem_to_smem(x.at[at], ring.x.at[slot], filled)


def _multiply(
    ring: Ring, walk: Walk, turn: Index, warpgroup: Index, narrow: widen.Narrow | None
) -> list[Accumulator]:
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

    def accumulate_narrow(*accumulators: Any) -> list[Accumulator]:
        assert narrow
        own, row = pl.ds(warpgroup * ROWS, ROWS), walk.origins(turn)[1][0] + warpgroup * ROWS
        rows = [row + part * walk.outputs for part in range(len(accumulators))]
        parts = list(zip(ring.weights, map(narrow.scales, rows), strict=True))

        def step(k: Index, in_tail: bool = False) -> None:
            slot, done = lax.rem(first + k, tiles.stages), (k - walk.own_steps) * tiles.depth
            plgpu.barrier_wait(ring.filled.at[slot])
            if in_tail:
                chunks = [narrow.tail_chunks(row, done, tiles.depth) for row in rows]
            else:
                chunks = [narrow.chunks(stages.at[slot, own], scales) for stages, scales in parts]
            widen.multiply(accumulators, chunks, ring.x.at[slot])
            release(first + k)

        pl.loop(0, walk.own_steps)(step)
        if walk.tail_inputs:
            pl.loop(walk.own_steps, walk.steps)(lambda k: step(k, in_tail=True))
        return [accumulator[...] for accumulator in accumulators]

    accumulator = plgpu.ACC((ROWS, tiles.tokens), jnp.float32)
    return pl.run_scoped(
        accumulate_narrow if narrow else accumulate, *[accumulator] * len(ring.weights)
    )


def _add_bias(sums: Accumulator, bias: Any, row: Index) -> Accumulator:
    layout = plgpu.Layout.WGMMA
    column = lanes.load(bias.at[pl.ds(row, ROWS)], layout.reduce(1))
    return sums + plgpu.layout_cast(lax.broadcast_in_dim(column, sums.shape, [0]), layout)


def _store(tile: Array, staging: Any, out: Any, token: Index, rows: Any) -> None:
    """Transposes a tile through shared memory, a few tokens at a time."""
    size = staging.shape[0]
    for start in range(0, tile.shape[1], size):
        piece = plgpu.layout_cast(tile[:, start : start + size], plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        staging.transpose((1, 0))[...] = piece
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(
            staging.at[:, : rows.size], out.at[pl.ds(token + start, size), rows]
        )
