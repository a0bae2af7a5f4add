"""Copies of whole pages: within the arena, and out of and into it."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32, Shaped

from fnllm.arrays import NOWHERE, Int, arange, count, when
from fnllm.cache.layout import Layout
from fnllm.scheduler.plan import Copies
from fnllm_kernels.paging import Arena, Tables

Page = Shaped[Array, "depth 2 kv_heads page_size head_dim"]


def read(depth: int, arena: Arena, sheets: Int32[Array, " n"]) -> list[Page]:
    return [lax.dynamic_slice_in_dim(arena, sheet, depth) for sheet in sheets]


def write(arena: Arena, sheets: Int32[Array, " n"], pages: Sequence[Page]) -> Arena:
    for sheet, page in zip(sheets, pages, strict=True):
        arena = lax.dynamic_update_slice_in_dim(arena, page, sheet, axis=0)
    return arena


def copy(depth: int, arena: Arena, copies: Copies, total: Int) -> Arena:
    """Makes the first `total` of one pool's copies, in order."""

    def one(i: Int, arena: Arena) -> Arena:
        return write(arena, copies.destination[i, None], read(depth, arena, copies.source[i, None]))

    return lax.fori_loop(0, total, one, arena)


def relocate(
    layout: Layout, arena: Arena, tables: tuple[Tables, ...], copies: Copies
) -> tuple[Arena, tuple[Tables, ...]]:
    """Copies pages, listed without gaps, and points the tables at their new sheets."""
    pools = [Copies(*x) for x in zip(*copies, strict=True)]
    for depth, own in zip(layout.depths, pools, strict=True):
        arena = copy(depth, arena, own, count(own.source != NOWHERE))

    def follow(table: Tables, own: Copies) -> Tables:
        moved = arange(len(arena)).at[own.source].set(own.destination, mode="drop")
        return when(jnp.any(own.source != NOWHERE), lambda table: moved[table], table)

    return arena, tuple(map(follow, tables, pools))
