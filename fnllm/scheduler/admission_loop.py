"""Takes a list of waiting rows in order, for as long as the ledgers allow."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32, PyTree

from fnllm.arrays import Int, arange, assign, count, first, mask_index
from fnllm.scheduler import ledgers
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.decisions import Decisions, Ledger, Reason, record
from fnllm.scheduler.state import RowMask, SchedulerState, Status

Carry = TypeVar("Carry")
Flag = Bool[Array, ""]

# The columns of `Decisions` that are set for a row which does not start.
_WAITING_COLUMNS = "reason", "ledger", "pool", "need", "free", "matched", "allowed"


class _Round(NamedTuple):
    carry: PyTree
    pending: RowMask  # In the policy's order.
    latest: Int  # The turn of the last waiting row that was considered.
    open: Flag  # Until a row is short of pages.


def serve(
    config: SchedulerConfig,
    carry: Carry,
    order: Int32[Array, " rows"],
    *,
    waiting: RowMask,
    is_open: Flag,
    consider: Callable[[Carry, Int], tuple[Carry, Flag]],
    admitted: Callable[[Carry], RowMask | bool] = lambda carry: False,
    alike: Callable[[Carry, Int], RowMask] | None = None,
) -> Carry:
    """Has each row in turn `consider`ed, if there is a slot for it and one for its adapter.

    `carry` has a `state` and `decisions`. `consider` says whether the row's pages fit. A shortage
    stops the list, but one of adapter slots does so only once the row has lost its patience. Rows
    that are `admitted` already get their turn regardless.

    If a row awaits a prefix, the rows that are `alike` and come next would too, as samples of one
    prompt do. They get its decision without being considered.
    """
    listed, turns = waiting[order], arange(config.rows)

    def by_row(mask: RowMask) -> RowMask:
        return jnp.zeros_like(mask).at[order].set(mask)

    def standing(now: _Round) -> tuple[RowMask, RowMask, Flag]:
        """The rows that are free to go, those to be skipped, and whether there is a slot."""
        lacking, overdue = (x[order] for x in ledgers.lacking_adapters(config, now.carry.state))
        left = now.pending & listed
        left &= turns < first(left & lacking & overdue)
        return left & ~lacking, left & lacking, ledgers.free_slots(config, now.carry.state) > 0

    def candidates(now: _Round) -> RowMask:
        unhindered, _, has_slot = standing(now)
        others = now.pending & jnp.broadcast_to(admitted(now.carry), config.rows)[order]
        return others | (unhindered & now.open & has_slot)

    def visit(now: _Round) -> _Round:
        due = candidates(now)
        turn = first(due)
        row, served = order[turn], turns == turn
        same = alike and alike(now.carry, row)[order]  # Before the state is written.
        carry: PyTree
        carry, fits = consider(now.carry, row)
        if same is not None:
            same &= due & (carry.decisions.reason[row] == Reason.AWAITS_PREFIX)
            served |= same & (turns < first(due & ~same))
            repeated = {name: getattr(carry.decisions, name)[row] for name in _WAITING_COLUMNS}
            carry = carry._replace(decisions=record(carry.decisions, by_row(served), **repeated))
        latest = jnp.where(listed[turn], turn, now.latest)
        return _Round(carry, now.pending & ~served, latest, now.open & fits)

    start = _Round(carry, jnp.ones(config.rows, bool), jnp.int32(-1), is_open)
    end = lax.while_loop(lambda now: jnp.any(candidates(now)), visit, start)

    _, skipped, has_slot = standing(end)
    skipped &= (turns < end.latest) | (end.open & has_slot)
    is_next = end.open & (turns == first(end.pending & listed & ~skipped))
    ledger = jnp.where(has_slot, int(Ledger.ADAPTERS), int(Ledger.SLOTS))
    state, decisions = end.carry.state, end.carry.decisions
    decisions = record(decisions, by_row(is_next), reason=Reason.SHORT, ledger=ledger, need=1)
    if state.adapters:
        rows, adapters = by_row(skipped), state.adapters
        state = state._replace(adapters=adapters._replace(skipped=adapters.skipped + rows))
        decisions = record(decisions, rows, reason=Reason.SKIPPED, ledger=Ledger.ADAPTERS, need=1)
    return end.carry._replace(state=state, decisions=decisions)


def charge(
    config: SchedulerConfig,
    state: SchedulerState,
    decisions: Decisions,
    row: Int,
    need: Int32[Array, " pools"],
    free: Int32[Array, " pools"],
) -> tuple[SchedulerState, Decisions, Flag]:
    """Admits a row if its pages fit, and records the tightest pool either way."""
    fits = jnp.all(need <= free)
    decisions = assign(decisions, row, reason=Reason.SHORT, **ledgers.tightest(config, need, free))
    new = fits & (state.rows.status[row] == Status.WAITING)
    rows = assign(state.rows, mask_index(new, row), status=Status.ADMITTED, admitted=state.serial)
    return state._replace(rows=rows, serial=state.serial + count(new)), decisions, fits
