"""An eviction policy: LRU, but a page counts as older the less urgent its last user was.

fnllm generate --eviction examples.eviction:by_priority ...
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int32

import fnllm


def by_priority(age: float = 1000) -> fnllm.Eviction:
    lru = fnllm.lru()

    def init(pages: int) -> tuple[Any, Array]:
        return lru.init(pages), jnp.zeros(pages, jnp.int32)

    def update(state: tuple[Any, Array], use: Any) -> tuple[Any, Array]:
        return lru.update(state[0], use), state[1].at[use.pages].set(use.priority, mode="drop")

    def score(state: tuple[Any, Array], pages: Int32[Array, " n"]) -> Array:
        return lru.score(state[0], pages) - age * state[1][pages]

    return fnllm.Eviction(init, update, score)
