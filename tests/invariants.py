"""What must hold of the scheduler's state between any two calls."""

import jax
import numpy as np

from fnllm.arrays import OUT_OF_RANGE, ceil_div
from fnllm.scheduler.state import Status


def assert_conserved(config, state):
    """In both tiers, every page is free, idle or held, in exactly one way, and counters agree."""
    state = jax.tree.map(np.array, state)  # Copies: a view would keep a buffer from donation.
    rows, layout, started = state.rows, config.layout, state.rows.status >= Status.RUNNING
    for pool in state.pools + state.host:
        assert_pool(pool)
    for pool, span in zip(state.attention, layout.spans, strict=True):
        assert_holds(config, pool, span, rows.computed, rows.planned)
    for pool, span in zip(state.host, layout.spans, strict=False):
        assert_holds(config, pool, span, rows.suspended, rows.suspended)
    if state.states:
        assert_states(state)
    if layout.cross:
        sources = ceil_div(state.sources, config.page_size)
        for tier, holds in (state.pools, started), (state.host, rows.suspended > 0):
            for pool in tier[-1:]:
                assert np.array_equal(np.sum(pool.table != OUT_OF_RANGE, axis=1), holds * sources)
    assert not rows.planned[~started].any()
    assert not rows.suspended[started | (rows.status == Status.FREE)].any()
    charged = np.array(state.charged)
    assert charged.sum() <= config.max_num_seqs
    if state.adapters:
        wanted = state.adapters.wanted
        assert len(set(wanted[charged]) - {0}) <= config.adapter_slots
        assert set(wanted[rows.status == Status.RUNNING]) <= {0, *state.adapters.loaded}
    assert_arena_is_shared_out(config, state)


def assert_pool(pool):
    exists, cached, holders = pool.sheet != OUT_OF_RANGE, pool.prefixes.cached, pool.holders
    in_tables = np.bincount(pool.table[pool.table != OUT_OF_RANGE], minlength=len(holders))
    assert np.array_equal(in_tables, holders)
    free = np.flatnonzero(exists & (holders == 0) & ~cached)
    assert np.array_equal(np.sort(pool.free[: pool.num_free]), free)
    assert pool.num_idle == np.sum((holders == 0) & cached)
    assert pool.size == exists.sum() == pool.available + np.count_nonzero(holders)
    assert cached[holders > 1].all()
    assert exists[cached].all()


def assert_holds(config, pool, span, computed, end):
    """Each row has the pages from its window's first on, and no other."""
    place, size = np.arange(config.max_pages), config.page_size
    needed = (place >= (computed[:, None] + 1 - span) // size) & (
        place < ceil_div(end, size)[:, None]
    )
    assert np.array_equal(pool.table != OUT_OF_RANGE, needed)


def assert_states(state):
    """A running or suspended row has a state of its own, and holds others only while in flight."""
    rows, owners = state.rows, (state.rows.status >= Status.RUNNING, state.rows.suspended > 0)
    for states, owner in zip(state.state_tiers, owners, strict=False):
        held = states.table != OUT_OF_RANGE
        assert np.array_equal(held[:, 0], owner)
        assert not held[rows.planned == rows.computed, 1:].any()
        assert not states.prefixes.cached[states.holders > 0].any()


def assert_arena_is_shared_out(config, state):
    """No sheet is in two pages, and each is in a page or in a unit that is changing hands."""
    layout, uses = config.layout, np.zeros((config.units, config.layout.unit_sheets), int)
    owners = state.balance.owners if state.balance else np.zeros(config.units)
    for i, (pool, depth) in enumerate(zip(state.pools, layout.depths, strict=True)):
        sheets = pool.sheet[pool.sheet != OUT_OF_RANGE, None] + np.arange(depth)
        np.add.at(uses.reshape(-1), sheets, 1)
        assert (owners[sheets // layout.unit_sheets] == i).all()
        assert np.sum(owners == i) >= config.least_units[i]
    assert (uses == (owners != OUT_OF_RANGE)[:, None]).all()
    assert (owners != OUT_OF_RANGE).all() or state.balance.active


def assert_idle(config, state):
    assert_conserved(config, state)
    assert (np.array(state.rows.status) == Status.FREE).all()
    for pool in state.pools + state.host:
        assert int(pool.available) == int(pool.size)
