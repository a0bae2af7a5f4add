"""Refuses, admits and starts waiting rows. In a steady step, the loops make no trip."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32, PyTree

from fnllm.arrays import (
    OUT_OF_RANGE,
    Int,
    arange,
    assign,
    ceil_div,
    count,
    first,
    mask_index,
    when,
    zeros,
)
from fnllm.cache import pool, snapshots
from fnllm.cache.snapshots import Why
from fnllm.scheduler import admission_loop, ledgers, transfers
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.decisions import SENT_BACK, Decisions, Ledger, Reason, record, record_evictions
from fnllm.scheduler.kv_cache.prefix_match import PrefixMatch, look_up
from fnllm.scheduler.ledgers import Wanted
from fnllm.scheduler.plan import Copies, NewRows, add_copies, no_copies, no_new_rows
from fnllm.scheduler.state import Route, SchedulerState, Status, use_by, view


class AdmissionCarry(NamedTuple):
    state: SchedulerState
    decisions: Decisions
    new_rows: NewRows
    loads: Copies


def refuse(
    config: SchedulerConfig, state: SchedulerState, decisions: Decisions
) -> tuple[SchedulerState, Decisions]:
    """Frees the rows of requests that would not fit even alone, however the arena is shared."""
    rows, fixed = state.rows, ledgers.fixed_pages(config, state)
    capacity = jnp.array(np.multiply(config.least_units, config.layout.pages_per_unit), jnp.int32)
    whole = ceil_div(rows.limit - 1, config.page_size)
    need = jnp.minimum(whole, ledgers.most_held(config, rows.limit))
    need = ledgers.with_last(config, need, fixed)
    tightest = jnp.argmin(capacity[:, None] - need, axis=0)
    need, capacity = need[tightest, arange(config.rows)], capacity[tightest]
    # A prompt may fill its row, if one sample ends it. That token is never stored.
    is_long = rows.limit > config.max_model_len + (rows.limit == rows.prompt_length + 1)
    hopeless = (need > capacity) | is_long | (fixed > config.max_pages)
    hopeless &= rows.status == Status.WAITING
    why = {"pool": tightest, "need": need, "free": capacity}
    ledger = ledgers.of_pool(config, tightest)
    decisions = record(decisions, hopeless, reason=Reason.REFUSED, ledger=ledger, **why)
    rows = rows._replace(status=jnp.where(hopeless, int(Status.FREE), rows.status))
    return state._replace(rows=rows), decisions


def admit(
    config: SchedulerConfig,
    state: SchedulerState,
    decisions: Decisions,
    wanted: Wanted,
    order: Int32[Array, " rows"],
) -> AdmissionCarry:
    """Takes waiting rows in order until one is short, and starts those that await nothing.

    Those that wait for a transfer come first. One row a step may load pages from the host tier.
    """
    requests, remote = view(state), state.takes(Route.RECEIVE)
    sent_back = np.flatnonzero(SENT_BACK)
    # A row that gave up its slot did so for another to start.
    is_open = ~jnp.any(jnp.isin(decisions.reason, sent_back) & (decisions.ledger != Ledger.SLOTS))
    waiting = requests.waiting & (decisions.reason == Reason.NONE)
    allowed = waiting & config.policy.admit(state.policy_state, requests)
    reason = jnp.where(allowed, int(Reason.QUEUED), int(Reason.HELD_BY_POLICY))
    decisions = record(decisions, waiting, reason=reason)
    if state.transfers:
        state, decisions = transfers.resume(config, state, decisions, wanted, order)
        is_open &= ~jnp.any(state.rows.status == Status.RECEIVED)
        lists = allowed & remote, is_open, wanted, order
        state, decisions = transfers.admit_remote(config, state, decisions, *lists)
        lacks_adapter = allowed & (decisions.ledger == Ledger.ADAPTERS)
        is_open &= ~jnp.any(lacks_adapter & (decisions.reason == Reason.SHORT))

    admitted = (state.rows.status == Status.ADMITTED) & (decisions.reason != Reason.DEFERRED)
    # Once a row has taken the step's turn, those that may want it are not looked up again.
    why = {"ledger": Ledger.RESTORES, "need": 1, "free": 0}
    decisions = record(decisions, admitted, reason=Reason.SHORT, **why)
    new_rows, loads = no_new_rows(config), no_copies(config, config.most_loaded)
    carry = admission_loop.serve(
        config,
        AdmissionCarry(state, decisions, new_rows, loads),
        order,
        waiting=allowed & ~remote,
        is_open=is_open,
        consider=lambda carry, row: _consider(config, carry, row, wanted),
        admitted=lambda carry: admitted & ~_has_restored(carry),
        alike=lambda carry, row: _alike(carry.state, row, wanted),
    )
    if state.transfers:
        carry = carry._replace(state=transfers.start_transfers(carry.state, carry.decisions))
    return carry._replace(decisions=_record_blocking_ledger(carry.state, carry.decisions, order))


def _record_blocking_ledger(
    state: SchedulerState, decisions: Decisions, order: Int32[Array, " rows"]
) -> Decisions:
    """Gives the queued rows the ledger of the first row that stopped a list."""
    stops = np.array([Reason.SHORT, Reason.PREEMPTED, Reason.SUSPENDED, Reason.STALLED])
    stopped = jnp.isin(decisions.reason, stops) & (state.rows.status != Status.ADMITTED)
    row, queued = order[first(stopped[order])], (decisions.reason == Reason.QUEUED) & stopped.any()
    return record(decisions, queued, ledger=decisions.ledger[row], pool=decisions.pool[row])


def _alike(state: SchedulerState, row: Int, wanted: Wanted) -> Bool[Array, " rows"]:
    """If a row is admitted, those that differ from it in nothing that `_consider` reads."""
    rows = state.rows
    sizes = rows.length, rows.prompt_length, rows.limit, rows.uncached, rows.whole_pages
    columns = jnp.column_stack([rows.key, *sizes, wanted, rows.status, rows.suspended])
    is_local = ~state.takes(Route.RECEIVE)
    same = jnp.all(columns == columns[row], axis=1) & is_local & is_local[row]
    return same & (rows.status == Status.ADMITTED)


def _has_restored(carry: AdmissionCarry) -> Bool[Array, ""]:
    return jnp.any(carry.decisions.restored > 0)


def _consider(
    config: SchedulerConfig, carry: AdmissionCarry, row: Int, wanted: Wanted
) -> tuple[AdmissionCarry, Bool[Array, ""]]:
    """Whatever this reads of a row, `_alike` must compare."""
    state, match = carry.state, look_up(config, carry.state, row)
    was_admitted = state.rows.status[row] == Status.ADMITTED
    pages = _places_filled(config, state, row, match)
    room = config.attachable_pages - carry.new_rows.pages
    restored = count(match.stored != OUT_OF_RANGE)
    busy = (restored > 0) & _has_restored(carry)
    # An encoder's input cannot be cut, so the step's first may be longer than its budget.
    encoded, spent = _to_encode(config, state, row, match), count(carry.decisions.encoded)
    encoder_budget_spent = (encoded > 0) & (spent > 0) & (spent + encoded > config.token_budget)
    may_start = ~match.coming & (pages <= room) & ~busy & ~encoder_budget_spent

    # Only a row that starts now can count on what it found.
    promise = ledgers.promise(config, state, row, wanted[row])
    need = jnp.where(may_start, _cost(config, state, row, wanted[row], match), promise)
    free = ledgers.spare_pages(config, state, wanted)
    free += jnp.where(was_admitted, promise, -ledgers.reserve(config, state))
    state, decisions, fits = admission_loop.charge(config, state, carry.decisions, row, need, free)
    starts = fits & may_start

    cases = [starts & match.fetches, starts, fits & match.coming]
    reasons = [Reason.IN_TRANSFER, Reason.STARTED, Reason.AWAITS_PREFIX]
    decisions = assign(
        decisions,
        row,
        reason=jnp.select(cases, reasons, Reason.SHORT),
        matched=match.matched,
        allowed=match.allowed,
        reused=starts * match.reused,
        restored=starts * restored,
        fetched=starts * match.fetches * count(match.lacking),
        encoded=starts * encoded,
    )
    ledger, asked, left = jnp.select(
        [encoder_budget_spent, busy],
        [
            jnp.array([Ledger.TOKENS, encoded, jnp.maximum(config.token_budget - spent, 0)]),
            jnp.array([Ledger.RESTORES, 1, 0]),
        ],
        jnp.array([Ledger.MOVES, pages, room]),
    )
    delayed = mask_index(fits & ~match.coming & ~may_start, row)
    decisions = assign(decisions, delayed, ledger=ledger, need=asked, free=left)
    carry = carry._replace(state=state, decisions=decisions)
    return when(starts, lambda x: _start(config, x, row, match), carry), fits


def _cost(
    config: SchedulerConfig, state: SchedulerState, row: Int, wanted: Int, match: PrefixMatch
) -> Int32[Array, " pools"]:
    """What starting a row takes from the spare pages. Those that others hold cost nothing."""
    holders = jnp.stack(list(map(pool.holders_of, state.attention, match.pages)))
    unshared = wanted - ledgers.first_pages(config, match.reused) - count(holders > 0, axis=1)
    most = ledgers.most_held(config, state.rows.length[row] - match.reused)
    # A page's only holder was counting on getting it back, once its window had moved on.
    lent = count(holders == 1, axis=1) * np.array(list(map(bool, config.layout.windows)))
    attention = jnp.minimum(unshared, most) + lent
    return ledgers.with_last(config, attention, ledgers.fixed_pages(config, state)[row])


def _places_filled(
    config: SchedulerConfig, state: SchedulerState, row: Int, match: PrefixMatch
) -> Int:
    """How much of its tables a row starts with."""
    fixed = ledgers.fixed_pages(config, state)[row]
    return jnp.maximum(ceil_div(match.reused, config.page_size), fixed)


def _to_encode(config: SchedulerConfig, state: SchedulerState, row: Int, match: PrefixMatch) -> Int:
    if not config.layout.cross:
        return zeros()
    return state.sources[row] * (~match.fetches & (match.stored[-1, 0] == OUT_OF_RANGE))


def _start(
    config: SchedulerConfig, carry: AdmissionCarry, row: Int, match: PrefixMatch
) -> AdmissionCarry:
    """Gives a row its cached pages, and new ones for those that it copies or lacks."""
    (state, decisions, new_rows, loads), reused = carry, match.reused
    whole, part = jnp.divmod(reused, config.page_size)

    def supply(i: int, old: pool.Pool) -> tuple[PyTree, ...]:
        source = match.source[i]
        if i < config.layout.paged:
            new, place, is_needed = pool.attach(old, row, match.pages[i]), whole, part > 0
        else:  # A snapshot is copied and never held, so this is when it is used.
            new = pool.touch(config.eviction, old, use_by(state, row, source[None]))
            place, is_needed = zeros(), jnp.bool(config.layout.recurrent)
        lacks_many = state.host or state.transfers or config.layout.cross
        places = arange(config.max_pages) if lacks_many else place[None]
        lacks = match.lacking[i, places] | (is_needed & (places == place))
        new, _, evicted = pool.extend(config.eviction, new, mask_index(lacks, row), places)
        sheets = pool.sheets_of(new, new.table[row])
        copied = mask_index(source != OUT_OF_RANGE, jnp.stack([new.sheet[source], sheets[place]]))
        return new, evicted, sheets, copied

    pools, *columns = zip(*(supply(*x) for x in enumerate(state.pools)), strict=True)
    evicted, sheets, copied = map(jnp.stack, columns)

    length = state.rows.length[row]
    new_rows = assign(
        new_rows, new_rows.total, row=row, computed=reused, length=length, at=new_rows.pages
    )
    new_rows = new_rows._replace(
        total=new_rows.total + 1,
        sheets=lax.dynamic_update_slice_in_dim(new_rows.sheets, sheets, new_rows.pages, axis=1),
        pages=new_rows.pages + _places_filled(config, state, row, match),
        copies=add_copies(new_rows.copies, Copies(copied[:, :1], copied[:, 1:])),
    )
    host, resumes = state.host, state.rows.suspended[row] > 0
    if host:
        # The row holds what it loads, or this step's evictions could take its place in the tier.
        unheld = mask_index(~resumes, match.stored)
        host = tuple(pool.attach(x, row, pages) for x, pages in zip(host, unheld, strict=True))
        restores = Copies(match.stored, mask_index(match.stored != OUT_OF_RANGE, sheets))
        loads = Copies(*map(jnp.minimum, loads, restores))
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
