"""Causal attention over paged keys and values, for prefill and decode in one ragged batch."""

from typing import Any

from jaxtyping import Array, Float, Int32

from fnllm_kernels.attention import portable
from fnllm_kernels.backend import Backend
from fnllm_kernels.paging import Arena, Ragged, Tables


def plan_attention(
    batch: Ragged, *, tokens: int, heads: int, arena: Arena, backend: Backend
) -> Any:
    """Cuts a batch into the backend's work items, once for all layers. Reads `arena`'s shape."""
    if backend is Backend.PORTABLE:
        return portable.plan(batch, tokens)
    from fnllm_kernels.attention import pallas

    return pallas.plan(batch, tokens, heads, arena.shape)


def paged_attention(
    q: Float[Array, "tokens heads head_dim"],
    arena: Arena,
    layer: Int32[Array, ""],
    tables: Tables,
    work: Any,
    *,
    scale: float,
    backend: Backend,
) -> Float[Array, "tokens heads head_dim"]:
    """Each token attends to its sequence up to itself; its own key must be in the arena already.

    `tables[row, i]` is the unit that holds a sequence's page `i`, and `work` is from
    `plan_attention`. Keys are reduced in an order fixed by their positions, so a token gets the
    same bits in any chunk. What lies past a sequence's end, NaN included, has no effect. Rows past
    the last run are unspecified.
    """
    if backend is Backend.PORTABLE:
        return portable.paged_attention(q, arena, layer, tables, work, scale)
    from fnllm_kernels.attention import pallas

    return pallas.paged_attention(q, arena, layer, tables, work, scale=scale, backend=backend)
