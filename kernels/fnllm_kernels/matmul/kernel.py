"""A persistent matmul: one warpgroup fills a ring of stages, and one or two multiply them.

The weights are the tensor cores' rows and the tokens their columns, so eight tokens waste nothing.
Whatever the tiles, each output is one float32 accumulator that takes the inputs in order, and
then those of LoRA. Quantised weights pass through registers, where they are widened.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32, PyTree

from fnllm_kernels import copies, gpu_target, lanes, mosaic, tensor_cores
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.matmul import quantized_operand
from fnllm_kernels.matmul.quantized_operand import DirectOperands
from fnllm_kernels.matmul.tile_scheduler import Index, LiveTileScheduler, TileScheduler
from fnllm_kernels.matmul.tiles import ROWS, Tiles
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.quantized import Encoding, Matrix, Quantized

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

    x: Float[Array, "tokens more"]
    weight: Float[Array, "parts*outputs more"]


def for_sizes(outputs: int, inputs: int) -> contextlib.AbstractContextManager[None]:
    """Choose the tiles and launch the kernel within this."""
    return gpu_target.for_shapes(outputs % ROWS == 0 and inputs % 64 == 0)


def product(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "parts*outputs inputs"] | Quantized,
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

    With `keeps_sums`, that sum is a second result, of shape [tokens, parts, outputs].
    """
    (tokens, inputs), outputs = x.shape, len(weight) // parts
    sizes = tiles, tokens, outputs, inputs, 0 if lora is None else lora.x.shape[1]
    padded = TileScheduler(*sizes)

    def body(
        x: Ref, weight: Ref, bias: Ref, lora: Any, live: Ref, outs: Ref, ring: Ring, staging: Ref
    ) -> None:
        scheduler = padded if live is None else LiveTileScheduler(*sizes, live=live[0])
        direct = _direct(weight, lora and lora.weight)

        def fill(wave: Index) -> None:
            _fill(ring, x, weight, scheduler, wave, range(scheduler.own_steps))
            if lora is not None:
                # Where the tail's weights go past the ring, its barriers still expect some.
                more = weight if direct else lora.weight
                _fill(
                    ring, lora.x, more, scheduler, wave, range(scheduler.own_steps, scheduler.steps)
                )

        def finish(sums: list[Accumulator], row: Index, _: Index) -> list[Output]:
            sums = sums if bias is None else _add_bias(sums, bias, row, outputs)
            kept = [(s, out.at[:, i], row) for out in outs[1:] for i, s in enumerate(sums)]
            return [*kept, (combine(*sums), outs[0], row)]

        _work(scheduler, fill, finish, ring, staging, direct)

    shapes = [(tokens, outputs), (tokens, parts, outputs)][: 1 + keeps_sums]
    outs = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    if isinstance(weight, Quantized) and lora is not None:
        lora = lora._replace(weight=_with_spare_rows(lora.weight, outputs))
    weight, bias = _stacked(weight, outputs), _with_spare_rows(bias, outputs)
    kernel = _launch("matmul", body, (outs,), padded, parts, x, weight, backend)
    return kernel(x, weight, bias, lora, live)[0]


def segment_products(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "outputs inputs"],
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

        def finish(sums: list[Accumulator], row: Index, _: Index) -> list[Output]:
            return [(sums[0], out.at[segment], row)]

        _work(scheduler, fill, finish, ring, staging)

    out = jax.ShapeDtypeStruct((segments, len(x), len(weight)), jnp.float32)
    kernel = _launch(
        "segment_products", body, out, scheduler, 1, x, weight, backend, segment=segments
    )
    return kernel(x, weight)


def scheduled_product(
    name: str,
    x: Float[Array, "rows columns"],
    weight: Float[Array, "*matrices weight_rows weight_columns"] | Quantized,
    scheduler: TileScheduler,
    *,
    bias: Float[Array, " matrices*weight_rows"] | None = None,
    tables: Ref = (),
    bind: Callable[..., TileScheduler] = lambda scheduler: scheduler,
    parts: int = 1,
    combine: Callable[..., Accumulator] = lambda sums: sums,
    backend: Backend,
) -> Float[Array, "tokens outputs"]:
    """The scheduler picks each tile's operands. `bind(scheduler, *tables)` lets it read those."""

    def body(
        x: Ref, weight: Ref, bias: Ref, tables: Ref, out: Ref, ring: Ring, staging: Ref
    ) -> None:
        mosaic.await_inputs(backend)
        bound = bind(scheduler, *tables)

        def fill(wave: Index) -> None:
            _fill(ring, x, weight, bound, wave, range(scheduler.steps))

        def finish(sums: list[Accumulator], row: Index, wave: Index) -> list[Output]:
            if bias is not None:
                sums = _add_bias(
                    sums,
                    bias,
                    _weight_row(bound, wave, lax.axis_index("warpgroup")),
                    scheduler.outputs,
                )
            return [(combine(*sums), out, row)]

        _work(bound, fill, finish, ring, staging, _direct(weight))

    out = jax.ShapeDtypeStruct((scheduler.tokens, scheduler.outputs), x.dtype)
    weight = _stacked(weight, scheduler.outputs)
    kernel = _launch(name, body, out, scheduler, parts, x, weight, backend)
    return kernel(x, weight, _with_spare_rows(bias, scheduler.outputs), tables)


