"""Runs a user's function of one row on many. XLA orders a sum by its shape, so that is fixed."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

TILE = 64  # The rows that an accelerator takes at a time, whatever the batch's size.


def isolated(fn: Callable[..., Array], *rows: Array) -> Array:
    """`vmap` between barriers. XLA sees neither what is around it, nor which arrays are fixed."""
    traced = jax.make_jaxpr(jax.vmap(fn))(*rows)
    constants, rows = lax.optimization_barrier((traced.consts, rows))
    [result] = jax.core.eval_jaxpr(traced.jaxpr, constants, *rows)
    return lax.optimization_barrier(result)


def map_tiles(fn: Callable[..., Array], *args: Array) -> Array:
    """Applies `fn` to `TILE` rows at a time. Copies of the last row fill the last tile."""
    rows = len(args[0])
    tiles = jnp.minimum(jnp.arange(rows + -rows % TILE), rows - 1).reshape(-1, TILE)
    return lax.collapse(lax.map(lambda i: fn(*(x[i] for x in args)), tiles), 0, 2)[:rows]
