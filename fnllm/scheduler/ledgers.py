"""What admitted requests have been promised, and what is left.

There are four ledgers: slots, self KV (each pool, states included), cross KV, and adapter slots.
"""

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import (
    OUT_OF_RANGE,
    Int,
    arange,
    assign,
    ceil_div,
    count,
    first,
    for_each,
    mask_index,
    zeros,
)
from fnllm.cache import pool
from fnllm.cache.layout import pages_touched
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.decisions import Decisions, Ledger
from fnllm.scheduler.state import AdapterState, RowMask, SchedulerState, Status, view

Wanted = Int32[Array, " rows"]


def wanted_pages(config: SchedulerConfig, state: SchedulerState) -> Wanted:
    """How many pages, from its first token on, the policy sets aside for a row."""
    rows = state.rows
    reserved = config.policy.reserve(state.policy_state, view(state)).astype(jnp.int32)
    return ceil_div(jnp.clip(reserved, rows.target, rows.limit - 1), config.page_size)


def first_pages(
    config: SchedulerConfig, computed: Int32[Array, "*shape"]
) -> Int32[Array, "attention_pools *shape"]:
    """The first page that the token after `computed` sees in each attention pool."""
    return jnp.maximum(computed + 1 - _spans(config, computed.ndim), 0) // config.page_size


def most_held(
    config: SchedulerConfig, uncomputed: Int32[Array, "*shape"]
) -> Int32[Array, "attention_pools *shape"]:
    """The pages that a window is promised at once: for its next chunk, and a token in flight."""
    chunk = jnp.minimum(uncomputed + 1, config.token_budget)
    return pages_touched(_spans(config, chunk.ndim) - 1 + chunk, config.page_size)


def fixed_pages(config: SchedulerConfig, state: SchedulerState) -> Int32[Array, " rows"]:
    """What a row holds of the last pool from start to end: its cross KV, or one state."""
    if config.layout.cross:
        return ceil_div(state.sources, config.page_size)
    return zeros(config.rows) + config.layout.recurrent


def with_last(
    config: SchedulerConfig, attention: Int32[Array, "attention_pools *shape"], last: ArrayLike
) -> Int32[Array, "pools *shape"]:
    """Adds the entry of the pool of states or of cross KV, if there is one."""
    shape = len(config.pages) - config.layout.paged, *attention.shape[1:]
    return jnp.concatenate([attention, jnp.full(shape, last, attention.dtype)])


def promise(
    config: SchedulerConfig, state: SchedulerState, row: Int, wanted: Int
) -> Int32[Array, " pools"]:
    """What admitting a row takes from the spare pages, if it shares none."""
    pages = jnp.minimum(wanted, most_held(config, state.rows.length[row]))
    return with_last(config, pages, fixed_pages(config, state)[row])


def of_pool(config: SchedulerConfig, pool: Int32[Array, "*shape"]) -> Int32[Array, "*shape"]:
    is_cross = config.layout.cross & (pool == config.layout.paged)
    return jnp.where(is_cross, int(Ledger.CROSS_KV), int(Ledger.KV))


def tightest(
    config: SchedulerConfig, need: Int32[Array, " pools"], free: Int32[Array, " pools"]
) -> dict[str, Int]:
    """The columns of a decision about the pool that has the least to spare."""
    i = jnp.argmin(free - need)
    return {"ledger": of_pool(config, i), "pool": i, "need": need[i], "free": free[i]}


def owed_pages(
    config: SchedulerConfig, state: SchedulerState, wanted: Wanted
) -> Int32[Array, "pools rows"]:
    """The pages promised to each admitted row that it does not hold yet."""
    rows, size = state.rows, config.page_size
    end, first = ceil_div(rows.planned, size), first_pages(config, rows.computed)
    most = most_held(config, rows.length - rows.computed)

    def owed(i: int, window: int | None) -> Int32[Array, " rows"]:
        if window is None:
            return wanted - end
        # A shared page frees nothing when the window leaves it, so it does not count as held.
        places = first[i][:, None] + arange(min(pages_touched(window, size), config.max_pages))
        table = state.pools[i].table.at[arange(config.rows)[:, None], places]
        holders = pool.holders_of(state.pools[i], table.get(mode="fill", fill_value=OUT_OF_RANGE))
        unshared = end - first[i] - count(holders > 1, axis=1)
        return jnp.minimum(wanted - end, most[i] - unshared)

    by_pool = jnp.stack([owed(*x) for x in enumerate(config.layout.windows)])
    unstarted = rows.status == Status.ADMITTED
    by_pool = with_last(config, by_pool, unstarted * fixed_pages(config, state))
    return jnp.where(state.charged, jnp.maximum(by_pool, 0), 0)


