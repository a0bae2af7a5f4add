"""When a worker's host and its pipeline stages are free.

Times are whole nanoseconds, and costs whole femtoseconds, so a jump and its steps sum alike.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Int64

from fnllm.tools.simulate.cost_model import Costs, Long, StepWork, on_device, on_host

SECOND, MILLISECOND = 10**9, 10**6
FEMTOSECONDS = 10**6  # In a nanosecond.
NEVER = 2**62


class Timeline(NamedTuple):
    now: Long  # When the next turn can begin.
    stages: tuple[Long, ...]
    landings: tuple[Long, ...]  # Of the plans in flight, oldest first.


def add_step(timeline: Timeline, costs: Costs, work: StepWork, chained: ArrayLike) -> Timeline:
    """The host launches a plan and waits for the oldest in flight.

    A `chained` plan needs a token that an earlier one samples, so it waits for the last stage.
    """
    launched = timeline.now + jnp.maximum(on_host(costs, work) // FEMTOSECONDS, 1)
    share = on_device(costs, work) // (FEMTOSECONDS * len(timeline.stages))
    ends = [jnp.maximum(launched, chained * timeline.stages[-1])]
    for free in timeline.stages:
        ends.append(jnp.maximum(ends[-1], free) + share)
    oldest, *landings = *timeline.landings, ends[-1]
    return Timeline(jnp.maximum(launched, oldest), tuple(ends[1:]), tuple(landings))


def clock(time: Int64[Array, ""]) -> Array:
    """The scheduler's, which wraps."""
    return (time // MILLISECOND).astype(jnp.int32)
