"""Which tiles each block visits, and which of those need a mask."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32


class TileLists(NamedTuple):
    """For each block of rows, the tiles of columns in which some query sees some key."""

    length: Int32[Array, " blocks"]
    tiles: Int32[Array, "blocks tiles"]  # Twice a tile's number, plus 1 if it needs a mask.


def visible_tiles(
    position: Int32[Array, " tokens"],
    end: Int32[Array, " tokens"],
    window: int | None,
    queries: int,
    keys: int,
) -> tuple[Bool[Array, "query_tiles key_tiles"], Bool[Array, "query_tiles key_tiles"]]:
    """The tiles in which some query may see some key, and those in which all see all."""
    query, key = jnp.arange(0, len(end), queries)[:, None], jnp.arange(0, len(end), keys)
    ends = end.reshape(-1, keys)
    some = (key < query + queries) & (query < ends.max(axis=1))
    every = (key + keys <= query + 1) & (query + queries <= ends.min(axis=1))
    if window is not None:
        of_queries, of_keys = position.reshape(-1, 1, queries), position.reshape(-1, keys)
        some &= of_queries.min(axis=2) - of_keys.max(axis=1) < window
        every &= of_queries.max(axis=2) - of_keys.min(axis=1) < window
    return some, every


def list_tiles(some: Bool[Array, "blocks tiles"], every: Bool[Array, "blocks tiles"]) -> TileLists:
    block, tile = jnp.indices(some.shape, jnp.int32)
    seen = jnp.cumsum(some, axis=1, dtype=jnp.int32)
    place = jnp.where(some, seen - 1, some.shape[1])
    return TileLists(seen[:, -1], tile.at[block, place].set(2 * tile + ~every, mode="drop"))
