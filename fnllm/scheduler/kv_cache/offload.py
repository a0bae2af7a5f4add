"""The host tier: a second pool behind each of the arena's, for evicted and suspended pages.

It is planned here and copied by the Engine. A plan's stores run before anything else in it and its
loads after, so they can overlap its compute, and no row reads in one plan what that plan loads.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import (
    OUT_OF_RANGE,
    Int,
    arange,
    assign,
    ceil_div,
    count,
    for_each,
    in_chunks,
    mask_index,
    zeros,
)
from fnllm.cache import pool, prefix_index
from fnllm.cache.eviction import PageUse
from fnllm.cache.pool import Pages, Pool
from fnllm.scheduler import ledgers
from fnllm.scheduler.config import PAGES_AT_ONCE, SchedulerConfig
from fnllm.scheduler.decisions import Decisions
from fnllm.scheduler.kv_cache import prefix_cache, recurrent_cache
from fnllm.scheduler.plan import Copies, add_copies
from fnllm.scheduler.state import HOST_EVICTION, SchedulerState, Status

ByPool = Int32[Array, "pools n"]
Storing = tuple[tuple[Pool, ...], Copies]


def suspend(
    config: SchedulerConfig, state: SchedulerState, stores: Copies, row: Int
) -> tuple[SchedulerState, Copies]:
    """Has the tier keep what a row has computed, if there is room."""
    computed = state.rows.computed.at[row].get(mode="fill", fill_value=0)
    whole, fixed = ceil_div(computed, config.page_size), ledgers.fixed_pages(config, state)[row]
    ends = ledgers.with_last(config, zeros(config.layout.paged) + whole, fixed)
    pages = jnp.stack([x.table[row] for x in state.pools])
    pages = mask_index(arange(config.max_pages) < ends[:, None], pages)
    room = jnp.stack([x.available for x in state.host])
    room = jnp.minimum(room, config.attachable_pages - count(stores.source != OUT_OF_RANGE, axis=1))
    is_whole = (computed > 0) & (state.rows.status[row] != Status.IN_TRANSFER)
    fits = is_whole & jnp.all(count(pages != OUT_OF_RANGE, axis=1) <= room)

    def keep(places: Int32[Array, " n"], carry: Storing) -> Storing:
        some = pages.at[:, places].get(mode="fill", fill_value=OUT_OF_RANGE)
        cached = [
            prefix_index.is_cached(x.prefixes, p) for x, p in zip(state.pools, some, strict=True)
        ]
        (host, stores), kept = _store(state.pools, carry, some, jnp.stack(cached))
        host = tuple(assign(x, (row, places), table=p) for x, p in zip(host, kept, strict=True))
        return host, stores

    host, stores = in_chunks(fits * ends.max(), PAGES_AT_ONCE, keep, (state.host, stores))
    if state.states:
        state = recurrent_cache.fold_before_use(state, mask_index(fits, row))
    rows = assign(state.rows, mask_index(fits, row), suspended=computed)
    return state._replace(rows=rows, host=host), stores


def offload(
    state: SchedulerState, stores: Copies, evicted: ByPool
) -> tuple[SchedulerState, Copies]:
    """Caches the step's evicted pages, whose contents nothing has overwritten yet."""

    def keep(items: Int32[Array, " n"], carry: Storing) -> Storing:
        # Backwards, as a prefix's first page is evicted last and should be kept longest.
        some = evicted.at[:, items[::-1]].get(mode="fill", fill_value=OUT_OF_RANGE)
        (host, stores), kept = _store(state.pools, carry, some, some != OUT_OF_RANGE)
        return tuple(map(_drop, host, kept)), stores

    most = count(evicted != OUT_OF_RANGE, axis=1).max()
    host, stores = in_chunks(most, PAGES_AT_ONCE, keep, (state.host, stores))
    return state._replace(host=host), stores


def finish_restores(
    config: SchedulerConfig, state: SchedulerState, decisions: Decisions
) -> SchedulerState:
    """The rows that started from the tier let go of it, and publish the pages that they loaded."""

    def finish(row: Int, state: SchedulerState) -> SchedulerState:
        whole = state.rows.computed[row] // config.page_size
        if config.prefix_caching:
            state = prefix_cache.publish(config, state, row[None], 0 * whole[None], whole[None])
        return release(config, state, row)

    rows = state.rows
    resumed = (rows.suspended > 0) & (rows.status == Status.RUNNING)
    return for_each(resumed | (decisions.restored > 0), finish, state)


def release(config: SchedulerConfig, state: SchedulerState, row: Int) -> SchedulerState:
    """Takes back a row's pages in the tier."""
    host = (_drop(*pool.clear(x, row, arange(config.max_pages))) for x in state.host)
    return state._replace(rows=assign(state.rows, row, suspended=0), host=tuple(host))


def _store(
    pools: tuple[Pool, ...], carry: Storing, pages: ByPool, cached: Bool[Array, "pools n"]
) -> tuple[Storing, ByPool]:
    """Holds a page of the tier for each of `pages`, while they last, and copies what it lacks."""

    def store(
        arena: Pool, host: Pool, pages: Pages, cached: Array
    ) -> tuple[Pool, Pages, Pages, Pages]:
        entries = arena.prefixes
        parent, key, tokens = entries.parent[pages], entries.key[pages], entries.tokens[pages]
        twins = mask_index(
            cached & (tokens[:, -1] != prefix_index.ABSENT), prefix_index.find(host.prefixes, key)
        )
        wanted = (pages != OUT_OF_RANGE) & (twins == OUT_OF_RANGE)
        host, new, _ = pool.take(HOST_EVICTION, pool.hold(host, twins), wanted)
        prefixes = prefix_index.publish(host.prefixes, mask_index(cached, new), parent, key, tokens)
        source = mask_index(new != OUT_OF_RANGE, arena.sheet[pages])
        return host._replace(prefixes=prefixes), jnp.minimum(twins, new), source, new

    host, *columns = zip(*map(store, pools, carry[0], pages, cached), strict=True)
    kept, source, destination = map(jnp.stack, columns)
    return (host, add_copies(carry[1], Copies(source, destination))), kept


def _drop(host: Pool, pages: Pages) -> Pool:
    cached = mask_index(prefix_index.is_cached(host.prefixes, pages), pages)
    return pool.drop(HOST_EVICTION, host, pages, PageUse(cached, 0 * pages, 0 * pages))