def _with_spare_rows(x: Any, outputs: int) -> Any:
    """For what a tile reads straight into registers, even where it lies past the last output."""
    if x is None or outputs % ROWS == 0:
        return x
    return jnp.pad(x, [(0, ROWS)] + [(0, 0)] * (x.ndim - 1))


def _stacked(weight: Matrix, outputs: int) -> Matrix:
    """Sets the rows of several matrices end to end."""
    if not isinstance(weight, Quantized):
        return lax.collapse(weight, 0, -1)
    weight = quantized_operand.stacked(weight)
    if weight.encoding is not Encoding.FP8:
        return weight
    return dataclasses.replace(weight, scale=_with_spare_rows(weight.scale, outputs))


def _direct(weight: Ref, tail: Ref = None) -> DirectOperands | None:
    return DirectOperands(weight, tail) if isinstance(weight, Quantized) else None


def _work(
    scheduler: TileScheduler,
    fill: Callable[[Index], None],
    finish: Callable[[list[Accumulator], Index, Index], list[Output]],
    ring: Ring,
    staging: Ref,
    direct: DirectOperands | None = None,
) -> None:
    """A block's life. `finish` turns sums into outputs, given their first row and their wave."""
    warpgroup, tiles = lax.axis_index("warpgroup"), scheduler.tiles

    def compute(wave: Index) -> None:
        token, first_row = scheduler.corner(wave)
        row, height = first_row + warpgroup * tiles.rows, min(tiles.height, ROWS)
        sums = _multiply(ring, scheduler, wave, warpgroup, direct)
        for tile, out, first in finish(sums, row, wave):
            for i in range(0, tiles.rows, ROWS):
                strip = tile[i : i + ROWS].astype(out.dtype)
                _store(strip, staging.at[warpgroup], out, token, pl.ds(first + i, height))

    def run(wave: Callable[[Index], None], registers: int, action: Any) -> None:
        # An equal third would not hold the weights too.
        if direct and tiles.warpgroups == 2 and gpu_target.current().is_hopper:
            plgpu.set_max_registers(registers, action=action)
        pl.loop(0, scheduler.waves())(wave)

    roles = (lambda: run(compute, 232, "increase")), (lambda: run(fill, 40, "decrease"))
    lax.cond(warpgroup < tiles.warpgroups, *roles)
    copies.finish()


def _launch(
    name: str,
    body: Callable[..., None],
    out: PyTree[jax.ShapeDtypeStruct],
    scheduler: TileScheduler,
    parts: int,
    x: Array,
    weight: Matrix,
    backend: Backend,
    **outer_grid: int,
) -> Callable[..., Any]:
    tiles, dtype = scheduler.tiles, jax.tree.leaves(out)[0].dtype
    staging = (tiles.warpgroups, tiles.stored_tokens, ROWS)
    return mosaic.launch(
        body,
        name=name,
        backend=backend,
        out_type=out,
        grid={**outer_grid, "block": tiles.blocks},
        scratch=[
            _ring(scheduler, parts, x.dtype, weight),
            plgpu.SMEM(staging, dtype, transforms=mosaic.swizzled(dtype, tiles.height)),
        ],
        warpgroups=tiles.warpgroups + 1,
    )