def available_pages(state: SchedulerState) -> Int32[Array, " pools"]:
    """The pages that are free or can be evicted."""
    return jnp.stack([x.available for x in state.pools])


def spare_pages(
    config: SchedulerConfig, state: SchedulerState, wanted: Wanted
) -> Int32[Array, " pools"]:
    """The available pages that are promised to no one. Below 0, someone must be preempted."""
    return available_pages(state) - count(owed_pages(config, state, wanted), axis=1)


def reserve(config: SchedulerConfig, state: SchedulerState) -> Int32[Array, " pools"]:
    """The spare pages that are kept for snapshots which other prompts are likely to use."""
    states = config.points.reserve(state.pools[-1].size)
    return with_last(config, zeros(config.layout.paged), states)


def can_afford(
    config: SchedulerConfig,
    state: SchedulerState,
    owed: Int32[Array, "pools rows"],
    tokens: Int32[Array, " rows"],
) -> Bool[Array, ""]:
    """Whether rows can compute `tokens` more without a page that is promised to another."""
    planned, size = state.rows.planned, config.page_size
    begun = ceil_div(planned + tokens, size) - ceil_div(planned, size)
    fits = count(jnp.maximum(owed, begun), axis=1) <= available_pages(state)
    return jnp.all(fits[: config.layout.paged])


def free_slots(config: SchedulerConfig, state: SchedulerState) -> Int32[Array, ""]:
    return config.max_num_seqs - count(state.charged)


def _held_adapters(state: SchedulerState) -> Int32[Array, " adapter_slots"]:
    """The adapters that the ledger is charged for, once each, and then `OUT_OF_RANGE`."""
    wanted, slots = state.adapters.wanted, len(state.adapters.loaded)
    charged = mask_index(state.charged & (wanted > 0), wanted)
    return jnp.unique(charged, size=slots, fill_value=OUT_OF_RANGE)


def lacking_adapters(config: SchedulerConfig, state: SchedulerState) -> tuple[RowMask, RowMask]:
    """The rows whose adapter cannot have a slot now, and those skipped for long enough."""
    if not state.adapters:
        return (jnp.zeros(config.rows, bool),) * 2
    wanted, others = state.adapters.wanted, _held_adapters(state)
    is_new = (wanted > 0) & jnp.all(wanted[:, None] != others, axis=1)
    return is_new & (others[-1] != OUT_OF_RANGE), state.adapters.skipped >= config.adapter_patience


def load_adapters(state: SchedulerState, decisions: Decisions) -> tuple[SchedulerState, Decisions]:
    """Gives each running row's adapter a slot: its own, or the one that has been idle longest."""
    adapters = state.adapters
    running = (state.rows.status == Status.RUNNING) & (adapters.wanted > 0)
    in_use = (adapters.loaded[:, None] == _held_adapters(state)).any(axis=1)
    adapters = adapters._replace(idle=~in_use * jnp.minimum(adapters.idle + 1, OUT_OF_RANGE))

    def holds(adapters: AdapterState) -> Bool[Array, "rows adapter_slots"]:
        return running[:, None] & (adapters.wanted[:, None] == adapters.loaded)

    def load_for(row: Int, carry: tuple[AdapterState, Decisions]) -> tuple[AdapterState, Decisions]:
        adapters, decisions = carry
        is_new = count(holds(adapters)[row]) == 0
        slot = mask_index(is_new, first(adapters.idle == adapters.idle.max()))
        adapters = assign(adapters, slot, loaded=adapters.wanted[row], idle=0)
        return adapters, assign(decisions, row, loaded=is_new)

    missing = running & ~holds(adapters).any(axis=1)
    adapters, decisions = for_each(missing, load_for, (adapters, decisions))
    slot = mask_index(holds(adapters), arange(len(adapters.loaded))).min(axis=1)
    return state._replace(adapters=adapters), decisions._replace(slot=slot)


def _spans(config: SchedulerConfig, more_axes: int) -> np.ndarray:
    return np.array(config.layout.spans, np.int32).reshape(-1, *[1] * more_axes)
