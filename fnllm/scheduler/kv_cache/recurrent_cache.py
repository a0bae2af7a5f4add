"""The pool of recurrent states: each running row's own, and the snapshots that rows leave.

In that pool's table a row has its own state at place 0, and from place 1 on the snapshots that
plans in flight are taking for it. The index knows a snapshot by its position and its page's tokens.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import (
    OUT_OF_RANGE,
    Int,
    assign,
    compact_indices,
    count,
    exclusive_cumsum,
    first,
    for_each,
    indices_where,
    mask_index,
)
from fnllm.cache import pool, prefix_hash, prefix_index, snapshots
from fnllm.cache.pool import Pool
from fnllm.cache.snapshots import Why
from fnllm.scheduler import ledgers
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.decisions import Decisions, record, record_evictions
from fnllm.scheduler.plan import Batch, Copies
from fnllm.scheduler.state import Rows, SchedulerState, use_by

ByRow = Int32[Array, " rows"]
# A row that is scored whole states no context, so all but its last so many tokens count as one.
CONTINUATION_TOKENS = 24


def snapshot_positions(
    config: SchedulerConfig, rows: Rows, row: Int, most: Int, states: Pool
) -> Int32[Array, " states"]:
    """The position of each snapshot that is of the row's first `most` tokens or fewer, else 0."""
    entries = states.prefixes
    position = entries.tokens[:, 0]
    parent, _, tokens = _entry(config, rows, row, position)
    same = prefix_hash.equal(entries.parent, parent) & jnp.all(entries.tokens == tokens, axis=1)
    return position * (entries.cached & same & (position <= most))


def next_points(config: SchedulerConfig, state: SchedulerState) -> tuple[ByRow, ByRow]:
    """Where each row's next chunk must end at the latest, and why."""
    point = functools.partial(snapshots.next_point, config.points, config.page_size)
    rows, branch = state.rows, state.states.branch
    branch = jnp.where(branch > rows.planned, branch, context_ends(config, rows))
    return jax.vmap(point)(rows.prompt_length, branch, rows.planned)


def context_ends(config: SchedulerConfig, rows: Rows) -> ByRow:
    """A scored row's second branch point, where other continuations of its context will start."""
    assumed = jnp.maximum(rows.length - CONTINUATION_TOKENS, 0)
    end = jnp.where(rows.reusable > 0, rows.reusable, assumed)
    return config.points.branch * rows.scored * (end - end % config.page_size)


def take(
    config: SchedulerConfig,
    state: SchedulerState,
    decisions: Decisions,
    wanted: ledgers.Wanted,
    batch: Batch,
) -> tuple[SchedulerState, Decisions, Batch, Copies]:
    """Gives a spare state to each run that ends at a point, to be copied to after its compute.

    Most prompts' ends are never used again. They come last, and leave the reserve alone.
    """
    point = decisions.snapshot[batch.row]
    due = (batch.size > 0) & (point > 0)
    ends = due & (decisions.snapshot_why[batch.row] == Why.PROMPT_END)
    behind = count(due & ~ends) + ledgers.reserve(config, state)[-1]
    turn = jnp.where(ends, behind + exclusive_cumsum(ends), exclusive_cumsum(due & ~ends))
    row = mask_index(due & (turn < ledgers.spare_pages(config, state, wanted)[-1]), batch.row)
    place = _place(config, point)
    states, pages, evicted = pool.extend(config.eviction, state.pools[-1], row, place)
    nobody = jnp.zeros(config.rows, bool)
    unlucky = nobody.at[mask_index(row == OUT_OF_RANGE, batch.row)].set(due, mode="drop")
    decisions = record(decisions, unlucky, snapshot_why=Why.NO_ROOM)

    def in_last_pool(items: Int32[Array, " runs"]) -> Int32[Array, "pools runs"]:
        listed = compact_indices(items, config.runs)[None]
        return jnp.pad(listed, ((config.layout.paged, 0), (0, 0)), constant_values=OUT_OF_RANGE)

    sheets = (
        mask_index(row != OUT_OF_RANGE, states.sheet[x]) for x in (states.table[row, 0], pages)
    )
    return (
        state._replace(pools=(*state.attention, states)),
        record_evictions(decisions, in_last_pool(evicted)),
        batch._replace(snapshot=(row != OUT_OF_RANGE).astype(jnp.int32)),
        Copies(*map(in_last_pool, sheets)),
    )


