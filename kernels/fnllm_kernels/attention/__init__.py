"""Attention over paged keys and values, for prefill and decode in one ragged batch."""

from flax import struct
from jaxtyping import Array, Float, Float32, Int32, PyTree

from fnllm_kernels.attention.differentiable import (
    AttentionInputs,
    check_sinks,
    check_soft_cap,
    with_attention_gradient,
)
from fnllm_kernels.dispatch import (
    NATIVE,
    PALLAS,
    PERSISTENT,
    PORTABLE,
    XLA,
    Backend,
    Feature,
    Kernel,
)
from fnllm_kernels.paging import Arena, Ragged, Tables

__all__ = [
    "AttentionInputs",
    "AttentionPlan",
    "paged_attention",
    "plan_attention",
    "with_attention_gradient",
]

_FOR_ENCODERS = frozenset({Feature.SCORE_BIAS, Feature.NON_CAUSAL})
KERNEL = Kernel(
    __name__,
    {
        Backend.PORTABLE: PORTABLE._replace(features=_FOR_ENCODERS),
        Backend.XLA: XLA._replace(features=_FOR_ENCODERS),
        Backend.NATIVE: NATIVE._replace(features=_FOR_ENCODERS),
        Backend.PALLAS: PALLAS._replace(features=_FOR_ENCODERS),
        Backend.PERSISTENT: PERSISTENT,
    },
)


@struct.dataclass
class AttentionPlan:
    """A backend's work items, with what they were cut for."""

    work: PyTree
    window: int | None = struct.field(pytree_node=False)
    decoding: bool = struct.field(pytree_node=False)


def plan_attention(
    batch: Ragged,
    *,
    tokens: int,
    heads: int,
    arena: Arena,
    window: int | None = None,
    lengths: Int32[Array, " runs"] | None = None,
    decoding: bool = False,
    page_ids: Tables | None = None,
    backend: Backend,
) -> AttentionPlan:
    """Cuts a batch into work items, once for all layers of a window. Reads `arena`'s type.

    With a `window`, a token sees that many positions, its own included. With `lengths`, attention
    is not causal: every token of a run sees the first so many positions, at least one.

    `decoding` says that most runs are single tokens. `page_ids` has the shape of the page tables,
    and pages with equal ids must hold the same bits. Runs that begin with the same ids may then
    read those pages once. The page tables themselves are valid ids. Neither option changes a bit.
    """
    if window is not None and window < 1:
        raise ValueError(f"A window must hold at least the token itself, not {window} positions.")
    if window is not None and lengths is not None:
        raise ValueError("Attention to fixed lengths cannot have a window.")
    plan = KERNEL.get("plan", backend, [] if lengths is None else [Feature.NON_CAUSAL])
    return AttentionPlan(
        plan(batch, lengths, page_ids, tokens, heads, arena, window, decoding), window, decoding
    )


def paged_attention(
    q: Float[Array, "tokens heads head_dim"],
    arena: Arena,
    layer: Int32[Array, ""],
    tables: Tables,
    plan: AttentionPlan,
    *,
    scale: float,
    bias: Float32[Array, "2*reach+1 heads"] | None = None,
    soft_cap: float | None = None,
    sinks: Float32[Array, " heads"] | None = None,
    value_dim: int | None = None,
    backend: Backend,
) -> Float[Array, "tokens heads value_dim"]:
    """Each token attends to its sequence up to itself, or to the length that the plan gives.

    Those keys must be in the arena already. `bias[reach + d]` is added to the scaled score of a key
    `d` positions after its query; the first and last rows also serve beyond `reach`. A latent
    arena has no values but the first `value_dim` elements of its keys.

    With a `soft_cap`, a score `s` then becomes `soft_cap * tanh(s / soft_cap)`. A head's sink is
    one more logit in its softmax, with no value. It is neither scaled nor capped.

    `tables[row, i] + layer` is the sheet for a sequence's page `i`. Keys are reduced in an order
    fixed by their positions, so a token gets the same bits in any chunk. What lies past a run's
    last key or before the window of its first token, NaN included, has no effect: pages before that
    window may name any page. Rows past the last run are unspecified.
    """
    if (value_dim is None) == (arena.shape[1] == 1):
        raise ValueError("A latent arena, and no other, needs `value_dim`.")
    check_soft_cap(soft_cap)
    if sinks is not None and backend is not Backend.PERSISTENT:  # Its queries are no array.
        check_sinks(sinks, q.shape[1])
    attend = KERNEL.get("paged_attention", backend, [] if bias is None else [Feature.SCORE_BIAS])
    options = {"window": plan.window, "decoding": plan.decoding, "value_dim": value_dim}
    args = q, arena, layer, tables, plan.work, bias, sinks
    return attend(*args, scale=scale, soft_cap=soft_cap, **options)
