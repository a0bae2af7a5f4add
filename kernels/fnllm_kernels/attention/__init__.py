"""Causal attention over paged keys and values, for prefill and decode in one ragged batch."""

import dataclasses
from typing import Any

import jax
from jaxtyping import Array, Float, Int32

from fnllm_kernels.attention import portable
from fnllm_kernels.backend import Backend
from fnllm_kernels.paging import Arena, Ragged, Tables


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionPlan:
    """A backend's work items, with the window that they were cut for."""

    work: Any
    window: int | None = dataclasses.field(metadata={"static": True})


def plan_attention(
    batch: Ragged,
    *,
    tokens: int,
    heads: int,
    arena: Arena,
    window: int | None = None,
    backend: Backend,
) -> AttentionPlan:
    """Cuts a batch into work items, once for all layers of a window. Reads `arena`'s shape.

    With a `window`, a token sees that many positions, its own included.
    """
    if window is not None and window < 1:
        raise ValueError(f"A window must hold at least the token itself, not {window} positions.")
    if backend is Backend.PORTABLE:
        return AttentionPlan(portable.plan(batch, tokens), window)
    from fnllm_kernels.attention import pallas

    return AttentionPlan(pallas.plan(batch, tokens, heads, arena.shape, window), window)


def paged_attention(
    q: Float[Array, "tokens heads head_dim"],
    arena: Arena,
    layer: Int32[Array, ""],
    tables: Tables,
    plan: AttentionPlan,
    *,
    scale: float,
    backend: Backend,
) -> Float[Array, "tokens heads head_dim"]:
    """Each token attends to its sequence up to itself; its own key must be in the arena already.

    `tables[row, i] + layer` is the sheet for a sequence's page `i`. Keys are reduced in an order
    fixed by their positions, so a token gets the same bits in any chunk. What lies past a run's
    end or before the window of its first token, NaN included, has no effect: pages before that
    window may name any page. Rows past the last run are unspecified.
    """
    args = q, arena, layer, tables, plan.work
    if backend is Backend.PORTABLE:
        return portable.paged_attention(*args, scale, plan.window)
    from fnllm_kernels.attention import pallas

    return pallas.paged_attention(*args, scale=scale, window=plan.window, backend=backend)
