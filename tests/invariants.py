"""What must hold of the scheduler's state between any two calls."""

import jax
import numpy as np

from fnllm.arrays import OUT_OF_RANGE, ceil_div
from fnllm.scheduler.control import Status


def assert_conserved(config, control):
    """In both tiers, every page is free, idle or held, in exactly one way, and counters agree."""
    control = jax.tree.map(np.array, control)  # Copies: a view would keep a buffer from donation.
    rows, layout, started = control.rows, config.layout, control.rows.status >= Status.RUNNING
    for pool in control.pools + control.host:
        assert_pool(pool)
    for pool, span in zip(control.attention, layout.spans, strict=True):
        assert_holds(config, pool, span, rows.computed, rows.planned)
    for pool, span in zip(control.host, layout.spans, strict=False):
        assert_holds(config, pool, span, rows.suspended, rows.suspended)
    if control.states:
        assert_states(control)
    if layout.cross:
        sources = ceil_div(control.sources, config.page_size)
        for tier, holds in (control.pools, started), (control.host, rows.suspended > 0):
            for pool in tier[-1:]:
                assert np.array_equal(np.sum(pool.table != OUT_OF_RANGE, axis=1), holds * sources)
    assert not rows.planned[~started].any()
    assert not rows.suspended[started | (rows.status == Status.FREE)].any()
    charged = np.array(control.charged)
    assert charged.sum() <= config.slots
    if control.adapters:
        wanted = control.adapters.wanted
        assert len(set(wanted[charged]) - {0}) <= config.adapter_slots
        assert set(wanted[rows.status == Status.RUNNING]) <= {0, *control.adapters.loaded}
    assert_arena_is_shared_out(config, control)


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


def assert_states(control):
    """A running or suspended row has a state of its own, and holds others only while in flight."""
    rows, owners = control.rows, (control.rows.status >= Status.RUNNING, control.rows.suspended > 0)
    for states, owner in zip(control.state_tiers, owners, strict=False):
        held = states.table != OUT_OF_RANGE
        assert np.array_equal(held[:, 0], owner)
        assert not held[rows.planned == rows.computed, 1:].any()
        assert not states.prefixes.cached[states.holders > 0].any()


def assert_arena_is_shared_out(config, control):
    """No sheet is in two pages, and each is in a page or in a unit that is changing hands."""
    layout, uses = config.layout, np.zeros((config.units, config.layout.unit_sheets), int)
    owners = control.balance.owners if control.balance else np.zeros(config.units)
    for i, (pool, depth) in enumerate(zip(control.pools, layout.depths, strict=True)):
        sheets = pool.sheet[pool.sheet != OUT_OF_RANGE, None] + np.arange(depth)
        np.add.at(uses.reshape(-1), sheets, 1)
        assert (owners[sheets // layout.unit_sheets] == i).all()
        assert np.sum(owners == i) >= config.least_units[i]
    assert (uses == (owners != OUT_OF_RANGE)[:, None]).all()
    assert (owners != OUT_OF_RANGE).all() or control.balance.active


def assert_idle(config, control):
    assert_conserved(config, control)
    assert (np.array(control.rows.status) == Status.FREE).all()
    for pool in control.pools + control.host:
        assert int(pool.available) == int(pool.size)
