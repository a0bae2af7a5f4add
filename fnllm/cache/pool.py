"""A pool of pages. Each is free, held by one or more rows, or idle: cached, and held by none.

Pools trade the arena's units. A page keeps its number when its sheets change.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32, PyTree

from fnllm.arrays import (
    OUT_OF_RANGE,
    Int,
    arange,
    assign,
    compact_indices,
    count,
    exclusive_cumsum,
    indices_where,
    mask_index,
    zeros,
)
from fnllm.cache import prefix_index
from fnllm.cache.eviction import Eviction, PageUse, Ranking, empty_ranking, rescored, take_victims
from fnllm.cache.layout import Layout

Pages = Int32[Array, " n"]  # Distinct, with `OUT_OF_RANGE` at any place.
Owners = Int32[Array, " units"]  # The pool that each belongs to, or `OUT_OF_RANGE`.


class Pool(NamedTuple):
    """A pool has numbers for as many pages as it could ever grow to, and `size` of them exist."""

    size: Int
    sheet: Int32[Array, " pages"]  # Where each page begins; `OUT_OF_RANGE` if it does not exist.
    holders: Int32[Array, " pages"]
    free: Int32[Array, " pages"]  # A stack.
    num_free: Int
    num_idle: Int
    table: Int32[Array, "rows max_pages"]  # The pages that each row holds, by position.
    prefixes: prefix_index.Index
    victims: Ranking
    eviction_state: PyTree

    @property
    def available(self) -> Int:
        return self.num_free + self.num_idle


class Vacated(NamedTuple):
    """The pages whose contents must be copied, by their first sheets, and how many are held."""

    source: Int32[Array, " n"]
    destination: Int32[Array, " n"]
    live: Int


def create(
    eviction: Eviction,
    sheet: Int32[Array, " size"],
    *,
    most_pages: int,
    table_shape: tuple[int, int],
    page_size: int,
    most_per_take: int,
) -> Pool:
    size = len(sheet)
    return Pool(
        size=jnp.int32(size),
        sheet=jnp.pad(sheet, (0, most_pages - size), constant_values=OUT_OF_RANGE),
        holders=zeros(most_pages),
        free=size - 1 - arange(most_pages),
        num_free=jnp.int32(size),
        num_idle=zeros(),
        table=zeros(*table_shape) + OUT_OF_RANGE,
        prefixes=prefix_index.empty(most_pages, page_size),
        victims=empty_ranking(most_pages, most_per_take),
        eviction_state=eviction.init(most_pages),
    )


def holders_of(pool: Pool, pages: Int32[Array, "*shape"]) -> Int32[Array, "*shape"]:
    return pool.holders.at[pages].get(mode="fill", fill_value=0)


def is_idle(pool: Pool, pages: Pages) -> Bool[Array, " n"]:
    return prefix_index.is_cached(pool.prefixes, pages) & (holders_of(pool, pages) == 0)


def sheets_of(pool: Pool, pages: Int32[Array, "*shape"]) -> Int32[Array, "*shape"]:
    """For `OUT_OF_RANGE` it gives sheet 0, which a kernel can read and ignore."""
    return pool.sheet.at[pages].get(mode="fill", fill_value=0)


def hold(pool: Pool, pages: Pages) -> Pool:
    """Adds a holder to cached pages."""
    holders = pool.holders.at[pages].add(1, mode="drop")
    woken = count((pages != OUT_OF_RANGE) & (holders[pages] == 1))
    return pool._replace(holders=holders, num_idle=pool.num_idle - woken)


def attach(pool: Pool, row: Int, pages: Int32[Array, " max_pages"]) -> Pool:
    """Gives cached pages to a row, at places where it has none."""
    return hold(assign(pool, (row, indices_where(pages != OUT_OF_RANGE)), table=pages), pages)


def take(eviction: Eviction, pool: Pool, wanted: Bool[Array, " n"]) -> tuple[Pool, Pages, Pages]:
    """A page with one holder for each want, while they last: free ones, then evicted ones.

    Returns the pages by want, and those that were evicted in order.
    """
    # The minimum also orders this after earlier reads of `holders`, which spares XLA a copy of it.
    i, total = exclusive_cumsum(wanted), jnp.minimum(count(wanted), pool.available)
    popped = jnp.minimum(total, pool.num_free)
    victims, evicted = take_victims(
        pool.victims,
        functools.partial(eviction.score, pool.eviction_state),
        functools.partial(is_idle, pool),
        total - popped,
        len(wanted),
    )
    pages = jnp.where(i < popped, pool.free[pool.num_free - 1 - i], evicted[i - popped])
    pages = mask_index(wanted & (i < total), pages)
    pool = assign(pool, pages, holders=1)._replace(
        num_free=pool.num_free - popped,
        num_idle=pool.num_idle - (total - popped),
        prefixes=prefix_index.forget(pool.prefixes, evicted),
        victims=victims,
    )
    return pool, pages, evicted


def extend(
    eviction: Eviction,
    pool: Pool,
    rows: Int32[Array, " n"],
    places: Int32[Array, " n"],
    ahead: int = 0,
) -> tuple[Pool, Pages, Pages]:
    """`take`s a page for each place in a row's table. `available` must cover them.

    If that evicts any, up to `ahead` more are evicted with them, and left free.
    """
    wanted = rows != OUT_OF_RANGE
    wanted = jnp.append(wanted, jnp.full(ahead, count(wanted) > pool.num_free))
    pool, pages, evicted = take(eviction, pool, wanted)
    pages, early = pages[: len(rows)], pages[len(rows) :]
    if ahead:
        pool = add_free(assign(pool, early, holders=0), early)
    return assign(pool, (rows, places), table=pages), pages, evicted


def drop(eviction: Eviction, pool: Pool, pages: Pages, use: PageUse) -> Pool:
    """Takes a holder from each page, and tells the eviction policy of `use`."""
    holders = pool.holders.at[pages].add(-1, mode="drop")
    let_go = (pages != OUT_OF_RANGE) & (holders[pages] == 0)
    cached = prefix_index.is_cached(pool.prefixes, pages)
    pool = add_free(touch(eviction, pool, use), mask_index(let_go & ~cached, pages))
    return pool._replace(holders=holders, num_idle=pool.num_idle + count(let_go & cached))


def touch(eviction: Eviction, pool: Pool, use: PageUse) -> Pool:
    state = eviction.update(pool.eviction_state, use)
    victims = rescored(pool.victims, functools.partial(eviction.score, state), use.pages)
    return pool._replace(victims=victims, eviction_state=state)


def forget(pool: Pool, pages: Pages) -> Pool:
    """Takes pages out of the index, which frees those that are idle."""
    idle = is_idle(pool, pages)
    prefixes, num_idle = prefix_index.forget(pool.prefixes, pages), pool.num_idle - count(idle)
    return add_free(pool, mask_index(idle, pages))._replace(prefixes=prefixes, num_idle=num_idle)


def clear(
    pool: Pool, rows: Int32[Array, "*n"], places: Int32[Array, " n"]
) -> tuple[Pool, Int32[Array, " n"]]:
    """Empties places in rows' tables, and returns the pages that were there, for `drop`."""
    pages = pool.table.at[rows, places].get(mode="fill", fill_value=OUT_OF_RANGE)
    # An index that depends on the read orders the write after it, which spares XLA a copy.
    places = mask_index(pages != OUT_OF_RANGE, places)
    return assign(pool, (rows, places), table=OUT_OF_RANGE), pages


