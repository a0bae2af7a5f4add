"""Gives each token a row in a tile of each of its experts. Which row changes no result."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int32

from fnllm_kernels.matmul import Groups
from fnllm_kernels.matmul.portable import TILE

ABSENT = -1


class Alignment(NamedTuple):
    groups: Groups
    token: Int32[Array, " tiles*size"] | None  # In each row. None is all, in every tile.
    row: Int32[Array | np.ndarray, "tokens chosen"]  # `ABSENT` where the expert is not held.


def one_tile_each(expert: Int32[Array, "tokens chosen"], live: Int32[Array, ""] | int) -> Alignment:
    """So few tokens seldom share an expert, and sorting them would take longer than it saved."""
    tokens, chosen = expert.shape
    tile = np.arange(expert.size, dtype=np.int32).reshape(expert.shape)
    groups = Groups(expert.ravel(), jnp.int32(live * chosen), tokens, least=chosen)
    return Alignment(groups, None, tile * tokens + tile // chosen)


def by_expert(
    expert: Int32[Array, "tokens chosen"],
    live: Int32[Array, ""] | int,
    held: int,
    experts: int,
    size: int,
) -> Alignment:
    """Of all the `experts`, those from 0 to `held` are here. There is room for any routing."""
    tokens, chosen = expert.shape
    assignments = tokens * min(chosen, held)
    tiles = min(min(held, assignments) + assignments // size, held * -(-tokens // size))
    token = jnp.arange(tokens, dtype=jnp.int32)[:, None]
    here = (token < live) & (expert >= 0) & (expert < held)
    wanted = (here[..., None] & (expert[..., None] == jnp.arange(held))).any(axis=1)
    arrived = jnp.cumsum(wanted, axis=0, dtype=jnp.int32)
    each = -(-arrived[-1] // size)
    ends = jnp.cumsum(each, dtype=jnp.int32)
    row = jnp.take_along_axis((ends - each) * size + arrived - 1, expert, axis=1, mode="clip")
    owner = jnp.searchsorted(ends[:-1], jnp.arange(tiles), side="right", method="compare_all")
    aligned = jnp.zeros(tiles * size, jnp.int32)
    aligned = aligned.at[jnp.where(here, row, len(aligned))].set(token, mode="drop")
    groups = Groups(owner.astype(jnp.int32), ends[-1], size, max(chosen * held // experts, 1))
    # Or XLA repeats all of this for each element that it gathers, in code that ptxas 13.0 breaks.
    return Alignment(groups, aligned, lax.optimization_barrier(jnp.where(here, row, ABSENT)))


def tile_size(least: float) -> int:
    """A power of two that holds so many rows."""
    return max(1 << (int(np.ceil(least)) - 1).bit_length(), TILE)
