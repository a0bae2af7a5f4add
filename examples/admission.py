"""An admission policy: the shortest job goes first, and waiting makes a job count as shorter.

fnllm generate --policy examples.admission:shortest_first ...
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int32

import fnllm

Waited = Int32[Array, " rows"]  # In steps.


def shortest_first(tokens_per_step: float = 0.25, tokens_per_arrival: float = 0.25) -> fnllm.Policy:
    def order(waited: Waited, requests: Any) -> Array:
        # Only a request with a row has a state, so one in the queue ages as others arrive.
        head_start = tokens_per_step * waited - tokens_per_arrival * requests.arrival
        return requests.limit - requests.length - head_start

    def update(waited: Waited, requests: Any, decisions: Any) -> Waited:
        return jnp.where(requests.waiting, waited + 1, 0)

    return fnllm.max_utilization()._replace(
        init=lambda rows: jnp.zeros(rows, jnp.int32), order=order, update=update
    )
