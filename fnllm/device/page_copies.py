"""Copies of whole pages: within the arena, and out of and into it."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32, Shaped

from fnllm.arrays import OUT_OF_RANGE, Int, arange, count, when
from fnllm.cache.layout import Layout
from fnllm.scheduler.plan import Copies
from fnllm_kernels.paging import Arena, Tables

Page = Shaped[Array, "depth parts kv_heads page_size head_dim"]


def read(depth: int, arena: Arena, sheets: Int32[Array, " n"]) -> list[Page]:
    return [lax.dynamic_slice_in_dim(arena, sheet, depth) for sheet in sheets]


def write(arena: Arena, sheets: Int32[Array, " n"], pages: Sequence[Page]) -> Arena:
    for sheet, page in zip(sheets, pages, strict=True):
        arena = lax.dynamic_update_slice_in_dim(arena, page, sheet, axis=0)
    return arena


def copy(layout: Layout, arena: Arena, copies: Copies) -> Arena:
    def one(pool: int, i: Int, arena: Arena) -> Arena:
        source, destination = (sheets[pool, i, None] for sheets in copies)
        return write(arena, destination, read(layout.depths[pool], arena, source))

    for pool, total in enumerate(count(copies.source != OUT_OF_RANGE, axis=1)):
        arena = lax.fori_loop(0, total, functools.partial(one, pool), arena)
    return arena


def relocate(
    layout: Layout, arena: Arena, tables: tuple[Tables, ...], copies: Copies
) -> tuple[Arena, tuple[Tables, ...]]:
    """Copies pages, and points the tables at their new sheets."""

    def follow(table: Tables, source: Array, destination: Array) -> Tables:
        moved = arange(len(arena)).at[source].set(destination, mode="drop")
        return when(jnp.any(source != OUT_OF_RANGE), lambda table: moved[table], table)

    return copy(layout, arena, copies), tuple(map(follow, tables, *copies))
