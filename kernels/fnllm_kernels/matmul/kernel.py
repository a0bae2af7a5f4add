"""A persistent matmul: one warpgroup fills a ring of stages, and one or two multiply them.

The weights are `wgmma`'s 64-row operand and the tokens its columns, so eight tokens waste nothing.
Whatever the tiles, each output is one float32 accumulator that takes the inputs in order, and
then those of LoRA. FP8 weights pass through registers, where they are widened.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float, Float32, Int32, PyTree

from fnllm_kernels import lanes, mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.fp8 import FP8, Quantized
from fnllm_kernels.matmul import fp8_operand
from fnllm_kernels.matmul.tile_scheduler import Index, LiveTileScheduler, TileScheduler
from fnllm_kernels.matmul.tiles import ROWS, Tiles
from fnllm_kernels.mosaic import Ref

STORE_TOKENS = 64

Accumulator = Float32[Array, "rows tokens"]
Output = tuple[Accumulator, Ref, Index]  # A tile, the array that it goes to, and its first row.


class Ring(NamedTuple):
    """The stages in shared memory. Step `i` of a block uses slot `i % stages`."""

    x: Ref
    weights: Ref
    filled: Ref
    emptied: Ref


class LoraOperands(NamedTuple):
    """More inputs for the same sums."""

    x: BFloat16[Array, "tokens more"]
    weight: BFloat16[Array, "parts*outputs more"]


def product(
    x: BFloat16[Array, "tokens inputs"],
    weight: BFloat16[Array, "parts*outputs inputs"] | Quantized,
    bias: Float[Array, " parts*outputs"] | None,
    lora: LoraOperands | None = None,
    live: Int32[Array, " 1"] | None = None,
    *,
    parts: int,
    combine: Callable[..., Accumulator],
    dtype: DTypeLike,
    tiles: Tiles,
    backend: Backend,
    keeps_sums: bool = False,
) -> list[Float[Array, "tokens outputs"]]:
    """Cuts `x @ weight.T + bias` into `parts` along the outputs, and gives them to `combine`.

    With `keeps_sums`, the whole of that sum is a second result.
    """
    (tokens, inputs), outputs = x.shape, len(weight) // parts
    sizes = tiles, tokens, outputs, inputs, 0 if lora is None else lora.x.shape[1]
    padded = TileScheduler(*sizes)

    def body(
        x: Ref, weight: Ref, bias: Ref, lora: Any, live: Ref, outs: Ref, ring: Ring, staging: Ref
    ) -> None:
        scheduler = padded if live is None else LiveTileScheduler(*sizes, live=live[0])
        weight, fp8 = fp8_operand.split(weight, lora and lora.weight, backend)

        def fill(wave: Index) -> None:
            _fill(ring, x, weight, scheduler, wave, range(scheduler.own_steps))
            if lora is not None:
                # With FP8 the tail's weights go past the ring, whose barriers still expect some.
                more = weight if fp8 else lora.weight
                _fill(
                    ring, lora.x, more, scheduler, wave, range(scheduler.own_steps, scheduler.steps)
                )

        def finish(sums: list[Accumulator], row: Index) -> list[Output]:
            if bias is not None:
                sums = [_add_bias(s, bias, row + i * outputs) for i, s in enumerate(sums)]
            kept = [(s, out, row + i * outputs) for out in outs[1:] for i, s in enumerate(sums)]
            return [*kept, (combine(*sums), outs[0], row)]

        _work(scheduler, fill, finish, ring, staging, fp8)

    widths = [outputs, len(weight)] if keeps_sums else [outputs]
    outs = [jax.ShapeDtypeStruct((tokens, width), dtype) for width in widths]
    return _launch("matmul", body, (outs,), padded, parts, backend)(x, weight, bias, lora, live)[0]


def segment_products(
    x: BFloat16[Array, "tokens inputs"],
    weight: BFloat16[Array, "outputs inputs"],
    length: int,
    *,
    tiles: Tiles,
    backend: Backend,
) -> Float32[Array, "segments tokens outputs"]:
    """The product over each `length` inputs. Every segment has its own `tiles.blocks` blocks."""
    scheduler, segments = (
        TileScheduler(tiles, len(x), len(weight), length),
        pl.cdiv(x.shape[1], length),
    )

    def body(x: Ref, weight: Ref, out: Ref, ring: Ring, staging: Ref) -> None:
        segment = lax.axis_index("segment")

        def fill(wave: Index) -> None:
            _fill(ring, x, weight, scheduler, wave, range(scheduler.steps), segment * length)

        _work(scheduler, fill, lambda sums, row: [(sums[0], out.at[segment], row)], ring, staging)

    out = jax.ShapeDtypeStruct((segments, len(x), len(weight)), jnp.float32)
    return _launch("segment_products", body, out, scheduler, 1, backend, segment=segments)(
        x, weight
    )


def scheduled_product(
    name: str,
    x: BFloat16[Array, "rows columns"],
    weight: BFloat16[Array, "weight_rows weight_columns"] | Quantized,
    scheduler: TileScheduler,
    *,
    tables: Ref = (),
    bind: Callable[..., TileScheduler] = lambda scheduler: scheduler,
    parts: int = 1,
    combine: Callable[..., Accumulator] = lambda sums: sums,
    backend: Backend,
) -> BFloat16[Array, "tokens outputs"]:
    """The scheduler picks each tile's operands. `bind(scheduler, *tables)` lets it read those."""

    def body(x: Ref, weight: Ref, tables: Ref, out: Ref, ring: Ring, staging: Ref) -> None:
        mosaic.await_inputs(backend)
        bound, (weight, fp8) = bind(scheduler, *tables), fp8_operand.split(weight, None, backend)

        def fill(wave: Index) -> None:
            _fill(ring, x, weight, bound, wave, range(scheduler.steps))

        _work(bound, fill, lambda sums, row: [(combine(*sums), out, row)], ring, staging, fp8)

    out = jax.ShapeDtypeStruct((scheduler.tokens, scheduler.outputs), x.dtype)
    return _launch(name, body, out, scheduler, parts, backend)(x, weight, tables)


