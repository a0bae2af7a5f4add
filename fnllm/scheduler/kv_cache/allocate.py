"""Starts an admitted row from what the lookup found."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from fnllm.arrays import OUT_OF_RANGE, Int, arange, assign, ceil_div, mask_index, zeros
from fnllm.cache import pool, snapshots
from fnllm.cache.snapshots import Why
from fnllm.scheduler import ledgers
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.decisions import Decisions, record, record_evictions
from fnllm.scheduler.kv_cache.prefix_match import PrefixMatch
from fnllm.scheduler.plan import Copies, NewRows, add_copies
from fnllm.scheduler.state import SchedulerState, Status, use_by


class AdmissionCarry(NamedTuple):
    state: SchedulerState
    decisions: Decisions
    new_rows: NewRows
    loads: Copies


def places_filled(
    config: SchedulerConfig, state: SchedulerState, row: Int, match: PrefixMatch
) -> Int:
    """How much of its tables a row starts with."""
    fixed = ledgers.fixed_pages(config, state)[row]
    return jnp.maximum(ceil_div(match.reused, config.page_size), fixed)


def to_encode(config: SchedulerConfig, state: SchedulerState, row: Int, match: PrefixMatch) -> Int:
    if not config.layout.cross:
        return zeros()
    return state.sources[row] * (~match.fetches & (match.stored[-1, 0] == OUT_OF_RANGE))


def start(
    config: SchedulerConfig, carry: AdmissionCarry, row: Int, match: PrefixMatch
) -> AdmissionCarry:
    """Gives a row its cached pages, and new ones for those that it copies or lacks."""
    (state, decisions, new_rows, loads), reused = carry, match.reused
    whole, part = jnp.divmod(reused, config.page_size)

    def supply(i: int, old: pool.Pool) -> tuple[PyTree, ...]:
        source = match.source[i]
        if i < config.layout.paged:
            new, own, is_needed = pool.attach(old, row, match.pages[i]), whole, part > 0
        else:  # A snapshot is copied and never held, so this is when it is used.
            new = pool.touch(config.eviction, old, use_by(state, row, source[None]))
            own, is_needed = zeros(), jnp.bool(config.layout.recurrent)
        lacks_many = state.host or state.transfers or config.layout.cross
        places = arange(config.max_pages) if lacks_many else own[None]
        lacks = match.lacking[i, places] | (is_needed & (places == own))
        new, _, evicted = pool.extend(config.eviction, new, mask_index(lacks, row), places)
        sheets = pool.sheets_of(new, new.table[row])
        return (
            new,
            evicted,
            sheets,
            mask_index(source != OUT_OF_RANGE, jnp.stack([new.sheet[source], sheets[own]])),
        )

    pools, *columns = zip(*(supply(*x) for x in enumerate(state.pools)), strict=True)
    evicted, sheets, copied = map(jnp.stack, columns)

    length = state.rows.length[row]
    new_rows = assign(
        new_rows, new_rows.total, row=row, computed=reused, length=length, at=new_rows.pages
    )
    new_rows = new_rows._replace(
        total=new_rows.total + 1,
        sheets=lax.dynamic_update_slice_in_dim(new_rows.sheets, sheets, new_rows.pages, axis=1),
        pages=new_rows.pages + places_filled(config, state, row, match),
        copies=add_copies(new_rows.copies, Copies(copied[:, :1], copied[:, 1:])),
    )
    host, resumes = state.host, state.rows.suspended[row] > 0
    if host:
        # The row holds what it loads, or this step's evictions could take its place in the tier.
        unheld = mask_index(~resumes, match.stored)
        host = tuple(pool.attach(x, row, pages) for x, pages in zip(host, unheld, strict=True))
        mine = Copies(match.stored, mask_index(match.stored != OUT_OF_RANGE, sheets))
        loads = Copies(*map(jnp.minimum, loads, mine))
    if state.states:
        state, decisions = _choose_branch(config, state, decisions, row, match, resumes)
    rows = assign(state.rows, row, status=Status.RUNNING, planned=reused, computed=reused, offer=0)
    state = state._replace(rows=rows, pools=pools, host=host)
    return AdmissionCarry(state, record_evictions(decisions, evicted), new_rows, loads)


def _choose_branch(
    config: SchedulerConfig,
    state: SchedulerState,
    decisions: Decisions,
    row: Int,
    match: PrefixMatch,
    resumes: Array,
) -> tuple[SchedulerState, Decisions]:
    """A row that resumes from the host tier keeps the point that it had."""
    lengths = state.rows.prompt_length[row], match.matched, match.reused
    point, why = snapshots.branch_point(config.points, config.page_size, *lengths)
    this = (arange(config.rows) == row) & ~resumes
    states = assign(state.states, mask_index(~resumes, row), branch=point * (why == Why.BRANCH))
    state = state._replace(states=assign(states, row, accepted=0))
    return state, record(decisions, this, branch=point, branch_why=why)
