"""A block holds its rows, while a ring of stages brings the columns of its tiles."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from fnllm_kernels import copies, gpu_target, mosaic
from fnllm_kernels.attention.backward.inner_loop import (
    BackwardLogits,
    TileOperands,
    TokenArrays,
    key_gradients,
    query_gradient,
)
from fnllm_kernels.attention.backward.tile_lists import TileLists
from fnllm_kernels.attention.block_shapes import ROWS, WIDEST_FULL_TILE
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.gpu_target import KIB
from fnllm_kernels.mosaic import Ref

NARROW = 256  # For a key and a value of so many elements, registers hold both their gradients.


class BackwardBlocks(NamedTuple):
    """The shape of the thread blocks."""

    columns: int = 64  # In a tile.
    stages: int = 2
    warpgroups: int = 1  # That multiply. Each has `ROWS` rows.
    has_loader: bool = False  # A further warpgroup, which only fills the ring.
    holds_rows: bool = True  # In shared memory. Otherwise each tile reads them from global memory.


class _Ring(NamedTuple):
    stages: TokenArrays
    filled: Ref
    emptied: Ref  # None without a loader.


def choose_blocks(width: int) -> BackwardBlocks:
    """For a key and a value of so many elements."""
    gpu = gpu_target.current()
    if gpu.is_hopper:  # Only there can a loader leave its registers to the others.
        stages, warpgroups = (4, 2) if width <= NARROW else (2, 1)  # Wide heads fill shared memory.
        return BackwardBlocks(64, stages, warpgroups, has_loader=True)

    def fit(count: int, shape: BackwardBlocks) -> bool:
        tokens = shape.holds_rows * ROWS + shape.stages * shape.columns
        return count * (tokens * (2 * width + 16) + KIB) <= gpu.shared_memory

    held = [BackwardBlocks(columns) for columns in (64, 32, 16)]
    alone = held + [x._replace(holds_rows=False) for x in held]
    return ([x for x in held[:2] if fit(2, x)] or [x for x in alone if fit(1, x)])[0]


def launch(
    wanted: tuple[str, ...],
    rows: TokenArrays,
    columns: TokenArrays,
    lists: TileLists,
    *,
    shape: BackwardBlocks,
    scoring: BackwardLogits,
    backend: Backend,
) -> list[Array]:
    """The `wanted` gradients by query head, and after that of "q" the log denominators."""
    (tokens, _, head_dim), value_dim = rows.scored.shape, rows.mixed.shape[2]
    heads, blocks = max(len(rows.scalars), len(columns.scalars)), len(lists.length)
    stages, warpgroups, of_queries = shape.stages, shape.warpgroups, wanted == ("q",)
    sizes, dtype = {x: value_dim if x == "v" else head_dim for x in wanted}, rows.scored.dtype
    parts = pl.cdiv(max(sizes.values()), WIDEST_FULL_TILE)  # Of the gradient, each in a block.
    widths = {name: size // parts for name, size in sizes.items()}

    def body(
        rows: TokenArrays,
        columns: TokenArrays,
        lists: TileLists,
        outs: list[Ref],
        held: tuple[TokenArrays, Ref] | None,
        ring: _Ring,
    ) -> None:
        block, head, warpgroup = map(lax.axis_index, ("block", "head", "warpgroup"))
        head, part = (lax.div(head, parts), lax.rem(head, parts)) if parts > 1 else (head, 0)
        block = blocks - 1 - block if of_queries else block  # The longest lists go first.
        count, own = lists.length[block], pl.ds((block * warpgroups + warpgroup) * ROWS, ROWS)
        slices = {name: pl.Slice(part * width, width) for name, width in widths.items()}

        def select(arrays: TokenArrays, tokens: Any) -> TokenArrays:
            own_head = lax.div(head, heads // arrays.scalars.shape[0])
            scored, mixed = (x.at[tokens, own_head] for x in arrays[:2])
            return TokenArrays(scored, mixed, arrays.scalars.at[own_head, :, tokens])

        def load(arrays: TokenArrays, to: TokenArrays, barrier: Ref) -> None:
            for source, target in zip(arrays, to, strict=True):
                copies.load(source, target, barrier)

        def fetch(step: Array) -> None:
            slot, tile = lax.rem(step, stages), lists.tiles[block, step] >> 1
            if shape.has_loader:
                pl.when(step >= stages)(lambda: copies.wait_with_backoff(ring.emptied.at[slot]))
            own = pl.ds(tile * shape.columns, shape.columns)
            load(select(columns, own), _at(ring.stages, slot), ring.filled.at[slot])

        def fill() -> None:
            if warpgroups == 2:
                plgpu.set_max_registers(24, action="decrease")
            pl.loop(0, count)(fetch)

        def compute() -> None:
            if warpgroups == 2:
                plgpu.set_max_registers(240, action="increase")
            if not shape.has_loader:
                pl.loop(0, jnp.minimum(count, stages))(fetch)
            mine = _at(held[0], warpgroup) if held else select(rows, own)
            if held:
                load(select(rows, own), mine, held[1].at[warpgroup])
                plgpu.barrier_wait(held[1].at[warpgroup])

            def fold(fn: Callable[..., Any], carry: Any) -> Any:
                def visit(step: Array, carry: Any) -> Any:
                    slot, needs_mask = lax.rem(step, stages), lists.tiles[block, step] & 1 == 1
                    plgpu.barrier_wait(ring.filled.at[slot])
                    theirs = _at(ring.stages, slot)
                    tile = TileOperands(
                        mine, theirs, of_queries, shape.holds_rows, needs_mask, scoring
                    )
                    carry = fn(tile, carry)

                    @pl.when(step + stages < count)
                    def _() -> None:
                        if shape.has_loader:
                            plgpu.barrier_arrive(ring.emptied.at[slot])
                        else:
                            copies.commit()
                            fetch(step + stages)

                    return carry

                return lax.fori_loop(0, count, visit, carry)

            if of_queries:
                dq, log_mass = query_gradient(fold, scoring, slices["q"])
                pl.when(part == 0)(lambda: mosaic.store(outs[1].at[head, own], log_mass))
                found = [dq]
            else:
                found = key_gradients(fold, scoring, slices)
            for name, gradient, out in zip(wanted, found, outs, strict=False):
                rounded = (gradient if name == "v" else gradient * scoring.scale).astype(dtype)
                target = out.at[own, head, slices[name]]
                if held:
                    staging = (mine.mixed if name == "v" else mine.scored).at[:, : widths[name]]
                    staging[...] = rounded
                    copies.commit()
                    copies.store(staging, target)
                else:
                    mosaic.store(target, rounded)
            copies.finish()

        lax.cond(warpgroup < warpgroups, compute, fill) if shape.has_loader else compute()

    def buffers(count: int, tokens: int) -> TokenArrays:
        swizzled = mosaic.swizzled(dtype)
        return TokenArrays(
            plgpu.SMEM((count, tokens, head_dim), dtype, transforms=swizzled),
            plgpu.SMEM((count, tokens, value_dim), dtype, transforms=swizzled),
            plgpu.SMEM((count, 4, tokens), jnp.float32),
        )

    def barriers(count: int, arrivals: int) -> Any:
        return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count)

    outs = [jax.ShapeDtypeStruct((tokens, heads, sizes[x]), dtype) for x in wanted]
    outs += [jax.ShapeDtypeStruct((heads, tokens), jnp.float32)] * of_queries
    held = (buffers(warpgroups, ROWS), barriers(warpgroups, 3)) if shape.holds_rows else None
    emptied = barriers(stages, warpgroups) if shape.has_loader else None
    return mosaic.launch(
        body,
        name=f"attention_d{''.join(wanted)}",
        backend=backend,
        out_type=(outs,),
        grid={"block": blocks, "head": heads * parts},
        scratch=[held, _Ring(buffers(stages, shape.columns), barriers(stages, 3), emptied)],
        warpgroups=warpgroups + shape.has_loader,
        reduction_scratch_bytes=0,
    )(rows, columns, lists)[0]


def _at(buffers: TokenArrays, index: Array) -> TokenArrays:
    return TokenArrays(*(x.at[index] for x in buffers))