def _work(
    scheduler: TileScheduler,
    fill: Callable[[Index], None],
    finish: Callable[[list[Accumulator], Index], list[Output]],
    ring: Ring,
    staging: Ref,
    fp8: fp8_operand.Fp8Operands | None = None,
) -> None:
    """A block's life. `finish` turns sums into outputs, given their first row."""
    warpgroup = lax.axis_index("warpgroup")

    def compute(wave: Index) -> None:
        token, first_row = scheduler.corner(wave)
        row = first_row + warpgroup * ROWS
        for tile, out, first in finish(_multiply(ring, scheduler, wave, warpgroup, fp8), row):
            rows = pl.ds(first, scheduler.tiles.height)
            _store(tile.astype(out.dtype), staging.at[warpgroup], out, token, rows)

    def run(wave: Callable[[Index], None], registers: int, action: Any) -> None:
        if (
            fp8 and scheduler.tiles.warpgroups == 2
        ):  # An equal third would not hold the weights too.
            plgpu.set_max_registers(registers, action=action)
        pl.loop(0, scheduler.waves())(wave)

    roles = (lambda: run(compute, 232, "increase")), (lambda: run(fill, 40, "decrease"))
    lax.cond(warpgroup < scheduler.tiles.warpgroups, *roles)
    plgpu.wait_smem_to_gmem(0)


def _launch(
    name: str,
    body: Callable[..., None],
    out: PyTree[jax.ShapeDtypeStruct],
    scheduler: TileScheduler,
    parts: int,
    backend: Backend,
    **outer_grid: int,
) -> Callable[..., Any]:
    tiles, dtype = scheduler.tiles, jax.tree.leaves(out)[0].dtype
    staging = (tiles.warpgroups, min(tiles.tokens, STORE_TOKENS), ROWS)
    return mosaic.launch(
        body,
        name=name,
        backend=backend,
        out_type=out,
        grid={**outer_grid, "block": tiles.blocks},
        scratch=[
            _ring(scheduler, parts),
            plgpu.SMEM(staging, dtype, transforms=mosaic.swizzled(dtype, tiles.height)),
        ],
        warpgroups=tiles.warpgroups + 1,
    )


def _ring(scheduler: TileScheduler, parts: int) -> Ring:
    tiles = scheduler.tiles

    def stages(rows: int, columns: int, dtype: DTypeLike = jnp.bfloat16) -> Any:
        transforms = mosaic.swizzled(dtype, columns)
        return plgpu.SMEM((tiles.stages, rows, columns), dtype, transforms=transforms)

    rows = tiles.warpgroups * ROWS
    weights = (tiles.depth, rows) if scheduler.transposed else (rows, tiles.depth)
    return Ring(
        x=stages(tiles.tokens, tiles.depth),
        weights=[stages(*weights, FP8 if tiles.weight_bytes == 1 else jnp.bfloat16)] * parts,
        filled=plgpu.Barrier(num_arrivals=1 + parts, num_barriers=tiles.stages),
        emptied=plgpu.Barrier(num_arrivals=tiles.warpgroups, num_barriers=tiles.stages),
    )


