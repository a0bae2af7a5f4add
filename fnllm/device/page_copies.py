"""Copies of whole pages out of the arena, and into it."""

from collections.abc import Sequence

from jax import lax
from jaxtyping import Array, Int32, Shaped

from fnllm_kernels.paging import Arena

Page = Shaped[Array, "depth parts kv_heads page_size head_dim"]


def read(depth: int, arena: Arena, sheets: Int32[Array, " n"]) -> list[Page]:
    return [lax.dynamic_slice_in_dim(arena, sheet, depth) for sheet in sheets]


def write(arena: Arena, sheets: Int32[Array, " n"], pages: Sequence[Page]) -> Arena:
    for sheet, page in zip(sheets, pages, strict=True):
        arena = lax.dynamic_update_slice_in_dim(arena, page, sheet, axis=0)
    return arena
