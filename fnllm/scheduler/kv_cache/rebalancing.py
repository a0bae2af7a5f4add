"""Moves the pools toward their goal, a bounded number of units in each step."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32

from fnllm.arrays import OUT_OF_RANGE, Int, arange, count, mask_index, when, zeros
from fnllm.cache import pool, pool_ratio
from fnllm.scheduler import ledgers
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.decisions import Decisions, Resizing, record_evictions
from fnllm.scheduler.plan import Batch, Copies, no_copies
from fnllm.scheduler.state import SchedulerState, Status

Taken = Int32[Array, "pools n"]
Shrunk = tuple[SchedulerState, Decisions, Taken]
Compacted = tuple[SchedulerState, Decisions, Copies]


def observe(state: SchedulerState, row: Int) -> SchedulerState:
    """Takes note of a request that has finished."""
    rows, old = state.rows, state.balance
    mean = (rows.prompt_length[row] + rows.length[row]).astype(jnp.float32) / 2
    source = mean if state.sources is None else state.sources[row].astype(jnp.float32)
    new = old._replace(
        squares=pool_ratio.update_average(old.squares, mean**2),
        source_squares=pool_ratio.update_average(old.source_squares, source**2),
        samples=jnp.minimum(old.samples + 1, OUT_OF_RANGE),
    )
    return state._replace(balance=new)


def force(
    config: SchedulerConfig, state: SchedulerState, ratio: Float32[Array, " pools"]
) -> SchedulerState:
    """Begins a rebalance toward `ratio`, if that has a positive and finite sum."""
    is_valid = (ratio.sum() > 0) & jnp.isfinite(ratio.sum())
    return _begin(state, is_valid, _goal(config, ratio), zeros())


def begin_if_due(config: SchedulerConfig, state: SchedulerState) -> SchedulerState:
    current, (samples, milliseconds) = state.balance, state.balance.due_after
    averages = current.squares, current.source_squares
    length, source = (jnp.sqrt(jnp.maximum(x.value, 1)) for x in averages)
    goal = _goal(config, pool_ratio.target(config.layout, config.points, length, source))
    # An unsigned difference stays right when the clock wraps.
    rested = (state.clock - current.began).astype(jnp.uint32) >= milliseconds.astype(jnp.uint32)
    due = rested & (current.samples >= samples) & pool_ratio.is_due(goal, _units(config, state))
    return _begin(state, due & ~current.active, goal, jnp.round(length).astype(jnp.int32))


def shrink(
    config: SchedulerConfig, state: SchedulerState, decisions: Decisions, wanted: ledgers.Wanted
) -> Shrunk:
    """Takes whole units' worth of unpromised pages from the pools that are above their goal."""
    per_unit = np.array(config.layout.pages_per_unit, np.int32)

    def take(carry: Shrunk) -> Shrunk:
        state, decisions, _ = carry
        spare = ledgers.spare_pages(config, state, wanted) // per_unit
        loose = mask_index(~_pinned(config, state), state.balance.owners)
        spare = jnp.minimum(spare, count(loose == arange(len(spare))[:, None], axis=1))
        excess = jnp.minimum(_units(config, state) - state.balance.goal, spare)
        pages = jnp.clip(excess, 0, config.units_per_step) * per_unit
        wants = arange(config.resized_pages) < pages[:, None]
        each = (pool.take(config.eviction, *x) for x in zip(state.pools, wants, strict=True))
        pools, taken, evicted = zip(*each, strict=True)
        decisions = record_evictions(decisions, jnp.stack(evicted))
        return state._replace(pools=pools), decisions, jnp.stack(taken)

    nothing = zeros(len(state.pools), config.resized_pages) + OUT_OF_RANGE
    return when(state.balance.active, take, (state, decisions, nothing))


def hand_over(
    config: SchedulerConfig, state: SchedulerState, decisions: Decisions, taken: Taken, batch: Batch
) -> Compacted:
    """Compacts the pools that `shrink` took from, then grows the others.

    The rebalance ends at its goal, or in the first step that brings it no nearer.
    """
    layout = config.layout

    def exchange(carry: Compacted) -> Compacted:
        state, decisions, _ = carry
        old, pools, vacated = state.balance, list(state.pools), []
        owners, had, pinned = old.owners, _units(config, state), _pinned(config, state)
        for i, pages in enumerate(taken):
            owners, pools[i], moved = pool.vacate_units(layout, owners, pinned, i, pools[i], pages)
            vacated.append(moved)
        for i, lacking in enumerate(old.goal - had):
            most = config.units_per_step
            owners, pools[i] = pool.occupy_units(layout, owners, i, pools[i], lacking, most)
        state = state._replace(pools=tuple(pools))
        has = _units(config, state)
        active = jnp.any(has != had) & jnp.any(has != old.goal)
        source, destination, live = map(jnp.stack, zip(*vacated, strict=True))
        per_unit = np.array(layout.pages_per_unit, np.int32)
        resizing = Resizing(old.length, old.goal * per_unit, has * per_unit, live)
        state = state._replace(balance=old._replace(owners=owners, active=active))
        return state, decisions._replace(resizing=resizing), Copies(source, destination)

    nothing = no_copies(config, config.resized_pages)
    # Sheets are never negative. Asking orders this after the reads of them, which spares a copy.
    ready = jnp.minimum(batch.page_sheets.min(), decisions.stored.min()) >= 0
    return when(state.balance.active & ready, exchange, (state, decisions, nothing))


def _pinned(config: SchedulerConfig, state: SchedulerState) -> Bool[Array, " units"]:
    """The units that have a page under transfer."""
    status, pinned = state.rows.status, jnp.zeros(config.units, bool)
    moving = (status == Status.IN_TRANSFER) | (status == Status.SENDING)
    for x in state.pools if state.transfers else ():
        unit = pool.sheets_of(x, x.table) // config.layout.unit_sheets
        in_transfer = mask_index(moving[:, None] & (x.table != OUT_OF_RANGE), unit)
        pinned = pinned.at[in_transfer].set(True, mode="drop")
    return pinned


def _units(config: SchedulerConfig, state: SchedulerState) -> Int32[Array, " pools"]:
    per_unit = np.array(config.layout.pages_per_unit, np.int32)
    return jnp.stack([x.size for x in state.pools]) // per_unit


def _goal(config: SchedulerConfig, ratio: Float32[Array, " pools"]) -> Int32[Array, " pools"]:
    return pool_ratio.share(ratio, config.units, config.least_units)


def _begin(
    state: SchedulerState, now: Bool[Array, ""], goal: Int32[Array, " pools"], length: Int
) -> SchedulerState:
    old = state.balance
    new = old._replace(goal=goal, length=length, active=True, samples=0, began=state.clock)
    chosen = jax.tree.map(lambda a, b: a if a is b else jnp.where(now, a, b), new, old)
    return state._replace(balance=chosen)
