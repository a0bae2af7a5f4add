"""Applies a policy's `order` to the requests that have no row in the scheduler's table yet."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32, Real

from fnllm.fields import INT_MAX
from fnllm.scheduler.policies import Policy, Requests
from fnllm.scheduler.state import Route, SchedulerState, view


class Queued(NamedTuple):
    """What a policy can know of queued requests. A `length` of 0 marks padding."""

    number: Int32[Array, " n"]
    priority: Int32[Array, " n"]
    deadline: Int32[Array, " n"]
    has_deadline: Int32[Array, " n"]
    length: Int32[Array, " n"]
    limit: Int32[Array, " n"]


class Order(NamedTuple):
    of_rows: Real[Array, " rows"]
    of_queued: Real[Array, " n"]
    can_requeue: Bool[Array, " rows"]  # The row waits, and has nothing that it would lose.


def order(policy: Policy, state: SchedulerState, queued: Queued) -> Order:
    """The policy sees the queued requests as further rows of the table."""
    in_table, rows = view(state), len(state.rows.status)
    in_queue = Requests(
        waiting=queued.length > 0,
        admitted=jnp.zeros(len(queued.length), bool),
        arrival=queued.number - state.arrivals,
        priority=queued.priority,
        time_left=jnp.where(queued.has_deadline, queued.deadline - state.clock, INT_MAX),
        prompt_length=queued.length,
        length=queued.length,
        limit=queued.limit,
        computed=jnp.zeros_like(queued.length),
    )

    def extend(current: Array, initial: Array) -> Array:
        initial = jnp.asarray(initial, current.dtype)
        return initial.at[tuple(map(slice, current.shape))].set(current)

    extended = jax.tree.map(extend, state.policy_state, policy.init(rows + len(queued.length)))
    scores = policy.order(extended, jax.tree.map(jnp.append, in_table, in_queue))
    is_new = (in_table.length == in_table.prompt_length) & (state.rows.suspended == 0)
    can_requeue = in_table.waiting & is_new & ~state.takes(Route.TAKEN_OVER)
    return Order(scores[:rows], scores[rows:], can_requeue)