def add_free(pool: Pool, pages: Pages) -> Pool:
    real = pages != OUT_OF_RANGE
    pool = assign(pool, mask_index(real, pool.num_free + exclusive_cumsum(real)), free=pages)
    return pool._replace(num_free=pool.num_free + count(real))


def vacate_units(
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
    per_unit = layout.pages_per_unit[which]
    ended, owned = count(taken != OUT_OF_RANGE), (owners == which) & ~pinned
    going = owned & (exclusive_cumsum(owned) >= count(owned) - ended // per_unit)

    def is_going(sheet: Int32[Array, " n"]) -> Array:
        return going.at[sheet // layout.unit_sheets].get(mode="fill", fill_value=False)

    left = mask_index(taken != OUT_OF_RANGE, pool.sheet[taken])
    holes = compact_indices(mask_index(~is_going(left), left), len(taken))
    pool = assign(pool, taken, sheet=OUT_OF_RANGE, holders=0)._replace(size=pool.size - ended)
    movers = compact_indices(indices_where(is_going(pool.sheet)), len(taken))
    live = holders_of(pool, movers) > 0
    filled = live | prefix_index.is_cached(pool.prefixes, movers)
    source, destination = (
        compact_indices(mask_index(filled, x), len(x)) for x in (pool.sheet[movers], holes)
    )
    vacated = Vacated(source, destination, count(live))
    return mask_index(~going, owners), assign(pool, movers, sheet=holes), vacated


def occupy_units(
    layout: Layout, owners: Owners, which: int, pool: Pool, wanted: Int, most: int
) -> tuple[Owners, Pool]:
    """Fills up to `wanted` units that have no owner with free pages. `most` is a static bound."""
    vacant = compact_indices(indices_where(owners == OUT_OF_RANGE), most)
    units = mask_index(arange(most) < wanted, vacant)
    per_unit = layout.pages_per_unit[which]
    real = jnp.repeat(units != OUT_OF_RANGE, per_unit)
    sheets = units[:, None] * layout.unit_sheets + arange(per_unit) * layout.depths[which]
    unused = compact_indices(indices_where(pool.sheet == OUT_OF_RANGE), len(real))
    pages = mask_index(real, unused)
    pool = assign(pool, pages, sheet=sheets.ravel())._replace(size=pool.size + count(real))
    return owners.at[units].set(which, mode="drop"), add_free(pool, pages)
