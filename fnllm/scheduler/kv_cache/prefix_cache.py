"""From rows to the prefix index: publishing their pages, and letting them go."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import (
    OUT_OF_RANGE,
    Int,
    arange,
    assign,
    ceil_div,
    count,
    in_chunks,
    mask_index,
    segment_ids,
)
from fnllm.cache import pool, prefix_index
from fnllm.scheduler import ledgers
from fnllm.scheduler.config import PAGES_AT_ONCE, SchedulerConfig
from fnllm.scheduler.kv_cache import recurrent_cache
from fnllm.scheduler.state import SchedulerState, Status, use_by

ByRun = Int32[Array, " runs"]


def publish(
    config: SchedulerConfig, state: SchedulerState, row: ByRun, start: ByRun, stop: ByRun
) -> SchedulerState:
    """Offers the computed part of each row's pages from `start` to before `stop`."""
    rows, sizes = state.rows, stop - start

    def offer(
        items: Int32[Array, " n"], indices: list[prefix_index.Index]
    ) -> list[prefix_index.Index]:
        run, place = segment_ids(sizes, len(items), items[0])
        owner, place = row[run], start[run] + place
        parent, key = rows.parent(owner, place), rows.page_keys[owner, place]
        tokens = rows.page_tokens(owner, place, rows.computed[owner], config.page_size)
        return [
            prefix_index.publish(
                old, mask_index(run < len(row), p.table[owner, place]), parent, key, tokens
            )
            for old, p in zip(indices, state.attention, strict=True)
        ]

    indices = in_chunks(count(sizes), PAGES_AT_ONCE, offer, [p.prefixes for p in state.attention])
    pools = (p._replace(prefixes=new) for p, new in zip(state.attention, indices, strict=True))
    return state.with_attention(pools)


def release_out_of_window(
    config: SchedulerConfig,
    state: SchedulerState,
    row: ByRun,
    was: ByRun,
    now: ByRun,
    rejected: ByRun,
) -> SchedulerState:
    """Lets go of the pages that windows left behind from `was` to `now`, and of rejected drafts'.

    A plan in flight starts where the accepted drafts end, so it cannot reach the latter either.
    """
    start, stop = ledgers.first_pages(config, was), ledgers.first_pages(config, now)
    if config.drafts:
        planned = state.rows.planned[row]
        state = state._replace(rows=assign(state.rows, row, planned=planned - rejected))
        ends = (ceil_div(x, config.page_size) + 0 * start for x in (planned - rejected, planned))
        start, stop = (jnp.hstack(x) for x in zip((start, stop), ends, strict=True))
        row = jnp.tile(row, 2)

    def trim(old: pool.Pool, start: ByRun, sizes: ByRun) -> pool.Pool:
        def let_go(items: Int32[Array, " n"], old: pool.Pool) -> pool.Pool:
            run, place = segment_ids(sizes, len(items), items[0])
            new, pages = pool.clear(old, mask_index(run < len(row), row[run]), start[run] + place)
            # Rows that share a page may leave it together. The first of them speaks for all.
            repeated = jnp.any(jnp.tri(len(pages), k=-1, dtype=bool) & (pages[:, None] == pages), 1)
            holders = new.holders.at[mask_index(repeated, pages)].add(-1, mode="drop")
            new = new._replace(holders=holders)
            pages = mask_index(~repeated, pages)
            cached = mask_index(prefix_index.is_cached(new.prefixes, pages), pages)
            return pool.drop(config.eviction, new, pages, use_by(state, row[run], cached))

        return in_chunks(count(sizes), PAGES_AT_ONCE, let_go, old)

    pools = zip(state.attention, config.layout.windows, start, stop - start, strict=True)
    return state.with_attention(
        trim(old, *reach) if window or config.drafts else old for old, window, *reach in pools
    )


def invalidate(config: SchedulerConfig, state: SchedulerState, row: Int) -> SchedulerState:
    """Takes the pages that a row was computed from out of the index, in both tiers."""
    rows = state.rows
    full = arange(config.max_pages) < rows.computed[row] // config.page_size

    def purge(old: pool.Pool) -> pool.Pool:
        old = pool.forget(old, old.table[row])
        return pool.forget(
            old, mask_index(full, prefix_index.find(old.prefixes, rows.page_keys[row]))
        )

    pools, host = (tuple(map(purge, tier)) for tier in (state.pools, state.host))
    state = state._replace(pools=pools, host=host)
    return recurrent_cache.invalidate(config, state, row) if config.snapshots else state


def flush(state: SchedulerState, wanted: Bool[Array, ""]) -> SchedulerState:
    """Frees the idle pages of both tiers."""

    def empty(old: pool.Pool) -> pool.Pool:
        pages = arange(len(old.holders))
        return pool.forget(old, mask_index(wanted & pool.is_idle(old, pages), pages))

    pools, host = (tuple(map(empty, tier)) for tier in (state.pools, state.host))
    return state._replace(pools=pools, host=host)


def release(
    config: SchedulerConfig, state: SchedulerState, row: Int, status: Status | Int
) -> SchedulerState:
    """Takes back a row's slot and its pages in the arena."""
    rows, place = state.rows, arange(config.max_pages)

    def give_back(which: int, old: pool.Pool) -> pool.Pool:
        new, held = pool.clear(old, row, place)
        # Where the row computed a page again, the cached twin counts as used, or it could be
        # evicted before the pages that the row put after it.
        full = (held != OUT_OF_RANGE) & (place < rows.computed[row] // config.page_size)
        has_key = full & (which < config.layout.paged)
        twins = mask_index(has_key, prefix_index.find(old.prefixes, rows.page_keys[row]))
        use = use_by(state, row, jnp.where(prefix_index.is_cached(old.prefixes, held), held, twins))
        return pool.drop(config.eviction, new, held, use)

    return state._replace(
        rows=assign(rows, row, status=status, planned=0, computed=0),
        pools=tuple(give_back(*x) for x in enumerate(state.pools)),
    )