def _ring(scheduler: TileScheduler, parts: int, dtype: DTypeLike, weight: Matrix) -> Ring:
    tiles = scheduler.tiles

    def stages(like: Any, is_swizzled: bool = True) -> Any:
        transforms = mosaic.swizzled(like.dtype, like.shape[1]) if is_swizzled else ()
        return plgpu.SMEM((tiles.stages, *like.shape), like.dtype, transforms=transforms)

    rows = tiles.warpgroups * tiles.rows
    if isinstance(weight, Quantized):
        like = quantized_operand.stage_like(weight, rows, tiles.depth)
        # A swizzle of 32 bytes would cut each copy into as small requests.
        values = stages(like.values, is_swizzled=tiles.depth * weight.encoding.bits % 512 == 0)
        weights = jax.tree.map(lambda x: values if x is like.values else stages(x, False), like)
    else:
        shape = (tiles.depth, rows) if scheduler.transposed else (rows, tiles.depth)
        weights = stages(jax.ShapeDtypeStruct(shape, dtype))
    arrivals = 1 + parts * len(jax.tree.leaves(weights))
    return Ring(
        x=stages(jax.ShapeDtypeStruct((tiles.tokens, tiles.depth), dtype)),
        weights=[weights] * parts,
        filled=plgpu.Barrier(num_arrivals=arrivals, num_barriers=tiles.stages),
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
    # With few tokens the loads are the limit, and with many the products.
    wait = copies.wait_with_backoff if tiles.tokens > 64 else plgpu.barrier_wait

    @pl.loop(0, len(steps))
    def _(k: Index) -> None:
        step, done = wave * scheduler.steps + steps.start + k, first + k * tiles.depth
        slot = lax.rem(step, tiles.stages)
        filled = ring.filled.at[slot]
        pl.when(step >= tiles.stages)(lambda: wait(ring.emptied.at[slot]))
        for part, stages in enumerate(ring.weights):
            corner = part * scheduler.outputs + row, weight_input + done
            if isinstance(weight, Quantized):
                stage = jax.tree.map(lambda x: x.at[slot], stages)
                for name, at in quantized_operand.windows(weight, stage, *corner).items():
                    copies.load(getattr(weight, name).at[at], getattr(stage, name), filled)
                continue
            at = pl.ds(corner[0], scheduler.rows), pl.ds(corner[1], tiles.depth)
            stage = stages.at[slot] if tiles.height >= ROWS else stages.at[slot, : tiles.height]
            copies.load(weight.at[at[::-1] if scheduler.transposed else at], stage, filled)
        # Tokens past the end are read as zeros, and their results are dropped when stored.
        at = pl.ds(token, tiles.tokens), pl.ds(x_input + done, tiles.depth)
        copies.load(x.at[at], ring.x.at[slot], filled)


def _multiply(
    ring: Ring,
    scheduler: TileScheduler,
    wave: Index,
    warpgroup: Index,
    direct: DirectOperands | None,
) -> list[Accumulator]:
    tiles, first = scheduler.tiles, wave * scheduler.steps
    last_refilled = scheduler.waves() * scheduler.steps - tiles.stages

    def release(step: Index) -> None:
        emptied = ring.emptied.at[lax.rem(step, tiles.stages)]
        pl.when(step < last_refilled)(lambda: plgpu.barrier_arrive(emptied))

    own, shapes = pl.ds(warpgroup * tiles.rows, tiles.rows), [(tiles.rows, tiles.tokens)]
    lag = int(mosaic.uses_hopper_instructions())  # `wgmma` reads a stage while the next one starts.

    def accumulate(sums: tensor_cores.Accumulators) -> None:
        def step(k: Index) -> None:
            slot = lax.rem(first + k, tiles.stages)
            plgpu.barrier_wait(ring.filled.at[slot])
            if scheduler.transposed:
                weights = [stages.at[slot, :, own].transpose((1, 0)) for stages in ring.weights]
            else:
                weights = [stages.at[slot, own] for stages in ring.weights]
            x = ring.x.at[slot].transpose((1, 0))
            sums.add(*((part, x) for part in weights))
            sums.wait(running=len(weights))
            pl.when(k >= lag)(lambda: release(first + k - lag))

        sums.loop(0, scheduler.steps, step)

    def accumulate_widened(sums: tensor_cores.Accumulators) -> None:
        assert direct
        row = _weight_row(scheduler, wave, warpgroup)
        rows = [pl.Slice(row + i * scheduler.outputs, tiles.rows) for i in range(len(ring.weights))]
        parts = list(zip(ring.weights, map(direct.scales, rows), strict=True))

        def step(k: Index, in_tail: bool = False) -> None:
            slot, done = lax.rem(first + k, tiles.stages), (k - scheduler.own_steps) * tiles.depth
            plgpu.barrier_wait(ring.filled.at[slot])
            if in_tail:
                chunks = [direct.tail_chunks(part, done, tiles.depth) for part in rows]
            else:
                stages = [quantized_operand.rows_of(x, slot, own, scales) for x, scales in parts]
                chunks = [quantized_operand.chunks(x, ring.x.dtype) for x in stages]
            quantized_operand.multiply(sums, chunks, ring.x.at[slot])
            release(first + k)

        sums.loop(0, scheduler.own_steps, step)
        if scheduler.tail_inputs:
            sums.loop(scheduler.own_steps, scheduler.steps, lambda k: step(k, in_tail=True))

    found = tensor_cores.accumulate(
        accumulate_widened if direct else accumulate, shapes * len(ring.weights)
    )
    if lag and not direct:
        release(first + scheduler.steps - 1)
    return found


def _weight_row(scheduler: TileScheduler, wave: Index, warpgroup: Index) -> Index:
    """The first that a warpgroup multiplies."""
    return scheduler.origins(wave)[1][0] + warpgroup * scheduler.tiles.rows


def _add_bias(parts: list[Accumulator], bias: Ref, row: Index, outputs: int) -> list[Accumulator]:
    def add(sums: Accumulator, first: Index) -> Accumulator:
        column = lanes.load(bias.at[pl.ds(first, len(sums))], tensor_cores.ROW_LAYOUT)
        return sums + tensor_cores.along_rows(column, sums.shape)

    return [add(sums, row + i * outputs) for i, sums in enumerate(parts)]


def _store(tile: Array, staging: Ref, out: Ref, token: Index, rows: Any) -> None:
    """Transposes a tile through shared memory, a few tokens at a time."""
    size = staging.shape[0]
    for start in range(0, tile.shape[1], size):
        piece = plgpu.layout_cast(tile[:, start : start + size], plgpu.Layout.WGMMA_TRANSPOSED)
        copies.release_sources()
        staging.transpose((1, 0))[...] = piece
        copies.commit()
        copies.store(staging.at[:, : rows.size], out.at[pl.ds(token + start, size), rows])
