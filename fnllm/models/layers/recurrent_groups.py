"""The recurrence for groups of runs, each of which computes its common prefix once.

One launch computes the prefixes. Their states are copied, and a second launch computes the rest.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int32, PyTree

import fnllm_kernels as kernels
from fnllm.arrays import Int, arange, for_each, segment_ids
from fnllm.models.layers.base import ForwardBatch
from fnllm_kernels import Backend, Ragged, RecurrentRuns
from fnllm_kernels.paging import Arena

Rows = Float[Array, "tokens columns"]
Recur = Callable[[Rows, Arena, PyTree], tuple[Rows, Arena]]


@struct.dataclass
class GroupedBatch(ForwardBatch):
    """Whole sequences in groups. A group's first run, its leader, begins at position 0.

    The others all begin at one later position, and continue from the leader's tokens before it.
    """


class GroupedPlan(NamedTuple):
    plans: tuple[PyTree, PyTree]  # Of the two launches.
    tokens: tuple[Int32[Array, " tokens"], Int32[Array, " tokens"]]  # Each launch's, then padding.
    result: Int32[Array, " tokens"]  # Each token's row in the two launches' outputs, end to end.
    sheet: Int32[Array, " runs"]  # The first of each run's state,
    leader_sheet: Int32[Array, " runs"]  # and of the state that it starts from.


def plan(runs: Ragged, sheet: Int32[Array, " runs"], tokens: int, backend: Backend) -> GroupedPlan:
    is_leader, none = runs.first == 0, jnp.zeros_like(runs.size)
    prefix = is_leader * jnp.pad(runs.first[1:], (0, 1))

    def launch(fresh: Array, size: Array) -> PyTree:
        own = RecurrentRuns(sheet, fresh, replay=none, size=size, keep=size)
        return kernels.plan_recurrence(own, tokens=tokens, backend=backend)

    run, nth = segment_ids(runs.size, tokens)
    in_prefix = (run < len(sheet)) & (nth < prefix[run])
    so_far = jnp.cumsum(in_prefix, dtype=jnp.int32)
    result = jnp.where(in_prefix, so_far - 1, tokens + arange(tokens) - so_far)
    order = jnp.zeros(2 * tokens, jnp.int32).at[result].set(arange(tokens))
    return GroupedPlan(
        (launch(is_leader, prefix), launch(is_leader & (prefix == 0), runs.size - prefix)),
        (order[:tokens], order[tokens:]),
        result,
        sheet,
        sheet[lax.cummax(is_leader * arange(len(sheet)))],
    )


def recur(
    launch: Recur, x: Rows, arena: Arena, plan: GroupedPlan, place: Int, depth: int
) -> tuple[Rows, Arena]:
    """`launch` is `kernels.recur` for one layer, whose state is `depth` sheets from `place` on."""

    def copy_state(run: Int, arena: Arena) -> Arena:
        state = lax.dynamic_slice_in_dim(arena, plan.leader_sheet[run] + place, depth)
        return lax.dynamic_update_slice_in_dim(arena, state, plan.sheet[run] + place, axis=0)

    prefixes, arena = launch(x[plan.tokens[0]], arena, plan.plans[0])
    arena = for_each(plan.sheet != plan.leader_sheet, copy_state, arena)
    rest, arena = launch(x[plan.tokens[1]], arena, plan.plans[1])
    return jnp.concatenate([prefixes, rest])[plan.result], arena
