"""A row's way through a transfer. The Engine moves the pages.

On a decode worker it waits, is let through both gates, is in transfer, is received, and runs. On a
prefill worker it runs like any other, and is sending from its finish until it is cancelled.
"""

from typing import Any, NamedTuple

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
    mask_index,
    zeros,
)
from fnllm.cache import index
from fnllm.scheduler import adapters, ledgers, waiting_list
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.control import Control, Route, Status
from fnllm.scheduler.decisions import Decisions, Ledger, Reason, record
from fnllm.scheduler.kv_cache import prefix_cache
from fnllm.scheduler.ledgers import Wanted
from fnllm.scheduler.transfer_gate import gate

Mask = Bool[Array, " rows"]
Order = Int32[Array, " rows"]
Sheets = Int32[Array, "pools max_pages"]


class Deciding(NamedTuple):
    control: Control
    decisions: Decisions


def begin(control: Control, row: Int32[Array, " n"], status: Status) -> Control:
    return control._replace(
        rows=assign(control.rows, row, status=status),
        transfers=assign(control.transfers, row, since=control.clock, failed=False),
    )


def end(control: Control, which: Mask, status: Status) -> Control:
    row = _rows(which & (control.rows.status == Status.IN_TRANSFER))
    return control._replace(
        rows=assign(control.rows, row, status=status),
        transfers=assign(control.transfers, row, route=Route.TAKEN_OVER),
    )


def fail(control: Control, which: Mask) -> Control:
    return control._replace(transfers=assign(control.transfers, _rows(which), failed=True))


def abandon(config: SchedulerConfig, control: Control, decisions: Decisions) -> Deciding:
    """Frees the pages of failed and late transfers. A row that was to receive them waits again."""
    status, (gates, _, since, failed) = control.rows.status, control.transfers
    age, sending = control.clock - since, status == Status.SENDING
    # An unsigned age stays right when the clock wraps.
    late = age.astype(jnp.uint32) >= gates.timeout.astype(jnp.uint32)
    over = (late | failed) & (sending | (status == Status.IN_TRANSFER))
    reason = jnp.where(failed, int(Reason.TRANSFER_FAILED), int(Reason.TIMED_OUT))
    decisions = record(decisions, over, reason=reason, need=age, free=gates.timeout)
    control = _send_back(config, end(control, over, Status.WAITING), over)
    rows = assign(control.rows, _rows(over & sending), status=Status.FREE)
    return Deciding(control._replace(rows=rows), decisions)


