"""A pool of pages. Each is free, held by one or more rows, or idle: cached, and held by none."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import NOWHERE, Int, arange, assign, before, count, only, zeros
from fnllm.cache import index, ranking
from fnllm.cache.eviction import Eviction, Use


class Pool(NamedTuple):
    units: Int32[Array, "pages lanes"]  # The units of the arena that make up each page.
    holders: Int32[Array, " pages"]
    free: Int32[Array, " pages"]  # A stack.
    num_free: Int
    num_idle: Int
    table: Int32[Array, "rows max_pages"]  # Each row's pages, in order.
    held: Int32[Array, " rows"]  # How many those are.
    prefixes: index.Index
    victims: ranking.Ranking
    eviction_state: Any

    @property
    def available(self) -> Int:
        return self.num_free + self.num_idle


def create(
    eviction: Eviction,
    units: Int32[Array, "pages lanes"],
    *,
    rows: int,
    max_pages: int,
    page_size: int,
    most_per_step: int,
) -> Pool:
    pages = len(units)
    return Pool(
        units=units,
        holders=zeros(pages),
        free=arange(pages)[::-1],
        num_free=jnp.int32(pages),
        num_idle=zeros(),
        table=zeros(rows, max_pages),
        held=zeros(rows),
        prefixes=index.empty(pages, page_size),
        victims=ranking.empty(pages, most_per_step),
        eviction_state=eviction.init(pages),
    )


def pages_of(pool: Pool, row: Int) -> Int32[Array, " max_pages"]:
    return only(arange(pool.table.shape[1]) < pool.held[row], pool.table[row])


def is_held(pool: Pool, pages: Int32[Array, " n"]) -> Bool[Array, " n"]:
    return pool.holders.at[pages].get(mode="fill", fill_value=0) > 0


def attach(pool: Pool, row: Int, pages: Int32[Array, " max_pages"]) -> Pool:
    """Gives cached pages, followed by `NOWHERE`, to a row that holds none."""
    real, holders = pages != NOWHERE, pool.holders.at[pages].add(1, mode="drop")
    num_idle = pool.num_idle - count(real & (holders[pages] == 1))
    pool = assign(pool, row, table=pages, held=count(real))
    return pool._replace(holders=holders, num_idle=num_idle)


def extend(
    eviction: Eviction, pool: Pool, rows: Int32[Array, " n"], places: Int32[Array, " n"]
) -> tuple[Pool, Int32[Array, " n"], Int32[Array, " n"]]:
    """Puts a new page at each place in a row's table: free ones first, then evicted ones.

    `rows` ends in `NOWHERE`s, and `available` must cover the rest. Returns the new pages, and those
    of them that were evicted.
    """
    # The minimum orders this after earlier reads of `holders`, which spares XLA a copy of it.
    i, wanted = arange(len(rows)), jnp.minimum(count(rows != NOWHERE), pool.available)
    popped = jnp.minimum(wanted, pool.num_free)
    victims, evicted = ranking.take(
        pool.victims,
        functools.partial(eviction.score, pool.eviction_state),
        lambda pages: index.is_cached(pool.prefixes, pages) & ~is_held(pool, pages),
        wanted - popped,
        len(rows),
    )
    pages = jnp.where(i < popped, pool.free[pool.num_free - 1 - i], evicted[i - popped])
    pool = assign(assign(pool, pages, holders=1), (rows, places), table=pages)._replace(
        num_free=pool.num_free - popped,
        num_idle=pool.num_idle - (wanted - popped),
        held=pool.held.at[rows].add(1, mode="drop"),
        prefixes=index.forget(pool.prefixes, evicted),
        victims=victims,
    )
    return pool, pages, evicted


def release(eviction: Eviction, pool: Pool, row: Int, use: Use) -> Pool:
    """Takes a row's pages back, and tells the eviction policy of `use`."""
    pages = pages_of(pool, row)
    holders = pool.holders.at[pages].add(-1, mode="drop")
    let_go = (pages != NOWHERE) & (holders[pages] == 0)
    freed = let_go & ~index.is_cached(pool.prefixes, pages)
    state = eviction.update(pool.eviction_state, use)
    return assign(pool, row, held=0)._replace(
        holders=holders,
        free=pool.free.at[only(freed, pool.num_free + before(freed))].set(pages, mode="drop"),
        num_free=pool.num_free + count(freed),
        num_idle=pool.num_idle + count(let_go & ~freed),
        victims=ranking.rescored(pool.victims, functools.partial(eviction.score, state), use.pages),
        eviction_state=state,
    )
