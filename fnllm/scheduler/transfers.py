"""A row's way through a transfer. The Engine moves the pages.

On a decode worker it waits, is let through both gates, is in transfer, is received, and runs. On a
prefill worker it runs like any other, and is sending from its finish until it is cancelled.

The first gate is admission. The second is a budget for the pages that are on their way at once.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import (
    OUT_OF_RANGE,
    Int,
    arange,
    assign,
    ceil_div,
    count,
    exclusive_cumsum,
    for_each,
    indices_where,
    mask_index,
    zeros,
)
from fnllm.cache import prefix_index
from fnllm.scheduler import admission_loop, ledgers
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.decisions import Decisions, Ledger, Reason, record
from fnllm.scheduler.kv_cache import prefix_cache
from fnllm.scheduler.ledgers import Wanted
from fnllm.scheduler.state import Route, RowMask, SchedulerState, Status

Order = Int32[Array, " rows"]
Sheets = Int32[Array, "pools max_pages"]


class TransferCarry(NamedTuple):
    state: SchedulerState
    decisions: Decisions


class GateResult(NamedTuple):
    passes: Bool[Array, " n"]
    free: Int32[Array, " n"]  # What those ahead of each have left of the budget.
    blocked: Bool[Array, ""]  # Nothing passed, and nothing can until an active transfer ends.


def budget(max_tokens_in_buffer: int, multiplier: float, page_size: int) -> int:
    """In pages, of which there is at least one. 0 stands for no gate."""
    pages = ceil_div(max_tokens_in_buffer, page_size)
    return min(max(int(pages * multiplier), min(pages, 1)), OUT_OF_RANGE)


def gate(budget: Int, active: Int, costs: Int32[Array, " n"]) -> GateResult:
    """Candidates pass in order, and the first that does not fit defers all behind it.

    A cost of 0 is no candidate. One that exceeds the whole budget passes when it would be alone.
    """
    spent = active + exclusive_cumsum(costs)
    passes = (costs > 0) & ((budget == 0) | (spent + costs <= budget) | (spent == 0))
    blocked = jnp.any(costs > 0) & ~jnp.any(passes)
    return GateResult(passes, jnp.maximum(budget - spent, 0), blocked)


def begin(state: SchedulerState, row: Int32[Array, " n"], status: Status) -> SchedulerState:
    return state._replace(
        rows=assign(state.rows, row, status=status),
        transfers=assign(state.transfers, row, since=state.clock, failed=False),
    )


def end(state: SchedulerState, which: RowMask, status: Status) -> SchedulerState:
    row = indices_where(which & (state.rows.status == Status.IN_TRANSFER))
    return state._replace(
        rows=assign(state.rows, row, status=status),
        transfers=assign(state.transfers, row, route=Route.TAKEN_OVER),
    )


def fail(state: SchedulerState, which: RowMask) -> SchedulerState:
    return state._replace(transfers=assign(state.transfers, indices_where(which), failed=True))


def abandon(config: SchedulerConfig, state: SchedulerState, decisions: Decisions) -> TransferCarry:
    """Frees the pages of failed and late transfers. A row that was to receive them waits again."""
    status, (gates, _, since, failed) = state.rows.status, state.transfers
    age, sending = state.clock - since, status == Status.SENDING
    # An unsigned age stays right when the clock wraps.
    late = age.astype(jnp.uint32) >= gates.timeout.astype(jnp.uint32)
    over = (late | failed) & (sending | (status == Status.IN_TRANSFER))
    reason = jnp.where(failed, int(Reason.TRANSFER_FAILED), int(Reason.TIMED_OUT))
    decisions = record(decisions, over, reason=reason, need=age, free=gates.timeout)
    state = _send_back(config, end(state, over, Status.WAITING), over)
    rows = assign(state.rows, indices_where(over & sending), status=Status.FREE)
    return TransferCarry(state._replace(rows=rows), decisions)


def resume(
    config: SchedulerConfig,
    state: SchedulerState,
    decisions: Decisions,
    wanted: Wanted,
    order: Order,
) -> TransferCarry:
    """Runs the received rows. Only those that were not charged meanwhile can be short."""

    def try_to_run(turn: Int, carry: TransferCarry) -> TransferCarry:
        (state, decisions), row = carry, order[turn]
        trial = state._replace(rows=assign(state.rows, row, status=Status.RUNNING))
        free = ledgers.spare_pages(config, state, wanted)
        need = free - ledgers.spare_pages(config, trial, wanted)
        pool = jnp.argmax((need > 0) & (need > free))
        no_pages = (need[pool] > 0) & (need[pool] > free[pool])
        no_slot = ledgers.free_slots(config, trial) < 0
        no_adapter = ledgers.lacking_adapters(config, state)[0][row]

        this, stalls = arange(config.rows) == row, no_pages | no_slot | no_adapter
        reason = jnp.where(stalls, int(Reason.STALLED), int(Reason.RECEIVED))
        shortage = {"pool": pool, "need": need[pool], "free": free[pool]}
        ledger = jnp.where(no_slot, int(Ledger.SLOTS), int(Ledger.ADAPTERS))
        decisions = record(decisions, this, reason=reason)
        decisions = record(decisions, this & no_pages, ledger=Ledger.KV, **shortage)
        decisions = record(decisions, this & (no_slot | no_adapter), ledger=ledger, need=1, free=0)
        rows = assign(state.rows, mask_index(~stalls, row), status=Status.RUNNING)
        return TransferCarry(state._replace(rows=rows), decisions)

    received = state.rows.status == Status.RECEIVED
    state, decisions = for_each(received[order], try_to_run, TransferCarry(state, decisions))
    rows, stalled = state.rows, decisions.reason == Reason.STALLED
    if config.prefix_caching:
        whole = (received & ~stalled) * (rows.computed // config.page_size)
        state = prefix_cache.publish(config, state, arange(config.rows), zeros(config.rows), whole)

    # With all stalled, nothing would ever be given back.
    latest = jnp.lexsort((rows.admitted - state.serial, stalled))[-1]
    stuck = stalled & jnp.all(stalled | (rows.status < Status.ADMITTED))
    victim = stuck & (arange(config.rows) == latest)
    decisions = record(decisions, victim, reason=Reason.PREEMPTED, position=rows.computed)
    return TransferCarry(_send_back(config, state, victim), decisions)


def admit_remote(
    config: SchedulerConfig,
    state: SchedulerState,
    decisions: Decisions,
    waiting: RowMask,
    is_open: Bool[Array, ""],
    wanted: Wanted,
    order: Order,
) -> TransferCarry:
    """Both gates. The rows that the second defers stay admitted until `start_transfers`."""

    def consider(carry: TransferCarry, row: Int) -> tuple[TransferCarry, Bool[Array, ""]]:
        state = carry.state
        need = ledgers.promise(config, state, row, wanted[row])
        free = ledgers.spare_pages(config, state, wanted) - ledgers.reserve(config, state)
        state, decisions, fits = admission_loop.charge(config, *carry, row, need, free)
        return TransferCarry(state, decisions), fits

    # A steady flow must not starve a row that was here once, or that has waited for an adapter.
    overdue = ledgers.lacking_adapters(config, state)[1] & ~state.takes(Route.RECEIVE)
    urgent = (state.takes(Route.TAKEN_OVER) | overdue) & (state.rows.status == Status.WAITING)
    urgent &= decisions.reason != Reason.HELD_BY_POLICY
    waiting = waiting.at[order].min(exclusive_cumsum(urgent[order]) == 0)
    carry = TransferCarry(state, decisions)
    state, decisions = admission_loop.serve(
        config, carry, order, waiting=waiting, is_open=is_open, consider=consider
    )

    status, cost = state.rows.status, ceil_div(state.rows.prompt_length, config.page_size)
    candidates, active = waiting & (status == Status.ADMITTED), status == Status.IN_TRANSFER
    verdict = gate(state.transfers.gates.budget, count(active * cost), (candidates * cost)[order])
    turn = jnp.argsort(order)
    why = {"ledger": Ledger.TRANSFERS, "pool": 0, "need": cost, "free": verdict.free[turn]}
    decisions = record(decisions, candidates & ~verdict.passes[turn], reason=Reason.DEFERRED, **why)
    return TransferCarry(state, decisions._replace(blocked=count(verdict.blocked)))


def start_transfers(state: SchedulerState, decisions: Decisions) -> SchedulerState:
    """Begins the transfers of the rows that got their pages, and reverts the others' admission."""
    remote, status = state.takes(Route.RECEIVE), state.rows.status
    deferred = indices_where(remote & (status == Status.ADMITTED))
    rows = assign(state.rows, deferred, status=Status.WAITING)
    cached = indices_where(remote & (decisions.reason == Reason.STARTED))
    transfers = assign(state.transfers, cached, route=Route.TAKEN_OVER)
    state = state._replace(rows=rows, transfers=transfers)
    return begin(state, indices_where(decisions.reason == Reason.IN_TRANSFER), Status.IN_TRANSFER)


def holdings(state: SchedulerState, row: Int) -> tuple[Sheets, Sheets]:
    """The first sheet of each page that a row holds, and of those that it did not find cached."""
    tables = [(x, x.table[row]) for x in state.pools]
    held = jnp.stack([mask_index(pages != OUT_OF_RANGE, x.sheet[pages]) for x, pages in tables])
    cached = jnp.stack([prefix_index.is_cached(x.prefixes, pages) for x, pages in tables])
    return held, mask_index(~cached, held)


def _send_back(config: SchedulerConfig, state: SchedulerState, which: RowMask) -> SchedulerState:
    return for_each(
        which, lambda row, x: prefix_cache.release(config, x, row, Status.WAITING), state
    )
