"""Refusal, preemption and admission. In a steady step, neither loop makes a trip."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import NOWHERE, Int, arange, assign, ceil_div, count, first, only, when
from fnllm.cache import pool
from fnllm.scheduler import ledgers, reuse
from fnllm.scheduler.control import Control, SchedulerConfig, Status, view
from fnllm.scheduler.decisions import Decisions, Ledger, Reason, record, record_evictions
from fnllm.scheduler.plan import Moves, attachable_pages, no_moves

Wanted = Int32[Array, " rows"]


def refuse(
    config: SchedulerConfig, control: Control, decisions: Decisions
) -> tuple[Control, Decisions]:
    """Frees the rows of requests that would not fit even alone."""
    rows, capacity = control.rows, min(*config.pages, config.max_pages)
    need = ceil_div(rows.limit - 1, config.page_size)
    hopeless = (need > capacity) | (rows.limit > config.max_model_len)
    hopeless &= rows.status == Status.WAITING
    decisions = record(
        decisions,
        hopeless,
        reason=Reason.REFUSED,
        ledger=Ledger.KV,
        pool=config.pages.index(min(config.pages)),
        need=need,
        free=capacity,
    )
    rows = rows._replace(status=jnp.where(hopeless, int(Status.FREE), rows.status))
    return control._replace(rows=rows), decisions


def preempt(
    config: SchedulerConfig, control: Control, decisions: Decisions, wanted: Wanted
) -> tuple[Control, Decisions]:
    """Sends victims back to wait, until every promise to the rest can be kept."""

    def short(state: tuple[Control, Decisions]) -> Bool[Array, ""]:
        return jnp.any(ledgers.spare_pages(state[0], wanted) < 0)

    def once(state: tuple[Control, Decisions]) -> tuple[Control, Decisions]:
        control, decisions = state
        requests = view(control)
        score = config.policy.victim(control.policy_state, requests)
        victim = jnp.lexsort((control.rows.admitted - control.serial, score, requests.admitted))[-1]
        tightest = jnp.argmin(ledgers.spare_pages(control, wanted))
        decisions = record(
            decisions,
            arange(config.rows) == victim,
            reason=Reason.PREEMPTED,
            ledger=Ledger.KV,
            pool=tightest,
            need=count(ledgers.owed_pages(control, wanted)[tightest]),
            free=ledgers.available_pages(control)[tightest],
        )
        return reuse.release(config, control, victim, Status.WAITING), decisions

    return lax.while_loop(short, once, (control, decisions))


class _Round(NamedTuple):
    control: Control
    decisions: Decisions
    moves: Moves
    pending: Bool[Array, " rows"]  # In the policy's order.
    open: Bool[Array, ""]  # Until a waiting request is short of something.


def admit(
    config: SchedulerConfig,
    control: Control,
    decisions: Decisions,
    wanted: Wanted,
    order: Int32[Array, " rows"],
) -> tuple[Control, Decisions, Moves]:
    """Takes waiting rows in order until one is short, and starts those that await no prefix."""
    requests = view(control)
    preempted = decisions.reason == Reason.PREEMPTED
    waiting = requests.waiting & ~preempted
    allowed = waiting & config.policy.admit(control.policy_state, requests)
    reason = jnp.where(allowed, int(Reason.QUEUED), int(Reason.HELD_BY_POLICY))
    decisions = record(decisions, waiting, reason=reason)

    def candidates(state: _Round) -> Bool[Array, " rows"]:
        may_admit = state.open & (ledgers.free_slots(config, state.control) > 0)
        return state.pending & (may_admit | (state.control.rows.status[order] == Status.ADMITTED))

    def consider(state: _Round) -> _Round:
        turn = first(candidates(state))
        return _consider(config, assign(state, turn, pending=False), order[turn], wanted)

    pending = (allowed | (control.rows.status == Status.ADMITTED))[order]
    state = _Round(control, decisions, no_moves(config), pending, ~jnp.any(preempted))
    state = lax.while_loop(lambda state: jnp.any(candidates(state)), consider, state)

    # Only a lack of slots leaves the list open with rows still on it.
    is_next = (
        state.open & jnp.any(state.pending) & (arange(config.rows) == order[first(state.pending)])
    )
    decisions = record(state.decisions, is_next, reason=Reason.SHORT, ledger=Ledger.SLOTS, need=1)
    return state.control, decisions, state.moves


def _consider(config: SchedulerConfig, state: _Round, row: Int, wanted: Wanted) -> _Round:
    control, decisions, moves = state.control, state.decisions, state.moves
    match = reuse.look_up(config, control, row)
    was_admitted = control.rows.status[row] == Status.ADMITTED
    pages = ceil_div(match.reused, config.page_size)
    room = attachable_pages(config) - moves.pages
    may_start = ~match.coming & (pages <= room)

    # Pages that other rows hold cost nothing, but only a row that starts now can count on them.
    pools = zip(control.pools, match.pages, strict=True)
    shared = jnp.stack([count(pool.is_held(*pair)) for pair in pools])
    need = wanted[row] - jnp.where(may_start, shared, 0)
    free = ledgers.spare_pages(control, wanted) + jnp.where(was_admitted, wanted[row], 0)
    tightest = jnp.argmin(free - need)
    fits = jnp.all(need <= free)
    starts = fits & may_start

    this = arange(config.rows) == row
    awaits = jnp.where(match.coming & fits, int(Reason.AWAITS_PREFIX), int(Reason.SHORT))
    decisions = record(
        decisions,
        this,
        reason=jnp.where(starts, int(Reason.STARTED), awaits),
        ledger=Ledger.KV,
        pool=tightest,
        need=need[tightest],
        free=free[tightest],
        matched=match.matched,
        reused=jnp.where(starts, match.reused, 0),
    )
    crowded = this & fits & ~match.coming & ~may_start
    decisions = record(decisions, crowded, ledger=Ledger.MOVES, need=pages, free=room)

    admitted = only(fits & ~was_admitted, row)
    rows = assign(control.rows, admitted, status=Status.ADMITTED, admitted=control.serial)
    control = control._replace(rows=rows, serial=control.serial + count(admitted != NOWHERE))
    state = state._replace(control=control, decisions=decisions, open=state.open & fits)
    return when(starts, lambda state: _start(config, state, row, match), state)


def _start(config: SchedulerConfig, state: _Round, row: Int, match: reuse.Match) -> _Round:
    """Gives a row its cached pages, and a copy of the one that matches in part."""
    control, moves, reused = state.control, state.moves, match.reused
    whole, copies = reused // config.page_size, reused % config.page_size > 0

    def supply(old: pool.Pool, pages: Array, source: Int) -> tuple[Any, ...]:
        new = pool.attach(old, row, pages)
        new, copy, evicted = pool.extend(config.eviction, new, only(copies, row)[None], whole[None])
        return new, evicted, new.units[new.table[row]].T, new.units[source], new.units[copy[0]]

    supplied = map(supply, control.pools, match.pages, match.source)
    pools, evicted, *per_lane = zip(*supplied, strict=True)
    units, source, destination = map(jnp.concatenate, per_lane)

    length = control.rows.length[row]
    moves = assign(moves, moves.total, row=row, computed=reused, length=length, at=moves.pages)
    moves = assign(moves, moves.copies, source=source, destination=destination)._replace(
        total=moves.total + 1,
        units=lax.dynamic_update_slice_in_dim(moves.units, units, moves.pages, axis=1),
        pages=moves.pages + whole + copies,
        copies=moves.copies + copies,
    )
    rows = assign(control.rows, row, status=Status.RUNNING, planned=reused, computed=reused)
    return state._replace(
        control=control._replace(rows=rows, pools=pools),
        decisions=record_evictions(state.decisions, jnp.stack(evicted)),
        moves=moves,
    )
