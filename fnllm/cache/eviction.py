"""Eviction policies, which rank the cached pages that no request holds."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32, PyTree, Real

from fnllm.arrays import OUT_OF_RANGE, Int, count, zeros


class Use(NamedTuple):
    """A request lets go of its pages, or requests' windows leave some behind."""

    pages: Int32[Array, " n"]  # Each request's in order; out of range where there is none.
    priority: Int32[Array, " n"]
    time_left: Int32[Array, " n"]


class Eviction(NamedTuple):
    """Pure functions over a state of their own. The lowest score is evicted first.

    The ranking is kept between steps, so `update` may reorder only the pages that it is given.
    """

    init: Callable[[int], PyTree]  # From the number of pages.
    update: Callable[[PyTree, Use], PyTree]
    score: Callable[[PyTree, Int32[Array, " n"]], Real[Array, " n"]]


class LruState(NamedTuple):
    clock: Int
    stamp: Int32[Array, " pages"]


@functools.cache
def lru() -> Eviction:
    """Evicts the least recently used page, and a prefix's last page before its first."""

    def update(state: LruState, use: Use) -> LruState:
        real = use.pages != OUT_OF_RANGE
        clock = state.clock + count(real)
        stamps = clock - jnp.cumsum(real, dtype=jnp.int32)
        return LruState(clock, state.stamp.at[use.pages].set(stamps, mode="drop"))

    def score(state: LruState, pages: Int32[Array, " n"]) -> Real[Array, " n"]:
        # An unsigned difference stays right when the clock wraps.
        return -(state.clock - state.stamp[pages]).astype(jnp.uint32).astype(jnp.float32)

    return Eviction(lambda pages: LruState(zeros(), zeros(pages)), update, score)


EVICTIONS: dict[str, Eviction] = {"lru": lru()}
