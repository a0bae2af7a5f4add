"""Refusal and admission. In a steady step, the loop makes no trip."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import NOWHERE, Int, arange, assign, ceil_div, count, first, only, when
from fnllm.cache import pool
from fnllm.scheduler import ledgers
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.control import Control, Status, view
from fnllm.scheduler.decisions import Decisions, Ledger, Reason, record
from fnllm.scheduler.ledgers import Wanted
from fnllm.scheduler.lookup import Match, look_up
from fnllm.scheduler.plan import Copies, Moves, no_copies, no_moves
from fnllm.scheduler.starting import Starting, places_filled, start


def refuse(
    config: SchedulerConfig, control: Control, decisions: Decisions
) -> tuple[Control, Decisions]:
    """Frees the rows of requests that would not fit even alone, however the arena is shared."""
    rows = control.rows
    capacity = jnp.array(np.multiply(config.least_units, config.layout.pages_per_unit), jnp.int32)
    whole = ceil_div(rows.limit - 1, config.page_size)
    need = jnp.minimum(whole, ledgers.most_held(config, rows.limit))
    tightest = jnp.argmin(capacity[:, None] - need, axis=0)
    need, capacity = need[tightest, arange(config.rows)], capacity[tightest]
    hopeless = (need > capacity) | (rows.limit > config.max_model_len)
    hopeless &= rows.status == Status.WAITING
    why: dict[str, Any] = {"ledger": Ledger.KV, "pool": tightest, "need": need, "free": capacity}
    decisions = record(decisions, hopeless, reason=Reason.REFUSED, **why)
    rows = rows._replace(status=jnp.where(hopeless, int(Status.FREE), rows.status))
    return control._replace(rows=rows), decisions


class _Round(NamedTuple):
    control: Control
    decisions: Decisions
    moves: Moves
    loads: Copies
    pending: Bool[Array, " rows"]  # In the policy's order.
    open: Bool[Array, ""]  # Until a waiting request is short of something.


def admit(
    config: SchedulerConfig,
    control: Control,
    decisions: Decisions,
    wanted: Wanted,
    order: Int32[Array, " rows"],
) -> tuple[Control, Decisions, Moves, Copies]:
    """Takes waiting rows in order until one is short, and starts those that await nothing.

    One row a step may load pages from the host tier.
    """
    requests = view(control)
    preempted = (decisions.reason == Reason.PREEMPTED) | (decisions.reason == Reason.SUSPENDED)
    waiting = requests.waiting & ~preempted
    allowed = waiting & config.policy.admit(control.policy_state, requests)
    reason = jnp.where(allowed, int(Reason.QUEUED), int(Reason.HELD_BY_POLICY))
    decisions = record(decisions, waiting, reason=reason)
    admitted = control.rows.status == Status.ADMITTED
    # Once a row has taken the step's turn, those that may want it are not looked up again.
    decisions = record(decisions, admitted, reason=Reason.SHORT, ledger=Ledger.RESTORES, need=1)

    def candidates(state: _Round) -> Bool[Array, " rows"]:
        may_admit = state.open & (ledgers.free_slots(config, state.control) > 0)
        return state.pending & jnp.where(admitted[order], ~_has_restored(state), may_admit)

    def consider(state: _Round) -> _Round:
        turn = first(candidates(state))
        return _consider(config, assign(state, turn, pending=False), order[turn], wanted)

    plans = no_moves(config), no_copies(config, config.most_loaded)
    state = _Round(control, decisions, *plans, (allowed | admitted)[order], ~jnp.any(preempted))
    state = lax.while_loop(lambda state: jnp.any(candidates(state)), consider, state)

    # Only a lack of slots leaves the list open with rows still on it.
    left = state.pending & allowed[order]
    is_next = state.open & jnp.any(left) & (arange(config.rows) == order[first(left)])
    decisions = record(state.decisions, is_next, reason=Reason.SHORT, ledger=Ledger.SLOTS, need=1)
    return state.control, decisions, state.moves, state.loads


def _has_restored(state: _Round) -> Bool[Array, ""]:
    return jnp.any(state.decisions.restored > 0)


def _consider(config: SchedulerConfig, state: _Round, row: Int, wanted: Wanted) -> _Round:
    control, match = state.control, look_up(config, state.control, row)
    was_admitted = control.rows.status[row] == Status.ADMITTED
    pages, room = (
        places_filled(config, match),
        config.attachable_pages - state.moves.pages,
    )
    restored = count(match.stored != NOWHERE)
    busy = (restored > 0) & _has_restored(state)
    may_start = ~match.coming & (pages <= room) & ~busy

    # Only a row that starts now can count on what it found.
    promise = jnp.minimum(wanted[row], ledgers.most_held(config, control.rows.length[row]))
    need = jnp.where(may_start, _cost(config, control, row, wanted[row], match), promise)
    free = ledgers.spare_pages(config, control, wanted)
    free += jnp.where(was_admitted, promise, -ledgers.reserve(config, control))
    tightest = jnp.argmin(free - need)
    fits = jnp.all(need <= free)
    starts = fits & may_start

    this = arange(config.rows) == row
    awaits = jnp.where(match.coming & fits, int(Reason.AWAITS_PREFIX), int(Reason.SHORT))
    decisions = record(
        state.decisions,
        this,
        reason=jnp.where(starts, int(Reason.STARTED), awaits),
        ledger=Ledger.KV,
        pool=tightest,
        need=need[tightest],
        free=free[tightest],
        matched=match.matched,
        allowed=match.allowed,
        reused=starts * match.reused,
        restored=starts * restored,
    )
    delayed = this & fits & ~match.coming & ~may_start
    decisions = record(decisions, delayed, ledger=Ledger.MOVES, need=pages, free=room)
    decisions = record(decisions, delayed & busy, ledger=Ledger.RESTORES, need=1, free=0)

    admitted = only(fits & ~was_admitted, row)
    rows = assign(control.rows, admitted, status=Status.ADMITTED, admitted=control.serial)
    control = control._replace(rows=rows, serial=control.serial + count(admitted != NOWHERE))
    state = state._replace(control=control, decisions=decisions, open=state.open & fits)
    begun = when(starts, lambda x: start(config, x, row, match), Starting(*state[:4]))
    return state._replace(**begun._asdict())


def _cost(
    config: SchedulerConfig, control: Control, row: Int, wanted: Int, match: Match
) -> Int32[Array, " pools"]:
    """What starting a row takes from the spare pages. Those that others hold cost nothing."""
    holders = jnp.stack(list(map(pool.holders_of, control.attention, match.pages)))
    unshared = wanted - ledgers.first_pages(config, match.reused) - count(holders > 0, axis=1)
    most = ledgers.most_held(config, control.rows.length[row] - match.reused)
    # A page's only holder was counting on getting it back, once its window had moved on.
    lent = count(holders == 1, axis=1) * np.array(list(map(bool, config.layout.windows)))
    return ledgers.with_states(config, jnp.minimum(unshared, most[: len(lent)]) + lent, 1)