def resume(
    config: SchedulerConfig, control: Control, decisions: Decisions, wanted: Wanted, order: Order
) -> Deciding:
    """Runs the received rows. Only those that were not charged meanwhile can be short."""

    def one(turn: Int, state: Deciding) -> Deciding:
        (control, decisions), row = state, order[turn]
        trial = control._replace(rows=assign(control.rows, row, status=Status.RUNNING))
        free = ledgers.spare_pages(config, control, wanted)
        need = free - ledgers.spare_pages(config, trial, wanted)
        pool = jnp.argmax((need > 0) & (need > free))
        no_pages = (need[pool] > 0) & (need[pool] > free[pool])
        no_slot = ledgers.free_slots(config, trial) < 0
        no_adapter = adapters.lacking(config, control)[0][row]

        this, stalls = arange(config.rows) == row, no_pages | no_slot | no_adapter
        reason = jnp.where(stalls, int(Reason.STALLED), int(Reason.RECEIVED))
        pages: Any = {"ledger": Ledger.KV, "pool": pool, "need": need[pool], "free": free[pool]}
        ledger = jnp.where(no_slot, int(Ledger.SLOTS), int(Ledger.ADAPTERS))
        decisions = record(decisions, this, reason=reason)
        decisions = record(decisions, this & no_pages, **pages)
        decisions = record(decisions, this & (no_slot | no_adapter), ledger=ledger, need=1, free=0)
        rows = assign(control.rows, mask_index(~stalls, row), status=Status.RUNNING)
        return Deciding(control._replace(rows=rows), decisions)

    received = control.rows.status == Status.RECEIVED
    control, decisions = for_each(received[order], one, Deciding(control, decisions))
    rows, stalled = control.rows, decisions.reason == Reason.STALLED
    if config.prefix_caching:
        whole = (received & ~stalled) * (rows.computed // config.page_size)
        control = prefix_cache.publish(
            config, control, arange(config.rows), zeros(config.rows), whole
        )

    # With all stalled, nothing would ever be given back.
    latest = jnp.lexsort((rows.admitted - control.serial, stalled))[-1]
    stuck = stalled & jnp.all(stalled | (rows.status < Status.ADMITTED))
    victim = stuck & (arange(config.rows) == latest)
    decisions = record(decisions, victim, reason=Reason.PREEMPTED, position=rows.computed)
    return Deciding(_send_back(config, control, victim), decisions)


def admit_remote(
    config: SchedulerConfig,
    control: Control,
    decisions: Decisions,
    waiting: Mask,
    is_open: Bool[Array, ""],
    wanted: Wanted,
    order: Order,
) -> Deciding:
    """Both gates. The rows that the second defers stay admitted until `start_transfers`."""

    def consider(state: Deciding, row: Int) -> tuple[Deciding, Bool[Array, ""]]:
        control = state.control
        need = ledgers.promise(config, control, row, wanted[row])
        free = ledgers.spare_pages(config, control, wanted) - ledgers.reserve(config, control)
        control, decisions, fits = waiting_list.charge(config, *state, row, need, free)
        return Deciding(control, decisions), fits

    # A steady flow must not starve a row that was here once, or that has waited for an adapter.
    overdue = adapters.lacking(config, control)[1] & ~control.takes(Route.RECEIVE)
    urgent = (control.takes(Route.TAKEN_OVER) | overdue) & (control.rows.status == Status.WAITING)
    urgent &= decisions.reason != Reason.HELD_BY_POLICY
    waiting = waiting.at[order].min(exclusive_cumsum(urgent[order]) == 0)
    control, decisions = waiting_list.serve(
        config,
        Deciding(control, decisions),
        order,
        waiting=waiting,
        is_open=is_open,
        consider=consider,
    )

    status, cost = control.rows.status, ceil_div(control.rows.prompt_length, config.page_size)
    candidates, active = waiting & (status == Status.ADMITTED), status == Status.IN_TRANSFER
    verdict = gate(control.transfers.gates.budget, count(active * cost), (candidates * cost)[order])
    turn = jnp.argsort(order)
    why = {"ledger": Ledger.TRANSFERS, "pool": 0, "need": cost, "free": verdict.free[turn]}
    decisions = record(decisions, candidates & ~verdict.passes[turn], reason=Reason.DEFERRED, **why)
    return Deciding(control, decisions._replace(blocked=count(verdict.blocked)))


def start_transfers(control: Control, decisions: Decisions) -> Control:
    """Begins the transfers of the rows that got their pages, and reverts the others' admission."""
    remote, status = control.takes(Route.RECEIVE), control.rows.status
    rows = assign(control.rows, _rows(remote & (status == Status.ADMITTED)), status=Status.WAITING)
    cached = _rows(remote & (decisions.reason == Reason.STARTED))
    transfers = assign(control.transfers, cached, route=Route.TAKEN_OVER)
    control = control._replace(rows=rows, transfers=transfers)
    return begin(control, _rows(decisions.reason == Reason.IN_TRANSFER), Status.IN_TRANSFER)


def holdings(control: Control, row: Int) -> tuple[Sheets, Sheets]:
    """The first sheet of each page that a row holds, and of those that it did not find cached."""
    pools, tables = control.pools, [x.table[row] for x in control.pools]
    held = jnp.stack(
        [mask_index(t != OUT_OF_RANGE, x.sheet[t]) for x, t in zip(pools, tables, strict=True)]
    )
    cached = jnp.stack([index.is_cached(x.prefixes, t) for x, t in zip(pools, tables, strict=True)])
    return held, mask_index(~cached, held)


def _send_back(config: SchedulerConfig, control: Control, which: Mask) -> Control:
    return for_each(
        which, lambda row, x: prefix_cache.release(config, x, row, Status.WAITING), control
    )


def _rows(mask: Mask) -> Int32[Array, " rows"]:
    return mask_index(mask, arange(len(mask)))
