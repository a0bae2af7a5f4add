"""Admission policies. To make your own, `_replace` some of a built-in one's functions."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32, PyTree, Real

from fnllm.scheduler.decisions import Decisions

# A policy that has admitted no request in so many steps, with none running, is taken never to.
MOST_IDLE_STEPS = 10_000


class Requests(NamedTuple):
    """The table as a policy sees it. Rows that are neither waiting nor admitted hold leftovers."""

    waiting: Bool[Array, " rows"]
    admitted: Bool[Array, " rows"]
    arrival: Int32[Array, " rows"]  # Lower came earlier.
    priority: Int32[Array, " rows"]
    time_left: Int32[Array, " rows"]  # Milliseconds to the deadline; 2**31 - 1 if there is none.
    prompt_length: Int32[Array, " rows"]
    length: Int32[Array, " rows"]  # The prompt and the tokens generated so far.
    limit: Int32[Array, " rows"]  # The length at which it must stop.
    computed: Int32[Array, " rows"]
    cached: Int32[Array, " rows"]  # Its first tokens whose KV is there. Reading it costs a lookup.


class Policy(NamedTuple):
    """Pure functions of the policy's own state and the `Requests`. None can change any output.

    Attributes:
      init: The state, for a table of that many rows.
      order: Lowest is admitted, and given tokens, first. Ties go by arrival. It also orders the
        queue, whose requests it sees as further rows, with the state that `init` gives those.
      admit: The waiting rows to consider in this step.
      reserve: The length to set pages aside for. The next step's tokens are always covered.
      victim: Highest is preempted first when pages run short. Ties go to the latest admitted.
      update: The next state, after a step's decisions.
    """

    init: Callable[[int], PyTree]
    order: Callable[[PyTree, Requests], Real[Array, " rows"]]
    admit: Callable[[PyTree, Requests], Bool[Array, " rows"]]
    reserve: Callable[[PyTree, Requests], Int32[Array, " rows"]]
    victim: Callable[[PyTree, Requests], Real[Array, " rows"]]
    update: Callable[[PyTree, Requests, Decisions], PyTree]


# Made once, so that a built-in policy equals itself and can be known by its functions.
_ONE_STEP_AHEAD = Policy(
    init=lambda rows: (),
    order=lambda state, requests: requests.priority,
    admit=lambda state, requests: requests.waiting,
    reserve=lambda state, requests: requests.length,
    victim=lambda state, requests: requests.priority,
    update=lambda state, requests, decisions: state,
)
_TO_COMPLETION = _ONE_STEP_AHEAD._replace(reserve=lambda state, requests: requests.limit)
_IN_BATCHES = _TO_COMPLETION._replace(
    admit=lambda state, requests: requests.waiting & ~jnp.any(requests.admitted)
)


def max_utilization() -> Policy:
    """Reserves one step ahead, and preempts the latest request when pages run short."""
    return _ONE_STEP_AHEAD


def guaranteed_no_evict() -> Policy:
    """Reserves up to each request's completion, so that none is ever preempted."""
    return _TO_COMPLETION


def static_batch() -> Policy:
    """Like `guaranteed_no_evict`, but admits only when no request holds a slot."""
    return _IN_BATCHES


def orders_by_priority(policy: Policy) -> bool:
    return policy.order is _ONE_STEP_AHEAD.order


def name_of(policy: Policy) -> str:
    """For messages. A user's policy is known by the function that holds requests back."""
    admit = getattr(policy.admit, "func", policy.admit)
    if code := getattr(admit, "__code__", None):
        return f"{admit.__module__}:{admit.__qualname__} (line {code.co_firstlineno})"
    return repr(admit)


POLICIES: dict[str, Policy] = {
    policy.__name__: policy() for policy in (max_utilization, guaranteed_no_evict, static_batch)
}