def _fill(
    ring: Ring,
    x: Ref,
    weight: Ref,
    scheduler: TileScheduler,
    wave: Index,
    steps: range,
    first: Index | int = 0,
) -> None:
    """Loads some of a turn's steps, from input `first` on. Those past the end are zeros."""
    tiles = scheduler.tiles
    (token, x_input), (row, weight_input) = scheduler.origins(wave)

    @pl.loop(0, len(steps))
    def _(k: Index) -> None:
        step, done = wave * scheduler.steps + steps.start + k, first + k * tiles.depth
        slot = lax.rem(step, tiles.stages)
        filled = ring.filled.at[slot]
        pl.when(step >= tiles.stages)(lambda: plgpu.barrier_wait(ring.emptied.at[slot]))
        for part, stages in enumerate(ring.weights):
            at = (
                pl.ds(part * scheduler.outputs + row, scheduler.rows),
                pl.ds(weight_input + done, tiles.depth),
            )
            stage = stages.at[slot] if tiles.height == ROWS else stages.at[slot, : tiles.height]
            plgpu.copy_gmem_to_smem(
                weight.at[at[::-1] if scheduler.transposed else at], stage, filled
            )
        # Tokens past the end are read as zeros, and their results are dropped when stored.
        at = pl.ds(token, tiles.tokens), pl.ds(x_input + done, tiles.depth)
        plgpu.copy_gmem_to_smem(x.at[at], ring.x.at[slot], filled)


def _multiply(
    ring: Ring,
    scheduler: TileScheduler,
    wave: Index,
    warpgroup: Index,
    fp8: fp8_operand.Fp8Operands | None,
) -> list[Accumulator]:
    tiles, first = scheduler.tiles, wave * scheduler.steps
    last_refilled = scheduler.waves() * scheduler.steps - tiles.stages

    def release(step: Index) -> None:
        emptied = ring.emptied.at[lax.rem(step, tiles.stages)]
        pl.when(step < last_refilled)(lambda: plgpu.barrier_arrive(emptied))

    def accumulate(*accumulators: Ref) -> list[Accumulator]:
        @pl.loop(0, scheduler.steps)
        def _(k: Index) -> None:
            slot = lax.rem(first + k, tiles.stages)
            plgpu.barrier_wait(ring.filled.at[slot])
            for accumulator, stages in zip(accumulators, ring.weights, strict=True):
                own = pl.ds(warpgroup * ROWS, ROWS)
                if scheduler.transposed:
                    weights = stages.at[slot, :, own].transpose((1, 0))
                else:
                    weights = stages.at[slot, own]
                plgpu.wgmma(accumulator, weights, ring.x.at[slot].transpose((1, 0)))
            plgpu.wgmma_wait(len(accumulators))  # This step runs on; the one before is done.
            pl.when(k > 0)(lambda: release(first + k - 1))

        sums = [accumulator[...] for accumulator in accumulators]
        release(first + scheduler.steps - 1)
        return sums

    def accumulate_fp8(*accumulators: Ref) -> list[Accumulator]:
        assert fp8
        own, row = pl.ds(warpgroup * ROWS, ROWS), scheduler.origins(wave)[1][0] + warpgroup * ROWS
        rows = [row + part * scheduler.outputs for part in range(len(accumulators))]
        parts = list(zip(ring.weights, map(fp8.scales, rows), strict=True))

        def step(k: Index, in_tail: bool = False) -> None:
            slot, done = lax.rem(first + k, tiles.stages), (k - scheduler.own_steps) * tiles.depth
            plgpu.barrier_wait(ring.filled.at[slot])
            if in_tail:
                chunks = [fp8.tail_chunks(row, done, tiles.depth) for row in rows]
            else:
                chunks = [fp8.chunks(stages.at[slot, own], scales) for stages, scales in parts]
            fp8_operand.multiply(accumulators, chunks, ring.x.at[slot])
            release(first + k)

        pl.loop(0, scheduler.own_steps)(step)
        if scheduler.tail_inputs:
            pl.loop(scheduler.own_steps, scheduler.steps)(lambda k: step(k, in_tail=True))
        return [accumulator[...] for accumulator in accumulators]

    accumulator = plgpu.ACC((ROWS, tiles.tokens), jnp.float32)
    return pl.run_scoped(accumulate_fp8 if fp8 else accumulate, *[accumulator] * len(ring.weights))


def _add_bias(sums: Accumulator, bias: Ref, row: Index) -> Accumulator:
    layout = plgpu.Layout.WGMMA
    column = lanes.load(bias.at[pl.ds(row, ROWS)], layout.reduce(1))
    return sums + plgpu.layout_cast(lax.broadcast_in_dim(column, sums.shape, [0]), layout)


def _store(tile: Array, staging: Ref, out: Ref, token: Index, rows: Any) -> None:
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
