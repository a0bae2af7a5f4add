"""The transfer gate: a budget for the pages that are on their way at once."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import OUT_OF_RANGE, Int, ceil_div, exclusive_cumsum


class GateResult(NamedTuple):
    passes: Bool[Array, " n"]
    free: Int32[Array, " n"]  # What those ahead of each have left of the budget.
    blocked: Bool[Array, ""]  # Nothing passed, and nothing can until an active transfer ends.


def budget(max_tokens_in_buffer: int, multiplier: float, page_size: int) -> int:
    """In pages, of which there is at least one. 0 stands for no gate."""
    pages = ceil_div(max_tokens_in_buffer, page_size)
    return min(max(int(pages * multiplier), min(pages, 1)), OUT_OF_RANGE)


def gate(budget: Int, active: Int, costs: Int32[Array, " n"]) -> GateResult:
    """Candidates pass in order, and the first that does not fit defers all behind it.

    A cost of 0 is no candidate. One that exceeds the whole budget passes when it would be alone.
    """
    spent = active + exclusive_cumsum(costs)
    passes = (costs > 0) & ((budget == 0) | (spent + costs <= budget) | (spent == 0))
    blocked = jnp.any(costs > 0) & ~jnp.any(passes)
    return GateResult(passes, jnp.maximum(budget - spent, 0), blocked)
