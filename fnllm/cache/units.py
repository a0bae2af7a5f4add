"""Hands the arena's units from pool to pool. A page keeps its number when its sheets change."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import (
    OUT_OF_RANGE,
    Int,
    arange,
    assign,
    compact_indices,
    count,
    exclusive_cumsum,
    mask_index,
)
from fnllm.cache import index
from fnllm.cache.layout import Layout
from fnllm.cache.pool import Pages, Pool, add_free, holders_of

Owners = Int32[Array, " units"]  # The pool that each belongs to, or `OUT_OF_RANGE`.


class Vacated(NamedTuple):
    """The pages whose contents must be copied, by their first sheets, and how many are held."""

    source: Int32[Array, " n"]
    destination: Int32[Array, " n"]
    live: Int


def vacate(
    layout: Layout,
    owners: Owners,
    pinned: Bool[Array, " units"],
    which: int,
    pool: Pool,
    taken: Pages,
) -> tuple[Owners, Pool, Vacated]:
    """Ends the pages just `taken`, and gives up as many of the pool's last units as they fill.

    The other pages in those units move to the sheets that the taken pages leave elsewhere. The
    `pinned` units stay as they are.
    """
    ended, owned = count(taken != OUT_OF_RANGE), (owners == which) & ~pinned
    going = owned & (
        exclusive_cumsum(owned) >= count(owned) - ended // layout.pages_per_unit[which]
    )

    def is_going(sheet: Int32[Array, " n"]) -> Array:
        return going.at[sheet // layout.unit_sheets].get(mode="fill", fill_value=False)

    left = mask_index(taken != OUT_OF_RANGE, pool.sheet[taken])
    holes = compact_indices(mask_index(~is_going(left), left), len(taken))
    pool = assign(pool, taken, sheet=OUT_OF_RANGE, holders=0)._replace(size=pool.size - ended)
    movers = compact_indices(mask_index(is_going(pool.sheet), arange(len(pool.sheet))), len(taken))
    live = holders_of(pool, movers) > 0
    filled = live | index.is_cached(pool.prefixes, movers)
    source, destination = (
        compact_indices(mask_index(filled, x), len(x)) for x in (pool.sheet[movers], holes)
    )
    vacated = Vacated(source, destination, count(live))
    return mask_index(~going, owners), assign(pool, movers, sheet=holes), vacated


def occupy(
    layout: Layout, owners: Owners, which: int, pool: Pool, wanted: Int, most: int
) -> tuple[Owners, Pool]:
    """Fills up to `wanted` units that have no owner with free pages. `most` is a static bound."""
    vacant = compact_indices(mask_index(owners == OUT_OF_RANGE, arange(len(owners))), most)
    units = mask_index(arange(most) < wanted, vacant)
    per_unit = layout.pages_per_unit[which]
    real = jnp.repeat(units != OUT_OF_RANGE, per_unit)
    sheets = units[:, None] * layout.unit_sheets + arange(per_unit) * layout.depths[which]
    unused = compact_indices(
        mask_index(pool.sheet == OUT_OF_RANGE, arange(len(pool.sheet))), len(real)
    )
    pages = mask_index(real, unused)
    pool = assign(pool, pages, sheet=sheets.ravel())._replace(size=pool.size + count(real))
    return owners.at[units].set(which, mode="drop"), add_free(pool, pages)