def publish(
    config: SchedulerConfig,
    state: SchedulerState,
    row: Int32[Array, " runs"],
    taken: Bool[Array, " runs"],
    finished: Bool[Array, " runs"],
) -> SchedulerState:
    """Offers the snapshots that runs have taken, and then the states that rows finished with."""

    def offer(item: Int, state: SchedulerState) -> SchedulerState:
        final, run = jnp.divmod(item, len(row))
        return _offer(config, state, row[run], final == 1)

    return for_each(jnp.append(taken, finished), offer, state)


def invalidate(config: SchedulerConfig, state: SchedulerState, row: Int) -> SchedulerState:
    """Takes the snapshots of what a row has computed out of the index, in both tiers."""
    rows, tiers = state.rows, state.state_tiers
    positions = [snapshot_positions(config, rows, row, rows.computed[row], x) for x in tiers]
    return _forget(state, [x > 0 for x in positions])


def fold_before_use(state: SchedulerState, row: Int32[Array, "*n"]) -> SchedulerState:
    """Has the next plan bring the rows' states up to date with the drafts that they accepted."""
    return state._replace(states=assign(state.states, row, unfolded=state.states.accepted[row]))


def _offer(
    config: SchedulerConfig, state: SchedulerState, row: Int, final: Array
) -> SchedulerState:
    rows, size = state.rows, config.page_size
    position = rows.computed[row]
    found = [snapshot_positions(config, rows, row, rows.length[row], x) for x in state.state_tiers]
    rivals = [x * ((x - 1) // size == (position - 1) // size) for x in found]
    deepest = jnp.concatenate(rivals).max()
    guarded = snapshots.would_displace(config.points, size, rows.prompt_length[row], position)
    objections = [deepest >= position, final & guarded]
    why = jnp.select(objections, [Why.DEEPER, Why.CONFIGURED], Why.FINAL)
    keeps = why == Why.FINAL

    state = _forget(state, [(x > 0) & (x < jnp.maximum(deepest, keeps * position)) for x in rivals])
    states, snapshot = pool.clear(state.pools[-1], row, ~final * _place(config, position[None]))
    prefixes = prefix_index.publish(
        states.prefixes, mask_index(keeps, snapshot), *_entry(config, rows, row, position[None])
    )
    states = states._replace(prefixes=prefixes)
    # The snapshot that serves in its place counts as used.
    stand_in = mask_index(rivals[0].max() >= position, first(rivals[0] == rivals[0].max()))
    used = jnp.where(prefix_index.is_cached(prefixes, snapshot), snapshot, stand_in)
    states = pool.drop(config.eviction, states, snapshot, use_by(state, row, used))
    return state._replace(
        pools=(*state.attention, states),
        states=assign(state.states, mask_index(final, row), final=position, final_why=why),
    )


def _forget(state: SchedulerState, masks: list[Bool[Array, " states"]]) -> SchedulerState:
    device, *host = (
        pool.forget(states, indices_where(mask))
        for states, mask in zip(state.state_tiers, masks, strict=True)
    )
    return state._replace(pools=(*state.attention, device), host=(*state.host[:-1], *host))


def _entry(
    config: SchedulerConfig, rows: Rows, row: Int, position: Int32[Array, " n"]
) -> tuple[prefix_hash.Key, prefix_hash.Key, Int32[Array, "n 1+page_size"]]:
    """What the index holds for the row's snapshots at these positions."""
    place = (position - 1) // config.page_size
    tokens = rows.page_tokens(row, place, position, config.page_size)
    return rows.parent(row, place), rows.page_keys[row, place], jnp.c_[position, tokens]


def _place(config: SchedulerConfig, position: Int32[Array, " n"]) -> Int32[Array, " n"]:
    return 1 + (position - 1) // config.page_size
